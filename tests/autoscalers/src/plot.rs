//! Draws nodes against time, with a line for each run.

use std::time::Duration;

use crate::cell::{Scenario, Variant};
use crate::outcome::{ByVariant, mean};

const LEFT: f64 = 40.0;
const RIGHT: f64 = 520.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 300.0;

pub fn nodes_against_time(scenario: Scenario, runs: &ByVariant) -> String {
    let counts = runs.values().flatten().flat_map(|run| &run.figures.nodes);
    let most = counts.map(|(_, count)| *count).max().unwrap_or(1);
    let seconds = |count: u64| Duration::from_secs(count).as_secs_f64();
    let x = |second: f64| LEFT + (RIGHT - LEFT) * second / seconds(scenario.seconds);
    let y = |count: u32| BOTTOM - (BOTTOM - TOP) * f64::from(count) / f64::from(most);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        format!(
            r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
        )
    };

    let mut svg = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 330" font-family="sans-serif" font-size="13">"#.to_owned(),
        r#"<rect width="740" height="330" fill="white"/>"#.to_owned(),
        text(LEFT, 22.0, "start", "#222", &format!("Nodes after the peak: {scenario}")),
    ];
    for count in (0..=most).step_by(10) {
        svg.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(count)));
        svg.push(text(LEFT - 8.0, y(count) + 4.0, "end", "#555", &count.to_string()));
    }
    for minute in (0..=scenario.seconds / 60).step_by(if scenario.seconds > 360 { 2 } else { 1 }) {
        let label = format!("{minute} min");
        svg.push(text(x(seconds(minute * 60)), BOTTOM + 20.0, "middle", "#555", &label));
    }
    for (row, (variant, runs)) in (0..).zip(runs) {
        let colour = match variant {
            Variant::Unguarded => "#777",
            Variant::ReplaceFirst => "#7b3294",
            Variant::Lastcall => "#1f6fd0",
            Variant::LetFinish => "#1a8a4a",
            Variant::Marks => "#b8860b",
        };
        for run in runs {
            let nodes = &run.figures.nodes;
            let steps =
                nodes[1..].iter().map(|(at, count)| format!("H{:.1}V{:.1}", x(*at), y(*count)));
            svg.push(format!(
                r#"<path d="M{LEFT} {:.1}{}H{RIGHT}" fill="none" stroke="{colour}" stroke-width="1.5" opacity="0.8"/>"#,
                y(nodes[0].1),
                steps.collect::<String>()
            ));
        }
        let cost = mean(runs.iter().map(|run| run.figures.node_minutes));
        let label = format!("{variant}: {cost:.0} node-minutes");
        svg.push(text(RIGHT + 12.0, TOP + 4.0 + 18.0 * f64::from(row), "start", colour, &label));
    }
    svg.push("</svg>\n".to_owned());
    svg.join("\n")
}

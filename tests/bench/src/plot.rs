//! Draws bind latency against cluster size, with both axes logarithmic.

use crate::contenders::Contender;
use crate::samples::{Samples, figure, float};

const LEFT: f64 = 60.0;
const RIGHT: f64 = 500.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 380.0;
const LINE_HEIGHT: f64 = 15.0;

pub fn latency_against_size(points: &[(Contender, usize, f64)]) -> String {
    let sizes: Samples = points.iter().map(|point| float(point.1)).collect();
    let millis: Samples = points.iter().map(|point| point.2).collect();
    let (lowest, highest) = (millis.percentile(0) / 1.5, millis.max() * 1.3);
    let along = |value: f64, from: f64, to: f64| (value / from).ln() / (to / from).ln();
    let x =
        |size: usize| LEFT + (RIGHT - LEFT) * along(float(size), sizes.percentile(0), sizes.max());
    let y = |millis: f64| BOTTOM - (BOTTOM - TOP) * along(millis, lowest, highest);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        format!(
            r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
        )
    };

    let mut svg = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="-20 0 740 420" font-family="sans-serif" font-size="13">"#.to_owned(),
        r#"<rect x="-20" width="740" height="420" fill="white"/>"#.to_owned(),
        text(LEFT, 22.0, "start", "#222", "Median time to bind a pod, through the API server"),
    ];
    let grid = [0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0];
    for millis in grid.into_iter().filter(|millis| (lowest..highest).contains(millis)) {
        svg.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(millis)));
        svg.push(text(LEFT - 8.0, y(millis) + 4.0, "end", "#555", &format!("{millis} ms")));
    }
    let mut labels = Vec::new();
    for contender in Contender::ALL {
        let (colour, dashes) = match contender {
            Contender::NoWebhook => ("#777", "none"),
            Contender::Null => ("#222", "4 4"),
            Contender::LiveRead => ("#b8860b", "none"),
            Contender::Policy => ("#c0392b", "none"),
            Contender::Lastcall => ("#1f6fd0", "none"),
        };
        let own: Vec<_> = points.iter().filter(|point| point.0 == contender).collect();
        let line: Vec<_> =
            own.iter().map(|point| format!("{:.1},{:.1}", x(point.1), y(point.2))).collect();
        svg.push(format!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#,
            line.join(" ")
        ));
        if contender == Contender::Lastcall {
            svg.extend(own.iter().map(|point| {
                text(x(point.1), BOTTOM + 20.0, "middle", "#555", &format!("{} nodes", point.1))
            }));
        }
        labels.extend(own.last().map(|point| {
            (y(point.2), colour, format!("{}, {} ms", contender.label(), figure(point.2)))
        }));
    }
    // From the bottom up, each label makes room for the one below it.
    labels.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut free = f64::MAX;
    for (wanted, colour, label) in labels {
        free = wanted.min(free - LINE_HEIGHT);
        svg.push(text(RIGHT + 10.0, free + 4.0, "start", colour, &label));
    }
    svg.push("</svg>\n".to_owned());
    svg.join("\n")
}

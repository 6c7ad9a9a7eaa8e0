//! The tables, as Markdown.

use std::collections::BTreeSet;

use lastcall_tests::markdown_table;

use crate::outcome::{Outcome, by_scenario, mean};
use crate::targets::Judgement;

/// A row for each cell.
pub fn figures(outcomes: &[Outcome]) -> String {
    let heading = [
        "scenario",
        "variant",
        "seeds",
        "node-minutes",
        "nodes removed",
        "old ones left",
        "stranded",
        "last pod to termination, s",
        "Jobs",
        "pods lost",
        "helpers lost",
        "insisted",
        "Jobs evicted",
        "most of a service down",
        "longest wait, s",
        "beside room, s",
        "refusals and holds",
        "audit, of the count",
        "machine busy",
    ];
    let mut rows = vec![heading.map(String::from).to_vec()];
    for (scenario, variants) in
        by_scenario(outcomes).into_iter().filter(|it| !it.0.load.is_for_outages())
    {
        for (variant, runs) in variants {
            let each = |figure: fn(&Outcome) -> String| {
                runs.iter().map(|run| figure(run)).collect::<Vec<_>>().join(", ")
            };
            let most = |figure: fn(&Outcome) -> f64| {
                runs.iter().map(|run| figure(run)).fold(0.0, f64::max)
            };
            rows.push(vec![
                scenario.to_string(),
                variant.to_string(),
                each(|run| run.seed.to_string()),
                format!(
                    "{:.0} ({})",
                    mean(runs.iter().map(|run| run.figures.node_minutes)),
                    each(|run| format!("{:.0}", run.figures.node_minutes))
                ),
                each(|run| run.figures.nodes_removed.to_string()),
                each(|run| run.figures.old_nodes_left.to_string()),
                each(|run| run.figures.nodes_stranded.to_string()),
                format!("{:.1}", most(|run| run.figures.longest_linger)),
                format!("{:.0}", mean(runs.iter().map(|run| run.figures.jobs.into()))),
                each(|run| run.figures.pods_lost().to_string()),
                each(|run| run.figures.helpers_lost.to_string()),
                each(|run| run.figures.insisted.to_string()),
                each(|run| run.figures.jobs_evicted.to_string()),
                each(|run| run.figures.most_down.to_string()),
                format!("{:.1}", most(|run| run.figures.longest_wait)),
                format!("{:.1}", most(|run| run.figures.longest_wait_beside_room)),
                answers(&runs),
                audits(&runs),
                format!("{:.0}%", 100.0 * most(|run| run.machine_busy)),
            ]);
        }
    }
    markdown_table(rows)
}

/// The same for the loads that show outages, with a row for each run.
pub fn outages(outcomes: &[Outcome]) -> String {
    let heading = [
        "scenario",
        "variant",
        "outages",
        "their seconds",
        "pods restarted",
        "left over",
        "drains hung",
        "nodes started",
        "removed",
        "node-minutes",
        "longest overlap, s",
        "audit, of the count",
        "machine busy",
    ];
    let mut rows = vec![heading.map(String::from).to_vec()];
    let scenarios = by_scenario(outcomes).into_iter().filter(|it| it.0.load.is_for_outages());
    for run in scenarios.flat_map(|it| it.1.into_values().flatten()) {
        let figures = &run.figures;
        rows.push(vec![
            run.cell.scenario.to_string(),
            run.cell.variant.to_string(),
            figures.outages.to_string(),
            format!("{:.0}", figures.outage_seconds),
            figures.pods_evicted.to_string(),
            figures.pods_left_over.to_string(),
            figures.drains_hung.to_string(),
            figures.nodes_started.to_string(),
            figures.nodes_removed.to_string(),
            format!("{:.1}", figures.node_minutes),
            format!("{:.1}", figures.longest_overlap),
            audits(&[run]),
            format!("{:.0}%", 100.0 * run.machine_busy),
        ]);
    }
    markdown_table(rows)
}

fn audits(runs: &[&Outcome]) -> String {
    let of = |run: &Outcome| run.audit.iter().map(ToString::to_string).collect::<Vec<_>>();
    let audited = runs.iter().filter(|run| !run.audit.is_empty());
    audited.map(|run| of(run).join(", ")).collect::<Vec<_>>().join("; ")
}

/// The mean for a run, of each answer that was ever given.
fn answers(runs: &[&Outcome]) -> String {
    let kinds: BTreeSet<_> = runs.iter().flat_map(|run| run.answers.keys()).collect();
    let given = kinds.into_iter().filter_map(|kind| {
        let count = mean(runs.iter().filter_map(|run| run.answers.get(kind).copied()));
        (count > 0.0).then(|| format!("{kind} {count:.1}"))
    });
    given.collect::<Vec<_>>().join(", ")
}

pub fn targets(judgements: &[Judgement]) -> String {
    let heading = ["scenario", "figure", "seeds", "value", "target"].map(String::from).to_vec();
    let row = |judged: &Judgement| {
        let outcome = if judged.met == Some(true) { "met" } else { "MISSED" };
        vec![
            judged.scenario.to_string(),
            judged.what.clone(),
            judged.seeds.to_string(),
            ((judged.value * 1000.0).round() / 1000.0).to_string(),
            judged.bound.map(|bound| format!("≤ {bound}: {outcome}")).unwrap_or_default(),
        ]
    };
    markdown_table([heading].into_iter().chain(judgements.iter().map(row)).collect())
}

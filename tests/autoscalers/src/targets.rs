//! The targets, judged wherever the runs that they need are stored.

use crate::cell::{Autoscaler, Load, Scenario, Variant};
use crate::outcome::{ByVariant, Outcome, by_scenario, mean};

pub struct Judgement {
    pub scenario: Scenario,
    pub what: String,
    pub seeds: usize,
    pub value: f64,
    /// The most that it may be, unless it is only reported.
    pub bound: Option<f64>,
    pub met: Option<bool>,
}

pub fn judge(outcomes: &[Outcome]) -> Vec<Judgement> {
    let mut judgements = Vec::new();
    for (scenario, runs) in by_scenario(outcomes) {
        let mut add = |what: String, figure: Option<(usize, f64)>, bound: Option<f64>| {
            judgements.extend(figure.map(|(seeds, value)| {
                let met = bound.map(|bound| value <= bound);
                Judgement { scenario, what, seeds, value, bound, met }
            }));
        };
        let worst = |variant, figure: fn(&Outcome) -> f64| {
            let runs = runs.get(&variant)?;
            Some((runs.len(), runs.iter().map(|run| figure(run)).fold(0.0, f64::max)))
        };
        let is_karpenter = scenario.autoscaler == Autoscaler::Karpenter;

        let must_be_cheap =
            scenario.load.has_services() || (is_karpenter && scenario.load == Load::Jobs);
        for (variant, control, bound) in [
            (Variant::Lastcall, Variant::Unguarded, must_be_cheap.then_some(1.05)),
            (Variant::LetFinish, Variant::Marks, is_karpenter.then_some(0.8)),
        ] {
            let what = format!("node-minutes, {variant} ÷ {control}");
            add(what, cost_ratio(&runs, variant, control), bound);
        }
        for variant in [Variant::Lastcall, Variant::LetFinish] {
            let lost = worst(variant, |run| run.figures.pods_lost.into());
            add(format!("most pods lost in a run, {variant}"), lost, Some(0.0));
            if scenario.load == Load::Tolerating {
                let wait = worst(variant, |run| run.figures.longest_wait_beside_room);
                add(format!("longest wait beside room, s, {variant}"), wait, Some(3.0));
            }
        }
        let evicted = worst(Variant::LetFinish, |run| run.figures.jobs_evicted.into());
        add(format!("most Jobs evicted in a run, {}", Variant::LetFinish), evicted, Some(0.0));
    }
    judgements
}

/// The number of seeds that both variants have run with, and the ratio of their means over those.
fn cost_ratio(runs: &ByVariant, variant: Variant, control: Variant) -> Option<(usize, f64)> {
    let controls = runs.get(&control)?;
    let pair = |run: &&Outcome| {
        let control = controls.iter().find(|control| control.seed == run.seed)?;
        Some((run.figures.node_minutes, control.figures.node_minutes))
    };
    let (ours, theirs): (Vec<_>, Vec<_>) = runs.get(&variant)?.iter().filter_map(pair).unzip();
    (!ours.is_empty()).then(|| (ours.len(), mean(ours) / mean(theirs)))
}

#[test]
fn costs_are_compared_over_shared_seeds_and_one_lost_pod_is_a_miss() {
    use crate::cell::Cell;
    use crate::timeline::Figures;

    let scenario = Scenario { autoscaler: Autoscaler::Karpenter, load: Load::Jobs, seconds: 600 };
    let outcomes = [
        (Variant::Unguarded, 1, 100.0, 9),
        (Variant::Unguarded, 2, 500.0, 9),
        (Variant::Lastcall, 1, 104.0, 0),
        (Variant::Lastcall, 3, 900.0, 1),
        (Variant::Marks, 1, 100.0, 0),
        (Variant::LetFinish, 1, 81.0, 0),
    ];
    let outcomes = outcomes.map(|(variant, seed, node_minutes, pods_lost)| Outcome {
        cell: Cell { scenario, variant },
        seed,
        figures: Figures { node_minutes, pods_lost, ..Figures::default() },
        answers: [].into(),
        machine_busy: 0.0,
    });

    let judged = judge(&outcomes);

    let judged: Vec<_> = judged.iter().map(|one| (one.what.as_str(), one.met.unwrap())).collect();
    assert_eq!(
        judged,
        [
            ("node-minutes, lastcall ÷ unguarded", true),
            ("node-minutes, let-finish ÷ marks", false),
            ("most pods lost in a run, lastcall", false),
            ("most pods lost in a run, let-finish", true),
            ("most Jobs evicted in a run, let-finish", true),
        ]
    );
}

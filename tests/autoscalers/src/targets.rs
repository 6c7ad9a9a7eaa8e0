//! The targets, judged wherever the runs that they need are stored.

use crate::cell::{Autoscaler, Load, Scenario, Size, Variant, Way};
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
        let is_current_karpenter = scenario.autoscaler == Autoscaler::Karpenter;
        let is_for_costs = (scenario.way, scenario.size) == (Way::Consolidation, Size::Full);
        let must_be_cheap = match scenario.load {
            Load::Services | Load::Mixed => true,
            Load::Jobs => is_current_karpenter,
            _ => false,
        };
        for (variant, control, bound) in [
            (Variant::Lastcall, Variant::Unguarded, must_be_cheap.then_some(1.05)),
            (Variant::LetFinish, Variant::Marks, is_current_karpenter.then_some(0.8)),
            (Variant::ReplaceFirst, Variant::Unguarded, Some(1.1)),
        ] {
            let what = format!("node-minutes, {variant} ÷ {control}");
            add(what, cost_ratio(&runs, variant, control), bound.filter(|_| is_for_costs));
        }
        let against_unguarded = |figure: fn(&Outcome) -> u32| {
            let of = |variant| Some(mean(runs.get(&variant)?.iter().map(|run| figure(run).into())));
            Some((
                runs.get(&Variant::ReplaceFirst)?.len(),
                of(Variant::ReplaceFirst)? - of(Variant::Unguarded)?,
            ))
        };
        if scenario.load.is_for_outages() {
            let controls = runs.get(&Variant::Unguarded);
            let unharmed = controls.map(|runs| {
                (runs.len(), runs.iter().map(|run| f64::from(run.figures.outages == 0)).sum())
            });
            add("runs with no outage, unguarded".into(), unharmed, Some(0.0));
            if is_current_karpenter {
                add(
                    "more nodes started than unguarded".into(),
                    against_unguarded(|run| run.figures.nodes_started),
                    Some(0.0),
                );
            } else if scenario.autoscaler == Autoscaler::ClusterAutoscaler {
                let fewer = against_unguarded(|run| run.figures.nodes_removed)
                    .map(|(seeds, more)| (seeds, 0.0 - more));
                add("fewer nodes removed than unguarded".into(), fewer, Some(0.0));
            }
        }
        for (&variant, runs) in runs.iter().filter(|(variant, _)| variant.values().is_some()) {
            for (what, figure, bound) in bounds(scenario, variant) {
                let worst = runs.iter().map(|run| figure(run)).fold(0.0, f64::max);
                add(format!("{what}, {variant}"), Some((runs.len(), worst)), Some(bound));
            }
        }
    }
    judgements
}

type Bound = (&'static str, fn(&Outcome) -> f64, f64);

/// The most that each figure may be, in any run with lastcall.
fn bounds(scenario: Scenario, variant: Variant) -> Vec<Bound> {
    let Scenario { autoscaler, way, load, size, .. } = scenario;
    // That version can be held for jobs alone, and only where it taints first.
    let is_old = autoscaler == Autoscaler::OldKarpenter;
    // At 10% a time, forty drifted nodes may rightly take longer than a run.
    let must_replace_all = !way.is_voluntary() || (way == Way::Drift && size == Size::Small);
    let replaces = variant == Variant::ReplaceFirst;
    let all: [(bool, Bound); 15] = [
        (replaces, ("outages", |run| run.figures.outages.into(), 0.0)),
        (replaces && way.is_by_hand(), ("drains hung", |run| run.figures.drains_hung.into(), 0.0)),
        (replaces, ("pods left over", |run| run.figures.pods_left_over.into(), 0.0)),
        (
            replaces,
            ("s from a replacement to its eviction", |run| run.figures.longest_overlap, 2.0),
        ),
        (true, ("removed no node", |run| (run.figures.nodes_removed == 0).into(), 0.0)),
        (!is_old, ("pods lost", |run| run.figures.pods_lost().into(), 0.0)),
        (is_old && way.is_voluntary(), ("Jobs lost", |run| run.figures.jobs_lost.into(), 0.0)),
        (true, ("nodes stranded", |run| run.figures.nodes_stranded.into(), 0.0)),
        (true, ("evicted twice from one node", |run| run.figures.evicted_again.into(), 0.0)),
        (must_replace_all, ("old nodes left", |run| run.figures.old_nodes_left.into(), 0.0)),
        (
            autoscaler.is_karpenter(),
            ("s from a node's last pod to its termination", |run| run.figures.longest_linger, 20.0),
        ),
        (
            load == Load::Crowded && !is_old,
            ("pods of a service down", |run| run.figures.most_down.into(), size.most_down().into()),
        ),
        (
            load == Load::Tolerating,
            ("longest wait beside room, s", |run| run.figures.longest_wait_beside_room, 3.0),
        ),
        (
            variant == Variant::LetFinish,
            ("Jobs evicted", |run| run.figures.jobs_evicted.into(), 0.0),
        ),
        (true, ("audit's totals that are wrong or unknown", wrong_totals, 0.0)),
    ];
    all.into_iter().filter_map(|(applies, bound)| applies.then_some(bound)).collect()
}

fn wrong_totals(run: &Outcome) -> f64 {
    run.audit.iter().map(|total| f64::from(!total.is_right())).sum()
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
    use lastcall_tests::timeline::Figures;

    use crate::cell::Cell;

    let (autoscaler, way) = (Autoscaler::Karpenter, Way::Consolidation);
    let scenario = Scenario { autoscaler, way, load: Load::Jobs, size: Size::Full, seconds: 600 };
    let outcomes = [
        (Variant::Unguarded, 1, 100.0, 9),
        (Variant::Unguarded, 2, 500.0, 9),
        (Variant::Lastcall, 1, 104.0, 0),
        (Variant::Lastcall, 3, 900.0, 1),
        (Variant::Marks, 1, 100.0, 0),
        (Variant::LetFinish, 1, 81.0, 0),
    ];
    let outcomes = outcomes.map(|(variant, seed, node_minutes, lost)| Outcome {
        cell: Cell { scenario, variant },
        seed,
        figures: Figures {
            node_minutes,
            nodes_removed: 1,
            lost: vec![String::new(); lost],
            ..Figures::default()
        },
        audit: Vec::new(),
        answers: [].into(),
        machine_busy: 0.0,
    });

    let judged = judge(&outcomes);

    let missed: Vec<_> = judged.iter().filter(|one| one.met != Some(true)).collect();
    let missed: Vec<_> = missed.iter().map(|one| one.what.as_str()).collect();
    assert_eq!(missed, ["node-minutes, let-finish ÷ marks", "pods lost, lastcall"]);
    assert_eq!(judged[0].what, "node-minutes, lastcall ÷ unguarded");
}

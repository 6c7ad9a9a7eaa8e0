//! Which runs are asked for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use lastcall_tests::repository;
use serde_json::Value;

use crate::cell::{Autoscaler, Cell, Load, Scenario, Size, Variant, Way};
use crate::run::Run;

type Choice = (Autoscaler, Way, Load, Variant);

/// Shrinks or replaces a cluster with a stock autoscaler, with lastcall and without. Each run's result is
/// stored, and the report covers all that are stored.
#[derive(Parser)]
#[command(after_help = crate::autoscaler::VARIABLES_HELP)]
#[expect(clippy::struct_excessive_bools, reason = "these are flags")]
pub struct Arguments {
    /// Only these autoscalers.
    #[arg(long, value_delimiter = ',')]
    autoscaler: Vec<Autoscaler>,
    /// Only these ways of removal.
    #[arg(long, value_delimiter = ',')]
    way: Vec<Way>,
    /// Only these loads.
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// Only these variants.
    #[arg(long, value_delimiter = ',')]
    variant: Vec<Variant>,
    /// Exactly these cells, in this order, each as AUTOSCALER/WAY/LOAD/VARIANT.
    #[arg(long, value_delimiter = ',', value_parser = parse_cell)]
    #[arg(conflicts_with_all = ["autoscaler", "way", "load", "variant"])]
    cells: Vec<Choice>,
    /// Six nodes and Jobs of up to 30 s, for 90 s (150 s for drift), after a brief peak and with a disruption budget
    /// of 100%. Such a run shows what is lost or stranded, and is too short to judge what it costs.
    #[arg(long)]
    small: bool,
    /// The cells that show outages: small, with pods that take 8 s to start, for `kubectl drain` and for each autoscaler whose program is given.
    #[arg(long, conflicts_with_all = ["autoscaler", "way", "load", "variant", "cells"])]
    outages: bool,
    /// How long a service's pod takes to become Ready [default: 0, and 8 for the loads singles and packed]. Give such runs a directory of their own.
    #[arg(long, value_name = "SECONDS")]
    start_seconds: Option<u64>,
    /// Each cell runs once with each seed, which decides how long each Job runs.
    #[arg(long, value_delimiter = ',', default_value = "1,2,3")]
    seed: Vec<u64>,
    /// How long the cluster shrinks [default: 12m, and 10m with Karpenter].
    #[arg(long)]
    duration: Option<humantime::Duration>,
    /// How long the peak lasts, so that its pods are no longer new when it ends [default: 60s].
    #[arg(long)]
    peak: Option<humantime::Duration>,
    /// How many clusters run at once.
    #[arg(long, default_value = "6")]
    pub parallel: NonZeroUsize,
    /// More Helm values, as JSON. Give such runs a directory of their own with --results.
    #[arg(long, default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    values: Value,
    /// The percentage of its nodes that Karpenter may disrupt at once. Give runs with another than
    /// its default a directory of their own too [default: 10].
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=100))]
    disruption_budget: Option<u8>,
    /// Measures the `lastcall`, `kubectl-lastcall` and `chart/` in this directory, and not this checkout's.
    #[arg(long)]
    pub build: Option<PathBuf>,
    /// Where results, logs, charts and the report go.
    #[arg(long, default_value_os_t = repository().join("target/bench-autoscalers"))]
    pub results: PathBuf,
    /// Leaves out the runs that have a stored result. Otherwise they replace it.
    #[arg(long)]
    pub resume: bool,
    /// Runs nothing, and reports the stored results.
    #[arg(long)]
    pub report: bool,
    #[arg(long, hide = true)]
    pub run_one: Option<String>,
}

fn parse_cell(text: &str) -> Result<Choice, String> {
    let [autoscaler, way, load, variant] = text.split('/').collect::<Vec<_>>()[..] else {
        return Err("write a cell like karpenter/drift/jobs/lastcall".into());
    };
    let (autoscaler, way) = (Autoscaler::from_str(autoscaler, false)?, Way::from_str(way, false)?);
    if !autoscaler.has(way) {
        return Err(format!("{autoscaler} does not remove nodes by {way}"));
    }
    Ok((autoscaler, way, Load::from_str(load, false)?, Variant::from_str(variant, false)?))
}

/// The cells that are run unless others are listed: those that have a target, and their controls.
fn is_usual((autoscaler, way, load, variant): Choice) -> bool {
    let is_for_costs = way == Way::Consolidation && autoscaler != Autoscaler::OldKarpenter;
    let has_way = autoscaler.has(way)
        && !way.is_by_hand()
        && (autoscaler != Autoscaler::OldKarpenter || way.is_voluntary());
    match load {
        _ if !has_way || variant == Variant::ReplaceFirst || load.is_for_outages() => false,
        Load::Crowded => !variant.is_for_jobs(),
        _ => is_for_costs && (load.has_jobs() || !variant.is_for_jobs()),
    }
}

fn for_outages() -> Vec<Choice> {
    use Autoscaler::{ClusterAutoscaler, Karpenter, Kubectl};
    let scenarios = [
        (Kubectl, Way::OneByOne, Load::Singles),
        (Kubectl, Way::CordonedFirst, Load::Singles),
        (Kubectl, Way::AllAtOnce, Load::Singles),
        (Karpenter, Way::Consolidation, Load::Singles),
        (Karpenter, Way::Drift, Load::Singles),
        (Karpenter, Way::Drift, Load::Packed),
        (ClusterAutoscaler, Way::Consolidation, Load::Singles),
    ];
    let given = scenarios.into_iter().filter(|(autoscaler, ..)| autoscaler.is_given());
    given
        .flat_map(|(autoscaler, way, load)| {
            [Variant::Unguarded, Variant::ReplaceFirst].map(|it| (autoscaler, way, load, it))
        })
        .collect()
}

fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

impl Arguments {
    /// Runs that are compared are neighbours, so that they share the machine's ups and downs.
    pub fn runs(&self, build: &Path) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        for &seed in &self.seed {
            for (autoscaler, way, load, variant) in self.cells() {
                let size =
                    if self.small || load.is_for_outages() { Size::Small } else { Size::Full };
                let peak = self.peak.map_or(size.usual_peak(), Into::into);
                let disruption_budget =
                    self.disruption_budget.unwrap_or(size.usual_disruption_budget());
                let start_seconds =
                    self.start_seconds.unwrap_or(if load.is_for_outages() { 8 } else { 0 });
                let usual = autoscaler.usual_seconds(way, load, size);
                let seconds = self.duration.map_or(usual, |duration| duration.as_secs());
                ensure!(seconds > 0, "--duration must be at least 1s");
                let scenario = Scenario { autoscaler, way, load, size, seconds };
                let cell = Cell { scenario, variant };
                if runs.iter().all(|run| (run.cell, run.seed) != (cell, seed)) {
                    let (build, results) = (absolute(build)?, absolute(&self.results)?);
                    let values = self.values.clone();
                    runs.push(Run {
                        cell,
                        seed,
                        peak,
                        disruption_budget,
                        start_seconds,
                        values,
                        build,
                        results,
                    });
                }
            }
        }
        ensure!(!runs.is_empty(), "none of the usual cells is like that; list yours with --cells");
        Ok(runs)
    }

    fn cells(&self) -> Vec<Choice> {
        if self.outages {
            return for_outages();
        } else if !self.cells.is_empty() {
            return self.cells.clone();
        }
        let mut cells = Vec::new();
        for &autoscaler in or_all(&self.autoscaler) {
            for &way in or_all(&self.way) {
                for &load in or_all(&self.load) {
                    let variants = or_all(&self.variant).iter();
                    cells.extend(variants.map(|&variant| (autoscaler, way, load, variant)));
                }
            }
        }
        cells.retain(|cell| is_usual(*cell));
        cells
    }
}

#[test]
fn runs_are_narrowed_or_listed() {
    let names = |line: &str| -> Vec<String> {
        let arguments = Arguments::try_parse_from(line.split(' ')).unwrap();
        arguments.runs(Path::new(".")).unwrap().iter().map(Run::name).collect()
    };
    assert_eq!(names("bench").len(), (2 * (2 + 3 * 4) + 2 * (1 + 4 + 2)) * 3);
    assert_eq!(
        names("bench --autoscaler=karpenter-1.9 --way=drift --seed=7 --small"),
        [
            "karpenter-1.9.drift.crowded.small.150s.unguarded.7",
            "karpenter-1.9.drift.crowded.small.150s.lastcall.7"
        ]
    );
    assert_eq!(
        names("bench --cells=karpenter/expiry/jobs/let-finish --seed=1,1 --duration=1m"),
        ["karpenter.expiry.jobs.60s.let-finish.1"]
    );
}

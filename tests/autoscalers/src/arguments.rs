//! Which runs are asked for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use lastcall_tests::repository;
use serde_json::Value;

use crate::cell::{Autoscaler, Cell, Load, Scenario, Variant};
use crate::run::Run;

/// Shrinks a cluster with a stock autoscaler, with lastcall and without. Each run's result is
/// stored, and the report covers all that are stored.
#[derive(Parser)]
#[command(after_help = crate::autoscaler::VARIABLES_HELP)]
pub struct Arguments {
    /// Only these autoscalers.
    #[arg(long, value_delimiter = ',')]
    autoscaler: Vec<Autoscaler>,
    /// Only these loads.
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// Only these variants.
    #[arg(long, value_delimiter = ',')]
    variant: Vec<Variant>,
    /// Exactly these cells, in this order, each as AUTOSCALER/LOAD/VARIANT.
    #[arg(long, value_delimiter = ',', value_parser = parse_cell)]
    #[arg(conflicts_with_all = ["autoscaler", "load", "variant"])]
    cells: Vec<(Autoscaler, Load, Variant)>,
    /// Each cell runs once with each seed, which decides how long each Job runs.
    #[arg(long, value_delimiter = ',', default_value = "1,2,3")]
    seed: Vec<u64>,
    /// How long the cluster shrinks [default: 12m, and 10m with Karpenter].
    #[arg(long)]
    duration: Option<humantime::Duration>,
    /// How long the peak lasts, so that its pods are no longer new when it ends.
    #[arg(long, default_value = "60s")]
    peak: humantime::Duration,
    /// How many clusters run at once.
    #[arg(long, default_value = "6")]
    pub parallel: NonZeroUsize,
    /// More Helm values, as JSON. Give such runs a directory of their own with --results.
    #[arg(long, default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    values: Value,
    /// The percentage of its nodes that Karpenter may disrupt at once. Give runs with another than
    /// its default a directory of their own too.
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u8).range(1..=100))]
    disruption_budget: u8,
    /// Measures the `lastcall` and `chart/` in this directory, and not this checkout's.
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

fn parse_cell(text: &str) -> Result<(Autoscaler, Load, Variant), String> {
    let [autoscaler, load, variant] = text.split('/').collect::<Vec<_>>()[..] else {
        return Err("write a cell like karpenter/jobs/lastcall".into());
    };
    Ok((
        ValueEnum::from_str(autoscaler, false)?,
        ValueEnum::from_str(load, false)?,
        ValueEnum::from_str(variant, false)?,
    ))
}

fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

impl Arguments {
    /// Runs that are compared are neighbours, so that they share the machine's ups and downs.
    pub fn runs(&self, build: &Path) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        for &seed in &self.seed {
            for (autoscaler, load, variant) in self.cells() {
                let usual = autoscaler.usual_seconds();
                let seconds = self.duration.map_or(usual, |duration| duration.as_secs());
                ensure!(seconds > 0, "--duration must be at least 1s");
                let cell = Cell { scenario: Scenario { autoscaler, load, seconds }, variant };
                if runs.iter().all(|run| (run.cell, run.seed) != (cell, seed)) {
                    let (build, results) = (absolute(build)?, absolute(&self.results)?);
                    let values = self.values.clone();
                    let (peak, disruption_budget) = (*self.peak, self.disruption_budget);
                    runs.push(Run { cell, seed, peak, disruption_budget, values, build, results });
                }
            }
        }
        ensure!(!runs.is_empty(), "those variants concern only Jobs, and that load has none");
        Ok(runs)
    }

    fn cells(&self) -> Vec<(Autoscaler, Load, Variant)> {
        if !self.cells.is_empty() {
            return self.cells.clone();
        }
        let mut cells = Vec::new();
        for &autoscaler in or_all(&self.autoscaler) {
            for &load in or_all(&self.load) {
                let variants = or_all(&self.variant).iter();
                let variants = variants.filter(|variant| load.has_jobs() || !variant.is_for_jobs());
                cells.extend(variants.map(|&variant| (autoscaler, load, variant)));
            }
        }
        cells
    }
}

#[test]
fn runs_are_narrowed_or_listed() {
    let names = |line: &str| -> Vec<String> {
        let arguments = Arguments::try_parse_from(line.split(' ')).unwrap();
        arguments.runs(Path::new(".")).unwrap().iter().map(Run::name).collect()
    };
    assert_eq!(names("bench").len(), 2 * (2 + 3 * 4) * 3);
    assert_eq!(
        names("bench --autoscaler=karpenter --load=services --seed=7"),
        ["karpenter.services.600s.unguarded.7", "karpenter.services.600s.lastcall.7"]
    );
    assert_eq!(
        names("bench --cells=cluster-autoscaler/jobs/let-finish --seed=1,1 --duration=1m"),
        ["cluster-autoscaler.jobs.60s.let-finish.1"]
    );
}

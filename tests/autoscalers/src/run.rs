//! One cell with one seed, on a cluster of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lastcall_tests::{Cluster, Replica};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::sleep;

use crate::cell::Cell;
use crate::isolation::OnlyLoopback;
use crate::load::{self, Peak};
use crate::outcome::{ANSWERS, Outcome};
use crate::{autoscaler, watch};

#[derive(Serialize, Deserialize)]
#[expect(clippy::unsafe_derive_deserialize, reason = "that is inside `tokio::select!`")]
pub struct Run {
    pub cell: Cell,
    pub seed: u64,
    pub peak: Duration,
    /// Karpenter's, as a percentage.
    pub disruption_budget: u8,
    pub values: Value,
    /// Holds `lastcall` and `chart/`.
    pub build: PathBuf,
    pub results: PathBuf,
}

impl Run {
    pub fn name(&self) -> String {
        format!("{}.{}.{}", self.cell.scenario.file_stem(), self.cell.variant, self.seed)
    }

    pub fn file(&self, extension: &str) -> PathBuf {
        self.results.join(format!("{}.{extension}", self.name()))
    }

    pub async fn perform(&self, isolated: &OnlyLoopback) -> Result<()> {
        let builder = Cluster::builder().production_timings().controller_manager().kubelets();
        let builder = builder.binaries(&self.build).chart(self.build.join("chart"));
        let cluster = match self.cell.variant.values() {
            Some(values) => builder.values(values).values(self.values.clone()).cold(),
            None => builder.unguarded(),
        };
        let cluster = cluster.start().await;
        eprintln!("if this run panics, its cluster's logs are in {}", cluster.logs().display());

        let (kind, log) = (self.cell.scenario.autoscaler, self.file("autoscaler.log"));
        autoscaler::set_up(kind, &cluster, self.disruption_budget).await?;
        let peak = Peak::begin(&cluster).await;
        let outcome = tokio::select! {
            failure = autoscaler::run(kind, &cluster, &log, isolated) => return failure,
            outcome = Box::pin(self.shrink(&cluster, peak)) => outcome,
        };
        if self.is_guarded() {
            let logs: String = cluster.replicas().iter().map(Replica::logs).collect();
            std::fs::write(self.file("lastcall.log"), logs)?;
        }
        Ok(std::fs::write(self.file("json"), serde_json::to_string(&outcome?)?)?)
    }

    fn is_guarded(&self) -> bool {
        self.cell.variant.values().is_some()
    }

    async fn shrink(&self, cluster: &Cluster, peak: Peak) -> Result<Outcome> {
        let Self { cell, seed, .. } = *self;
        peak.wait_until_running().await;
        if cell.scenario.load.has_services() {
            load::start_services(cluster).await;
        }
        sleep(self.peak).await;
        if self.is_guarded() {
            cluster.wait_until_protecting().await;
        }
        peak.end(cluster).await?;

        let (busy_before, all_before) = machine_ticks()?;
        let jobs = load::keep_creating_jobs(cluster, cell, seed);
        let figures = tokio::select! {
            () = jobs, if cell.scenario.load.has_jobs() => unreachable!("Jobs keep coming"),
            figures = watch::record(cluster, Duration::from_secs(cell.scenario.seconds)) => figures?,
        };
        let (busy, all) = machine_ticks()?;
        let machine_busy = (busy - busy_before) / (all - all_before);
        Ok(Outcome { cell, seed, figures, answers: answers(cluster).await?, machine_busy })
    }
}

/// Leaves out the answers that this build of lastcall cannot give.
async fn answers(cluster: &Cluster) -> Result<BTreeMap<String, f64>> {
    let restarted = cluster.replicas().iter().any(|one| one.starts() != 1 || !one.is_running());
    ensure!(!restarted, "a replica of lastcall has stopped, and its counters are lost");
    let metrics = cluster.metrics().await;
    let count = |(gate, decision): (&str, &str)| {
        let (name, labels) =
            ("lastcall_admissions_total", [("gate", gate), ("decision", decision)]);
        metrics
            .has(name, &labels)
            .then(|| (format!("{gate} {decision}"), metrics.sum(name, &labels)))
    };
    Ok(ANSWERS.into_iter().filter_map(count).collect())
}

/// The machine's CPU time so far: not idle, and in all.
fn machine_ticks() -> Result<(f64, f64)> {
    let statistics = std::fs::read_to_string("/proc/stat")?;
    let fields = statistics.lines().next().context("/proc/stat is empty")?.split_whitespace();
    let ticks: Vec<f64> = fields.skip(1).take(8).map(str::parse).collect::<Result<_, _>>()?;
    let (all, idle, waiting) = (ticks.iter().sum(), ticks[3], ticks[4]);
    Ok((all - idle - waiting, all))
}

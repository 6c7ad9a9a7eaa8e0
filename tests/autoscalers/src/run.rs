//! One cell with one seed, on a cluster of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lastcall_tests::timeline::{Figures, Observer};
use lastcall_tests::{Cluster, Replica};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::sleep;

use crate::autoscaler::{self, karpenter, kubectl};
use crate::cell::{Cell, Load, Way};
use crate::isolation::OnlyLoopback;
use crate::load::{self, Peak};
use crate::outcome::{ANSWERS, Outcome};

/// By then a drain has asked for the end of each pod. Cluster Autoscaler pauses for 5 s first.
const SECONDS_TO_ASK: f64 = 10.0;

#[derive(Serialize, Deserialize)]
#[expect(clippy::unsafe_derive_deserialize, reason = "that is inside `tokio::select!`")]
pub struct Run {
    pub cell: Cell,
    pub seed: u64,
    pub peak: Duration,
    /// Karpenter's, as a percentage.
    pub disruption_budget: u8,
    pub start_seconds: u64,
    pub values: Value,
    /// Holds `lastcall`, `kubectl-lastcall` and `chart/`.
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
        autoscaler::set_up(&cluster, self).await?;
        let peak = Peak::begin(&cluster, self.cell.scenario).await;
        let has_mounts = self.cell.scenario.load == Load::Crowded;
        let measured = tokio::select! {
            failure = autoscaler::run(kind, &cluster, &log, isolated) => return failure,
            failure = load::keep_mounting(&cluster), if has_mounts => return failure,
            measured = Box::pin(self.measure(&cluster, peak)) => measured,
        };
        let (figures, observer, machine_busy) = measured?;

        // The autoscaler has stopped, so the record can catch up with the count.
        let (mut audit, answers) = (Vec::new(), answers(&cluster).await?);
        if self.is_guarded() {
            let counts = || match observer.figures() {
                figures if self.cell.scenario.load.has_jobs() => figures.counts(SECONDS_TO_ASK),
                figures => figures.counts_with_seconds(false),
            };
            audit = cluster.audit_against(counts).await;
            let logs: String = cluster.replicas().iter().map(Replica::logs).collect();
            std::fs::write(self.file("lastcall.log"), logs)?;
            let entries = cluster.lastcall(&["audit", "-ocsv", "-n", cluster.namespace()]).await;
            std::fs::write(self.file("audit.csv"), entries.stdout)?;
        }
        let Self { cell, seed, .. } = *self;
        let outcome = Outcome { cell, seed, figures, audit, answers, machine_busy };
        Ok(std::fs::write(self.file("json"), serde_json::to_string(&outcome)?)?)
    }

    fn is_guarded(&self) -> bool {
        self.cell.variant.values().is_some()
    }

    /// Also gives the observer, which goes on, and the share of the machine's CPU time that was used.
    async fn measure(&self, cluster: &Cluster, peak: Peak) -> Result<(Figures, Observer, f64)> {
        let scenario = self.cell.scenario;
        peak.wait_until_running().await;
        load::start_services(cluster, scenario, self.start_seconds).await?;
        sleep(self.peak).await;
        if self.is_guarded() {
            cluster.wait_until_protecting().await;
        }
        if scenario.way == Way::Expiry {
            karpenter::wait_for_old_age(cluster, self).await?;
        }
        peak.end(cluster).await?;

        let ((busy_before, all_before), observer) =
            (machine_ticks()?, Observer::start(cluster).await);
        let _webhook = karpenter::announce_terminations(cluster, observer.clone()).await;
        let jobs = load::keep_creating_jobs(cluster, self.cell, self.seed);
        let drains_hung = tokio::select! {
            hung = kubectl::replace_pool(cluster, scenario.way), if scenario.way.is_by_hand() => hung?,
            () = jobs, if scenario.load.has_jobs() => unreachable!("Jobs keep coming"),
            Err(error) = karpenter::set_off(cluster, scenario.way) => return Err(error),
            () = sleep(Duration::from_secs(scenario.seconds)), if !scenario.way.is_by_hand() => 0,
        };
        let (busy, all) = machine_ticks()?;
        let figures = Figures { drains_hung, ..observer.figures() };
        ensure!(
            !scenario.autoscaler.is_karpenter() || figures.nodes_removed_unannounced == 0,
            "a Node went before its termination was seen, so a lost pod could be missed"
        );
        Ok((figures, observer, (busy - busy_before) / (all - all_before)))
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

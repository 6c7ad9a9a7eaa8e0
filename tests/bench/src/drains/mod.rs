//! Replacing a pool with the real `kubectl drain` while Jobs arrive, without lastcall and with it.

mod load;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use lastcall_tests::timeline::{Figures, Observer, Total};
use lastcall_tests::{Cluster, Named};
use tokio::time::sleep;

use self::load::Load;
use crate::report::{Report, Target};
use crate::samples::{Samples, figure, float};

const NODES: usize = 12;
const NODES_IF_SHORT: usize = 3;
/// From the first Job to the first drain, by when Jobs are at every step of their way.
const LEAD: Duration = Duration::from_secs(6);
const DRAIN_TO_TERMINATION: Duration = Duration::from_secs(4);

#[derive(Args)]
pub struct Drains {
    /// Only these loads.
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// Replaces three nodes, on a cluster with the tests' timings, and judges no time.
    #[arg(long)]
    short: bool,
    /// Measures the `lastcall`, `kubectl-lastcall` and `chart/` in this directory.
    #[arg(long, value_parser = |text: &str| std::fs::canonicalize(text))]
    build: Option<PathBuf>,
}

struct Replacement {
    seconds: f64,
    drains: Samples,
    figures: Figures,
    observer: Observer,
}

impl Drains {
    pub async fn run(&self) -> Report {
        let mut builder = Cluster::builder().controller_manager().kubelets();
        builder = if self.short {
            builder.values(serde_json::json!({"leaseDuration": "20s"}))
        } else {
            builder.production_timings()
        };
        if let Some(build) = &self.build {
            builder = builder.binaries(build).chart(build.join("chart"));
        }
        let clusters = tokio::join!(builder.clone().unguarded().start(), builder.start());

        let nodes = if self.short { NODES_IF_SHORT } else { NODES };
        let mut report = Report::default();
        report.begin_column(nodes);
        for &load in Load::value_variants()
            .iter()
            .filter(|it| self.load.is_empty() || self.load.contains(it))
        {
            eprintln!("replacing {nodes} nodes under the load {load}");
            // It comes last, and the others run with default values.
            let lets_jobs_finish = load == Load::LetFinish;
            if lets_jobs_finish {
                clusters
                    .1
                    .upgrade(serde_json::json!({"letFinish": {"enabled": true, "jobs": true}}))
                    .await;
                clusters.1.wait_until_old_replicas_left().await;
                clusters.1.wait_until_protecting().await;
            }
            let (unguarded, guarded) =
                (clusters.0.another_tenant().await, clusters.1.another_tenant().await);
            // Side by side, so that both share the machine's ups and downs.
            let (without, with) = tokio::join!(
                Box::pin(replace(&unguarded, nodes, load)),
                Box::pin(replace(&guarded, nodes, load))
            );
            let audit = guarded
                .audit_against(|| with.observer.figures().counts_with_seconds(lets_jobs_finish))
                .await;
            judge_pods(load, &without.figures, &with.figures, &audit, &mut report);
            let drains = format!("{}, {}", without.drains.with_range(), with.drains.with_range());
            report.note(&format!("{load}: ms for a drain, unguarded and guarded"), drains);
            if !self.short && !lets_jobs_finish {
                judge_times(load, &without, &with, &mut report);
            }
        }
        if report.misses() > 0 {
            eprintln!("lastcall's logs are in {}", clusters.1.logs().display());
            // Dropping the cluster would delete them. Its processes end with this one.
            std::mem::forget(clusters);
        }
        report
    }
}

async fn replace(cluster: &Cluster, nodes: usize, load: Load) -> Replacement {
    let mut pool = Vec::new();
    for _ in 0..nodes {
        pool.push(cluster.add_node().await);
    }
    let observer = Observer::start(cluster).await;
    let mut drains = Samples::default();
    let replacing = async {
        sleep(LEAD).await;
        let began = Instant::now();
        for node in &pool {
            cluster.add_node().await;
            let drain = ["drain", node.name(), "--ignore-daemonsets"];
            let drained = drains.time(cluster.kubectl(&drain)).await;
            // Such as a warning of lastcall's, or an eviction that has to be tried again.
            drained
                .stderr
                .lines()
                .filter(|it| !it.contains("to finish"))
                .for_each(|it| eprintln!("{it}"));
            drained.success();
            sleep(DRAIN_TO_TERMINATION).await;
            cluster.delete_node(node).await;
        }
        let seconds = began.elapsed().as_secs_f64();
        // A binding that is still on its way to the last node is a loss too.
        sleep(Duration::from_secs(3)).await;
        (seconds, observer.figures())
    };
    let (seconds, figures) = tokio::select! {
        () = load.run(cluster, &observer) => unreachable!("Jobs keep coming"),
        replaced = replacing => replaced,
    };
    Replacement { seconds, drains, figures, observer }
}

fn judge_pods(load: Load, without: &Figures, with: &Figures, audit: &[Total], report: &mut Report) {
    let label = |text: &str| format!("{load}: {text}");
    let both = |of: fn(&Figures) -> u32| format!("{}, {}", of(without), of(with));
    report.note(&label("Jobs, unguarded and guarded"), both(|figures| figures.jobs));
    report.note(&label("Jobs evicted, likewise"), both(|figures| figures.jobs_evicted));
    let minutes = format!("{}, {}", figure(without.node_minutes), figure(with.node_minutes));
    report.note(&label("node-minutes, likewise"), minutes);
    // This load always loses pods, so a count of none would show that the count is broken.
    if load == Load::Tolerating {
        let lost = without.pods_lost().into();
        report.judge(&label("pods lost, unguarded"), lost, Target::AtLeast(1.0));
    } else {
        report.note(&label("pods lost, unguarded"), without.pods_lost().to_string());
    }
    report.judge(&label("pods lost, guarded"), with.pods_lost().into(), Target::AtMost(0.0));
    if !with.lost.is_empty() {
        eprintln!("lost with lastcall: {}", with.lost.join(", "));
    }
    report.note(&label("audit"), audit.iter().map(Total::to_string).collect::<Vec<_>>().join(", "));
    let wrong = float(audit.iter().filter(|total| !total.is_right()).count());
    report.judge(&label("audit's totals that are wrong or unknown"), wrong, Target::AtMost(0.0));
}

fn judge_times(load: Load, without: &Replacement, with: &Replacement, report: &mut Report) {
    let label = |text: &str| format!("{load}: {text}");
    let seconds = format!("{}, {}", figure(without.seconds), figure(with.seconds));
    report.note(&label("s for the pool, unguarded and guarded"), seconds);
    let ratio = with.seconds / without.seconds;
    report.judge(&label("guarded ÷ unguarded"), ratio, Target::AtMost(1.05));
    let [without, with] = [without, with].map(|run| run.figures.longest_wait_beside_room);
    report.note(&label("longest wait beside room, s, unguarded"), figure(without));
    report.judge(&label("longest wait beside room, s, guarded"), with, Target::AtMost(3.0));
}

//! The measurements that are repeated while one cluster grows.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use lastcall_tests::repository;

use crate::contenders::Contenders;
use crate::population::Population;
use crate::report::Report;
use crate::{
    Part, WITH_OWN_CLUSTER, binds, burst, direct, losses, plot, production, scan, steering,
    verdicts,
};

pub struct Plan {
    pub sizes: Vec<usize>,
    pub pods: usize,
    /// Of each contender, in each round.
    pub binds: usize,
    pub memory_run: Duration,
}

impl Plan {
    /// An empty `only` leaves nothing out.
    pub async fn run(&self, only: &[Part]) -> Report {
        let began = Instant::now();
        let progress = |step: &str| eprintln!("{:>5.0}s  {step}", began.elapsed().as_secs_f64());

        progress("starting the local cluster");
        let cluster = production().audit_log().cold().start().await;
        let contenders = Contenders::install(&cluster).await;
        progress(&format!("creating {} pods", self.pods));
        let mut population = Population::with_pods(&cluster, self.pods).await;

        let mut report = Report::default();
        for &size in &self.sizes {
            progress(&format!("growing to {size} nodes"));
            population.grow_to(size).await;
            let _heartbeats = population.heartbeats();
            cluster.wait_until_protecting().await;
            report.begin_column(size);
            for &part in Part::value_variants() {
                let planned = match part {
                    Part::Memory => Some(&size) == self.sizes.last() && !self.memory_run.is_zero(),
                    Part::Losses => only.contains(&part),
                    _ => self.binds > 0 && !WITH_OWN_CLUSTER.contains(&part),
                };
                if !planned || !(only.is_empty() || only.contains(&part)) {
                    continue;
                }
                progress(&format!("measuring: {part:?}"));
                let report = &mut report;
                match part {
                    Part::Binds => {
                        contenders.wait_until_called(&population).await;
                        binds::measure(&mut population, self.binds, report).await;
                    }
                    Part::Verdicts => verdicts::measure(&population, report).await,
                    Part::Burst => burst::measure(&mut population, report).await,
                    Part::StartUp => direct::start_up(&population, report).await,
                    Part::Reviews => direct::throughput(&population, &contenders, report).await,
                    Part::Steering => steering::measure(&cluster, self.binds, report).await,
                    Part::Scan => scan::measure(&cluster, report).await,
                    Part::Losses => losses::measure(&cluster, report).await,
                    Part::Memory => direct::memory(&population, self.memory_run, report).await,
                    _ => unreachable!("{part:?} has a cluster of its own"),
                }
            }
        }
        progress("done");

        if self.sizes.len() > 1 && !report.latencies.is_empty() {
            let path = repository().join("target/bind-latency.svg");
            std::fs::create_dir_all(repository().join("target")).expect("create target/");
            std::fs::write(&path, plot::latency_against_size(&report.latencies))
                .expect("write the chart");
            println!("Latency against cluster size is drawn in {}", path.display());
        }
        println!("\n{} pods, Kubernetes 1.{}", self.pods, cluster.minor_version());
        report
    }
}

//! Measures lastcall beside its alternatives on the local cluster. See docs/dev/benchmarks.md.

mod binds;
mod burst;
mod contenders;
mod cordons;
mod direct;
mod drains;
mod full_record;
mod hand_overs;
mod held_jobs;
mod karpenter_burst;
mod losses;
mod plot;
mod population;
mod replacement;
mod report;
mod samples;
mod scan;
mod sizes;
mod standalone;
mod steering;
mod verdicts;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, ValueEnum};
use lastcall_tests::{Cluster, ClusterBuilder, Usage};

use crate::drains::Drains;
use crate::report::Report;
use crate::sizes::Plan;

#[derive(Parser)]
enum Form {
    /// 100 and 1,000 nodes, with 4,000 pods.
    Quick(Narrowing),
    /// 100, 1,000 and 5,000 nodes, with 20,000 pods, and the parts that have a cluster of their own.
    Full(Narrowing),
    /// Only memory, for ten minutes, at 5,000 nodes.
    Soak(Narrowing),
    /// 5,000 nodes with 150,000 pods.
    Large(Narrowing),
    /// Only the replacement of a pool of 30 nodes, which the full form also measures.
    Pool,
    /// Replaces 12 nodes with `kubectl drain` while Jobs arrive, without lastcall and with it.
    Drains(Drains),
}

#[derive(Args)]
struct Narrowing {
    /// Other cluster sizes than the form's, in rising order.
    #[arg(long, value_delimiter = ',')]
    nodes: Vec<usize>,
    /// Leaves out the other measurements.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Binds,
    Verdicts,
    Burst,
    StartUp,
    Reviews,
    Steering,
    Memory,
    Scan,
    /// Only if it is asked for, since it leaves 15,000 pods behind.
    Losses,
    /// This and the next ones have a cluster of their own, whatever the form.
    Pool,
    KarpenterBurst,
    CordonTime,
    CordonMemory,
    HeldJobs,
    HandOvers,
    HandOverBurst,
    FullRecord,
}

const WITH_OWN_CLUSTER: [Part; 8] = [
    Part::Pool,
    Part::KarpenterBurst,
    Part::CordonTime,
    Part::CordonMemory,
    Part::HeldJobs,
    Part::HandOvers,
    Part::HandOverBurst,
    Part::FullRecord,
];
/// Each measurement is repeated this often, with the contenders taking turns.
const ROUNDS: usize = 5;
/// A fifth of the nodes are kept empty for verdicts, and there must be one.
const SMALLEST: usize = 5;

#[tokio::main]
async fn main() -> ExitCode {
    let plan = |sizes: &[usize], pods, binds, memory_seconds| Plan {
        sizes: sizes.into(),
        pods,
        binds,
        memory_run: Duration::from_secs(memory_seconds),
    };
    let (mut plan, usual, Narrowing { nodes, only }): (_, &[Part], _) = match Form::parse() {
        Form::Pool => return conclude(print(&on_own_cluster(Part::Pool).await)),
        Form::Drains(drains) => return conclude(print(&Box::pin(drains.run()).await)),
        Form::Quick(narrowing) => (plan(&[100, 1000], 4000, 50, 0), &[], narrowing),
        Form::Full(narrowing) => {
            (plan(&[100, 1000, 5000], 20_000, 280, 110), &WITH_OWN_CLUSTER, narrowing)
        }
        Form::Soak(narrowing) => (plan(&[5000], 0, 0, 600), &[], narrowing),
        Form::Large(narrowing) => (plan(&[5000], 150_000, 280, 140), &[], narrowing),
    };
    if !nodes.is_empty() {
        plan.sizes = nodes;
    }
    if plan.sizes[0] < SMALLEST || !plan.sizes.is_sorted_by(|a, b| a < b) {
        eprintln!("--nodes takes rising sizes of at least {SMALLEST}");
        return ExitCode::from(2);
    }

    let mut misses = 0;
    let chosen = if only.is_empty() { usual } else { &only };
    for part in WITH_OWN_CLUSTER.into_iter().filter(|part| chosen.contains(part)) {
        misses += print(&on_own_cluster(part).await);
    }
    if only.is_empty() || only.iter().any(|part| !WITH_OWN_CLUSTER.contains(part)) {
        misses += print(&Box::pin(plan.run(&only)).await);
    }
    conclude(misses)
}

async fn on_own_cluster(part: Part) -> Report {
    eprintln!("measuring: {part:?}");
    let mut report = Report::default();
    match part {
        Part::Pool => Box::pin(replacement::measure(&mut report)).await,
        Part::KarpenterBurst => Box::pin(karpenter_burst::measure(&mut report)).await,
        Part::CordonTime => Box::pin(cordons::added_time(&mut report)).await,
        Part::CordonMemory => Box::pin(cordons::memory(&mut report)).await,
        Part::FullRecord => Box::pin(full_record::measure(&mut report)).await,
        Part::HeldJobs => Box::pin(held_jobs::measure(&mut report)).await,
        Part::HandOvers => {
            Box::pin(hand_overs::measure(hand_overs::OF_ONE_NODE, &mut report)).await;
        }
        Part::HandOverBurst => Box::pin(hand_overs::measure(hand_overs::PODS, &mut report)).await,
        _ => unreachable!("{part:?} is measured at each size"),
    }
    report
}

/// Gives the number of targets that were missed.
fn print(report: &Report) -> usize {
    println!("\n{report}");
    report.misses()
}

fn conclude(misses: usize) -> ExitCode {
    if misses == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn production() -> ClusterBuilder {
    Cluster::builder().production_timings()
}

/// In MiB, of the replica that has used most.
fn peak_memory(cluster: &Cluster) -> f64 {
    let replicas = cluster.replicas();
    assert!(replicas.iter().all(|replica| replica.starts() == 1), "a replica has stopped");
    replicas.iter().map(|replica| Usage::of(replica.pid()).peak_mib).fold(0.0, f64::max)
}

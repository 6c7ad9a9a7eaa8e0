//! Measures lastcall beside its alternatives on the local cluster. See docs/performance.md.

mod binds;
mod burst;
mod contenders;
mod direct;
mod karpenter_burst;
mod losses;
mod plot;
mod population;
mod replacement;
mod report;
mod samples;
mod scan;
mod standalone;
mod steering;
mod verdicts;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use lastcall_tests::{Cluster, repository};

use crate::contenders::Contenders;
use crate::population::Population;
use crate::report::Report;

#[derive(Parser)]
struct Arguments {
    form: Form,
    /// Other cluster sizes than the form's, in rising order.
    #[arg(long, value_delimiter = ',')]
    nodes: Vec<usize>,
    /// Leaves out the other measurements, as for profiling one.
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
    KarpenterBurst,
    Memory,
    Scan,
    /// Only if it is asked for, since it leaves 15,000 pods behind.
    Losses,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Form {
    /// 100 and 1,000 nodes, with 4,000 pods.
    Quick,
    /// 100, 1,000 and 5,000 nodes, with 20,000 pods.
    Full,
    /// Only memory, for ten minutes, at 5,000 nodes.
    Soak,
    /// 5,000 nodes with 150,000 pods.
    Large,
    /// Only the replacement of a pool of 30 nodes, which the full form also measures.
    Pool,
}

struct Plan {
    sizes: &'static [usize],
    pods: usize,
    /// Of each contender, in each round.
    binds: usize,
    memory_run: Duration,
}

/// Each measurement is repeated this often, with the contenders taking turns.
const ROUNDS: usize = 5;
/// A fifth of the nodes are kept empty for verdicts, and there must be one.
const SMALLEST: usize = 5;

#[tokio::main]
async fn main() -> ExitCode {
    let Arguments { form, nodes, only } = Arguments::parse();
    let seconds = Duration::from_secs;
    let plan = match form {
        Form::Pool => return replacement::run().await,
        Form::Quick => Plan { sizes: &[100, 1000], pods: 4000, binds: 50, memory_run: seconds(0) },
        Form::Full => {
            Plan { sizes: &[100, 1000, 5000], pods: 20_000, binds: 280, memory_run: seconds(110) }
        }
        Form::Soak => Plan { sizes: &[5000], pods: 0, binds: 0, memory_run: seconds(600) },
        Form::Large => Plan { sizes: &[5000], pods: 150_000, binds: 280, memory_run: seconds(140) },
    };
    let sizes = if nodes.is_empty() { plan.sizes } else { &nodes };
    if sizes[0] < SMALLEST || !sizes.is_sorted_by(|a, b| a < b) {
        eprintln!("--nodes takes rising sizes of at least {SMALLEST}");
        return ExitCode::from(2);
    }
    let began = Instant::now();
    let progress = |step: &str| eprintln!("{:>5.0}s  {step}", began.elapsed().as_secs_f64());

    let with_pool = form == Form::Full && only.is_empty();
    let pool = if with_pool { replacement::run().await } else { ExitCode::SUCCESS };
    progress("starting the local cluster");
    let cluster = Cluster::builder().production_timings().audit_log().cold().start().await;
    let contenders = Contenders::install(&cluster).await;
    progress(&format!("creating {} pods", plan.pods));
    let mut population = Population::with_pods(&cluster, plan.pods).await;

    let mut report = Report::default();
    for &size in sizes {
        progress(&format!("growing to {size} nodes"));
        population.grow_to(size).await;
        let _heartbeats = population.heartbeats();
        cluster.wait_until_protecting().await;
        report.begin_column(size);
        for &part in Part::value_variants() {
            let planned = match part {
                Part::Memory => Some(&size) == sizes.last() && !plan.memory_run.is_zero(),
                Part::Losses => only.contains(&part),
                _ => plan.binds > 0,
            };
            if !planned || !(only.is_empty() || only.contains(&part)) {
                continue;
            }
            progress(&format!("measuring: {part:?}"));
            match part {
                Part::Binds => {
                    contenders.wait_until_called(&population).await;
                    binds::measure(&mut population, plan.binds, &mut report).await;
                }
                Part::Verdicts => verdicts::measure(&population, &mut report).await,
                Part::Burst => burst::measure(&mut population, &mut report).await,
                Part::StartUp => direct::start_up(&population, &mut report).await,
                Part::Reviews => direct::throughput(&population, &contenders, &mut report).await,
                Part::Steering => steering::measure(&cluster, plan.binds, &mut report).await,
                Part::KarpenterBurst => karpenter_burst::measure(&cluster, &mut report).await,
                Part::Scan => scan::measure(&cluster, &mut report).await,
                Part::Losses => losses::measure(&cluster, &mut report).await,
                Part::Memory => direct::memory(&population, plan.memory_run, &mut report).await,
            }
        }
    }
    progress("done");

    println!("\n{} pods, Kubernetes 1.{}\n\n{report}", plan.pods, cluster.minor_version());
    if sizes.len() > 1 && !report.latencies.is_empty() {
        let path = repository().join("target/bind-latency.svg");
        std::fs::create_dir_all(repository().join("target")).expect("create target/");
        std::fs::write(&path, plot::latency_against_size(&report.latencies))
            .expect("write the chart");
        println!("Latency against cluster size is drawn in {}", path.display());
    }
    if report.misses() == 0 { pool } else { ExitCode::FAILURE }
}

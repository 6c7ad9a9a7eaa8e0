//! The chaos run: clears and drains nodes in every way while pods aim at them and faults strike,
//! and then checks the API server's own history. docs/dev/chaos.md describes it.

mod api;
mod checker;
mod drains;
mod faults;
mod history;
mod hooks;
mod pods;
mod pressure;
mod removers;
mod report;
mod run;
mod services;
mod storm;
mod throttle;
mod world;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::world::World;

/// Injects faults into a local cluster, and checks every verdict against its history.
#[derive(Parser)]
struct Args {
    /// Fixes the run's choices, but not the timing of the processes that it starts
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long faults go on. A run that still lacks something goes on for as long again, or 6 minutes
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    #[arg(long, default_value = "strict")]
    mode: Mode,
    /// The most nodes that are being removed at once. A slow machine gets fewer
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=200))]
    nodes: u16,
    /// Fail with fewer verdicts than this
    #[arg(long, default_value_t = 0)]
    verdicts: usize,
    /// Fail with fewer faults than this
    #[arg(long, default_value_t = 0)]
    faults: usize,
    /// The directory with lastcall and kubectl-lastcall [default: this program's]
    #[arg(long, value_parser = |text: &str| std::fs::canonicalize(text))]
    binaries: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Mode {
    Strict,
    Default,
}

#[tokio::main]
async fn main() {
    let args = Args::parse();
    println!(
        "Seed {}, {:?} mode, {:?}. Starting the cluster.",
        args.seed, args.mode, args.duration
    );
    let world = World::start(&args).await;
    let report = tokio::select! {
        report = run::run(&world, &args) => report,
        gap = world.history.record() => Err(gap),
    };

    // Before 1.28 the chart cannot narrow the Node webhook, so it never fails closed.
    let taint_gate_fails_open = args.mode == Mode::Default || world.cluster.minor_version() < 28;
    let failures = match report {
        Ok(report) => report.conclude(&args, taint_gate_fails_open),
        Err(error) => vec![format!("{error:#}")],
    };
    if failures.is_empty() {
        return println!("\nPassed.");
    }
    for failure in failures {
        println!("\nFailed: {failure}");
    }
    let logs = world.cluster.logs();
    world.history.save(&logs.join("history.jsonl")).expect("save the history");
    println!("The history and the logs are in {}", logs.display());
    // Dropping the cluster would delete them. Its processes end with this one all the same.
    std::process::exit(1);
}

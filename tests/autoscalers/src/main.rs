//! Measures what lastcall saves and costs under stock autoscalers. See docs/dev/benchmarks.md.

mod arguments;
mod autoscaler;
mod cell;
mod isolation;
mod load;
mod outcome;
mod plot;
mod report;
mod run;
mod targets;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::{StreamExt, stream};
use lastcall_tests::{Tool, binary, chart};

use crate::arguments::Arguments;
use crate::outcome::Outcome;
use crate::run::Run;

/// Starting a cluster takes seconds of CPU.
const BETWEEN_STARTS: Duration = Duration::from_secs(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let succeeded = match &arguments.run_one {
        Some(run) => isolation::as_child(run).await.map(|()| true),
        None => benchmark(&arguments).await,
    };
    match succeeded {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::from(2)
        }
    }
}

/// Whether every run finished and every target was met.
async fn benchmark(arguments: &Arguments) -> Result<bool> {
    let failures = if arguments.report { 0 } else { run_all(arguments).await? };
    let outcomes = Outcome::read_all(&arguments.results)?;
    let judgements = targets::judge(&outcomes);
    let tables =
        [report::figures(&outcomes), report::outages(&outcomes), report::targets(&judgements)];
    let report =
        tables.into_iter().filter(|table| table.lines().count() > 2).collect::<Vec<_>>().join("\n");
    std::fs::write(arguments.results.join("report.md"), &report)?;
    for (scenario, outcomes) in outcome::by_scenario(&outcomes) {
        let chart = plot::nodes_against_time(scenario, &outcomes);
        std::fs::write(arguments.results.join(format!("{}.svg", scenario.file_stem())), chart)?;
    }
    println!("\n{report}\nThis report and its charts are in {}", arguments.results.display());
    if failures > 0 {
        println!("{failures} runs failed, and are not in the report.");
    }
    Ok(failures == 0 && judgements.iter().all(|judgement| judgement.met != Some(false)))
}

/// Gives the number of runs that failed.
async fn run_all(arguments: &Arguments) -> Result<usize> {
    let snapshot = tempfile::tempdir()?;
    let mut runs = arguments.runs(arguments.build.as_deref().unwrap_or(snapshot.path()))?;
    runs.retain(|run| !(arguments.resume && run.file("json").exists()));
    autoscaler::check_programs(runs.iter().map(|run| run.cell.scenario.autoscaler))?;
    // A run cannot reach the network, so it could not install these.
    for tool in [
        Tool::Etcd,
        Tool::KubeApiserver,
        Tool::KubeControllerManager,
        Tool::KubeScheduler,
        Tool::Kubectl,
        Tool::Helm,
    ] {
        tool.find()?;
    }
    if arguments.build.is_none() {
        copy_build(snapshot.path())?;
    }
    std::fs::create_dir_all(&arguments.results)?;

    let (program, began) = (&std::env::current_exe()?, Instant::now());
    let say = |run: &Run, text: &str| {
        eprintln!("{:>5.0}s  {}: {text}", began.elapsed().as_secs_f64(), run.name());
    };
    eprintln!("{} runs, {} at a time", runs.len(), arguments.parallel);
    let staggered = stream::iter(runs.iter().enumerate()).then(|(index, run)| async move {
        if index > 0 {
            tokio::time::sleep(BETWEEN_STARTS).await;
        }
        run
    });
    let results = staggered.map(|run| async {
        say(run, "starting");
        let result = isolation::run_in_child(program, run).await;
        say(run, &result.as_ref().map_or_else(|error| format!("{error:#}"), |()| "done".into()));
        result
    });
    let results: Vec<_> = results.buffer_unordered(arguments.parallel.get()).collect().await;
    Ok(results.iter().filter(|result| result.is_err()).count())
}

/// The runs take hours, and must all measure the same build.
fn copy_build(directory: &Path) -> Result<()> {
    for program in ["lastcall", "kubectl-lastcall"] {
        std::fs::copy(binary(program), directory.join(program))?;
    }
    let copied = Command::new("cp").arg("-R").arg(chart()).arg(directory.join("chart")).status();
    ensure!(copied.context("run cp")?.success(), "cannot copy the chart");
    Ok(())
}

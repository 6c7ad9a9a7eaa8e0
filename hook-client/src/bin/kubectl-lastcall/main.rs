//! `kubectl lastcall`: clears and removes nodes, and shows what lastcall did and whether it works.

mod args;
mod cluster;
mod commands;
mod history;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command, Format};
use crate::cluster::Cluster;
use crate::commands::{audit, clear, completion, doctor, release, remove, scan, version, why};
use crate::terminal::exit::{Exit, Usage};
use crate::terminal::output;

fn main() -> ExitCode {
    if let Some(code) = remove::watchdog::serve() {
        return code;
    }
    if completion::answer_kubectl() {
        return ExitCode::SUCCESS;
    }
    let args = Args::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(run(args));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    result
        .unwrap_or_else(|error| {
            output::note(format!("error: {}", cluster::explain(&error)));
            Exit::of_error(&error)
        })
        .into()
}

async fn run(Args { command, connection, output }: Args) -> anyhow::Result<Exit> {
    if output == Format::Csv && !matches!(command, Command::Audit(_)) {
        return Err(Usage("only audit writes csv; use -o json or -o yaml".into()).into());
    }
    if output == Format::Values && !matches!(command, Command::Scan(_)) {
        return Err(Usage("only scan writes values; use -o json or -o yaml".into()).into());
    }
    let connect = Cluster::connect(&connection);
    match command {
        Command::Clear(args) => clear::run(&connect.await?, args, output).await,
        Command::Release(args) => release::run(&connect.await?, &args.clearance, output).await,
        Command::Remove(args) => Box::pin(remove::run(&connection, &args, output)).await,
        Command::Scan(args) => Box::pin(scan::run(&connect.await?, &args, output)).await,
        Command::Why(args) => {
            let subject = args.subject().map_err(Usage)?;
            why::run(&connect.await?, subject, &args, output).await
        }
        Command::Version { client } => version::run((!client).then_some(&connection), output).await,
        Command::Audit(args) => audit::run(&connect.await?, args, output).await,
        Command::Doctor(args) => Box::pin(doctor::run(&connect.await?, args, output)).await,
        Command::Completion { shell } => {
            completion::print_script(shell);
            Ok(Exit::Success)
        }
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) }
}

//! `remove`: tries nodes in turn until enough are gone.

mod attempt;
mod command;
mod list;
mod selection;

use std::fs::File;
use std::io::{Read, stdin};
use std::path::Path;

use anyhow::{Context, Result, bail};
use kube::api::ListParams;
use serde_json::json;

use self::attempt::{Remover, Report};
use self::command::Command;
use self::list::Listed;
use self::selection::{Candidate, Fate, Selection};
use crate::args::{self, Connection, Format};
use crate::cluster::{Cluster, code, explain, labelled};
use crate::exit::{Exit, Usage};
use crate::interrupt::Interrupt;
use crate::nodes;
use crate::output::{self, counted, note, say};

pub async fn run(connection: &Connection, args: args::Remove, format: Format) -> Result<Exit> {
    let command = Command::new(args.command, format)?;
    let mut listed: Vec<_> =
        args.nodes.into_iter().map(|target| Listed { target, line: None }).collect();
    if let Some(path) = &args.filename {
        listed.extend(read_list(path)?);
    }
    let cluster = &Cluster::connect(connection).await?;
    let candidates = match &args.selector {
        Some(selector) => selected(cluster, selector).await?,
        None => {
            selection::candidates(&listed, &nodes::list(cluster, ListParams::default()).await?)?
        }
    };
    let mut selection = Selection::new(candidates, args.count)?;
    let rule = cluster.settings().await.workload;
    let interrupt = Interrupt::catch()?;
    let remover = Remover { cluster, connection, terms: &args.terms, rule, command, interrupt };

    let mut reports = Vec::new();
    while let Some(candidate) = selection.next() {
        let report = if args.dry_run {
            remover.rehearse(&candidate).await
        } else {
            remover.remove(&candidate).await
        };
        selection.record(report.result);
        if !args.dry_run {
            let (node, done, wanted) = (&report.node, selection.removed(), selection.wanted());
            note(match report.result {
                Fate::Removed => format!("{node}: removed ({done} of {wanted})"),
                Fate::Failed => format!("{node}: error: {}", report.message),
                _ => format!("{node}: skipped: {}", report.message),
            });
        }
        reports.push(report);
    }
    reports.extend(selection.untried().map(|candidate| Report::new(candidate, Fate::NotTried, "")));

    match format {
        Format::Text => print(&selection, &reports, args.dry_run),
        Format::Json => output::json(&json!({
            "dryRun": args.dry_run,
            "wanted": selection.wanted(),
            "removed": selection.removed(),
            "nodes": reports,
        })),
    }
    reports.iter().for_each(print_undo);
    Ok(selection.exit())
}

fn read_list(path: &Path) -> Result<Vec<Listed>> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
    let unreadable = |error| Usage(format!("could not read {name}: {error}"));
    let source: Box<dyn Read> =
        if is_stdin { Box::new(stdin()) } else { Box::new(File::open(path).map_err(unreadable)?) };
    let mut bytes = Vec::new();
    source.take(list::MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    list::parse(&bytes).context(name)
}

async fn selected(cluster: &Cluster, selector: &str) -> Result<Vec<Candidate>> {
    let mut nodes = match nodes::list(cluster, labelled(selector)).await {
        Err(error) if code(&error) == Some(400) => {
            bail!(Usage(format!("--selector: {}", explain(&error))))
        }
        listed => listed?,
    };
    if nodes.is_empty() {
        bail!(Usage(format!("no node matches the selector {selector}; nothing was changed")));
    }
    nodes.sort_by_key(|node| node.metadata.creation_timestamp);
    Ok(nodes.into_iter().map(Candidate::Found).collect())
}

fn print(selection: &Selection<Candidate>, reports: &[Report], dry_run: bool) {
    let tried = reports.iter().filter(|report| report.result != Fate::NotTried);
    let row = |r: &Report| [r.node.clone(), format!("{:?}", r.result), r.message.clone()];
    output::table(["NODE", "RESULT", "DETAIL"], tried.map(row));

    let (removed, wanted) = (selection.removed(), selection.wanted());
    let verb = if dry_run { "Dry run: would remove" } else { "Removed" };
    let mut parts = vec![format!("{verb} {removed} of {}", counted(wanted, "node"))];
    if removed < wanted {
        parts.push(format!("{} short", wanted - removed));
    }
    match selection.untried().count() {
        0 => {}
        untried => parts.push(format!("{} not tried", counted(untried, "candidate"))),
    }
    say(format!("{}.", parts.join("; ")));
}

fn print_undo(report: &Report) {
    if !report.undo.is_empty() {
        note(format!("{} is left out of service. If its machine is staying, run:", report.node));
        report.undo.iter().for_each(|command| note(format!("  {command}")));
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) }
}

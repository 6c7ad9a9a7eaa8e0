//! `remove`: works through nodes until enough are gone.

mod attempt;
mod candidates;
mod command;
mod drain;
mod hold;
mod list;
mod marks;
mod pace;
mod plan;
mod rehearsal;
mod report;
mod supervise;
mod turn;
pub mod watchdog;

use std::cell::RefCell;
use std::future::pending;
use std::pin::pin;

use anyhow::{Result, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use kube::api::ListParams;
use lastcall_rules::Config;
use lastcall_rules::text::plain;
use tokio::sync::watch;

use self::attempt::Remover;
use self::candidates::Candidate;
use self::command::Command;
use self::drain::{Allowed, Drainer};
use self::hold::Holder;
use self::pace::Pacer;
use self::plan::{Goal, NodeResult, Pace, Plan};
use self::report::Report;
use self::turn::Turn;
use crate::args::{self, Connection, Format};
use crate::cluster::claim::{self, Claimant, Standing, standing};
use crate::cluster::clearances::MAX_REQUESTER_BYTES;
use crate::cluster::leases::Replicas;
use crate::cluster::nodes;
use crate::cluster::{Cluster, explain};
use crate::terminal::exit::Exit;
use crate::terminal::interrupt::Interrupt;
use crate::terminal::output::note;

pub async fn run(connection: &Connection, args: &args::Remove, format: Format) -> Result<Exit> {
    let shares_terminal = args.drain.drain || args.parallel.is_some() || args.min_ready.is_some();
    let command = args.command.split_first();
    let command =
        command.map(|(program, rest)| Command::new(program, rest, format, shares_terminal));
    let command = command.transpose()?.filter(|_| !args.dry_run);
    let rows = args.filename.as_deref().map(candidates::read_list).transpose()?.unwrap_or_default();
    let cluster = &Cluster::connect(connection).await?;
    let (mut candidates, cutoff) = if let Some(selector) = &args.selector {
        candidates::selected(cluster, selector, args.created_before).await?
    } else {
        let all = nodes::list(cluster, ListParams::default()).await?;
        (candidates::found(&args.nodes, &rows, &all)?, None)
    };
    // Nodes that a dead run has left closed go first.
    candidates.sort_by_key(|candidate| !candidate.is_in_hand());
    let plan = &watch::Sender::new(plan_for(args, candidates.len())?);
    let settings = settings(cluster, args).await?;
    let now = cluster.server_time().await?;
    let began = cutoff.unwrap_or(now);

    let claimant = Claimant {
        run: marks::run_name(args.selector.as_deref(), began),
        requester: plain(&args.terms.requester, MAX_REQUESTER_BYTES),
        config: settings.clone(),
        drains: args.drain.drain,
        retries: args.retry,
    };
    let drainer = Drainer {
        cluster,
        config: &settings,
        allowed: Allowed {
            unmanaged: args.drain.force,
            empty_dirs: args.drain.delete_emptydir_data,
        },
        grace: args.drain.grace_period.and_then(|seconds| seconds.try_into().ok()),
        timeout: args.drain.drain_timeout,
        hopeless: RefCell::default(),
        deployments: tokio::sync::OnceCell::new(),
    };
    let holder =
        Holder { cluster, claimant, began: now, skew: now.duration_since(Timestamp::now()) };
    let interrupt = Interrupt::catch()?;
    let remover = Remover { args, connection, holder, drainer, command, interrupt };
    let pace = async {
        if let Some((selector, min_ready)) = args.selector.as_deref().zip(args.min_ready) {
            let (config, candidates) = (&settings, &candidates[..]);
            Pacer { cluster, selector, min_ready, config, candidates }.keep(plan).await;
        }
        pending::<()>().await;
    };
    let (reports, is_tidy) = marking(&remover, &candidates, plan, pace).await;

    let plan = plan.borrow();
    report::print(&plan, &reports, args.dry_run, format);
    let is_untried = |report: &Report| report.result == NodeResult::NotTried;
    if plan.exit() != Exit::Success && !args.dry_run && reports.iter().any(is_untried) {
        let count = args.count.map(|_| format!(" --count={}", plan.wanted() - plan.removed()));
        let before = args.selector.as_ref().map(|_| format!(" --created-before={began:.0}"));
        let flags: String = count.into_iter().chain(before).collect();
        note(format!(
            "To carry on, run this again{}{flags}",
            if flags.is_empty() { "." } else { " with" }
        ));
    }
    Ok(if is_tidy { plan.exit() } else { Exit::Error })
}

fn plan_for(args: &args::Remove, candidates: usize) -> Result<Plan> {
    let all = if args.selector.is_some() { Goal::Pool } else { Goal::List };
    let parallel = args.parallel.map_or(1, |parallel| parallel.of(candidates));
    let pace = args.min_ready.filter(|_| !args.dry_run);
    let pace = pace.map(|min_ready| Pace { min_ready, patience: args.min_ready_timeout });
    Ok(Plan::new(candidates, args.count.map_or(all, Goal::Count), parallel, pace)?)
}

/// The server's settings. Without a server, a drain would move pods and remove nothing.
async fn settings(cluster: &Cluster, args: &args::Remove) -> Result<Config> {
    let leases = Replicas::read(cluster, None).await.map(Replicas::warn);
    if args.drain.drain
        && !args.dry_run
        && leases.as_ref().is_ok_and(|it| it.serving().next().is_none())
    {
        bail!("lastcall is not running, so nothing was drained; see `kubectl lastcall doctor`");
    }
    Ok(leases.map_or_else(|_| Config::of_default_values(), |it| it.config()))
}

/// Does the work with the candidates marked, if it drains. `false` means that marks are left.
async fn marking(
    remover: &Remover<'_>,
    candidates: &[Candidate],
    plan: &watch::Sender<Plan>,
    pace: impl Future<Output = ()>,
) -> (Vec<Report>, bool) {
    let Remover { args, holder: Holder { cluster, claimant, .. }, connection, .. } = remover;
    let marks = args.drain.drain && !args.dry_run;
    let marked: Vec<_> = candidates.iter().filter_map(Candidate::node).filter(|_| marks).collect();
    let put_on = remover.interrupt.or(marks::put_on(cluster, &marked, &claimant.run)).await;
    if let Err(error) = put_on.unwrap_or_else(|interrupted| Err(interrupted.into())) {
        note(format!("error: could not mark the candidates: {}", explain(&error)));
        plan.send_modify(Plan::stop);
    }
    let reports = work(remover, candidates, plan, pace).await;
    let taken_off = marks::take_off(cluster, &marked, &claimant.run).await;
    if let Err(error) = &taken_off {
        note(format!("error: could not unmark the candidates: {}", explain(error)));
        note("The scheduler avoids marked nodes. To take the marks off, run:");
        let untaint = format!("taint nodes --all {}-", claim::CANDIDATE_TAINT);
        note(format!("  {}", report::kubectl(connection, &untaint)));
    }
    (reports, taken_off.is_ok())
}

/// Starts each node when the plan allows, and gives a report for every candidate.
async fn work(
    remover: &Remover<'_>,
    candidates: &[Candidate],
    plan: &watch::Sender<Plan>,
    pace: impl Future<Output = ()>,
) -> Vec<Report> {
    let mut reports: Vec<_> = candidates.iter().map(|_| None).collect();
    let (mut attempts, mut changes, mut pace) =
        (FuturesUnordered::new(), plan.subscribe(), pin!(pace));
    while !changes.borrow_and_update().is_over() {
        plan.send_if_modified(|shared| {
            let before = attempts.len();
            attempts.extend(std::iter::from_fn(|| shared.start()).map(|node| async move {
                (node, remover.attempt(&candidates[node], &Turn { plan, node }).await)
            }));
            attempts.len() > before
        });
        let is_waiting_to_start = attempts.is_empty();
        tokio::select! {
            Some((node, report)) = attempts.next() => {
                plan.send_modify(|plan| plan.finish(node, report.result));
                if !remover.args.dry_run {
                    tell(&report, &plan.borrow());
                }
                reports[node] = Some(report);
            }
            () = remover.interrupt.arrived(), if is_waiting_to_start => {
                note("error: interrupted");
                plan.send_modify(Plan::stop);
            }
            _ = changes.changed() => {}
            () = &mut pace => {}
        }
    }
    let reports = reports.into_iter().zip(candidates);
    reports
        .map(|(report, candidate)| report.unwrap_or_else(|| untried(remover, candidate)))
        .collect()
}

fn tell(Report { node, result, message, .. }: &Report, plan: &Plan) {
    note(match result {
        NodeResult::Removed => format!("{node}: removed ({} of {})", plan.removed(), plan.wanted()),
        NodeResult::Failed => format!("{node}: error: {message}"),
        _ => format!("{node}: skipped: {message}"),
    });
}

/// Even a node that this run never reached is named, if an earlier one has left it closed.
fn untried(remover: &Remover<'_>, candidate: &Candidate) -> Report {
    let mut report = Report::new(candidate, NodeResult::NotTried, "");
    if let Some(node) = candidate.node()
        && let Standing::Abandoned | Standing::Unfinished = standing(node, remover.holder.began)
    {
        report.message = "an earlier run has left it closed".into();
        let cordoned = claim::Claim::on(node).is_none_or(|claim| claim.cordoned);
        report.leave_closed(remover.connection, cordoned);
    }
    report
}

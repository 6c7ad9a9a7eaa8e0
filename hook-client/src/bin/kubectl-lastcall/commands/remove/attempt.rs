//! Removing one node: claim, drain, clear, run the command, and undo what is safe to undo.

use std::time::Duration;

use anyhow::Result;
use lastcall_api::seconds;
use lastcall_client::{Outcome, Verdict};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::candidates::Candidate;
use super::command::Command;
use super::drain::{Busy, Drain, Drainer};
use super::hold::{Ending, GONE, Hold, Holder};
use super::plan::{NodeResult, Plan};
use super::rehearsal::rehearse;
use super::report::{Report, busy_with};
use super::supervise::{STOP_GRACE, permission_lost, supervise};
use super::turn::Turn;
use crate::args::{self, Connection, Terms};
use crate::cluster::claim::{Claim, GivenBack, Stage};
use crate::cluster::clearances::{self, Answer, FIRST_PAUSE, LONGEST_PAUSE};
use crate::cluster::explain;
use crate::cluster::nodes::Node;
use crate::terminal::interrupt::{Interrupt, Interrupted};
use crate::terminal::output::note;

/// How long `--drain` waits for jobs unless `--wait` says otherwise.
const DEFAULT_JOB_WAIT: Duration = Duration::from_secs(3600);

pub struct Remover<'a> {
    pub args: &'a args::Remove,
    pub connection: &'a Connection,
    pub holder: Holder<'a>,
    pub drainer: Drainer<'a>,
    /// A dry run has none.
    pub command: Option<Command>,
    pub interrupt: Interrupt,
}

/// What an attempt has done so far.
#[derive(Default)]
struct Changes {
    hold: Hold,
    evicted: Vec<String>,
    outcome: Option<Outcome>,
    command_started: bool,
}

impl Remover<'_> {
    pub async fn attempt(&self, candidate: &Candidate, turn: &Turn<'_>) -> Report {
        let node = match candidate {
            Candidate::Found(node) => node,
            Candidate::Missing { why, .. } => return Report::new(candidate, NodeResult::Gone, why),
        };
        let mut report = Report::new(candidate, NodeResult::Failed, "");
        let Some(command) = &self.command else {
            let rehearsal = rehearse(self.args, &self.holder, &self.drainer, node, &mut report);
            let rehearsed = self.interrupt.or(Box::pin(rehearsal)).await;
            return match rehearsed.unwrap_or_else(|interrupted| Err(interrupted.into())) {
                Ok(()) => report,
                Err(error) => Report::new(candidate, NodeResult::Failed, explain(&error)),
            };
        };

        let mut changes = Changes::default();
        (report.result, report.message) = self.try_remove(node, command, turn, &mut changes).await;
        match report.result {
            // At once, so that no other node's command starts while this one is put back.
            NodeResult::Failed => turn.plan.send_modify(Plan::stop),
            NodeResult::Unknown if !changes.evicted.is_empty() => {
                note("no more nodes are drained, since lastcall gave no verdict for a drained one");
                turn.plan.send_modify(Plan::wind_down);
            }
            NodeResult::Unfinished => {
                let cordoned = Claim::on(node).is_none_or(|claim| claim.cordoned);
                report.leave_closed(self.connection, cordoned);
            }
            _ => {}
        }
        if report.result == NodeResult::Removed {
            if let Err(error) = self.holder.renew(node, Some(Stage::Removed)).await {
                let why = explain(&error);
                note(format!("{}: later runs will take it for unfinished: {why}", report.node));
            }
        } else if changes.hold.claimed {
            self.undo(node, &changes, &mut report).await;
        }
        Report { clearance: changes.outcome, evicted: changes.evicted, ..report }
    }

    async fn try_remove(
        &self,
        node: &Node,
        command: &Command,
        turn: &Turn<'_>,
        changes: &mut Changes,
    ) -> Ending {
        let (loss, mut news) = watch::channel(None);
        let claim_gone = async move { drop(news.wait_for(Option::is_some).await) };
        let stop = &self.interrupt.or_when(turn.run_stopped()).or_when(claim_gone);
        let work = async {
            let node = &match self.holder.take(node, &mut changes.hold, turn, stop).await? {
                Ok(current) => current,
                Err(skipped) => return Ok(skipped),
            };
            tokio::select! {
                ending = self.clear_and_run(node, command, turn, changes, stop) => ending,
                never = self.holder.keep(node, |ending| drop(loss.send_replace(Some(ending)))) => never,
            }
        };
        match Box::pin(work).await {
            Ok(ending) => ending,
            Err(error) if error.is::<Interrupted>() && self.interrupt.check().await.is_ok() => {
                let stopped = (NodeResult::NotTried, "given up, as the run stopped".into());
                loss.borrow().clone().unwrap_or(stopped)
            }
            Err(error) => (NodeResult::Failed, explain(&error)),
        }
    }

    /// `stop` ends this only until the command starts.
    async fn clear_and_run(
        &self,
        node: &Node,
        command: &Command,
        turn: &Turn<'_>,
        changes: &mut Changes,
        stop: &Interrupt,
    ) -> Result<Ending> {
        let (name, terms) = (&node.metadata.name, &self.args.terms);
        let wait = terms.wait.unwrap_or(DEFAULT_JOB_WAIT);
        let mut drain = stop.or(self.drainer.begin(node, turn, wait)).await?;
        let answer = if self.args.drain.drain {
            self.drain_and_ask(node, &mut drain, stop).await
        } else {
            self.wait_and_ask(node, &mut drain, stop).await
        };
        changes.evicted = drain.into_evicted();
        let Answer { outcome, expires } = match answer? {
            Ok(answer) => answer,
            Err(why) => return Ok((NodeResult::Busy, why)),
        };
        let outcome = changes.outcome.insert(outcome);
        let clearance = match (outcome.verdict, &outcome.name) {
            (Verdict::Safe, Some(clearance)) => clearance,
            (Verdict::Abort, _) if !outcome.pods.is_empty() => {
                let count = outcome.pod_count.try_into().unwrap_or_default();
                return Ok((NodeResult::Busy, busy_with(&outcome.pods, count)));
            }
            (Verdict::Abort, _) => return Ok((NodeResult::Busy, outcome.message.clone())),
            (Verdict::Gone, _) => return Ok((NodeResult::Gone, GONE.into())),
            _ => return Ok((NodeResult::Unknown, outcome.message.clone())),
        };

        if let Some(ending) = self.holder.renew(node, Some(Stage::Started)).await? {
            return Ok(ending);
        }
        // The command must be dead, not just told to stop, by the time that the TTL is up.
        let grace = STOP_GRACE.min(seconds(terms.ttl) / 4);
        if Instant::now() + grace >= expires {
            return Ok((
                NodeResult::Unknown,
                "the verdict took nearly all of --ttl; raise it".into(),
            ));
        }
        stop.check().await?;
        note(format!("{name}: Safe; running {}", command.name()));
        let running = command.start(node, grace)?;
        changes.command_started = true;
        let lost = permission_lost(self.holder.cluster, node, clearance, expires - grace);
        supervise(command.name(), running, lost, grace, &self.interrupt).await?;
        Ok((NodeResult::Removed, format!("{} succeeded", command.name())))
    }

    async fn drain_and_ask(
        &self,
        node: &Node,
        drain: &mut Drain<'_>,
        stop: &Interrupt,
    ) -> Result<Result<Answer, Busy>> {
        let name = &node.metadata.name;
        if let Some(why) = stop.or(Box::pin(self.drainer.check(node))).await?? {
            return Ok(Err(why));
        }
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(why) = stop.or(drain.empty()).await?? {
                return Ok(Err(why));
            }
            let answer = self.ask(node, None, stop).await?;
            if !answer.is_busy() || drain.is_overdue() {
                return Ok(Ok(answer));
            }
            note(format!("{name}: still draining: {}", answer.outcome.message));
            stop.or(sleep(pause)).await?;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// With neither `--drain` nor `--parallel`, nodes go strictly one after another.
    async fn wait_and_ask(
        &self,
        node: &Node,
        drain: &mut Drain<'_>,
        stop: &Interrupt,
    ) -> Result<Result<Answer, Busy>> {
        let (began, wait) = (Instant::now(), self.args.terms.wait);
        if wait.is_some()
            && self.args.parallel.is_some()
            && let Some(why) = stop.or(drain.let_jobs_finish()).await??
        {
            return Ok(Err(why));
        }
        self.ask(node, wait.map(|wait| wait.saturating_sub(began.elapsed())), stop).await.map(Ok)
    }

    async fn ask(&self, node: &Node, wait: Option<Duration>, stop: &Interrupt) -> Result<Answer> {
        let (name, uid) = (&node.metadata.name, Some(node.metadata.uid.clone()));
        let (cluster, rule, began) =
            (self.holder.cluster, self.drainer.config.workload, Instant::now());
        let ask = || async {
            let wait = wait.map(|wait| wait.saturating_sub(began.elapsed()));
            let terms = Terms { wait, ..self.args.terms.clone() };
            clearances::ask(cluster, name, uid.clone(), &terms, Some(rule), stop).await
        };
        cluster.through_outage(ask).await
    }

    /// Once the command has started the machine may be going, so then this only says what to do.
    async fn undo(&self, node: &Node, changes: &Changes, report: &mut Report) {
        let Changes { hold, outcome, command_started, .. } = changes;
        let safe = outcome.as_ref().filter(|outcome| outcome.verdict == Verdict::Safe);
        let mut is_closed = *command_started;
        if let Some(clearance) = safe.and_then(|safe| safe.name.as_ref()).filter(|_| !is_closed) {
            let cluster = self.holder.cluster;
            let release = || async { Ok(cluster.lastcall.release(clearance).await?) };
            is_closed = cluster.through_outage(release).await.is_err();
        }
        match self.holder.give_back(node, *command_started).await {
            Ok(GivenBack::Uncordoned) => note(format!("{}: uncordoned", report.node)),
            Ok(GivenBack::AsFound) => {}
            Ok(GivenBack::StillClosed) => is_closed = true,
            Err(error) => {
                is_closed = true;
                report.result = NodeResult::Failed;
                report.message = format!("{}; {}", report.message, explain(&error));
            }
        }
        if is_closed {
            report.leave_closed(self.connection, hold.cordoned);
        }
    }
}

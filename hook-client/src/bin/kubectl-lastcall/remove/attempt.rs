//! Removing one node: cordon, clear, run the command, and undo what is safe to undo.

use std::time::Duration;

use anyhow::{Result, bail};
use lastcall_api::seconds;
use lastcall_client::{Outcome, Verdict};
use lastcall_rules::WorkloadRule;
use serde::Serialize;
use tokio::time::{Instant, sleep, sleep_until};

use super::command::{Command, Running};
use super::selection::{Candidate, Fate};
use crate::args::{Connection, Terms};
use crate::clear::{self, Answer};
use crate::cluster::{Cluster, code, explain};
use crate::interrupt::Interrupt;
use crate::nodes::{self, Node};
use crate::output::{counted, note, shell_word, some_of};
use crate::workload;

/// A kubelet's status update can come between reading a node and cordoning it.
const CORDON_TRIES: usize = 8;
/// From SIGTERM to SIGKILL.
const STOP_GRACE: Duration = Duration::from_secs(2);
const GONE_NODE_POLL: Duration = Duration::from_secs(1);
const GONE: &str = "it was deleted or replaced after this run began";

/// One row of the final table.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub node: String,
    pub result: Fate,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clearance: Option<Outcome>,
    /// Commands that put the node back as it was, where this run has not.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub undo: Vec<String>,
}

impl Report {
    pub fn new(candidate: &Candidate, result: Fate, message: impl Into<String>) -> Self {
        let node = match candidate {
            Candidate::Found(node) => node.metadata.name.clone(),
            Candidate::Missing { given, .. } => given.clone(),
        };
        Self { node, result, message: message.into(), clearance: None, undo: Vec::new() }
    }
}

pub struct Remover<'a> {
    pub cluster: &'a Cluster,
    pub connection: &'a Connection,
    pub terms: &'a Terms,
    pub rule: WorkloadRule,
    pub command: Command,
    pub interrupt: Interrupt,
}

/// What an attempt has done so far.
#[derive(Default)]
struct Changes {
    cordoned: bool,
    outcome: Option<Outcome>,
    command_started: bool,
}

impl Remover<'_> {
    /// What [`Self::remove`] would do if no pod came or went.
    pub async fn rehearse(&self, candidate: &Candidate) -> Report {
        let node = match candidate {
            Candidate::Found(node) => node,
            Candidate::Missing { why, .. } => return Report::new(candidate, Fate::Gone, why),
        };
        let pods =
            self.interrupt.or(workload::on_node(self.cluster, &node.metadata.name, self.rule));
        match pods.await.unwrap_or_else(|interrupted| Err(interrupted.into())) {
            Ok(pods) if pods.is_empty() => Report::new(candidate, Fate::WouldRemove, "no workload"),
            Ok(pods) => Report::new(candidate, Fate::Busy, busy_with(&pods, pods.len())),
            Err(error) => Report::new(candidate, Fate::Failed, explain(&error)),
        }
    }

    pub async fn remove(&self, candidate: &Candidate) -> Report {
        let node = match candidate {
            Candidate::Found(node) => node,
            Candidate::Missing { why, .. } => return Report::new(candidate, Fate::Gone, why),
        };
        let mut changes = Changes::default();
        let (fate, message) = self
            .try_remove(node, &mut changes)
            .await
            .unwrap_or_else(|error| (Fate::Failed, explain(&error)));
        let mut report = Report::new(candidate, fate, message);
        if fate != Fate::Removed {
            self.undo(node, &changes, &mut report).await;
        }
        report.clearance = changes.outcome;
        report
    }

    async fn try_remove(&self, node: &Node, changes: &mut Changes) -> Result<(Fate, String)> {
        let name = &node.metadata.name;
        if !self.cordon(node, &mut changes.cordoned).await? {
            return Ok((Fate::Gone, GONE.into()));
        }
        let uid = Some(node.metadata.uid.clone());
        let Answer { outcome, expires } =
            clear::ask(self.cluster, name, uid, self.terms, Some(self.rule), &self.interrupt)
                .await?;
        let outcome = changes.outcome.insert(outcome);
        let clearance = match (outcome.verdict, &outcome.name) {
            (Verdict::Safe, Some(clearance)) => clearance,
            (Verdict::Abort, _) if !outcome.pods.is_empty() => {
                let count = outcome.pod_count.try_into().unwrap_or_default();
                return Ok((Fate::Busy, busy_with(&outcome.pods, count)));
            }
            (Verdict::Abort, _) => return Ok((Fate::Busy, outcome.message.clone())),
            (Verdict::Gone, _) => return Ok((Fate::Gone, GONE.into())),
            _ => return Ok((Fate::Unknown, outcome.message.clone())),
        };

        // The command must be dead, not just told to stop, by the time that the TTL is up.
        let grace = STOP_GRACE.min(seconds(self.terms.ttl) / 4);
        if Instant::now() + grace >= expires {
            return Ok((Fate::Unknown, "the verdict took nearly all of --ttl; raise it".into()));
        }
        self.interrupt.check().await?;
        note(format!("{name}: Safe; running {}", self.command.name()));
        let running = self.command.start(node)?;
        changes.command_started = true;
        self.supervise(running, self.permission_lost(node, clearance, expires - grace), grace)
            .await?;
        Ok((Fate::Removed, format!("{} succeeded", self.command.name())))
    }

    /// `false` means that the node is gone. Sets `ours` if this run may have cordoned it.
    async fn cordon(&self, node: &Node, ours: &mut bool) -> Result<bool> {
        let name = &node.metadata.name;
        for _ in 0..CORDON_TRIES {
            let now = self.interrupt.or(nodes::get(self.cluster, name)).await??;
            let Some(now) = now.filter(|now| now.metadata.uid == node.metadata.uid) else {
                return Ok(false);
            };
            if now.spec.unschedulable {
                return Ok(true);
            }
            let cordoned = nodes::cordon(self.cluster, &now).await;
            // A write that was not refused may have been stored, even if its answer was lost.
            *ours =
                cordoned.as_ref().map_or_else(|e| !matches!(code(e), Some(400..500)), |&done| done);
            if cordoned? {
                note(format!("{name}: cordoned"));
                return Ok(true);
            }
        }
        bail!("could not cordon {name}: it kept changing")
    }

    async fn supervise(
        &self,
        mut running: Running,
        permission_lost: impl Future<Output = String>,
        grace: Duration,
    ) -> Result<()> {
        let name = self.command.name();
        let why = tokio::select! {
            biased;
            status = running.finished() => match status? {
                status if status.success() => return Ok(()),
                status => format!("{name} failed ({status})"),
            },
            () = self.interrupt.arrived() => format!("interrupted, so {name} was stopped"),
            why = permission_lost => format!("{why}, so {name} was stopped"),
        };
        running.stop(grace).await;
        bail!(why)
    }

    /// Returns, with the cause, once a pod could land on the node again.
    async fn permission_lost(&self, node: &Node, clearance: &str, expires: Instant) -> String {
        let why = tokio::select! {
            () = sleep_until(expires) => return "the clearance's --ttl ran out".into(),
            ended = self.cluster.lastcall.ended(clearance) => match ended {
                Ok(()) => "the clearance ended",
                Err(error) => return explain(&error.into()),
            },
        };
        // A clearance also ends when its node is deleted, which is often the command's own doing.
        // The command may then finish, as long as the name stays free.
        let read =
            || tokio::time::timeout(STOP_GRACE, nodes::get(self.cluster, &node.metadata.name));
        if !matches!(read().await, Ok(Ok(None))) {
            return why.into();
        }
        note(format!("{}: its Node is deleted; letting the command finish", node.metadata.name));
        while !matches!(read().await, Ok(Ok(Some(_)))) {
            sleep(GONE_NODE_POLL).await;
        }
        "the node registered again".into()
    }

    /// Once the command has started the machine may be going, so then this only says what to do.
    async fn undo(&self, node: &Node, changes: &Changes, report: &mut Report) {
        let name = &node.metadata.name;
        let safe = changes.outcome.as_ref().filter(|outcome| outcome.verdict == Verdict::Safe);
        if let Some(clearance) = safe.and_then(|outcome| outcome.name.as_ref())
            && (changes.command_started || self.cluster.lastcall.release(clearance).await.is_err())
        {
            report.undo.push(self.kubectl(&format!("lastcall release {clearance}")));
        }
        if !changes.cordoned {
            return;
        }
        if !changes.command_started {
            let Err(error) = nodes::uncordon(self.cluster, node).await else {
                return note(format!("{name}: uncordoned"));
            };
            report.result = Fate::Failed;
            report.message = format!("{}; {}", report.message, explain(&error));
        }
        report.undo.push(self.kubectl(&format!("uncordon {name}")));
    }

    /// A command line that reaches the same cluster as this run.
    fn kubectl(&self, arguments: &str) -> String {
        let Connection { kubeconfig, context } = self.connection;
        let kubeconfig = kubeconfig.as_ref().map(|path| path.to_string_lossy().into_owned());
        let flags = [("--kubeconfig", &kubeconfig), ("--context", context)]
            .into_iter()
            .filter_map(|(flag, value)| Some(format!(" {flag} {}", shell_word(value.as_ref()?))));
        format!("kubectl {arguments}{}", flags.collect::<String>())
    }
}

fn busy_with(pods: &[impl std::fmt::Display], count: usize) -> String {
    format!("{}: {}", counted(count, "pod"), some_of(pods, count))
}

//! Emptying a closed node: its marked jobs finish, and then the rest is evicted.

mod budgets;
mod evict;
mod survey;

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::ListParams;
use tokio::time::{Instant, sleep, timeout_at};

use self::budgets::Obstacle;
use self::evict::{Eviction, evict};
pub use self::survey::{Policy, Survey};
use super::turn::Turn;
use crate::cluster::Cluster;
use crate::cluster::pods::{self, NodePod, Watch};
use crate::cluster::workload::LOOK_AGAIN;
use crate::terminal::output::{counted, some_of};
use crate::terminal::progress::Progress;

/// Some operators move a leader, or drop a budget, when they see the cordon.
const BUDGET_GRACE: Duration = Duration::from_secs(5);
const EVICTIONS_AT_ONCE: usize = 8;
/// Between two tries of a refused eviction.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Where taints deny nothing, a tolerating pod comes back as often as it is evicted.
const MAX_LATE_EVICTIONS: usize = 10;

/// What all of a run's drains share.
pub struct Drainer<'a> {
    pub cluster: &'a Cluster,
    pub policy: Policy,
    pub grace: Option<u32>,
    pub timeout: Duration,
    /// Budgets that have had their grace.
    pub hopeless: RefCell<HashSet<String>>,
}

/// Why a node stays.
pub type Busy = String;

impl<'a> Drainer<'a> {
    /// What a drain would find now.
    pub async fn look(&self, node: &str) -> Result<(Survey, Option<Obstacle>)> {
        let survey =
            self.policy.survey(&pods::on_node(self.cluster, node).await?, Timestamp::now());
        if survey.to_evict.is_empty() {
            return Ok((survey, None));
        }
        let budgets = self.cluster.list::<PodDisruptionBudget, _>(None, ListParams::default());
        let budgets = budgets.await.context(
            "could not list disruption budgets; --drain needs the role lastcall-drainer",
        )?;
        let obstacle = budgets::obstacle(&budgets, &survey.to_evict);
        Ok((survey, obstacle))
    }

    /// Finds what would stop the drain half way, before anything is evicted.
    pub async fn check(&self, node: &str) -> Result<Option<Busy>> {
        let (deadline, mut progress) = (Instant::now() + BUDGET_GRACE, Progress::default());
        loop {
            let (Survey { refusal, .. }, obstacle) = self.look(node).await?;
            let (None, Some(Obstacle { budgets, message })) = (&refusal, obstacle) else {
                return Ok(refusal);
            };
            if Instant::now() >= deadline || self.hopeless.borrow().contains(&budgets) {
                self.hopeless.borrow_mut().insert(budgets);
                return Ok(Some(message));
            }
            progress.show(format!("{node}: disruption budget {budgets} allows no eviction"));
            sleep(LOOK_AGAIN).await;
        }
    }

    /// `wait` is how long the node's marked jobs get.
    pub fn begin(&'a self, node: &'a str, turn: &'a Turn<'a>, wait: Duration) -> Drain<'a> {
        Drain {
            drainer: self,
            node,
            turn,
            watch: Watch::new(self.cluster, node),
            jobs_deadline: Instant::now() + wait,
            deadline: None,
            asked: HashSet::new(),
            evicted: Vec::new(),
            most_evictions: None,
        }
    }
}

pub struct Drain<'a> {
    drainer: &'a Drainer<'a>,
    node: &'a str,
    turn: &'a Turn<'a>,
    watch: Watch,
    jobs_deadline: Instant,
    /// For the evictions, from when the jobs are done.
    deadline: Option<Instant>,
    /// The UIDs of pods that need no further eviction.
    asked: HashSet<String>,
    evicted: Vec<String>,
    most_evictions: Option<usize>,
}

impl Drain<'_> {
    /// Waits for the marked jobs, out of the other nodes' way. The other pods serve meanwhile,
    /// since a job may need them.
    pub async fn let_jobs_finish(&mut self) -> Result<Option<Busy>> {
        let (node, mut progress) = (self.node, Progress::default());
        loop {
            let Survey { jobs, .. } = self.survey().await?;
            if jobs.is_empty() {
                break;
            }
            let jobs = format!("{}: {}", counted(jobs.len(), "job"), some_of(&jobs, jobs.len()));
            if Instant::now() >= self.jobs_deadline {
                return Ok(Some(format!("--wait ran out before the end of {jobs}")));
            }
            self.turn.step_aside();
            self.deadline = None;
            progress.show(format!("{node}: waiting for {jobs}"));
            self.changed(self.jobs_deadline).await?;
        }
        if !self.turn.plan.borrow().has_turn(self.turn.node) {
            progress.show(format!("{node}: its jobs are done; waiting for its turn"));
            self.turn.take().await;
        }
        Ok(None)
    }

    /// Returns `None` once the node looks empty.
    pub async fn empty(&mut self) -> Result<Option<Busy>> {
        let (node, mut progress) = (self.node, Progress::default());
        let (mut pause, mut retry_at, mut refused) = (FIRST_PAUSE, Instant::now(), None);
        loop {
            let Survey { jobs, to_evict, mut terminating, refusal } = self.survey().await?;
            if !jobs.is_empty() {
                progress = Progress::default();
                match self.let_jobs_finish().await? {
                    None => continue,
                    busy => return Ok(busy),
                }
            }
            let (asked, to_evict): (Vec<_>, Vec<_>) =
                to_evict.into_iter().partition(|pod| self.asked.contains(&pod.pod.metadata.uid));
            terminating.extend(asked.iter().map(ToString::to_string));
            let deadline = *self.deadline.get_or_insert(Instant::now() + self.drainer.timeout);
            let most = *self.most_evictions.get_or_insert(to_evict.len() + MAX_LATE_EVICTIONS);
            if refusal.is_some() || (to_evict.is_empty() && terminating.is_empty()) {
                return Ok(refusal);
            }
            if self.evicted.len() + to_evict.len() > most {
                let why = "evicted pods keep coming back, as they may where lastcall only audits";
                return Ok(Some(format!("{why}: {}", some_of(&to_evict, to_evict.len()))));
            }

            let (pods, doing) = match (&refused, to_evict.is_empty()) {
                (_, true) => (terminating, "to terminate"),
                (None, _) => (to_evict.iter().map(ToString::to_string).collect(), "to be evicted"),
                (Some(why), _) => (vec![String::clone(why)], "to be evicted"),
            };
            let count = if to_evict.is_empty() { pods.len() } else { to_evict.len() };
            let state =
                format!("{} {doing}: {}", counted(count, "pod"), some_of(&pods, pods.len()));
            if Instant::now() >= deadline {
                return Ok(Some(format!("--drain-timeout ran out with {state}")));
            }
            progress.show(format!("{node}: waiting for {state}"));
            if to_evict.is_empty() {
                self.changed(deadline).await?;
            } else if Instant::now() < retry_at {
                self.changed(retry_at.min(deadline)).await?;
            } else {
                let before = self.evicted.len();
                refused = self.evict(&to_evict).await?;
                let moved = self.evicted.len() > before;
                pause = if moved { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
                retry_at = Instant::now() + pause;
            }
        }
    }

    pub fn into_evicted(self) -> Vec<String> {
        self.evicted
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Asks once for each pod, and returns one of the refusals.
    async fn evict(&mut self, pods: &[NodePod]) -> Result<Option<String>> {
        let Drainer { cluster, grace, .. } = *self.drainer;
        let calls =
            stream::iter(pods).map(|pod| async move { (pod, evict(cluster, pod, grace).await) });
        let (mut answers, mut refused) = (calls.buffered(EVICTIONS_AT_ONCE), None);
        while let Some((pod, answer)) = answers.next().await {
            match answer? {
                Eviction::Refused(why) => {
                    refused.get_or_insert(format!("{pod}: {why}"));
                    continue;
                }
                Eviction::Accepted => self.evicted.push(pod.to_string()),
                Eviction::AlreadyGone => {}
            }
            self.asked.insert(pod.pod.metadata.uid.clone());
        }
        Ok(refused)
    }

    async fn survey(&mut self) -> Result<Survey> {
        let deadline = Instant::now() + self.drainer.timeout.max(Duration::from_secs(60));
        loop {
            if let Some(pods) = self.watch.pods() {
                return Ok(self.drainer.policy.survey(pods, Timestamp::now()));
            }
            let changed = timeout_at(deadline, self.watch.changed()).await;
            changed.ok().context("could not list the node's pods in time")??;
        }
    }

    async fn changed(&mut self, deadline: Instant) -> Result<()> {
        let deadline = deadline.min(Instant::now() + LOOK_AGAIN);
        timeout_at(deadline, self.watch.changed()).await.unwrap_or(Ok(()))
    }
}

//! Emptying a closed node: its jobs finish, and then the rest is evicted.

mod evict;
mod survey;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use lastcall_rules::Config;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use self::evict::{Eviction, evict};
use self::survey::Surveyor;
pub use self::survey::{Allowed, Survey};
use super::turn::Turn;
use crate::cluster::Cluster;
use crate::cluster::namespaces::Namespaces;
use crate::cluster::nodes::Node;
use crate::cluster::pods::{self, NodePod, Watch};
use crate::cluster::services::{Budgets, Deployments, Obstacle};
use crate::cluster::workload::LOOK_AGAIN;
use crate::terminal::output::{counted, some_of};
use crate::terminal::waiting::Waiting;

const EVICTIONS_AT_ONCE: usize = 8;
/// Between two tries of a refused eviction.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A pod that a cordon lets in comes back as often as it is evicted.
const MAX_LATE_EVICTIONS: usize = 10;

/// What all of a run's drains share.
pub struct Drainer<'a> {
    pub cluster: &'a Cluster,
    pub config: &'a Config,
    pub allowed: Allowed,
    pub grace: Option<u32>,
    pub timeout: Duration,
    /// Budgets that have allowed nothing for a whole timeout.
    pub hopeless: RefCell<HashSet<String>>,
    /// Read once, and only with `replaceFirst`.
    pub deployments: OnceCell<Deployments>,
}

/// Why a node stays.
pub type Busy = String;

impl<'a> Drainer<'a> {
    async fn surveyor(&self, node: &Node) -> Surveyor {
        let mut namespaces = Namespaces::default();
        if self.config.gates.let_finish_jobs || self.config.gates.replace_first {
            namespaces = Namespaces::read(self.cluster).await;
        }
        Surveyor::new(self.config.clone(), node, namespaces, self.allowed, Timestamp::now())
    }

    /// What a drain would find now.
    pub async fn look(&self, node: &Node) -> Result<(Survey, Vec<Obstacle>)> {
        let list = || pods::on_node(self.cluster, &node.metadata.name);
        let (pods, surveyor) =
            (self.cluster.through_outage(list).await?, self.surveyor(node).await);
        let survey = surveyor.survey(&pods, Timestamp::now());
        let obstacles = self.obstacles(&surveyor, &survey.to_evict).await?;
        Ok((survey, obstacles))
    }

    /// Finds what is known to stop the drain half way, before anything is evicted.
    pub async fn check(&self, node: &Node) -> Result<Option<Busy>> {
        let (Survey { refusal, .. }, obstacles) = self.look(node).await?;
        let hopeless = self.hopeless.borrow();
        let known = obstacles.into_iter().find(|obstacle| hopeless.contains(&obstacle.budgets));
        Ok(refusal
            .or(known.map(|it| format!("{it}, and has outlasted --drain-timeout on another node"))))
    }

    /// One for each of these pods that its budgets, as they are now, do not let go.
    async fn obstacles(&self, surveyor: &Surveyor, pods: &[NodePod]) -> Result<Vec<Obstacle>> {
        if pods.is_empty() {
            return Ok(Vec::new());
        }
        let (cluster, role) = (self.cluster, "--drain needs the role lastcall-drainer");
        let budgets =
            cluster.through_outage(|| Budgets::read(cluster, None)).await.context(role)?;
        let mut obstacles = Vec::new();
        for NodePod { pod, labels, .. } in pods {
            let mut is_replaced = pod.is_being_replaced();
            if let Some(namespace) =
                surveyor.may_replace(pod).filter(|_| budgets.obstacle(pod, labels, false).is_some())
            {
                let read = || cluster.through_outage(|| Deployments::read(cluster, None));
                let deployments = self.deployments.get_or_try_init(read).await.context(role)?;
                is_replaced = deployments
                    .replace_first(&budgets, (pod, labels), namespace, Timestamp::now())
                    .is_ok();
            }
            obstacles.extend(budgets.obstacle(pod, labels, is_replaced));
        }
        Ok(obstacles)
    }

    /// `wait` is how long the node's jobs get.
    pub async fn begin(&'a self, node: &'a Node, turn: &'a Turn<'a>, wait: Duration) -> Drain<'a> {
        let (surveyor, node) = (self.surveyor(node).await, &*node.metadata.name);
        Drain {
            drainer: self,
            node,
            turn,
            surveyor,
            watch: Watch::new(self.cluster, node),
            began: Instant::now(),
            jobs_deadline: Instant::now() + wait,
            deadline: None,
            asked: HashSet::new(),
            evicted: Vec::new(),
            replaced: HashMap::new(),
            most_evictions: None,
        }
    }
}

pub struct Drain<'a> {
    drainer: &'a Drainer<'a>,
    node: &'a str,
    turn: &'a Turn<'a>,
    surveyor: Surveyor,
    watch: Watch,
    began: Instant,
    jobs_deadline: Instant,
    /// For the evictions, from when the jobs are done.
    deadline: Option<Instant>,
    /// The UIDs of pods that need no further eviction.
    asked: HashSet<String>,
    evicted: Vec<String>,
    /// Those that lastcall was replacing, and so evicts for this drain, by UID.
    replaced: HashMap<String, String>,
    most_evictions: Option<usize>,
}

impl Drain<'_> {
    /// Waits for the jobs, out of the other nodes' way. The other pods serve meanwhile,
    /// since a job may need them.
    pub async fn let_jobs_finish(&mut self) -> Result<Option<Busy>> {
        let mut waiting = Waiting::new(self.node, self.began);
        loop {
            let survey = self.survey().await?;
            if survey.jobs.is_empty() {
                break;
            }
            let jobs = survey.waits_for();
            if Instant::now() >= self.jobs_deadline {
                return Ok(Some(format!("--wait ran out before the end of {jobs}")));
            }
            self.turn.step_aside();
            self.deadline = None;
            waiting.show(format!("waiting for {jobs}"), Some(self.jobs_deadline));
            self.changed(self.jobs_deadline).await?;
        }
        while !self.turn.plan.borrow().has_turn(self.turn.node) {
            waiting.show("waiting for its turn".into(), None);
            let _ = tokio::time::timeout(LOOK_AGAIN, self.turn.take()).await;
        }
        Ok(None)
    }

    /// Returns `None` once the node looks empty.
    pub async fn empty(&mut self) -> Result<Option<Busy>> {
        let mut waiting = Waiting::new(self.node, self.began);
        let (mut pause, mut retry_at, mut refused) = (FIRST_PAUSE, Instant::now(), None);
        loop {
            let Survey { jobs, to_evict, to_evict_last, mut terminating, refusal, .. } =
                self.survey().await?;
            if !jobs.is_empty() {
                waiting = Waiting::new(self.node, self.began);
                match self.let_jobs_finish().await? {
                    None => continue,
                    busy => return Ok(busy),
                }
            }
            self.note_replacements(&to_evict);
            let (asked, to_evict): (Vec<_>, Vec<_>) =
                to_evict.into_iter().partition(|pod| self.asked.contains(&pod.pod.metadata.uid));
            terminating.extend(asked.iter().map(ToString::to_string));
            let deadline = *self.deadline.get_or_insert(Instant::now() + self.drainer.timeout);
            let most = *self
                .most_evictions
                .get_or_insert(to_evict.len() + to_evict_last.len() + MAX_LATE_EVICTIONS);
            if to_evict.is_empty() && terminating.is_empty() {
                // A pod that came later, such as a provisioner's, may end by itself.
                let Some(why) = refusal.as_ref().filter(|_| Instant::now() < deadline) else {
                    return Ok(refusal);
                };
                waiting.show(format!("waiting, as {why}"), Some(deadline));
                self.changed(deadline).await?;
                continue;
            }
            if self.evicted.len() + to_evict.len() > most {
                let why =
                    "evicted pods keep coming back, since they tolerate the cordon and are let in";
                return Ok(Some(format!("{why}: {}", some_of(&to_evict, to_evict.len()))));
            }

            let state = state(&to_evict, &terminating, refused.as_deref());
            if Instant::now() >= deadline {
                let obstacles = self.drainer.obstacles(&self.surveyor, &to_evict).await?;
                let why =
                    obstacles.first().map_or(format!(" with {state}"), |it| format!(": {it}"));
                self.drainer
                    .hopeless
                    .borrow_mut()
                    .extend(obstacles.into_iter().map(|it| it.budgets));
                return Ok(Some(format!("--drain-timeout ran out{why}")));
            }
            waiting.show(format!("waiting for {state}"), Some(deadline));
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

    fn note_replacements(&mut self, left: &[NodePod]) {
        let has_gone =
            |uid: &String, _: &mut String| left.iter().all(|it| it.pod.metadata.uid != *uid);
        let gone = self.replaced.extract_if(has_gone).filter(|(uid, _)| !self.asked.contains(uid));
        self.evicted.extend(gone.map(|(_, pod)| pod));
        let new = left.iter().filter(|it| it.pod.is_being_replaced());
        self.replaced.extend(new.map(|it| (it.pod.metadata.uid.clone(), it.to_string())));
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
                Eviction::AlreadyGone if self.replaced.contains_key(&pod.pod.metadata.uid) => {
                    self.evicted.push(pod.to_string());
                }
                Eviction::AlreadyGone => {}
            }
            self.asked.insert(pod.pod.metadata.uid.clone());
        }
        Ok(refused)
    }

    async fn survey(&mut self) -> Result<Survey> {
        let deadline = Instant::now() + Duration::from_mins(2);
        loop {
            self.watch.read_owners(self.drainer.cluster).await;
            if let Some(pods) = self.watch.pods() {
                return Ok(self.surveyor.survey(pods, Timestamp::now()));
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

fn state(to_evict: &[NodePod], terminating: &[String], refused: Option<&str>) -> String {
    let (count, doing, pods) = match (to_evict.len(), refused) {
        (0, _) => (terminating.len(), "to terminate", some_of(terminating, terminating.len())),
        (count, None) => (count, "to be evicted", some_of(to_evict, count)),
        (count, Some(why)) => (count, "to be evicted", why.to_owned()),
    };
    format!("{} {doing}: {pods}", counted(count, "pod"))
}

//! One task for each node whose pods are being evicted or waited for. It watches those pods,
//! carries the node's plan out, and records what it sees. The gates only read the plan.

mod jobs;
pub mod karpenter;
mod news;
mod pods;
mod task;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use lastcall_api::HeldJob;
use lastcall_rules::departures::tracker::Context;
use lastcall_rules::{Departure, Pod, PodId};
use tokio::sync::Notify;

pub use self::task::Task;
use crate::cluster::SharedMember;
use crate::cluster::api::Lane;
use crate::cluster::marker::Marker;
use crate::cluster::namespaces::Namespaces;
use crate::cluster::peers::Roster;
use crate::cluster::watch::Watcher;
use crate::recorder::Recorder;
use crate::replacements::Replacements;
use crate::supervisor::Supervisor;
use crate::sync::lock;

const JOBS_NAMED: usize = 20;

pub struct Departures {
    pub member: SharedMember,
    pub watcher: Watcher,
    /// For what the tasks write.
    pub lane: Lane,
    pub namespaces: Arc<Namespaces>,
    pub replacements: Arc<Replacements>,
    pub roster: Arc<Roster>,
    pub marker: Arc<Marker>,
    pub recorder: Arc<Recorder>,
    pub supervisor: Supervisor,
    /// Keeps the watches of Karpenter's objects open.
    pub needs_karpenter: Notify,
    /// By the node's name.
    pub tasks: Mutex<HashMap<String, Arc<Task>>>,
}

impl Departures {
    /// The task of a node that is going, which then runs for at least a little longer.
    pub fn follow(self: &Arc<Self>, node: &str) -> Arc<Task> {
        let mut tasks = lock(&self.tasks);
        let task = tasks.entry(node.to_owned()).or_insert_with(|| Task::start(self, node));
        task.keep();
        Arc::clone(task)
    }

    /// Runs `action` with everything that a plan rests on besides the pods.
    pub fn with<T>(&self, departure: &Departure, action: impl FnOnce(Context<'_>) -> T) -> T {
        let (config, namespace) = (&self.member.config, &|pod: &Pod| self.namespaces.of(pod));
        action(Context { config, departure, namespace, now: Timestamp::now() })
    }

    fn task(&self, node: &str) -> Option<Arc<Task>> {
        lock(&self.tasks).get(node).cloned()
    }

    /// Every replica follows a node on which any of them holds something, so each knows how that
    /// ends. A pod that is created and deleted unseen would hold its node's termination for a commit
    /// bound, so such a node is followed even before it is tainted.
    pub fn node_changed(self: &Arc<Self>, node: &str) {
        let config = &self.member.config;
        let is_due = self.member.with(|member, now| {
            member.nodes.departure(node, now.wall).is_some_and(|it| {
                let is_gated = it.with_enforcement(true).is_gated_at_termination(config);
                (config.gates.holds_evictions() && it.is_draining())
                    || (it.is_deleting()
                        && ((is_gated && !it.is_let_go()) || member.ledger.has_creation_on(node)))
            })
        });
        let task = if is_due { Some(self.follow(node)) } else { self.task(node) };
        task.inspect(|task| task.wake());
    }

    /// The pod, if it is on a node that is followed.
    pub fn find(&self, pod: &PodId) -> Option<Arc<Pod>> {
        self.all().iter().find_map(|task| task.tracker().find(pod))
    }

    /// The UIDs of the jobs on this node that a gate has waited for.
    pub fn held_on(&self, node: &str) -> HashSet<String> {
        let held = |task: Arc<Task>| task.tracker().held().map(str::to_owned).collect();
        self.task(node).map(held).unwrap_or_default()
    }

    /// How many jobs are waited for now, and those that may take longest.
    pub fn waiting(&self) -> (usize, Vec<HeldJob>) {
        let (mut count, mut longest) = (0, Vec::new());
        for task in self.all() {
            let jobs = task.waits();
            count += jobs.len();
            longest.extend(jobs);
            longest.sort_by(|a, b| b.until.cmp(&a.until).then_with(|| a.cmp(b)));
            longest.truncate(JOBS_NAMED);
        }
        (count, longest)
    }

    /// After the connection to the API server was lost, which a quiet watch would not show.
    pub fn list_again(&self) {
        self.all().iter().for_each(|task| task.list_again());
    }

    fn all(&self) -> Vec<Arc<Task>> {
        lock(&self.tasks).values().cloned().collect()
    }
}

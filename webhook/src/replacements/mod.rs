//! Starts a pod's replacement before the pod is evicted. A hand-over is stored on its pod and
//! outlasts its node's closing, so it is followed apart from the node's task, by every replica.

mod begin;
mod finish;
mod news;
mod watch;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use k8s_openapi::api::{apps::v1 as apps, core::v1};
use kube::api::ListParams;
use lastcall_rules::departures::replacement::is_left_over;
use lastcall_rules::departures::succession::{Census, Requests};
use lastcall_rules::pods::deployment::Deployment;
use lastcall_rules::{Node, Pod, PodId};
use moka::sync::Cache;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use self::begin::{Ruling, UNCHECKED_FOR};
use self::news::Ending;
pub use self::watch::follow;
use crate::cluster::SharedMember;
use crate::cluster::api::{ApiError, Lane, resource};
use crate::cluster::namespaces::Namespaces;
use crate::cluster::nodes::NodeReader;
use crate::cluster::peers::Roster;
use crate::cluster::watch::PAGE_SIZE;
use crate::recorder::Recorder;
use crate::supervisor::Supervisor;
use crate::sync::lock;

/// No replica begins a hand-over while it follows half as many.
const MOST_FOLLOWED: usize = 10_000;
/// For one list. Any further pod that has just become Ready counts a few seconds later.
const MOST_NODE_READS: usize = 16;

/// A Deployment's namespace and name.
type Key = (String, String);

pub struct Replacements {
    pub member: SharedMember,
    /// For what a review waits for.
    pub beginning: Lane,
    pub finishing: Lane,
    pub namespaces: Arc<Namespaces>,
    pub roster: Arc<Roster>,
    pub recorder: Arc<Recorder>,
    pub supervisor: Supervisor,
    pub memory: Memory,
}

pub struct Memory {
    groups: Mutex<HashMap<Key, Group>>,
    /// The UIDs of the pods whose Deployments are being read.
    checking: Mutex<HashSet<String>>,
    /// When a pod's eviction first could not be checked, by `namespace/name`.
    unchecked: Cache<String, Instant>,
    /// Keeps the watch of Deployments open.
    needs_deployments: Notify,
}

/// One Deployment's pods that are being replaced.
#[derive(Default)]
struct Group {
    pods: Vec<Followed>,
    changed: Arc<Notify>,
}

#[derive(Clone)]
struct Followed {
    pod: Arc<Pod>,
    /// When this replica learned of it.
    since: Timestamp,
    requests: Requests,
    requester: Option<String>,
    /// What this replica has last asked the API server for, and when, unless that was refused.
    attempt: Option<(Ending, Timestamp)>,
}

impl Default for Memory {
    fn default() -> Self {
        let unchecked =
            Cache::builder().max_capacity(MOST_FOLLOWED as u64).time_to_idle(5 * UNCHECKED_FOR);
        let (groups, checking, needs_deployments) = Default::default();
        Self { groups, checking, unchecked: unchecked.build(), needs_deployments }
    }
}

impl Replacements {
    /// The pod, if it is being replaced.
    pub fn find(&self, id: &PodId) -> Option<Arc<Pod>> {
        let is_it =
            |it: &Pod| (&*it.metadata.name, &*it.metadata.namespace) == (&id.name, &id.namespace);
        self.change(is_it, |it| Arc::clone(&it.pod))
    }

    /// `user` wants the pod evicted.
    pub fn asked(self: &Arc<Self>, pod: &Arc<Pod>, user: &str) {
        if self.find(&pod.id()).is_none() {
            self.observe(Arc::clone(pod));
        }
        self.change(same_as(pod), |it| {
            (it.requests.asked, it.requester) = (Some(Timestamp::now()), Some(user.to_owned()));
        });
    }

    /// How many pods are being replaced, and how many of those were left over.
    pub fn counts(&self) -> (usize, usize) {
        let (groups, now) = (lock(&self.memory.groups), Timestamp::now());
        let pods = || groups.values().flat_map(|group| &group.pods);
        (
            pods().count(),
            pods().filter(|it| is_left_over(&self.member.config, &it.pod, now)).count(),
        )
    }

    /// Otherwise it lacks the rights, and only counts what it sees.
    fn acts(&self) -> bool {
        self.member.config.replaces_first()
    }

    /// Takes in a reading of a pod that has the marks of a hand-over, or had them.
    fn observe(self: &Arc<Self>, pod: Arc<Pod>) {
        if pod.is_terminating() || !pod.has_hand_over_marks() {
            return self.settle(&pod, news::seen(&self.member.config, &pod));
        }
        let key = (pod.metadata.namespace.clone(), pod.deployment().unwrap_or_default().to_owned());
        let mut groups = lock(&self.memory.groups);
        let followed: usize = groups.values().map(|group| group.pods.len()).sum();
        if followed >= MOST_FOLLOWED && !groups.contains_key(&key) {
            return;
        }
        let group = groups.entry(key).or_insert_with_key(|key| {
            let group = Group::default();
            let task = Arc::clone(self).finish(key.clone(), Arc::clone(&group.changed));
            self.supervisor.spawn("a Deployment's hand-overs", task);
            group
        });
        match group.pods.iter_mut().find(|it| same_as(&pod)(&it.pod)) {
            Some(known) if known.pod == pod => return,
            Some(known) => known.pod = pod,
            None if followed >= MOST_FOLLOWED => return,
            None => {
                if self.acts() {
                    news::started(&self.recorder, &pod);
                }
                group.pods.push(Followed {
                    pod,
                    since: Timestamp::now(),
                    requests: Requests::default(),
                    requester: None,
                    attempt: None,
                });
            }
        }
        group.changed.notify_one();
    }

    /// The pod's hand-over is over.
    fn settle(&self, pod: &Pod, end: impl FnOnce(&Followed) -> news::End) {
        let Some(followed) = self.forget(same_as(pod)).pop() else { return };
        if self.acts() {
            news::ended(&self.recorder, &followed, end(&followed));
        }
    }

    fn forget(&self, which: impl Fn(&Pod) -> bool) -> Vec<Followed> {
        let mut groups = lock(&self.memory.groups);
        let mut forgotten = Vec::new();
        for group in groups.values_mut() {
            forgotten.extend(group.pods.extract_if(.., |it| which(&it.pod)));
        }
        forgotten
    }

    fn change<T>(
        &self,
        which: impl Fn(&Pod) -> bool,
        change: impl FnOnce(&mut Followed) -> T,
    ) -> Option<T> {
        let mut groups = lock(&self.memory.groups);
        groups.values_mut().flat_map(|group| &mut group.pods).find(|it| which(&it.pod)).map(change)
    }

    /// Counts the Deployment's pods in one consistent list, and shows each to `each`.
    async fn census(
        &self,
        lane: &Lane,
        deployment: &Deployment,
        mut each: impl FnMut(Pod),
    ) -> Result<Census, ApiError> {
        let pods = resource::<v1::Pod>(Some(&deployment.metadata.namespace));
        let params = ListParams::default().labels(&deployment.selector()).limit(PAGE_SIZE);
        let (mut census, mut new) = (Census::default(), Vec::new());
        let count = |pod: Pod| {
            let (node, now) = (&pod.spec.node_name, Timestamp::now());
            let is_staying = self
                .member
                .with(|member, _| member.nodes.get(node).is_some_and(Node::is_in_service));
            let is_new = Census::needs_its_node_read(&pod, now);
            if is_staying && is_new && new.len() < MOST_NODE_READS {
                new.push(pod.clone().slimmed());
            } else {
                census.add(deployment, &pod, is_staying && !is_new, now);
            }
            each(pod);
        };
        lane.list(&pods, params, count).await?;
        let nodes = NodeReader { lane: lane.clone(), member: self.member.clone() };
        for pod in new {
            let is_staying =
                nodes.read(&pod.spec.node_name).await?.is_some_and(|it| it.is_in_service());
            census.add(deployment, &pod, is_staying, Timestamp::now());
        }
        Ok(census)
    }
}

async fn deployment(
    lane: &Lane,
    namespace: &str,
    name: &str,
) -> Result<Option<Deployment>, ApiError> {
    lane.get(&resource::<apps::Deployment>(Some(namespace)), name).await
}

fn same_as(pod: &Pod) -> impl Fn(&Pod) -> bool {
    move |other| other.metadata.uid == pod.metadata.uid
}

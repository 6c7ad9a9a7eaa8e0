//! Watches the pods of the nodes that are being drained, so that a hold needs no API call and
//! outlasts a failed one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::api::ListParams;
use lastcall_rules::{Pod, PodId};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::SharedMember;
use super::api::{ApiError, resource};
use super::pods::{Phases, PodLister};
use super::watch::{Store, Watcher};
use crate::supervisor::Supervisor;
use crate::sync::lock;

/// Each takes a connection. The pods of any further node are listed for each review.
const MAX_NODES: usize = 512;
/// Four times what a kubelet runs.
const MAX_PODS_A_NODE: usize = 1000;
/// Every drainer tries again well within this time.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(1);

/// The unfinished ones, by `namespace/name`.
type Pods = HashMap<String, Arc<Pod>>;

/// The workload on a node. Each step down is something new for the deletion gate to do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Left {
    Nothing,
    Helpers,
    Others,
}

/// Is shown each change to a pod, with whether the pod is gone.
pub type Observer = Arc<dyn Fn(&Pod, bool) + Send + Sync>;

struct Followed {
    /// `None` until the first list.
    pods: watch::Receiver<Option<Pods>>,
    wanted: Instant,
}

pub struct NodePods {
    member: SharedMember,
    watcher: Watcher,
    lister: Arc<PodLister>,
    supervisor: Supervisor,
    observer: Observer,
    nodes: Mutex<HashMap<String, Followed>>,
}

impl NodePods {
    pub fn new(
        member: SharedMember,
        watcher: Watcher,
        lister: Arc<PodLister>,
        supervisor: Supervisor,
        observer: Observer,
    ) -> Self {
        Self { member, watcher, lister, supervisor, observer, nodes: Mutex::default() }
    }

    /// Watches the node's pods for another minute, or until it is open or has no workload.
    pub fn follow(self: &Arc<Self>, node: &str) {
        let mut nodes = lock(&self.nodes);
        if let Some(followed) = nodes.get_mut(node) {
            followed.wanted = Instant::now();
        } else if nodes.len() < MAX_NODES {
            let (sender, pods) = watch::channel(None);
            nodes.insert(node.to_owned(), Followed { pods, wanted: Instant::now() });
            let watching = Arc::clone(self).watch(node.to_owned(), sender);
            self.supervisor.spawn("the watch of a draining node's pods", watching);
        }
    }

    /// A pod that is created and deleted unseen would hold its node's termination for a commit bound.
    pub fn follow_creations(self: &Arc<Self>, node: &str) {
        let is_due = self.member.with(|member, _| {
            member.nodes.get(node).is_some_and(|it| it.deleting)
                && member.ledger.has_creation_on(node)
        });
        if is_due {
            self.follow(node);
        }
    }

    /// The pod, if it is on a node that is followed.
    pub fn find(&self, pod: &PodId) -> Option<Arc<Pod>> {
        let key = pod.to_string();
        lock(&self.nodes).values().find_map(|node| node.pods.borrow().as_ref()?.get(&key).cloned())
    }

    /// The node's unfinished pods. The caller supplies the deadline.
    pub async fn on(&self, node: &str) -> Result<Vec<Arc<Pod>>, ApiError> {
        let followed = lock(&self.nodes).get(node).map(|followed| followed.pods.clone());
        let Some(mut pods) = followed else { return self.list(node).await };
        let pods = pods.wait_for(Option::is_some).await.map_err(ApiError::broken)?;
        Ok(pods.iter().flat_map(HashMap::values).cloned().collect())
    }

    /// The same as of some time after the call.
    pub async fn list(&self, node: &str) -> Result<Vec<Arc<Pod>>, ApiError> {
        let collect = |pods: &mut Vec<Arc<Pod>>, pod: &Pod| {
            pods.extend((pods.len() < MAX_PODS_A_NODE).then(|| Arc::new(pod.clone().slimmed())));
        };
        self.lister.fold(node, Phases::Unfinished, collect).await
    }

    /// Each followed node with its pods.
    pub fn all(&self) -> Vec<(String, Vec<Arc<Pod>>)> {
        let pods = |node: &Followed| {
            node.pods.borrow().iter().flat_map(HashMap::values).cloned().collect::<Vec<_>>()
        };
        lock(&self.nodes).iter().map(|(name, node)| (name.clone(), pods(node))).collect()
    }

    fn left(&self, pods: &Pods) -> Left {
        let (rule, now) = (self.member.config.workload, Timestamp::now());
        let workload = pods.values().filter(|pod| rule.is_workload(pod, now));
        let each = workload.map(|pod| if pod.is_helper() { Left::Helpers } else { Left::Others });
        each.max().unwrap_or(Left::Nothing)
    }

    async fn watch(self: Arc<Self>, node: String, pods: watch::Sender<Option<Pods>>) {
        let (mut changes, began) = (pods.subscribe(), Instant::now());
        let is_over = async {
            let mut left = None;
            loop {
                let _ = timeout(TICK, changes.changed()).await;
                let wanted = lock(&self.nodes).get(&node).map_or(began, |it| it.wanted);
                let before =
                    std::mem::replace(&mut left, changes.borrow().as_ref().map(|it| self.left(it)));
                let is_going = self.member.with(|member, now| {
                    if before.is_some() && left < before {
                        member.nodes.wake_remover(&node, now.wall);
                    }
                    member.nodes.get(&node).is_some_and(|node| !node.looks_open())
                });
                // The watch of nodes may not have the cordon yet.
                let is_open = !is_going && wanted.elapsed() >= TICK;
                if left == Some(Left::Nothing) || is_open || wanted.elapsed() >= FORGOTTEN_AFTER {
                    break;
                }
            }
        };
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
        let all = resource::<v1::Pod>(None);
        let store = PodStore { pods, listed: None, observer: Arc::clone(&self.observer) };
        tokio::select! {
            biased;
            () = is_over => {}
            never = self.watcher.keep(&all, on_node, store) => match never {},
        }
        lock(&self.nodes).remove(&node);
    }
}

struct PodStore {
    pods: watch::Sender<Option<Pods>>,
    /// The list under way. The last whole one is used meanwhile.
    listed: Option<Pods>,
    observer: Observer,
}

impl PodStore {
    fn set(&mut self, key: String, pod: Option<Pod>) {
        let change = |pods: &mut Pods| {
            pods.remove(&key);
            if let Some(pod) = pod.filter(|_| pods.len() < MAX_PODS_A_NODE) {
                pods.insert(key, Arc::new(pod.slimmed()));
            }
        };
        match &mut self.listed {
            Some(listed) => change(listed),
            None => self.pods.send_modify(|pods| change(pods.get_or_insert_default())),
        }
    }
}

impl Store for PodStore {
    type Object = Pod;
    const WHAT: &'static str = "a draining node's pods";

    fn version(pod: &Pod) -> &str {
        &pod.metadata.resource_version
    }

    fn begin_list(&mut self) {
        self.listed = Some(Pods::new());
    }

    fn apply(&mut self, pod: Pod) {
        (self.observer)(&pod, false);
        self.set(pod.id().to_string(), Some(pod).filter(|pod| !pod.is_finished()));
    }

    fn end_list(&mut self) {
        self.pods.send_replace(self.listed.take());
    }

    fn delete(&mut self, pod: Pod) {
        (self.observer)(&pod, true);
        self.set(pod.id().to_string(), None);
    }
}

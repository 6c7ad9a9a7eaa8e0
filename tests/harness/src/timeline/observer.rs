//! Writes down every change to a test's nodes and pods.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{StreamExt, future, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use super::Figures;
use super::replay::{Change, Kind, Log, NodeState, PodState, Stage};
use crate::machine::lock;
use crate::{CLUSTER_AUTOSCALER_TAINT, Cluster, KARPENTER_TAINT, TENANT_LABEL};

/// Follows them until its last clone is dropped.
#[derive(Clone)]
pub struct Observer {
    nodes: Api<Node>,
    log: Arc<Mutex<Log>>,
    began: Instant,
    watches: Arc<AbortOnDropHandle<()>>,
}

impl Observer {
    pub async fn start(cluster: &Cluster) -> Self {
        let mut log = Log::default();
        let own = Config::default().labels(&format!("{TENANT_LABEL}={}", cluster.namespace()));
        let nodes = follow(cluster.nodes(), own, node_change, &mut log).await;
        let pods = follow(cluster.pods(), Config::default(), pod_change, &mut log).await;
        let exempt = Api::namespaced(cluster.client(), &cluster.exempt_namespace());
        let pods =
            stream::select(pods, follow(exempt, Config::default(), pod_change, &mut log).await);
        let (log, began) = (Arc::new(Mutex::new(log)), Instant::now());
        let written = log.clone();
        let watches = stream::select(nodes, pods).for_each(move |(revision, change)| {
            lock(&written).add(began.elapsed().as_secs_f64(), revision, change);
            future::ready(())
        });
        let watches = Arc::new(AbortOnDropHandle::new(tokio::spawn(watches)));
        Self { nodes: cluster.nodes(), log, began, watches }
    }

    /// Says that a machine is being terminated now. Otherwise that is when its Node goes.
    pub async fn announce_termination(&self, node: &str) {
        let list = self.nodes.list_metadata(&ListParams::default().limit(1)).await;
        let now = revision(list.expect("list nodes").metadata.resource_version);
        let change = Change::Terminated { node: node.into(), announced: true };
        lock(&self.log).add(self.began.elapsed().as_secs_f64(), now, change);
    }

    /// Takes this much off the wait of the pod of a Job, which waited for something else.
    pub fn excuse(&self, job: &str, time: Duration) {
        *lock(&self.log).excused.entry(job.into()).or_default() += time.as_secs_f64();
    }

    /// From the start until now.
    pub fn figures(&self) -> Figures {
        assert!(!self.watches.is_finished(), "a watch has had a gap, which could hide a lost pod");
        lock(&self.log).replay(self.began.elapsed().as_secs_f64())
    }
}

/// Puts the objects that exist at the log's start, and gives every later change with its revision.
async fn follow<K>(
    api: Api<K>,
    config: Config,
    change: fn(&K, bool) -> Change,
    log: &mut Log,
) -> BoxStream<'static, (u64, Change)>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let events = watcher(api, config).default_backoff();
    let mut events = events.filter_map(|event| future::ready(event.ok())).boxed();
    while let Some(event @ (Event::Init | Event::InitApply(_))) = events.next().await {
        if let Event::InitApply(object) = event {
            log.add(0.0, 0, change(&object, false));
        }
    }
    let changes = events.map(move |event| match event {
        Event::Apply(object) => (revision(object.resource_version()), change(&object, false)),
        Event::Delete(object) => (revision(object.resource_version()), change(&object, true)),
        _ => panic!("a watch has expired"),
    });
    changes.boxed()
}

/// Nodes and pods are in one etcd, so their resource versions put all changes in order.
fn revision(resource_version: Option<String>) -> u64 {
    resource_version.and_then(|version| version.parse().ok()).expect("etcd's revision")
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn node_change(node: &Node, deleted: bool) -> Change {
    if deleted {
        return Change::Terminated { node: node.name_any(), announced: false };
    }
    let spec = node.spec.clone().unwrap_or_default();
    let taints = || spec.taints.iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
    let has = |key: &str| taints().any(|taint| taint.key == key);
    let state = if node.metadata.deletion_timestamp.is_some() || has(CLUSTER_AUTOSCALER_TAINT) {
        NodeState::Draining
    } else if has(KARPENTER_TAINT) {
        NodeState::Tainted
    } else if spec.unschedulable == Some(true) {
        NodeState::Cordoned
    } else if is_ready(node) && taints().next().is_none() {
        NodeState::Open
    } else {
        NodeState::Starting
    };
    Change::Node { name: node.name_any(), state }
}

fn pod_change(pod: &Pod, deleted: bool) -> Change {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    let is_ready = conditions.any(|it| it.type_ == "Ready" && it.status == "True");
    let is_handed_over = pod.labels().contains_key("lastcall.internal/being-replaced");
    let stage = match (phase, pod.metadata.deletion_grace_period_seconds) {
        (Some("Succeeded"), _) => Stage::Succeeded,
        // The loads delete their pods with no grace, so only an eviction gives any.
        (_, Some(1..)) => Stage::Evicted,
        (Some("Failed"), _) | (_, Some(_)) => Stage::Stopped,
        _ if deleted => Stage::Stopped,
        (Some("Running"), _) if is_ready => Stage::Running,
        _ => Stage::Pending,
    };
    let kind = match pod.owner_references().first().map(|owner| owner.kind.as_str()) {
        _ if pod.namespace().is_some_and(|it| it.ends_with("-exempt")) => Kind::Exempt,
        Some("Job") => Kind::Job,
        Some("DaemonSet") => Kind::Daemon,
        Some(_) => Kind::Service,
        None => Kind::Helper,
    };
    let app = pod.labels().get("app").cloned().unwrap_or_default();
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    Change::Pod { name: pod.name_any(), state: PodState { kind, app, node, stage, is_handed_over } }
}

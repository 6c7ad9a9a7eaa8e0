//! The pods on a node, read so that no pod's oddity hides it or any other.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::runtime::watcher::Event;
use lastcall_rules::Pod;
use lastcall_rules::pods::kinds::Duty;
use serde::Deserialize;
use serde_json::Value;

use super::api::Cluster;
use super::watched;

const OWNERS_AT_ONCE: usize = 8;
const OWNERS_READ_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub struct NodePod {
    pub labels: BTreeMap<String, String>,
    /// If the pod cannot be read this has only its name, which makes it workload.
    pub pod: Pod,
    pub has_empty_dir: bool,
}

impl From<Value> for NodePod {
    fn from(object: Value) -> Self {
        let text = |field: &str| object["metadata"][field].as_str().map(String::from);
        let pod = Pod::deserialize(&object).unwrap_or_else(|_| {
            let mut pod = Pod::default();
            pod.metadata.namespace = text("namespace").unwrap_or_default();
            pod.metadata.name = text("name").unwrap_or_default();
            pod.metadata.uid = text("uid").unwrap_or_default();
            pod
        });
        let labels = BTreeMap::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
        let mut volumes = object["spec"]["volumes"].as_array().into_iter().flatten();
        Self { labels, pod, has_empty_dir: volumes.any(|volume| volume["emptyDir"].is_object()) }
    }
}

impl fmt::Display for NodePod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pod.id().fmt(f)
    }
}

pub async fn on_node(cluster: &Cluster, node: &str) -> Result<Vec<NodePod>> {
    let pods = cluster.list::<core::Pod, _>(None, ListParams::default().fields(&bound_to(node)));
    let mut pods: Vec<NodePod> = pods.await.context("could not list pods")?;
    read_owners(cluster, &mut pods).await;
    Ok(pods)
}

/// A pod whose owner cannot be read counts as busy.
async fn read_owners(cluster: &Cluster, pods: impl IntoIterator<Item = &mut NodePod>) {
    let read = async |NodePod { pod, .. }: &mut NodePod| {
        let Some(owner) = pod.supervisor() else { return };
        let read = cluster.get_at(&owner.collection, owner.name).await;
        pod.status.duty = read.ok().flatten().map_or(Duty::Unknown, |read| owner.duty(&read));
    };
    futures::stream::iter(pods).for_each_concurrent(OWNERS_AT_ONCE, read).await;
}

fn bound_to(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// One watch on a node's pods.
pub struct Watch {
    events: watched::Events,
    pods: BTreeMap<String, NodePod>,
    listed: bool,
    broken: bool,
    owners_read: Option<Instant>,
}

impl Watch {
    pub fn new(cluster: &Cluster, node: &str) -> Self {
        let events = watched::all::<core::Pod>(cluster, None, &bound_to(node));
        Self { events, pods: BTreeMap::new(), listed: false, broken: false, owners_read: None }
    }

    /// `None` until they are listed.
    pub fn pods(&self) -> Option<impl Iterator<Item = &NodePod>> {
        self.listed.then(|| self.pods.values())
    }

    /// Brings up to date what the pods' owners say of them.
    pub async fn read_owners(&mut self, cluster: &Cluster) {
        if self.listed && self.owners_read.is_none_or(|at| at.elapsed() >= OWNERS_READ_EVERY) {
            read_owners(cluster, self.pods.values_mut()).await;
            self.owners_read = Some(Instant::now());
        }
    }

    /// Whether the last thing heard was an error. The watch mends itself.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Takes in one change. Safe to drop.
    pub async fn changed(&mut self) -> Result<()> {
        let event = self.events.next().await.context("the watch on the pods ended")?;
        // An API server that is starting again refuses even those who have the right.
        let event = if self.listed || self.broken { event.or(Ok(None)) } else { event };
        let event = event.context("--wait and --drain need to list and watch pods")?;
        self.broken = event.is_none();
        match event {
            Some(Event::Init) => {
                self.listed = false;
                self.pods.clear();
            }
            Some(Event::InitDone) => self.listed = true,
            Some(Event::InitApply(pod) | Event::Apply(pod)) => {
                let mut pod = NodePod::from(pod);
                let known = self
                    .pods
                    .get(&pod.to_string())
                    .filter(|it| it.pod.metadata.uid == pod.pod.metadata.uid);
                pod.pod.status.duty = known.map_or(Duty::Unknown, |it| it.pod.status.duty);
                self.owners_read.take_if(|_| pod.pod.needs_its_owner_read());
                self.pods.insert(pod.to_string(), pod);
            }
            Some(Event::Delete(pod)) => drop(self.pods.remove(&NodePod::from(pod).to_string())),
            None => {}
        }
        Ok(())
    }
}

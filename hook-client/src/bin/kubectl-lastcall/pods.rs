//! The pods on a node, read so that no pod's oddity hides it or any other.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ListParams, ObjectMeta};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource};
use lastcall_rules::Pod;
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::Cluster;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub struct NodePod {
    /// Only what a watch needs, and the labels. Users can put unreadable times into the rest.
    meta: ObjectMeta,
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
        let meta = ObjectMeta {
            resource_version: text("resourceVersion"),
            labels: BTreeMap::deserialize(&object["metadata"]["labels"]).ok(),
            ..ObjectMeta::default()
        };
        let mut volumes = object["spec"]["volumes"].as_array().into_iter().flatten();
        Self { meta, pod, has_empty_dir: volumes.any(|volume| volume["emptyDir"].is_object()) }
    }
}

impl fmt::Display for NodePod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pod.id().fmt(f)
    }
}

impl Resource for NodePod {
    type DynamicType = ();
    type Scope = <core::Pod as Resource>::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        core::Pod::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        core::Pod::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        core::Pod::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        core::Pod::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

pub async fn on_node(cluster: &Cluster, node: &str) -> Result<Vec<NodePod>> {
    let pods = cluster.list::<core::Pod, _>(None, ListParams::default().fields(&bound_to(node)));
    pods.await.context("could not list pods")
}

fn bound_to(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// One watch on a node's pods.
pub struct Watch {
    events: BoxStream<'static, watcher::Result<watcher::Event<NodePod>>>,
    pods: BTreeMap<String, NodePod>,
    listed: bool,
    broken: bool,
}

impl Watch {
    pub fn new(cluster: &Cluster, node: &str) -> Self {
        let config = watcher::Config::default().fields(&bound_to(node));
        let events = watcher(Api::all(cluster.kube.clone()), config).default_backoff().boxed();
        Self { events, pods: BTreeMap::new(), listed: false, broken: false }
    }

    /// `None` until they are listed.
    pub fn pods(&self) -> Option<impl Iterator<Item = &NodePod>> {
        self.listed.then(|| self.pods.values())
    }

    /// Whether the last thing heard was an error. The watch mends itself.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Takes in one change. Safe to drop.
    pub async fn changed(&mut self) -> Result<()> {
        use watcher::Error::{InitialListFailed, WatchStartFailed};
        let event = self.events.next().await.context("the watch on the pods ended")?;
        self.broken = event.is_err();
        match event {
            Ok(watcher::Event::Init) => {
                self.listed = false;
                self.pods.clear();
            }
            Ok(watcher::Event::InitDone) => self.listed = true,
            Ok(watcher::Event::InitApply(pod) | watcher::Event::Apply(pod)) => {
                self.pods.insert(pod.to_string(), pod);
            }
            Ok(watcher::Event::Delete(pod)) => drop(self.pods.remove(&pod.to_string())),
            Err(
                InitialListFailed(kube::Error::Api(status))
                | WatchStartFailed(kube::Error::Api(status)),
            ) if status.is_forbidden() => {
                return Err(kube::Error::Api(status))
                    .context("--wait and --drain need to list and watch pods");
            }
            Err(_) => {}
        }
        Ok(())
    }
}

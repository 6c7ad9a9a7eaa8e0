//! What workload is left on a node. This only decides when to ask; the verdict is the server's.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::BoxStream;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lastcall_rules::{Pod, WorkloadRule};
use tokio::time::{Instant, sleep_until};

use crate::cluster::Cluster;
use crate::output::{Progress, counted, some_of};

/// A terminating pod stops being workload by the clock alone, with no event.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// The workload on a node now, as `namespace/name`.
pub async fn on_node(cluster: &Cluster, node: &str, rule: WorkloadRule) -> Result<Vec<String>> {
    let pods = cluster.list::<core::Pod, Pod>(None, ListParams::default().fields(&bound_to(node)));
    Ok(names(&pods.await.context("could not list pods")?, rule))
}

fn bound_to(node: &str) -> String {
    format!("spec.nodeName={node}")
}

fn names<'a>(pods: impl IntoIterator<Item = &'a Pod>, rule: WorkloadRule) -> Vec<String> {
    let now = Timestamp::now();
    let workload = pods.into_iter().filter(|pod| rule.is_workload(pod, now));
    workload.map(|pod| format!("{}/{}", pod.metadata.namespace, pod.metadata.name)).collect()
}

/// One watch on a node's pods.
pub struct Watch {
    node: String,
    rule: WorkloadRule,
    events: BoxStream<'static, watcher::Result<watcher::Event<DynamicObject>>>,
    pods: BTreeMap<(Option<String>, String), Pod>,
    listed: bool,
}

impl Watch {
    pub fn new(cluster: &Cluster, node: &str, rule: WorkloadRule) -> Self {
        let api = Api::all_with(cluster.kube.clone(), &ApiResource::erase::<core::Pod>(&()));
        let config = watcher::Config::default().fields(&bound_to(node));
        let events = watcher(api, config).default_backoff().boxed();
        Self { node: node.to_owned(), rule, events, pods: BTreeMap::new(), listed: false }
    }

    /// Returns once the node has no workload, but not before `earliest`, or else at `deadline`.
    pub async fn until_empty(&mut self, earliest: Instant, deadline: Instant) -> Result<()> {
        let mut progress = Progress::default();
        while Instant::now() < deadline {
            let left = names(self.pods.values(), self.rule);
            if self.listed && !left.is_empty() {
                let (count, names) = (counted(left.len(), "pod"), some_of(&left, left.len()));
                progress.show(format!("{}: waiting for {count} to finish: {names}", self.node));
            } else if self.listed && Instant::now() >= earliest {
                break;
            }
            tokio::select! {
                Some(event) = self.events.next() => self.apply(event, &mut progress)?,
                () = sleep_until(deadline.min(Instant::now() + LOOK_AGAIN)) => {}
            }
        }
        Ok(())
    }

    fn apply(
        &mut self,
        event: watcher::Result<watcher::Event<DynamicObject>>,
        progress: &mut Progress,
    ) -> Result<()> {
        use watcher::Error::{InitialListFailed, WatchStartFailed};
        let key = |pod: &DynamicObject| (pod.namespace(), pod.name_any());
        match event {
            Ok(watcher::Event::Init) => {
                self.listed = false;
                self.pods.clear();
            }
            Ok(watcher::Event::InitDone) => self.listed = true,
            Ok(watcher::Event::InitApply(pod) | watcher::Event::Apply(pod)) => {
                self.pods.insert(key(&pod), serde_json::from_value(serde_json::to_value(&pod)?)?);
            }
            Ok(watcher::Event::Delete(pod)) => drop(self.pods.remove(&key(&pod))),
            Err(
                InitialListFailed(kube::Error::Api(status))
                | WatchStartFailed(kube::Error::Api(status)),
            ) if status.is_forbidden() => {
                return Err(kube::Error::Api(status))
                    .context("--wait needs to list and watch pods");
            }
            Err(_) => progress.show(format!("{}: lost the watch on its pods; retrying", self.node)),
        }
        Ok(())
    }
}

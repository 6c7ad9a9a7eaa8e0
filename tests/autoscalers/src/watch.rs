//! Feeds a timeline from the API server's watches.

use std::fmt::Debug;
use std::future::ready;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use lastcall_tests::Cluster;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use crate::timeline::{Change, Figures, PodChange, Stage, Timeline};

/// Follows the nodes, and the pods of the test's namespace, for this long.
pub async fn record(cluster: &Cluster, duration: Duration) -> Result<Figures> {
    let began = Instant::now();
    let nodes = follow(cluster.nodes()).map_ok(|(node, deleted)| node_change(&node, deleted));
    let pods = follow(cluster.pods()).map_ok(|(pod, deleted)| pod_change(&pod, deleted));
    let mut changes = stream::select(nodes, pods).boxed();
    let mut timeline = Timeline::default();
    while let Ok(change) = timeout_at(began + duration, changes.next()).await {
        let change = change.context("a watch has ended")?.context("a watch has failed")?;
        timeline.apply(began.elapsed().min(duration).as_secs_f64(), change);
    }
    Ok(timeline.finish(duration.as_secs_f64()))
}

/// Every state of every object, and whether that is its deletion. A gap would hide a lost pod, so
/// a watch that would have to list again fails.
fn follow<K>(api: Api<K>) -> impl Stream<Item = Result<(K, bool)>> + Send
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut lists = 0;
    watcher(api, watcher::Config::default()).map_err(anyhow::Error::from).try_filter_map(
        move |event| {
            lists += usize::from(matches!(event, Event::Init));
            ready(match event {
                _ if lists > 1 => Err(anyhow!("it has expired")),
                Event::Init | Event::InitDone => Ok(None),
                Event::InitApply(object) | Event::Apply(object) => Ok(Some((object, false))),
                Event::Delete(object) => Ok(Some((object, true))),
            })
        },
    )
}

/// Nodes and pods are in one etcd, so their resource versions put all changes in order.
fn revision(object: &impl Resource) -> u64 {
    object.resource_version().and_then(|version| version.parse().ok()).expect("etcd's revision")
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn node_change(node: &Node, deleted: bool) -> Change {
    if deleted {
        return Change::NodeDeleted { name: node.name_any(), revision: revision(node) };
    }
    let spec = node.spec.clone().unwrap_or_default();
    let open = is_ready(node)
        && node.metadata.deletion_timestamp.is_none()
        && spec.unschedulable != Some(true)
        && spec.taints.iter().flatten().all(|taint| taint.effect == "PreferNoSchedule");
    Change::Node { name: node.name_any(), open }
}

fn pod_change(pod: &Pod, deleted: bool) -> Change {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let stage = if phase == Some("Succeeded") {
        Stage::Succeeded
    } else if deleted || phase == Some("Failed") {
        Stage::Stopped
    } else if pod.metadata.deletion_timestamp.is_some() {
        Stage::Stopping
    } else {
        Stage::Live
    };
    Change::Pod(PodChange {
        name: pod.name_any(),
        is_job: pod.owner_references().iter().any(|owner| owner.kind == "Job"),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        stage,
        revision: revision(pod),
    })
}

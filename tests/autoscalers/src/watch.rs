//! Feeds a timeline from the API server's watches.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use lastcall_tests::Cluster;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use crate::timeline::{Change, Figures, PodChange, Stage, Timeline};

/// Follows the nodes, and the pods of the test's namespace, for this long.
pub async fn record(cluster: &Cluster, duration: Duration) -> Result<Figures> {
    let mut timeline = Timeline::default();
    let nodes = follow(cluster.nodes(), node_change, &mut timeline).await?;
    let pods = follow(cluster.pods(), pod_change, &mut timeline).await?;
    let (began, mut changes) = (Instant::now(), stream::select(nodes, pods));
    while let Ok(change) = timeout_at(began + duration, changes.next()).await {
        let change = change.context("a watch has ended")?.context("a watch has failed")?;
        timeline.apply(began.elapsed().min(duration).as_secs_f64(), change);
    }
    Ok(timeline.finish(duration.as_secs_f64()))
}

/// Puts the objects that exist at the timeline's start, and gives every later change. A gap would
/// hide a lost pod, so a watch that has to list again fails.
async fn follow<K>(
    api: Api<K>,
    change: fn(&K, bool) -> Change,
    timeline: &mut Timeline,
) -> Result<BoxStream<'static, Result<Change>>>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = watcher(api, watcher::Config::default()).boxed();
    while let Some(event @ (Event::Init | Event::InitApply(_))) = events.try_next().await? {
        if let Event::InitApply(object) = event {
            timeline.apply(0.0, change(&object, false));
        }
    }
    let changes = events.map(move |event| match event? {
        Event::Apply(object) => Ok(change(&object, false)),
        Event::Delete(object) => Ok(change(&object, true)),
        _ => bail!("it has expired"),
    });
    Ok(changes.boxed())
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

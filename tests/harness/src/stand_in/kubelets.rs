//! Takes bound pods through their life as kubelets would, though no container runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::PartialObjectMeta;
use kube::runtime::controller::{Action, Controller};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::machine::lock;

/// A pod with this annotation succeeds that many seconds after its `startTime`.
pub const RUN_SECONDS: &str = "tests.lastcall.internal/run-seconds";
/// One with this annotation is Ready only that many seconds after it was first seen on its node.
pub const START_SECONDS: &str = "tests.lastcall.internal/start-seconds";

const RETRY: Duration = Duration::from_millis(250);

struct Kubelets {
    client: Client,
    nodes: Store<PartialObjectMeta<Node>>,
    /// By UID, as `startTime` has only whole seconds.
    starting: Mutex<HashMap<String, Instant>>,
}

pub async fn run(client: Client) {
    let (nodes, writer) = reflector::store();
    let node_events = watcher(Api::all(client.clone()), watcher::Config::default());
    let node_events = node_events.default_backoff().reflect(writer);
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    let syncs = Controller::new(Api::<Pod>::all(client.clone()), bound).run(
        sync,
        |_, _, _| Action::requeue(RETRY),
        Arc::new(Kubelets { client, nodes, starting: Mutex::default() }),
    );
    tokio::join!(node_events.for_each(|_| async {}), syncs.for_each(|_| async {}));
}

async fn sync(pod: Arc<Pod>, kubelets: Arc<Kubelets>) -> kube::Result<Action> {
    let status = pod.status.clone().unwrap_or_default();
    let is_over = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    let is_stopping = pod.metadata.deletion_grace_period_seconds.is_some_and(|grace| grace > 0);
    if is_over && !is_stopping {
        return Ok(Action::await_change());
    }
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default();
    if kubelets.nodes.get(&ObjectRef::new(node)).is_none() {
        // A node that is gone has no kubelet, but this one may only be new.
        return Ok(Action::requeue(RETRY));
    }

    let pods = Api::namespaced(kubelets.client.clone(), &pod.namespace().unwrap_or_default());
    if is_over {
        let this_one = Preconditions { uid: pod.uid(), resource_version: None };
        let now = DeleteParams::default().grace_period(0).preconditions(this_one);
        pods.delete(&pod.name_any(), &now).await?;
    } else if pod.metadata.deletion_timestamp.is_some() {
        report(&pods, &pod, "Failed", false).await?;
    } else if let Some(remaining) = kubelets.time_to_ready(&pod) {
        let is_ready = remaining.is_zero();
        if is_ready || status.start_time.is_none() {
            report(&pods, &pod, "Running", is_ready).await?;
        }
        return Ok(if is_ready { Action::await_change() } else { Action::requeue(remaining) });
    } else if let Some(end) = end_of(&pod) {
        match Duration::try_from(end.duration_since(Timestamp::now())) {
            Ok(remaining) => return Ok(Action::requeue(remaining)),
            Err(_) => report(&pods, &pod, "Succeeded", false).await?,
        }
    }
    Ok(Action::await_change())
}

impl Kubelets {
    /// `None` once it has been Ready. A test may say otherwise after that.
    fn time_to_ready(&self, pod: &Pod) -> Option<Duration> {
        let (status, uid) = (pod.status.as_ref()?, pod.uid()?);
        let holds = |kind: &str| {
            status.conditions.iter().flatten().any(|it| it.type_ == kind && it.status == "True")
        };
        let mut starting = lock(&self.starting);
        if status.start_time.is_some() && (holds("Ready") || !starting.contains_key(&uid)) {
            return starting.remove(&uid).and(None);
        }
        let seconds = pod.annotations().get(START_SECONDS).and_then(|it| it.parse().ok());
        let remaining = Duration::from_secs(seconds.unwrap_or(0))
            .saturating_sub(starting.entry(uid).or_insert_with(Instant::now).elapsed());
        let mut gates = pod.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
        Some(if gates.all(|gate| holds(&gate.condition_type)) {
            remaining
        } else {
            remaining.max(RETRY)
        })
    }
}

fn end_of(pod: &Pod) -> Option<Timestamp> {
    let seconds = pod.annotations().get(RUN_SECONDS)?.parse().ok()?;
    Some(pod.status.as_ref()?.start_time.as_ref()?.0 + Duration::from_secs(seconds))
}

async fn report(pods: &Api<Pod>, pod: &Pod, phase: &str, is_ready: bool) -> kube::Result<()> {
    let (old, now) = (pod.status.clone().unwrap_or_default(), Time(Timestamp::now()));
    let condition = |kind: &str, holds: bool| -> Value {
        let status = if holds { "True" } else { "False" };
        json!({"type": kind, "status": status, "lastTransitionTime": now})
    };
    let mut conditions = vec![condition("Ready", is_ready)];
    // A pod that was created with its node's name gets this from the kubelet.
    if !old.conditions.iter().flatten().any(|condition| condition.type_ == "PodScheduled") {
        conditions.push(condition("PodScheduled", true));
    }
    let started = old.start_time.as_ref().unwrap_or(&now);
    let patch = Patch::Strategic(json!({
        "metadata": {"resourceVersion": pod.resource_version()},
        "status": {"phase": phase, "startTime": started, "conditions": conditions},
    }));
    pods.patch_status(&pod.name_any(), &PatchParams::default(), &patch).await.map(drop)
}

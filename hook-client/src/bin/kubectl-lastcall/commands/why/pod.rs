//! Why a pod is Pending, held or gone.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use lastcall_rules::node::CLOSED_LABEL;
use serde::Deserialize;
use serde_json::Value;

use super::explanation::{Context, Explanation, hint};
use super::node;
use crate::cluster::Cluster;
use crate::cluster::nodes;
use crate::cluster::pods::NodePod;
use crate::history::{Entry, Kind};
use crate::terminal::exit::Usage;
use crate::terminal::output::{counted, some_of};

/// Without a namespace, it looks in all.
pub async fn explain(
    cluster: &Cluster,
    context: &Context,
    namespace: Option<&str>,
    name: &str,
    into: &mut Explanation,
) -> Result<()> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let found = into.noting(cluster.list::<core::Pod, Value>(namespace, named).await);
    into.exists = found.as_ref().map(|found| !found.is_empty());
    let found = found.unwrap_or_default();

    let is_it = |pod: &&lastcall_api::RecordedPod| {
        pod.name == name && namespace.is_none_or(|namespace| pod.namespace == namespace)
    };
    let all = &context.history.entries;
    into.entries =
        all.iter().filter(|entry| entry.pods.iter().any(|pod| is_it(&pod))).cloned().collect();
    let recorded = into.entries.iter().flat_map(|entry| &entry.pods).filter(is_it);
    let stored = found.iter().filter_map(|pod| pod["metadata"]["namespace"].as_str());
    let namespaces: BTreeSet<&str> = recorded.map(|pod| &*pod.namespace).chain(stored).collect();
    if namespaces.len() > 1 {
        let places = some_of(&namespaces, namespaces.len());
        return Err(Usage(format!("there is a pod {name} in {places}; choose one with -n")).into());
    }
    let full_name = match namespaces.first().copied().or(namespace) {
        Some(namespace) => format!("{namespace}/{name}"),
        None => name.to_owned(),
    };

    match found.into_iter().next() {
        Some(object) => present(cluster, context, object, into).await,
        None if into.entries.is_empty() => {
            let near = near(cluster, context, namespace, name).await;
            into.add(match into.exists {
                Some(_) => format!("There is no pod {full_name}.{near}"),
                None => format!("Pod {full_name} could not be read.{near}"),
            });
            into.add(context.not_involved());
            if !context.history.coverage.evictions_complete {
                into.add("A drain may have evicted it: lastcall sees evictions only with letFinish.enabled.");
            }
        }
        None => {
            into.reasons.extend(into.entries.last().map(|last| fate(context, &full_name, last)));
        }
    }
    Ok(())
}

fn fate(context: &Context, pod: &str, last: &Entry) -> String {
    let (time, scale_down) = (last.time, context.scale_down(&last.node, last.time));
    match (last.kind, last.advisory) {
        (Kind::PodLost, _) => {
            format!(
                "Pod {pod} was killed at {time:.0} by {scale_down}. The loss was {}.",
                last.detail()
            )
        }
        (Kind::PodEvicted, _) => format!(
            "Pod {pod} was evicted at {time:.0} by {}, in {scale_down}. To have such a pod waited for, annotate it lastcall.internal/let-finish.",
            last.requester.as_deref().unwrap_or("a drain")
        ),
        (Kind::JobFinished, _) => {
            format!("Pod {pod} finished by {time:.0}, while {scale_down} waited for it.")
        }
        (Kind::BindingRejected, false) => format!(
            "Pod {pod} does not exist. It was last kept off a node at {time:.0}: {}.",
            last.message
        ),
        _ => format!(
            "Pod {pod} is gone, and how it ended is not on record. The last entry is from {time:.0}."
        ),
    }
}

async fn present(cluster: &Cluster, context: &Context, object: Value, into: &mut Explanation) {
    let is_steered = object["spec"]["affinity"].to_string().contains(CLOSED_LABEL);
    let conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let mut scheduled = conditions.filter(|condition| condition["type"] == "PodScheduled");
    let scheduler_says =
        scheduled.find_map(|condition| condition["message"].as_str()).map(String::from);
    let NodePod { pod, .. } = object.into();
    let (id, node_name) = (pod.id(), &pod.spec.node_name);
    let created = pod.metadata.creation_timestamp.unwrap_or_default();
    // A StatefulSet's pods use their names again, so entries may be about an earlier one.
    let (earlier, own): (Vec<_>, Vec<_>) =
        into.entries.iter().cloned().partition(|entry| entry.time < created);

    if let Some(loss) = own.iter().rfind(|entry| entry.kind == Kind::PodLost) {
        into.add(fate(context, &id.to_string(), loss));
    } else if node_name.is_empty() {
        into.add(format!("Pod {id} is Pending, and has no node."));
        pending(context, &own, is_steered, into);
        into.reasons.extend(scheduler_says.map(|says| format!("Its scheduler says: {says}")));
    } else {
        into.add(format!("Pod {id} is {} on node {node_name}.", pod.status.phase));
        let node = into.noting(nodes::get(cluster, node_name).await).flatten();
        let closures =
            node.iter().flat_map(|node| node::closures(context, node)).collect::<Vec<_>>();
        let is_going = !closures.is_empty() || node.is_some_and(|node| node.spec.unschedulable);
        into.reasons.extend(closures);
        match node::holding(context, &pod).filter(|_| is_going) {
            Some(hold) => into.add(format!("The pod holds its node: {hold}.")),
            None if own.is_empty() && !is_going => into.add(context.not_involved()),
            None => into.add("lastcall is not holding it, or its node for it."),
        }
    }
    if let Some(end) =
        earlier.iter().rfind(|entry| matches!(entry.kind, Kind::PodLost | Kind::PodEvicted))
    {
        into.add(format!("An earlier pod had its name. {}", fate(context, &id.to_string(), end)));
    }
}

fn pending(context: &Context, own: &[Entry], is_steered: bool, into: &mut Explanation) {
    let denials = own.iter().filter(|entry| entry.kind == Kind::BindingRejected && !entry.advisory);
    let count = denials.clone().map(|entry| entry.count).sum();
    if let Some(last) = denials.clone().next_back() {
        into.add(format!(
            "lastcall denied it a node {}, last at {:.0}: {}.",
            counted(count, "time"),
            last.time,
            last.message
        ));
        into.add("If its scheduler keeps choosing that node or has stopped trying, create the pod anew, and it is steered elsewhere.");
    }
    if is_steered {
        into.add(format!("lastcall steered it away from closed nodes, with an affinity on {CLOSED_LABEL}. If it fits no other node, add one or reopen one of those."));
    }
    if count == 0 && !is_steered {
        into.add(context.not_involved());
    }
}

async fn near(cluster: &Cluster, context: &Context, namespace: Option<&str>, name: &str) -> String {
    #[derive(Deserialize)]
    struct Named {
        metadata: OddMeta,
    }
    let recorded = || context.history.entries.iter().flat_map(|entry| &entry.pods);
    if let Some(elsewhere) = recorded().find(|pod| pod.name == name) {
        return format!(" One in namespace {0} is on record: add -n {0}.", elsewhere.namespace);
    }
    let stored = match namespace {
        Some(_) => cluster.list::<core::Pod, Named>(namespace, ListParams::default()).await,
        None => Ok(Vec::new()),
    };
    let stored = stored.unwrap_or_default();
    let here =
        recorded().filter(|pod| namespace.is_none_or(|namespace| pod.namespace == namespace));
    hint(name, stored.iter().map(|pod| &*pod.metadata.name).chain(here.map(|pod| &*pod.name)))
}

//! Why a pod is Pending, held or gone.

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use lastcall_api::RecordedPod;
use lastcall_rules::departures::replacement::hold_ends;
use serde_json::Value;

use super::explanation::{Context, Explanation};
use super::found::find;
use super::obstacles::{Obstacle, being_replaced};
use super::situation::Situation;
use super::{closure, ending, past, pending};
use crate::cluster::nodes;
use crate::cluster::pods::NodePod;
use crate::history::{Entry, Filter, History};

/// Without a namespace, it looks in all.
pub async fn explain(
    context: &Context<'_>,
    namespace: Option<&str>,
    name: &str,
    into: &mut Explanation,
) -> Result<()> {
    let filter = Filter { pod: Some(name.into()), ..Filter::default() };
    let Some(found) = find::<core::Pod>(context, namespace, name, filter, into).await? else {
        return Ok(());
    };
    let entries: Vec<_> = found.history.entries.iter().collect();
    match found.object {
        Some(object) => present(context, object, &found.history, into).await,
        None => gone(context, &format!("{}/{name}", found.namespace), &entries, into).await,
    }
    Ok(())
}

pub async fn gone(context: &Context<'_>, pod: &str, entries: &[&Entry], into: &mut Explanation) {
    let Some(last) = entries.last() else { return };
    into.add(past::fate(pod, last, &context.config));
    if past::is_an_end(last) {
        let node = Filter { node: Some(last.node.to_string()), ..Filter::default() };
        let of_node = into.history(context.cluster, node).await.entries;
        into.reasons.extend(past::who_asked(&last.node, &of_node, last.time));
    }
}

pub async fn present(
    context: &Context<'_>,
    object: Value,
    history: &History,
    into: &mut Explanation,
) {
    let NodePod { pod, .. } = object.clone().into();
    let (id, node_name) = (pod.id().to_string(), &pod.spec.node_name);
    let created = pod.metadata.creation_timestamp.unwrap_or_default();
    let named = history.entries.iter().filter(|it| it.pods.iter().any(|it| it.to_string() == id));
    // A StatefulSet's pods use their names again, so entries may be about an earlier one.
    let is_earlier = |entry: &&Entry| match &entry.pods[..] {
        [RecordedPod { uid: Some(uid), .. }] => *uid != pod.metadata.uid,
        _ => entry.time < created,
    };
    let ((earlier, own), ended): ((Vec<_>, Vec<_>), _) =
        (named.partition(is_earlier), ending::of_pod(&object));

    let is_involved = if own.last().is_some_and(|last| past::is_an_end(last)) {
        gone(context, &id, &own, into).await;
        true
    } else if node_name.is_empty() {
        into.add(format!("Pod {id} is Pending, and has no node."));
        pending::explain(context, &object, &own, into).await
    } else {
        into.add(format!("Pod {id} is {} on node {node_name}.", pod.status.phase));
        into.reasons.extend(ended.clone());
        let is_going = !pod.is_finished() && on_its_node(context, &id, node_name, into).await;
        let replaced_by = hold_ends(&context.config, None, &pod, context.now).filter(|_| !is_going);
        if let Some(until) = replaced_by {
            into.add(if context.now < until {
                being_replaced(until)
            } else {
                "It was left being replaced: run `kubectl lastcall doctor`.".into()
            });
        } else if !is_going && !own.is_empty() {
            into.add("lastcall is not holding it, or its node for it.");
        }
        is_going || ended.is_some() || replaced_by.is_some() || !own.is_empty()
    };
    if !is_involved {
        into.add(past::not_involved(history));
    }
    if let Some(end) = earlier.into_iter().rfind(|entry| past::is_an_end(entry)) {
        into.add(format!("An earlier pod had its name. {}", past::fate(&id, end, &context.config)));
    }
}

/// Gives whether the node is going.
async fn on_its_node(context: &Context<'_>, id: &str, node: &str, into: &mut Explanation) -> bool {
    let Some(node) = into.noting(nodes::get(context.cluster, node).await).flatten() else {
        return false;
    };
    let situation = Situation::read(context, node, into).await;
    into.closed = Some(situation.is_closed());
    let Some(departure) = &situation.departure else { return false };
    into.reasons.extend(closure::describe(context, &situation));
    let own =
        situation.outlooks(context, departure).into_iter().find(|(pod, _)| pod.to_string() == id);
    let Some((pod, outlook)) = own else { return true };
    match Obstacle::of(&situation, departure, pod, outlook) {
        Some(obstacle) => {
            let holds = if obstacle.blocks() { "holds" } else { "does not hold" };
            into.add(format!("The pod {holds} its node. {}", obstacle.words));
            into.pods.push(obstacle.facts);
        }
        None => into.add("The pod is not workload, so nothing waits for it."),
    }
    true
}

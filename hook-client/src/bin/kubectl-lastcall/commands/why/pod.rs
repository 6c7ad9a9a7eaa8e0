//! Why a pod, or a Job's pod, is Pending, held or gone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1 as core;
use kube::Resource;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use lastcall_rules::departures::replacement::hold_ends;
use serde::Deserialize;
use serde_json::Value;

use super::explanation::{Context, Explanation, hint};
use super::obstacles::{Obstacle, being_replaced};
use super::situation::Situation;
use super::{closure, past, pending};
use crate::cluster::pods::NodePod;
use crate::cluster::{labelled, nodes};
use crate::history::{Entry, Filter, History};
use crate::terminal::exit::Usage;
use crate::terminal::output::{counted, some_of};

/// Of a Job's pods, as many that exist and as many that are gone.
const PODS_EXPLAINED: usize = 5;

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

pub async fn explain_job(
    context: &Context<'_>,
    namespace: Option<&str>,
    name: &str,
    into: &mut Explanation,
) -> Result<()> {
    let filter = Filter { owner: Some(format!("Job/{name}")), ..Filter::default() };
    let Some(Found { namespace, object, history }) =
        find::<Job>(context, namespace, name, filter, into).await?
    else {
        return Ok(());
    };
    let pods = context
        .cluster
        .list::<core::Pod, Value>(Some(&namespace), labelled(&format!("job-name={name}")));
    let mut pods = into.noting(pods.await).unwrap_or_default();
    into.add(match object {
        Some(_) => format!("Job {namespace}/{name} has {}.", counted(pods.len(), "pod")),
        None => format!("Job {namespace}/{name} is gone."),
    });
    if pods.is_empty() && history.entries.is_empty() {
        into.add(past::not_involved(&history));
    }

    let mut by_pod = BTreeMap::<_, Vec<_>>::new();
    for entry in &history.entries {
        by_pod.entry(entry.pods.first().map_or("", |pod| &pod.name)).or_default().push(entry);
    }
    by_pod.retain(|name, _| pods.iter().all(|pod| pod["metadata"]["name"] != *name));
    let mut ended: Vec<_> = by_pod.into_iter().collect();
    ended.sort_by_key(|(_, entries)| entries.last().map(|entry| entry.time));
    // Those that have not finished come last, and so are the ones that are explained.
    pods.sort_by_cached_key(|pod| {
        let NodePod { pod, .. } = pod.clone().into();
        (!pod.is_finished(), pod.metadata.creation_timestamp)
    });
    let left_out =
        pods.len().saturating_sub(PODS_EXPLAINED) + ended.len().saturating_sub(PODS_EXPLAINED);
    for pod in pods.into_iter().rev().take(PODS_EXPLAINED) {
        present(context, pod, &history, into).await;
    }
    for (pod, entries) in ended.into_iter().rev().take(PODS_EXPLAINED) {
        let pod =
            if pod.is_empty() { format!("of Job {name}") } else { format!("{namespace}/{pod}") };
        gone(context, &pod, &entries, into).await;
    }
    if left_out > 0 {
        into.add(format!(
            "That leaves out {}. Ask about one with pod/NAME.",
            counted(left_out, "older pod")
        ));
    }
    into.closed = None;
    Ok(())
}

struct Found {
    namespace: String,
    object: Option<Value>,
    history: History,
}

/// `None` if it is neither stored nor on record, which has then been explained.
async fn find<K: Resource<DynamicType = ()>>(
    context: &Context<'_>,
    namespace: Option<&str>,
    name: &str,
    filter: Filter,
    into: &mut Explanation,
) -> Result<Option<Found>> {
    #[derive(Deserialize)]
    struct Named {
        metadata: OddMeta,
    }
    let (cluster, kind) = (context.cluster, K::kind(&()));
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let stored = into.noting(cluster.list::<K, Value>(namespace, named).await);
    into.exists = stored.as_ref().map(|stored| !stored.is_empty());
    let (stored, mut history) = (stored.unwrap_or_default(), into.history(cluster, filter).await);

    let place = |entry: &Entry| entry.pods.first().map(|pod| pod.namespace.clone());
    let elsewhere = history.entries.iter().find_map(place);
    history.entries.retain(|entry| namespace.is_none() || place(entry).as_deref() == namespace);
    into.entries.clone_from(&history.entries);
    let places =
        stored.iter().filter_map(|it| it["metadata"]["namespace"].as_str().map(String::from));
    let mut places: BTreeSet<_> = places.chain(history.entries.iter().filter_map(place)).collect();
    let noun = if kind == "Pod" { "pod" } else { &kind };
    if places.len() > 1 {
        let places = some_of(&places, places.len());
        return Err(
            Usage(format!("there is a {noun} {name} in {places}; choose one with -n")).into()
        );
    }
    if let Some(namespace) = places.pop_first() {
        return Ok(Some(Found { namespace, object: stored.into_iter().next(), history }));
    }

    let near = match (elsewhere, namespace) {
        (Some(other), _) => format!(" One in namespace {other} is on record: add -n {other}."),
        (None, Some(_)) => {
            let all = cluster
                .list::<K, Named>(namespace, ListParams::default())
                .await
                .unwrap_or_default();
            hint(name, all.iter().map(|it| &*it.metadata.name))
        }
        (None, None) => String::new(),
    };
    let name = namespace.map_or(name.to_owned(), |namespace| format!("{namespace}/{name}"));
    into.add(match into.exists {
        Some(_) => format!("There is no {noun} {name}.{near}"),
        None => format!("{kind} {name} could not be read.{near}"),
    });
    into.add(past::not_involved(&history));
    Ok(None)
}

async fn gone(context: &Context<'_>, pod: &str, entries: &[&Entry], into: &mut Explanation) {
    let Some(last) = entries.last() else { return };
    into.add(past::fate(pod, last, &context.config));
    if past::is_an_end(last) {
        let node = Filter { node: Some(last.node.to_string()), ..Filter::default() };
        let of_node = into.history(context.cluster, node).await.entries;
        into.reasons.extend(past::who_began(&last.node, &of_node, last.time));
    }
}

async fn present(context: &Context<'_>, object: Value, history: &History, into: &mut Explanation) {
    let NodePod { pod, .. } = object.clone().into();
    let (id, node_name) = (pod.id().to_string(), &pod.spec.node_name);
    let created = pod.metadata.creation_timestamp.unwrap_or_default();
    let named = history.entries.iter().filter(|it| it.pods.iter().any(|it| it.to_string() == id));
    // A StatefulSet's pods use their names again, so entries may be about an earlier one.
    let (earlier, own): (Vec<_>, Vec<_>) = named.partition(|entry| entry.time < created);

    let is_involved = if own.last().is_some_and(|last| past::is_an_end(last)) {
        gone(context, &id, &own, into).await;
        true
    } else if node_name.is_empty() {
        into.add(format!("Pod {id} is Pending, and has no node."));
        pending::explain(context, &object, &own, into).await
    } else {
        into.add(format!("Pod {id} is {} on node {node_name}.", pod.status.phase));
        let is_going = on_its_node(context, &id, node_name, into).await;
        let replaced_by = hold_ends(&context.config, None, &pod, context.now).filter(|_| !is_going);
        if let Some(until) = replaced_by {
            into.add(if context.now < until { being_replaced(until) } else { "It was left being replaced: run `kubectl lastcall doctor`.".into() });
        } else if !is_going && !own.is_empty() {
            into.add("lastcall is not holding it, or its node for it.");
        }
        is_going || replaced_by.is_some() || !own.is_empty()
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

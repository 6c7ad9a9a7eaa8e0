//! Why the pods of a Job, a Deployment or a `StatefulSet` are Pending, held or gone.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::Resource;
use lastcall_rules::pods::deployment::Deployment;
use serde::Deserialize;
use serde_json::Value;

use super::explanation::{Context, Explanation};
use super::found::{Found, find};
use super::{ending, past, pod};
use crate::cluster::labelled;
use crate::cluster::pods::NodePod;
use crate::cluster::services::{Budgets, Deployments};
use crate::history::Filter;
use crate::terminal::output::counted;

/// Of its pods, as many that exist and as many that are gone.
const PODS_EXPLAINED: usize = 5;

pub async fn explain<K: Resource<DynamicType = ()>>(
    context: &Context<'_>,
    namespace: Option<&str>,
    name: &str,
    into: &mut Explanation,
) -> Result<()> {
    let kind = K::kind(&());
    let owner = Some(format!("{kind}/{name}"));
    let filter = Filter { owner: owner.clone(), ..Filter::default() };
    let Some(Found { namespace, object, history }) =
        find::<K>(context, namespace, name, filter, into).await?
    else {
        return Ok(());
    };
    // Each of these kinds has its selector where a Deployment does.
    let selector =
        object.as_ref().and_then(|it| Deployment::deserialize(it).ok()).map(|it| it.selector());
    let selector = selector.filter(|_| kind != "Job").unwrap_or(format!("job-name={name}"));
    let pods = context.cluster.list::<core::Pod, Value>(Some(&namespace), labelled(&selector));
    let pods = into.noting(pods.await).unwrap_or_default().into_iter();
    let mut pods: Vec<_> = pods.map(|it| (NodePod::from(it.clone()), it)).collect();
    pods.retain(|(it, _)| kind == "Job" || it.pod.owner() == owner);
    let ready = pods.iter().filter(|(it, _)| it.pod.ready_since().is_some()).count();
    into.add(match object {
        None => format!("{kind} {namespace}/{name} is gone."),
        Some(_) if kind == "Job" => {
            format!("Job {namespace}/{name} has {}.", counted(pods.len(), "pod"))
        }
        Some(_) => format!(
            "{kind} {namespace}/{name} has {ready} of {} Ready.",
            counted(pods.len(), "pod")
        ),
    });
    into.reasons.extend(object.as_ref().and_then(ending::of_workload));
    if let Some((one, _)) =
        pods.iter().find(|(it, _)| it.pod.ready_since().is_some() && !it.pod.is_being_replaced())
        && kind != "Job"
    {
        in_a_drain(context, one, into).await;
    }

    let mut by_pod = BTreeMap::<_, Vec<_>>::new();
    for entry in &history.entries {
        by_pod.entry(entry.pods.first().map_or("", |pod| &pod.name)).or_default().push(entry);
    }
    by_pod.retain(|name, _| pods.iter().all(|(it, _)| it.pod.metadata.name != *name));
    let mut ended: Vec<_> = by_pod.into_iter().collect();
    ended.sort_by_key(|(_, entries)| entries.last().map(|entry| entry.time));
    // The last ones are explained: those that are in trouble or on their way, and then the newest.
    pods.sort_by_key(|(NodePod { pod, .. }, _)| {
        (
            !pod.is_finished(),
            pod.is_being_replaced() || pod.ready_since().is_none(),
            pod.metadata.creation_timestamp,
        )
    });
    let is_own = |pod: &str| {
        let is_gone = pods.iter().all(|(it, _)| it.pod.metadata.name != pod);
        let parts = if kind == "Deployment" { 2 } else { 1 };
        is_gone && pod.rsplitn(parts + 1, '-').nth(parts) == Some(name)
    };
    let by_others = ending::by_events(context, Some(&namespace), is_own, into).await;
    if pods.is_empty() && history.entries.is_empty() && by_others.is_empty() {
        into.add(past::not_involved(&history));
    }
    let left_out =
        pods.len().saturating_sub(PODS_EXPLAINED) + ended.len().saturating_sub(PODS_EXPLAINED);
    for (_, object) in pods.into_iter().rev().take(PODS_EXPLAINED) {
        pod::present(context, object, &history, into).await;
    }
    for (pod, entries) in ended.into_iter().rev().take(PODS_EXPLAINED) {
        let pod =
            if pod.is_empty() { format!("of {kind} {name}") } else { format!("{namespace}/{pod}") };
        pod::gone(context, &pod, &entries, into).await;
    }
    into.reasons.extend(by_others);
    if left_out > 0 {
        into.add(format!(
            "That leaves out {}. Ask about one with pod/NAME.",
            counted(left_out, "older pod")
        ));
    }
    into.closed = None;
    Ok(())
}

/// What a drain would do to a service with pods like this one.
async fn in_a_drain(
    context: &Context<'_>,
    NodePod { pod, labels, .. }: &NodePod,
    into: &mut Explanation,
) {
    let (Context { cluster, config, now, .. }, namespace) =
        (context, Some(&*pod.metadata.namespace));
    let read =
        tokio::try_join!(Budgets::read(cluster, namespace), Deployments::read(cluster, namespace));
    let Some((budgets, deployments)) = into.noting(read) else { return };
    let covered = deployments.replace_first(
        &budgets,
        (pod, labels),
        context.namespaces.of(config, pod),
        *now,
    );
    let is_replaced = covered.is_ok() && config.replaces_first();
    into.add(match covered {
        Ok(()) if is_replaced => "In a drain, lastcall starts a pod's replacement first.".into(),
        Ok(()) => "A drain evicts a pod before its replacement starts. With replaceFirst.enabled, in enforce mode, it would be the other way round.".into(),
        Err(why) => format!("A drain evicts a pod before its replacement starts. replaceFirst does not cover such a pod, because {}.", why.why()),
    });
    into.reasons.extend(
        budgets.obstacle(pod, labels, is_replaced).map(|it| format!("A drain would hang: {it}.")),
    );
}

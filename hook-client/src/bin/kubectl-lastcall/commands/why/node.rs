//! Why a node is closed, will not go, or went.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use lastcall_rules::Outlook;
use lastcall_rules::removers::Remover;
use lastcall_rules::removers::node_claim::{GROUP, NodeClaim, PLURAL};
use serde::Deserialize;
use serde_json::Value;

use super::explanation::{Context, Explanation, hint};
use super::obstacles::Obstacle;
use super::situation::Situation;
use super::{closure, past, refusers};
use crate::cluster::caveats::departure_by;
use crate::cluster::nodes::{self, Node};
use crate::cluster::removers::Removers;
use crate::history::{Filter, History, Kind};
use crate::terminal::output::counted;

const PODS_SHOWN: usize = 250;
const EVENTS_SHOWN: usize = 3;

pub async fn explain(context: &Context<'_>, name: &str, into: &mut Explanation) {
    let cluster = context.cluster;
    let history =
        into.history(cluster, Filter { node: Some(name.into()), ..Filter::default() }).await;
    into.entries.clone_from(&history.entries);
    let read = into.noting(cluster.get::<core::Node, Value>(None, name).await);
    into.exists = read.as_ref().map(Option::is_some);
    let Some(object) = read.flatten() else { return absent(context, name, &history, into).await };
    let Some(node) = into.noting(Node::deserialize(&object).map_err(Into::into)) else { return };

    let situation = Situation::read(context, node, into).await;
    into.closed = Some(situation.is_closed());
    into.reasons.extend(closure::describe(context, &situation));
    let verdict = history.entries.iter().rfind(|entry| entry.is_verdict());
    if let Some(abort) = verdict.filter(|it| it.kind == Kind::ScaleDownAborted && !it.advisory) {
        into.add(format!(
            "Its last scale-down was aborted at {:.0}: {}.",
            abort.time, abort.message
        ));
    }
    match &situation.departure {
        Some(departure) if situation.pods.is_some() => {
            let outlooks = situation.outlooks(context, departure).into_iter();
            let all = outlooks
                .filter_map(|(pod, outlook)| Obstacle::of(&situation, departure, pod, outlook));
            let (blocking, others): (Vec<_>, Vec<_>) = all.partition(Obstacle::blocks);
            let waits = if departure.is_draining() || departure.is_deleting() {
                "Its removal waits"
            } else {
                "A drain would wait"
            };
            let outlooks = situation.outlooks(context, departure).into_iter();
            let to_evict: Vec<_> =
                outlooks.filter(|it| matches!(it.1, Outlook::Evicted(_))).map(|it| it.0).collect();
            let refusals =
                into.noting(refusers::webhooks(context, &to_evict).await).unwrap_or_default();
            match blocking.len() {
                0 if refusals.is_empty() => into.add("No pod stands in the way of its removal."),
                0 => {}
                count => into.add(format!("{waits} for {}:", counted(count, "pod"))),
            }
            list(blocking, into);
            into.reasons.extend(refusals);
            if !others.is_empty() {
                into.add("Its other pods:");
            }
            list(others, into);
        }
        Some(_) => {}
        None => {
            deterrents(context, &situation, &object["metadata"]["annotations"], into).await;
            let budget = into.noting(refusers::pool_budget(context, &situation.node).await);
            into.reasons.extend(budget.flatten());
        }
    }
    removers_say(context, name, into).await;
}

pub async fn explain_claim(context: &Context<'_>, name: &str, into: &mut Explanation) {
    let Some(claims) = into.noting(context.cluster.list_custom::<NodeClaim>(GROUP, PLURAL).await)
    else {
        return into.add(format!("NodeClaim {name} could not be read."));
    };
    let claim = claims.iter().find(|claim| claim.metadata.name == name);
    match claim.map(|claim| &*claim.status.node_name) {
        None => {
            let near = hint(name, claims.iter().map(|claim| &*claim.metadata.name));
            into.add(format!("There is no NodeClaim {name}.{near}"));
            into.add("The record knows a machine that is gone by its node's name, so ask about node/NAME.");
        }
        Some("") => into.add(format!(
            "NodeClaim {name} has no node yet, so lastcall has nothing to do with it."
        )),
        Some(node) => {
            into.add(format!("NodeClaim {name} is the machine of node {node}."));
            explain(context, node, into).await;
        }
    }
    into.exists = Some(claim.is_some());
    removers_say(context, name, into).await;
}

fn list(obstacles: Vec<Obstacle>, into: &mut Explanation) {
    into.reasons.extend(
        obstacles.iter().take(PODS_SHOWN).map(|it| format!("  {}: {}", it.facts.pod, it.words)),
    );
    into.pods.extend(obstacles.into_iter().map(|it| it.facts));
}

/// What keeps the cluster's autoscalers from choosing a node that is open.
async fn deterrents(
    context: &Context<'_>,
    situation: &Situation,
    annotations: &Value,
    into: &mut Explanation,
) {
    let node = &situation.node;
    let removers = into.noting(Removers::find(context.cluster, std::slice::from_ref(node)).await);
    let manages = |it: &&Remover| {
        it.node_labels.is_empty()
            || it.node_labels.iter().any(|key| node.metadata.labels.contains_key(*key))
    };
    let seen = removers.iter().flat_map(|it| &it.seen).map(|it| it.remover);
    let autoscalers: BTreeMap<_, _> =
        seen.filter(|it| it.refusable).filter(manages).map(|it| (it.name, it)).collect();
    for (who, remover) in autoscalers {
        if let Some(key) = remover.node_opt_out.filter(|key| annotations[key] == "true") {
            into.add(format!("It is annotated {key}, so {who} does not choose it."));
        }
        let departure =
            departure_by(remover, &situation.config, context.now).with_enforcement(false);
        let outlooks = situation.outlooks(context, &departure).into_iter();
        let all =
            outlooks.filter_map(|(pod, outlook)| Obstacle::of(situation, &departure, pod, outlook));
        let blocking: Vec<_> = all.filter(Obstacle::blocks).collect();
        if !blocking.is_empty() {
            into.add(format!(
                "{who} does not choose it because of {}:",
                counted(blocking.len(), "pod")
            ));
        }
        list(blocking, into);
    }
}

/// The last events that removers have written about an object, one for each reason.
async fn removers_say(context: &Context<'_>, name: &str, into: &mut Explanation) {
    let about = ListParams::default().fields(&format!("involvedObject.name={name}"));
    let events = into.noting(context.cluster.list::<core::Event, core::Event>(None, about).await);
    let said = events.into_iter().flatten().filter_map(|event| {
        let mut signatures =
            event.source.and_then(|it| it.component).into_iter().chain(event.reporting_component);
        let who = signatures.find_map(|name| Remover::of_program(&name))?.name;
        let time = event.last_timestamp.or(event.metadata.creation_timestamp)?.0;
        Some((time, who, event.reason?, event.message?))
    });
    let mut said: Vec<_> = said.collect();
    said.sort();
    let latest: BTreeMap<_, _> = said.iter().map(|it| ((it.1, &it.2), it)).collect();
    let mut latest: Vec<_> = latest.into_values().collect();
    latest.sort();
    for (time, who, reason, message) in latest.into_iter().rev().take(EVENTS_SHOWN) {
        into.add(format!("At {time:.0}, {who} reported {reason}: {message}"));
    }
}

async fn absent(context: &Context<'_>, name: &str, history: &History, into: &mut Explanation) {
    let of_kind = |kind| history.entries.iter().filter(move |entry| entry.kind == kind);
    if let Some(last) =
        of_kind(Kind::NodeRemoved).next_back().or(of_kind(Kind::PodLost).next_back())
    {
        into.add(format!("Node {name} went at {:.0}.", last.time));
        into.reasons.extend(past::who_asked(name, &history.entries, context.now));
        let mut causes = BTreeMap::<_, usize>::new();
        for loss in of_kind(Kind::PodLost) {
            *causes.entry(loss.cause.map(|it| format!(" {}.", it.advice()))).or_default() +=
                loss.pod_count;
        }
        if causes.is_empty() {
            into.add("No lost pod is on record for it.");
        }
        for (advice, count) in causes {
            into.add(format!(
                "{} died with it.{}",
                counted(count, "pod"),
                advice.unwrap_or_default()
            ));
        }
    } else if into.exists.is_none() {
        into.add(format!("Node {name} could not be read."));
    } else if history.entries.is_empty() {
        let nodes = nodes::list(context.cluster, ListParams::default()).await.unwrap_or_default();
        into.add(format!(
            "There is no node {name}.{}",
            hint(name, nodes.iter().map(|it| &*it.metadata.name))
        ));
        into.add(past::not_involved(history));
    } else {
        into.add(format!("Node {name} is gone, and its removal is not on record."));
    }
}

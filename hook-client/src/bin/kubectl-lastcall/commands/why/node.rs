//! Why a node is closed, will not go, or went.

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use lastcall_api::{ClearanceKind, seconds};
use lastcall_rules::Pod;

use super::explanation::{Context, Explanation, hint};
use super::holds;
use crate::cluster::Cluster;
use crate::cluster::nodes::{self, Node};
use crate::cluster::pods;
use crate::history::Kind;
use crate::terminal::output::counted;

const PODS_SHOWN: usize = 250;

pub async fn explain(cluster: &Cluster, context: &Context, name: &str, into: &mut Explanation) {
    into.entries = context.of_node(name).cloned().collect();
    let read = into.noting(nodes::get(cluster, name).await);
    into.exists = read.as_ref().map(Option::is_some);
    let Some(node) = read.flatten() else { return absent(cluster, context, name, into).await };

    let closures = closures(context, &node);
    let is_cordoned = node.spec.unschedulable;
    let refusal = context.of_node(name).rfind(|entry| entry.is_verdict());
    let refusal = refusal.filter(|entry| entry.kind == Kind::ScaleDownAborted && !entry.advisory);
    let is_going = !closures.is_empty() || is_cordoned || refusal.is_some();
    if closures.is_empty() {
        let cordon = if is_cordoned { " It is cordoned, which does not close it." } else { "" };
        into.add(format!("Node {name} is open, so lastcall keeps no pod off it.{cordon}"));
    }
    into.reasons.extend(closures);
    if let Some(refusal) = refusal {
        into.add(format!(
            "Its last scale-down was aborted at {:.0}: {}.",
            refusal.time, refusal.message
        ));
    }
    if let Some(claim) = crate::cluster::claim::describe(&node) {
        into.add(claim);
    }
    if !is_going {
        return into.add(
            "Nothing is removing it that lastcall knows of, so lastcall has nothing to do with it.",
        );
    }
    let Some(pods) = into.noting(pods::on_node(cluster, name).await) else { return };
    let holding: Vec<_> = pods
        .iter()
        .filter_map(|pod| Some(format!("  {pod}: {}.", holding(context, &pod.pod)?)))
        .collect();
    into.add(match holding.len() {
        0 => "No pod holds it, so it waits only for whatever is removing it.".into(),
        count => format!("It is held by {}:", counted(count, "pod")),
    });
    into.reasons.extend(holding.into_iter().take(PODS_SHOWN));
}

pub fn holding(context: &Context, pod: &Pod) -> Option<String> {
    let name = pod.id().to_string();
    let announced = context.members.iter().flat_map(|member| &member.held_jobs);
    let announced = announced.filter(|job| job.pod == name).map(|job| job.until);
    let recorded = context
        .of_node(&pod.spec.node_name)
        .filter(|entry| !entry.advisory && entry.pods.iter().any(|held| held.to_string() == name));
    let until = announced.chain(recorded.filter_map(|entry| entry.until)).max();
    let until = until.filter(|_| !context.namespaces.of(&context.settings, pod).exempt);
    holds::hold(pod, &context.settings, until.filter(|until| *until > context.now), context.now)
}

/// A sentence for each thing that closes the node, or that would.
pub fn closures(context: &Context, node: &Node) -> Vec<String> {
    let name = &node.metadata.name;
    let facts = node.facts(&context.settings);
    let by_taint = facts.taints.first().map(|taint| {
        let key = &taint.key;
        let max_age = context.settings.max_taint_age;
        let let_in = context.of_node(name).rfind(|entry| {
            entry.kind == Kind::ScaleDownCleared && entry.taint.as_deref() == Some(key)
        });
        let ends = let_in.and_then(|entry| entry.time.checked_add(max_age).ok());
        let limit = match ends.filter(|ends| *ends > context.now) {
            Some(ends) => format!("{ends:.0}"),
            None => format!("it is {} old", humantime::format_duration(max_age)),
        };
        if context.members.is_empty() {
            format!("Node {name} has taint {key}, but no replica of lastcall is seen that could close it.")
        } else if context.members.iter().any(|member| member.stuck_nodes.contains(name)) {
            format!("Node {name} has had taint {key} for longer than maxTaintAge, so that no longer closes it. If its autoscaler gave up, run `kubectl taint node {name} {key}-`.")
        } else if context.settings.audit {
            format!("Node {name} would be closed by taint {key}, but lastcall is in audit mode.")
        } else if node.metadata.deletion_timestamp.is_some() {
            format!("Node {name} is closed by taint {key}. It is being deleted, so it stays closed until it is gone.")
        } else {
            format!("Node {name} is closed by taint {key}, until that is removed or else until {limit}. It stays closed for longer while a job is waited for.")
        }
    });
    let standing = context.clearances.iter().filter(|clearance| {
        clearance.node() == name
            && clearance.stands()
            && clearance.spec.kind() == ClearanceKind::Full
    });
    let by_clearances = standing.map(|clearance| {
        let (id, spec) = (clearance.name_any(), &clearance.spec);
        let created = clearance.creation_timestamp().map_or(context.now, |time| time.0);
        let until = created.checked_add(seconds(spec.ttl_seconds)).unwrap_or(Timestamp::MAX);
        let who = spec.requester.as_deref().unwrap_or("an unnamed caller");
        format!("Node {name} is closed by clearance {id}, which {who} asked for, until {until:.0}. To end it, run `kubectl lastcall release {id}`.")
    });
    by_taint.into_iter().chain(by_clearances).collect()
}

async fn absent(cluster: &Cluster, context: &Context, name: &str, into: &mut Explanation) {
    let removal = context.of_node(name).rfind(|entry| entry.kind == Kind::NodeRemoved);
    let losses: Vec<_> =
        context.of_node(name).filter(|entry| entry.kind == Kind::PodLost).collect();
    if let Some(last) = removal.or(losses.last().copied()) {
        let scale_down = context.scale_down(name, context.now);
        into.add(format!("Node {name} went at {:.0}, in {scale_down}.", last.time));
        let count = losses.iter().map(|entry| entry.pod_count).sum();
        into.add(match losses.last() {
            Some(one) => format!("{} died with it: {}.", counted(count, "pod"), one.detail()),
            None => "No lost pod is on record for it.".into(),
        });
    } else if into.exists.is_none() {
        into.add(format!("Node {name} could not be read."));
    } else if into.entries.is_empty() {
        let nodes = nodes::list(cluster, ListParams::default()).await.unwrap_or_default();
        let known = nodes.iter().map(|node| &*node.metadata.name);
        let known = known.chain(context.history.entries.iter().map(|entry| &*entry.node));
        into.add(format!("There is no node {name}.{}", hint(name, known)));
        into.add(context.not_involved());
    } else {
        into.add(format!("Node {name} is gone, and its removal is not on record."));
    }
}

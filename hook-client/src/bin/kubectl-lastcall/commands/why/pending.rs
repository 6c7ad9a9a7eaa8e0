//! Why a pod has no node.

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use lastcall_rules::Pod;
use lastcall_rules::nodes::node::CLOSED_LABEL;
use lastcall_rules::pods::affinity::{Affinity, NodeAffinity, Term};
use serde::Deserialize;
use serde_json::Value;

use super::explanation::{Context, Explanation};
use crate::cluster::nodes::{self, Node};
use crate::cluster::pods::NodePod;
use crate::history::{Entry, Kind};
use crate::terminal::output::counted;

/// On a claim whose volume is being made for that node.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// `entries` are the pod's own. Gives whether lastcall has a part in it.
pub async fn explain(
    context: &Context<'_>,
    pod: &Value,
    entries: &[&Entry],
    into: &mut Explanation,
) -> bool {
    let NodePod { pod: facts, .. } = pod.clone().into();
    let is_ours = |term: &Term| term.match_expressions.iter().any(|it| it.key == CLOSED_LABEL);
    let affinity = facts.spec.affinity.as_deref();
    let is_steered = affinity.and_then(Affinity::terms).unwrap_or_default().iter().any(is_ours);
    let prefers_open =
        affinity.iter().flat_map(|it| it.preferences()).any(|it| is_ours(&it.preference));
    let denials = entries.iter().filter(|it| it.kind == Kind::BindingRejected && !it.advisory);
    let (count, last) =
        (denials.clone().map(|entry| entry.count).sum(), denials.clone().next_back());
    if let Some(Entry { time, node, message, .. }) = last {
        into.add(format!(
            "lastcall denied it a node {}, last at {time:.0}: {message}.",
            counted(count, "time")
        ));
        let tie = into.noting(tying_claim(context, &facts, node).await).flatten();
        into.add(match tie {
            Some(claim) => format!(
                "The volume of its claim {claim} ties it to node {node}, since no open node can use that volume. \
                 Reopen that node, add one like it, or delete the claim and create the pod anew."
            ),
            None if prefers_open => format!(
                "It only prefers open nodes, so it waits while a closed node such as {node} is the only one with room, \
                 and no autoscaler adds a node for it. Add a node, make room on an open one, or finish or undo that node's removal."
            ),
            None => "If its scheduler keeps choosing that node or has stopped trying, create the pod anew, and it is steered elsewhere.".into(),
        });
    }
    if is_steered {
        into.add(format!("lastcall steered it away from closed nodes, with an affinity on {CLOSED_LABEL}. If it fits no other node, add one or reopen one of those."));
    }
    let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    let says =
        conditions.filter(|it| it["type"] == "PodScheduled").find_map(|it| it["message"].as_str());
    into.reasons.extend(says.map(|says| format!("Its scheduler says: {says}")));
    last.is_some() || is_steered
}

/// The name of a claim of the pod whose volume no node in service can use.
async fn tying_claim(context: &Context<'_>, pod: &Pod, denied: &str) -> Result<Option<String>> {
    let (cluster, mut all_nodes) = (context.cluster, None);
    for name in pod.claims().filter(|name| lastcall_rules::text::is_object_name(name)) {
        let claim =
            cluster.get::<core::PersistentVolumeClaim, Value>(Some(&pod.metadata.namespace), &name);
        let claim = claim.await?.unwrap_or_default();
        let Some(bound) = claim["spec"]["volumeName"]
            .as_str()
            .filter(|it| lastcall_rules::text::is_object_name(it))
        else {
            if claim["metadata"]["annotations"][SELECTED_NODE] == denied {
                return Ok(Some(name));
            }
            continue;
        };
        let volume =
            cluster.get::<core::PersistentVolume, Value>(None, bound).await?.unwrap_or_default();
        let Ok(required @ Some(_)) =
            Deserialize::deserialize(&volume["spec"]["nodeAffinity"]["required"])
        else {
            continue;
        };
        let affinity = Affinity {
            node_affinity: Some(NodeAffinity { required, preferred: None }),
            pod_affinity: None,
            pod_anti_affinity: None,
        };
        let can_use = |node: &Node| {
            node.facts(&context.config).is_in_service()
                && affinity.allows(&node.metadata.name, |key| {
                    node.metadata.labels.get(key).map(String::as_str)
                })
        };
        if all_nodes.is_none() {
            all_nodes = Some(nodes::list(cluster, ListParams::default()).await?);
        }
        if !all_nodes.iter().flatten().any(can_use) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

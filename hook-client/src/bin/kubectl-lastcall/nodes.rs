//! Finding and cordoning nodes.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use lastcall_rules::{Taint, TaintKeys};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::{Cluster, code};
use crate::output::some_of;
use crate::target::Target;

/// How many edits away a name may be and still be offered as what was meant.
const NEAR: usize = 2;

/// The few fields of a Node that the command line uses.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: NodeMeta,
    pub spec: NodeSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeMeta {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Timestamp,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
}

impl Node {
    pub fn closing_taint(&self, keys: &TaintKeys) -> Option<&Taint> {
        self.spec.taints.iter().find(|taint| keys.kind_of(taint).is_some())
    }
}

pub async fn get(cluster: &Cluster, name: &str) -> Result<Option<Node>> {
    let node = cluster.get::<core::Node, _>(None, name).await;
    node.with_context(|| format!("could not read node {name}"))
}

pub async fn list(cluster: &Cluster, params: ListParams) -> Result<Vec<Node>> {
    cluster.list::<core::Node, _>(None, params).await.context("could not list nodes")
}

pub fn find<'a>(nodes: &'a [Node], target: &Target) -> Result<Option<&'a Node>> {
    let id = match target {
        Target::Name(name) => return Ok(nodes.iter().find(|node| node.metadata.name == *name)),
        Target::ProviderId(id) => id,
    };
    let mut found: Vec<_> =
        nodes.iter().filter(|node| node.spec.provider_id.eq_ignore_ascii_case(id)).collect();
    if found.len() > 1 {
        let names = some_of(found.iter().map(|node| &node.metadata.name), found.len());
        bail!("several nodes have the provider ID {id} ({names}); name the one that you mean");
    }
    Ok(found.pop())
}

/// Says that there is no such node, and what may have been meant.
pub fn not_found(nodes: &[Node], target: &Target) -> String {
    let typed = target.to_string();
    let (what, of): (_, fn(&Node) -> &String) = match target {
        Target::Name(_) => ("name", |node| &node.metadata.name),
        Target::ProviderId(_) => ("provider ID", |node| &node.spec.provider_id),
    };
    let distance = |known: &str| {
        // A host name without its domain, or an instance ID without its zone.
        let abridged = known.split('.').next() == Some(&typed)
            || known.rsplit('/').next() == typed.rsplit('/').next();
        if abridged { 0 } else { strsim::damerau_levenshtein(known, &typed) }
    };
    let nearest = nodes.iter().map(of).map(|known| (distance(known), known)).min();
    match nearest.filter(|(distance, _)| *distance <= NEAR) {
        Some((_, near)) => format!("no node has the {what} {typed}; did you mean {near}?"),
        None => format!("no node has the {what} {typed}"),
    }
}

/// Cordons the node if it is still as it was read, so that the cordon is known to be this run's.
/// `false` means that it has changed or gone.
pub async fn cordon(cluster: &Cluster, node: &Node) -> Result<bool> {
    let unchanged = json!({"resourceVersion": node.metadata.resource_version});
    match set_unschedulable(cluster, node, unchanged, true).await {
        Ok(()) => Ok(true),
        Err(error) if matches!(code(&error), Some(404 | 409)) => Ok(false),
        Err(error) => Err(error.context(format!("could not cordon {}", node.metadata.name))),
    }
}

/// Uncordons the node, unless it has gone or another has taken its name.
pub async fn uncordon(cluster: &Cluster, node: &Node) -> Result<()> {
    let same_node = json!({"uid": node.metadata.uid});
    let Err(error) = set_unschedulable(cluster, node, same_node, false).await else {
        return Ok(());
    };
    match get(cluster, &node.metadata.name).await {
        Ok(None) => Ok(()),
        Ok(Some(now)) if now.metadata.uid != node.metadata.uid || !now.spec.unschedulable => Ok(()),
        _ => Err(error.context(format!("could not uncordon {}", node.metadata.name))),
    }
}

async fn set_unschedulable(
    cluster: &Cluster,
    node: &Node,
    precondition: Value,
    unschedulable: bool,
) -> Result<()> {
    let patch = json!({"metadata": precondition, "spec": {"unschedulable": unschedulable}});
    let params =
        PatchParams { field_manager: Some("kubectl-lastcall".into()), ..Default::default() };
    let api = Api::<core::Node>::all(cluster.kube.clone());
    cluster.call(api.patch_metadata(&node.metadata.name, &params, &Patch::Merge(patch))).await?;
    Ok(())
}

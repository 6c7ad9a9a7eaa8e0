//! `release`: gives up a clearance, or all that `clear` and `remove` hold on a node.

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;

use crate::args::Format;
use crate::args::target::Target;
use crate::cluster::claim;
use crate::cluster::nodes::{self, Node};
use crate::cluster::{Cluster, code};
use crate::history;
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, counted, say};

const PREFIXES: [&str; 3] =
    ["nodeclearance.lastcall.internal/", "nodeclearances/", "nodeclearance/"];

pub async fn run(cluster: &Cluster, given: &str, format: Format) -> Result<Exit> {
    let name = PREFIXES.iter().find_map(|prefix| given.strip_prefix(prefix)).unwrap_or(given);
    let node_name = Target::parse_name(given).ok();
    let is_only_a_node = node_name.as_ref().is_some_and(|node| node != name);

    let (released, message) = if !is_only_a_node && cluster.lastcall.release(name).await? {
        (true, format!("Released {name}. Any cordon or taint stays."))
    } else if let Some(node) = find(cluster, node_name).await? {
        release_node(cluster, &node).await?
    } else {
        let hint = "`kubectl get nodeclearances` lists them";
        (false, format!("There is no clearance or node {name}. {hint}."))
    };
    match format {
        Format::Text => say(message),
        _ => output::data(format, &json!({"name": name, "released": released})),
    }
    Ok(if released { Exit::Success } else { Exit::Gone })
}

/// Releasing a clearance needs no right to read nodes.
async fn find(cluster: &Cluster, name: Option<String>) -> Result<Option<Node>> {
    let Some(name) = name else { return Ok(None) };
    match nodes::get(cluster, &name).await {
        Err(error) if code(&error) == Some(403) => Ok(None),
        found => found,
    }
}

async fn release_node(cluster: &Cluster, node: &Node) -> Result<(bool, String)> {
    let name = &node.metadata.name;
    let mut count = 0;
    for clearance in history::clearances(cluster).await?.warn() {
        // The taint gate's clearances guard an autoscaler's scale-down, and end with it.
        let is_callers = clearance.spec.taint_gate.is_none();
        if clearance.spec.node_name == *name && clearance.stands() && is_callers {
            count += usize::from(cluster.lastcall.release(&clearance.name_any()).await?);
        }
    }
    let was_marked = nodes::update(cluster, node, claim::forget).await? == Some(true);

    let marks = if was_marked { ", and the marks of `remove`" } else { "" };
    let cordon = if node.spec.unschedulable { " It is still cordoned." } else { "" };
    Ok(if count == 0 && !was_marked {
        (false, format!("Node {name} has no standing clearance and no claim.{cordon}"))
    } else {
        (true, format!("Released node {name}: {}{marks}.{cordon}", counted(count, "clearance")))
    })
}

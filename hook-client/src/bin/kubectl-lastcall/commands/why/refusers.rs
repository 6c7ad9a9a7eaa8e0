//! Who else can keep a node from going: another webhook, or its `NodePool`'s disruption budget.

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{EvictParams, ListParams, PostParams};
use lastcall_rules::removers::node_claim::GROUP;
use lastcall_rules::removers::node_pool::{self, NodePool, OWNER};

use super::explanation::Context;
use crate::cluster::nodes::{self, Node};
use crate::cluster::pods::NodePod;
use crate::cluster::{status, webhooks};
use crate::terminal::output::{counted, some_of};

const PODS_TRIED: usize = 20;

/// Tries each eviction as a dry run, if another webhook sees evictions.
pub async fn webhooks(context: &Context<'_>, pods: &[&NodePod]) -> Result<Vec<String>> {
    let others = webhooks::covering(context.cluster, "eviction").await?;
    let params = EvictParams {
        post_options: PostParams { dry_run: true, ..PostParams::default() },
        delete_options: None,
    };
    let mut said = Vec::new();
    for found in pods.iter().filter(|_| !others.is_empty()).take(PODS_TRIED) {
        let pods = Api::<core::Pod>::namespaced(
            context.cluster.without_retries()?,
            &found.pod.metadata.namespace,
        );
        let answer = context.cluster.call(pods.evict(&found.pod.metadata.name, &params)).await;
        let Some(refusal) = answer.as_ref().err().and_then(status) else { continue };
        if others.iter().any(|it| refusal.message.contains(&it.webhook)) {
            said.push(format!(
                "Another webhook refuses the eviction of {found}: {}",
                refusal.message
            ));
        } else if refusal.message.contains("cannot create resource") {
            let names = some_of(others.iter().map(|it| &it.webhook), others.len());
            return Ok(vec![format!(
                "Other webhooks can refuse an eviction too: {names}. With the right to evict pods, this command tells whether they do."
            )]);
        }
    }
    Ok(said)
}

/// For a node that nothing is removing.
pub async fn pool_budget(context: &Context<'_>, node: &Node) -> Result<Option<String>> {
    let Some((key, name)) =
        OWNER.node_labels.iter().find_map(|key| node.metadata.labels.get_key_value(*key))
    else {
        return Ok(None);
    };
    let (pools, nodes) = tokio::try_join!(
        context.cluster.list_custom::<NodePool>(GROUP, node_pool::PLURAL),
        nodes::list(context.cluster, ListParams::default().labels(&format!("{key}={name}"))),
    )?;
    let Some(allowed) =
        pools.iter().find(|it| it.name == *name).and_then(|it| it.may_disrupt(nodes.len()))
    else {
        return Ok(None);
    };
    let is_disrupted = |node: &&Node| {
        let facts = node.facts(&context.config);
        facts.deleting
            || !facts.ready
            || facts.taints.iter().any(|it| OWNER.taints.contains(&&*it.key))
    };
    let going: Vec<_> = nodes.iter().filter(is_disrupted).map(|it| &it.metadata.name).collect();
    Ok((going.len() >= allowed).then(|| match going.first() {
        Some(first) if allowed > 0 => format!(
            "NodePool {name} lets {} disrupt {} at a time, and that is used up by {}. To see what that waits for, ask about node/{first}.",
            OWNER.name,
            counted(allowed, "node"),
            some_of(&going, going.len()),
        ),
        _ => format!("The disruption budget of NodePool {name} allows no node to be disrupted."),
    }))
}

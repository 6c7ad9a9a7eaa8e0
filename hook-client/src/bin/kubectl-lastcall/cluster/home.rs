//! Whether lastcall stands in the way of a drain of the only node that can run it.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use lastcall_rules::{Config, Pod};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{Cluster, labelled};
use super::caveats::{Caveat, Mend};
use super::nodes::Node;

const OURS: &str = "app.kubernetes.io/name=lastcall";

/// The one node that can run a replica.
pub struct Home {
    node: String,
    /// Its own disruption budget lets the first replica go, and then waits for that to be replaced.
    keeps_a_replica: bool,
}

impl Home {
    /// Where lastcall is not installed, it goes by the chart's defaults.
    pub async fn find(cluster: &Cluster, nodes: &[Node], config: &Config) -> Result<Option<Self>> {
        let (deployments, budgets) = tokio::try_join!(
            cluster.list::<Deployment, Value>(None, labelled(OURS)),
            cluster.list::<PodDisruptionBudget, IgnoredAny>(None, labelled(OURS)),
        )?;
        let default = json!({"spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}});
        let spec = deployments.first().map(|it| &it["spec"]);
        let pod = Pod::deserialize(spec.map_or(&default, |it| &it["template"]))?;
        let mut homes = nodes.iter().filter(|node| could_run(node, &pod, config));
        let keeps_a_replica =
            spec.is_none_or(|it| it["replicas"].as_u64() > Some(1) && !budgets.is_empty());
        let only = homes.next().filter(|_| homes.next().is_none());
        Ok(only.map(|node| Self { node: node.metadata.name.clone(), keeps_a_replica }))
    }

    pub fn caveats(&self, config: &Config) -> Vec<Caveat> {
        let caveat = |how: &str, fix: &str, value| Caveat {
            problem: format!(
                "Only node {} can run lastcall, so a drain of it would hang: {how}",
                self.node
            ),
            fix: format!("let lastcall run on a second node, or set {fix}"),
            value: Some(value),
        };
        let budget = self.keeps_a_replica.then(|| {
            caveat(
                "its own disruption budget keeps the last replica",
                "disruptionBudget.enabled=false",
                Mend::NoOwnBudget,
            )
        });
        let fails_closed = config.gates.let_finish && !config.gates.let_finish_fail_open;
        let evictions = fails_closed.then(|| {
            caveat(
                "evictions fail once the replicas have gone",
                "letFinish.failOpen=true",
                Mend::FailOpen,
            )
        });
        budget.into_iter().chain(evictions).collect()
    }
}

/// A cordon, a removal or a node's trouble may pass, so none of them counts.
fn could_run(node: &Node, pod: &Pod, config: &Config) -> bool {
    let (labels, mut taints) = (&node.metadata.labels, node.spec.taints.iter());
    let label = |key: &str| labels.get(key).map(String::as_str);
    taints.all(|it| {
        it.effect == "PreferNoSchedule"
            || it.key.starts_with("node.kubernetes.io/")
            || config.taints.remover(&it.key).is_some()
            || pod.tolerates(&it.key, Some(&it.value), &it.effect)
    }) && pod.spec.node_selector.iter().all(|(key, value)| label(key) == Some(value))
        && pod.spec.affinity.as_ref().is_none_or(|it| it.allows(&node.metadata.name, label))
}

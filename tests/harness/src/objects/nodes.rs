//! Nodes, which exist only in the API server.

use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{TENANT_LABEL, merge};
use crate::{Cluster, Named, Route, from_json, unique};

pub const CLUSTER_AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";

/// A ready node with room for 110 pods, and the provider ID `local:///NAME`.
#[must_use]
pub struct NodeBuilder<'a> {
    cluster: &'a Cluster,
    name: String,
    changes: Value,
}

impl NodeBuilder<'_> {
    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    pub fn provider_id(self, id: &str) -> Self {
        self.with(json!({"spec": {"providerID": id}}))
    }

    pub fn labelled(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }

    pub fn annotated(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    /// Born with this taint, which so never passes the taint gate.
    pub fn tainted(self, key: &str) -> Self {
        self.with(json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}))
    }

    pub fn pod_capacity(self, pods: u32) -> Self {
        let room = json!({"pods": pods.to_string()});
        self.with(json!({"status": {"capacity": room, "allocatable": room}}))
    }

    /// Merges any other fields into the node.
    pub fn with(mut self, fields: Value) -> Self {
        merge(&mut self.changes, fields);
        self
    }

    pub async fn create(self) -> Node {
        let name = &self.name;
        let room = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
        let mut node = json!({
            "metadata": {"name": name, "labels": {
                TENANT_LABEL: self.cluster.namespace(),
                "kubernetes.io/hostname": name,
                "kubernetes.io/os": "linux",
            }},
            "spec": {"providerID": format!("local:///{name}")},
            "status": {
                "capacity": room,
                "allocatable": room,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        });
        merge(&mut node, self.changes);
        let nodes = self.cluster.nodes();
        nodes.create(&PostParams::default(), &from_json(node)).await.expect("create a node")
    }
}

impl Cluster {
    pub fn nodes(&self) -> Api<Node> {
        Api::all(self.client())
    }

    pub fn node(&self) -> NodeBuilder<'_> {
        NodeBuilder { cluster: self, name: unique("node"), changes: json!({}) }
    }

    pub async fn add_node(&self) -> Node {
        self.node().create().await
    }

    /// Adds nodes that each hold `pods_on_each` pods, with `writers` requests at a time.
    pub async fn add_busy_nodes(&self, nodes: u64, pods_on_each: u64, writers: usize) -> Vec<Node> {
        let nodes: Vec<Node> =
            stream::iter(0..nodes).map(|_| self.add_node()).buffered(writers).collect().await;
        let places = nodes.iter().flat_map(|node| (0..pods_on_each).map(move |_| node));
        let place = |node| async move {
            drop(self.pod().place(node, Route::NodeName).await.expect("place a pod"));
        };
        stream::iter(places).for_each_concurrent(writers, place).await;
        nodes
    }

    /// The node as it is stored now.
    pub async fn current_node(&self, node: &Node) -> Node {
        self.nodes().get(node.name()).await.expect("read the node")
    }

    pub async fn delete_node(&self, node: &Node) {
        self.nodes().delete(node.name(), &DeleteParams::default()).await.expect("delete the node");
    }

    /// A request for each, since one for the collection must delete them in turn within its timeout.
    pub async fn delete_nodes(&self, nodes: &[Node], writers: usize) {
        stream::iter(nodes).for_each_concurrent(writers, |node| self.delete_node(node)).await;
    }

    /// Sends a merge patch.
    pub async fn patch_node(&self, node: &Node, patch: Value) -> kube::Result<Node> {
        self.nodes().patch(node.name(), &PatchParams::default(), &Patch::Merge(patch)).await
    }

    pub async fn cordon(&self, node: &Node) {
        self.patch_node(node, json!({"spec": {"unschedulable": true}})).await.expect("cordon");
    }

    pub async fn uncordon(&self, node: &Node) {
        self.patch_node(node, json!({"spec": {"unschedulable": null}})).await.expect("uncordon");
    }

    pub async fn is_cordoned(&self, node: &Node) -> bool {
        self.current_node(node).await.spec.and_then(|spec| spec.unschedulable) == Some(true)
    }

    /// Adds a `NoSchedule` taint. Panics if the taint gate refuses it.
    pub async fn taint(&self, node: &Node, key: &str) {
        self.try_taint(node, key).await.expect("taint the node");
    }

    /// Adds a `NoSchedule` taint whose value is the time, as Cluster Autoscaler does.
    pub async fn try_taint(&self, node: &Node, key: &str) -> kube::Result<Node> {
        let value = jiff::Timestamp::now().as_second().to_string();
        let taint = json!({"key": key, "value": value, "effect": "NoSchedule"});
        self.try_add_taint(node, from_json(taint)).await
    }

    pub async fn try_add_taint(&self, node: &Node, taint: Taint) -> kube::Result<Node> {
        self.update_taints(node, |taints| taints.push(taint.clone())).await
    }

    pub async fn untaint(&self, node: &Node, key: &str) {
        let updated = self.update_taints(node, |taints| taints.retain(|taint| taint.key != key));
        updated.await.expect("untaint the node");
    }

    async fn update_taints(
        &self,
        node: &Node,
        change: impl Fn(&mut Vec<Taint>),
    ) -> kube::Result<Node> {
        // As Cluster Autoscaler and client-go do.
        let deadline = Instant::now() + Duration::from_secs(5);
        let mut told_to_wait = 0;
        loop {
            let mut node = self.nodes().get(node.name()).await?;
            change(node.spec.get_or_insert_default().taints.get_or_insert_default());
            match self.nodes().replace(node.name(), &PostParams::default(), &node).await {
                Err(kube::Error::Api(status))
                    if status.code == 409 && Instant::now() < deadline =>
                {
                    if status.message.contains("denied the request") {
                        sleep(Duration::from_millis(750)).await;
                    }
                }
                Err(kube::Error::Api(status)) if status.code == 429 && told_to_wait < 10 => {
                    told_to_wait += 1;
                    let wait = status.details.map_or(0, |details| details.retry_after_seconds);
                    sleep(Duration::from_secs(wait.into())).await;
                }
                result => return result,
            }
        }
    }
}

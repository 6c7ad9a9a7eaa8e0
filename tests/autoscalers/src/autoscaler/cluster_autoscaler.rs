//! Cluster Autoscaler, with one node group.

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::Api;
use kube::api::PostParams;
use lastcall_tests::timeline::CPUS_PER_NODE;
use lastcall_tests::{Cluster, TENANT_LABEL, User, from_json};
use serde_json::json;
use tokio::process::Command;

use crate::cell::Size;

pub const FLAGS: [&str; 4] =
    ["--cloud-provider=kwok", "--leader-elect=false", "--v=1", "--scale-down-unneeded-time=30s"];
const NAMESPACE: &str = "kube-system";
const GROUP_LABEL: &str = "kwok-nodegroup";
const TEMPLATES: &str = "kwok-provider-templates";

fn node(cluster: &Cluster, name: &str) -> Node {
    let room = json!({"cpu": CPUS_PER_NODE.to_string(), "memory": "32Gi", "pods": "110"});
    from_json(json!({
        "metadata": {
            "name": name,
            "labels": {GROUP_LABEL: "pool", TENANT_LABEL: cluster.namespace()},
            "annotations": {
                "kwok.x-k8s.io/node": "fake",
                "cluster-autoscaler.kwok.nodegroup/name": "pool",
            },
        },
        "spec": {"providerID": format!("kwok:{name}")},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }))
}

pub async fn set_up(cluster: &Cluster, size: Size) -> Result<()> {
    let config = json!({
        "apiVersion": "v1alpha1",
        "readNodesFrom": "configmap",
        "configmap": {"name": TEMPLATES},
        "nodegroups": {"fromNodeLabelKey": GROUP_LABEL},
        "nodes": {"skipTaint": true},
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [node(cluster, "template")]});
    let maps = Api::<ConfigMap>::namespaced(cluster.client(), NAMESPACE);
    for (name, key, contents) in
        [("kwok-provider-config", "config", config), (TEMPLATES, "templates", list)]
    {
        let map = json!({"metadata": {"name": name}, "data": {key: contents.to_string()}});
        maps.create(&PostParams::default(), &from_json(map)).await?;
    }
    for index in 0..size.nodes() {
        let node = node(cluster, &format!("pool-{index}"));
        cluster.nodes().create(&PostParams::default(), &node).await?;
    }
    Ok(())
}

pub fn configure(user: &User, command: &mut Command) {
    command.env("KWOK_PROVIDER_MODE", "local").env("POD_NAMESPACE", NAMESPACE);
    command.arg("--kubeconfig").arg(&user.kubeconfig);
}

//! Karpenter, with one node pool and one instance type.

use std::path::Path;

use anyhow::{Result, bail};
use futures::StreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use lastcall_tests::{Cluster, Named, TENANT_LABEL, from_json};
use serde_json::json;
use tokio::process::Command;

use crate::load::CPUS_PER_NODE;
use crate::watch::is_ready;

/// The provider keeps this much of each node back.
const RESERVED_MILLICPUS: usize = 100;

pub async fn set_up(cluster: &Cluster, crds: &Path, budget: u8) -> Result<()> {
    let crds = crds.to_string_lossy();
    cluster.kubectl(&["create", "--validate=false", "-f", &crds]).await.success();
    cluster.kubectl(&["wait", "--for=condition=Established", "-f", &crds]).await.success();

    let ready = json!({
        "type": "Ready", "status": "True", "reason": "Ready", "message": "",
        "lastTransitionTime": "2024-01-01T00:00:00Z",
    });
    let class = json!({
        "apiVersion": "karpenter.kwok.sh/v1alpha1",
        "kind": "KWOKNodeClass",
        "metadata": {"name": "pool"},
        "status": {"conditions": [ready]},
    });
    let classes = cluster.define("karpenter.kwok.sh", "v1alpha1", "KWOKNodeClass").await;
    classes.create(&PostParams::default(), &from_json(class)).await?;

    let pool = json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": "pool"},
        "spec": {
            "template": {
                "metadata": {"labels": {TENANT_LABEL: cluster.namespace()}},
                "spec": {
                    "requirements": [],
                    "nodeClassRef": {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "pool"},
                },
            },
            "disruption": {"consolidateAfter": "0s", "budgets": [{"nodes": format!("{budget}%")}]},
        },
    });
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("karpenter.sh", "v1", "NodePool"));
    let pools = Api::<DynamicObject>::all_with(cluster.client(), &resource);
    pools.create(&PostParams::default(), &from_json(pool)).await?;
    Ok(())
}

pub fn command(cluster: &Cluster, program: &Path) -> Result<Command> {
    let is = |key: &str, value: &str| json!({"key": key, "operator": "In", "values": [value]});
    let offered =
        [is("karpenter.sh/capacity-type", "on-demand"), is("topology.kubernetes.io/zone", "a")];
    let cpu = format!("{}m", CPUS_PER_NODE * 1000 + RESERVED_MILLICPUS);
    let instance_types = json!([{
        "name": "standard",
        "architecture": "amd64",
        "operatingSystems": ["linux"],
        "resources": {"cpu": cpu, "memory": "32Gi", "pods": "110"},
        "offerings": [{"Price": 1.0, "Available": true, "Requirements": offered}],
    }]);
    let file = cluster.temp_dir().join("instance-types.json");
    std::fs::write(&file, instance_types.to_string())?;

    let mut command = cluster.command(program);
    command.env("INSTANCE_TYPES_FILE_PATH", file).env("DISABLE_LEADER_ELECTION", "true");
    // Those are only metrics and events, and they cost CPU.
    command.env("DISABLE_CLUSTER_STATE_OBSERVABILITY", "true");
    Ok(command)
}

/// The provider leaves this to a kubelet.
pub async fn make_nodes_ready(cluster: &Cluster) -> Result<()> {
    let nodes = watcher(cluster.nodes(), watcher::Config::default()).default_backoff();
    let mut nodes = nodes.applied_objects().boxed();
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    while let Some(node) = nodes.next().await {
        if let Some(node) = node.ok().filter(|node| !is_ready(node)) {
            let (params, patch) = (PatchParams::default(), Patch::Merge(&ready));
            match cluster.nodes().patch_status(node.name(), &params, &patch).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                patched => drop(patched?),
            }
        }
    }
    bail!("the watch of nodes has ended")
}

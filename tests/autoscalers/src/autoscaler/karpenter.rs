//! Karpenter, with one node pool and one instance type.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use kube::api::{
    ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lastcall_tests::timeline::{CPUS_PER_NODE, Observer, is_ready};
use lastcall_tests::{Cluster, Named, TENANT_LABEL, from_json};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::sleep;
use tokio_util::sync::DropGuard;

use crate::cell::Way;
use crate::run::Run;

/// For how long Jobs have been arriving when the nodes drift, expire or are deleted.
const LEAD: Duration = Duration::from_secs(15);
/// What the set-up may take, besides the peak, before the first nodes expire.
const TIME_TO_SET_UP: Duration = Duration::from_secs(45);
/// The provider keeps this much of each node back.
const RESERVED_MILLICPUS: usize = 100;

fn api(cluster: &Cluster, kind: &str) -> Api<DynamicObject> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("karpenter.sh", "v1", kind));
    Api::all_with(cluster.client(), &resource)
}

fn life_of_a_node(run: &Run) -> Duration {
    TIME_TO_SET_UP + run.peak + LEAD
}

pub async fn set_up(cluster: &Cluster, crds: &Path, run: &Run) -> Result<()> {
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
    });
    let classes = cluster.define("karpenter.kwok.sh", "v1alpha1", "KWOKNodeClass").await;
    classes.create(&PostParams::default(), &from_json(class)).await?;
    let ready = Patch::Merge(json!({"status": {"conditions": [ready]}}));
    classes.patch_status("pool", &PatchParams::default(), &ready).await?;

    // Each way is the only one in its run. Expiry and deletion heed no budget.
    let way = run.cell.scenario.way;
    let consolidate_after = if way == Way::Consolidation { "0s" } else { "Never" };
    let budget = if way.is_voluntary() { run.disruption_budget } else { 0 };
    let life = format!("{}s", life_of_a_node(run).as_secs());
    let pool = json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": "pool"},
        "spec": {
            "template": {
                "metadata": {"labels": {TENANT_LABEL: cluster.namespace()}},
                "spec": {
                    "requirements": [],
                    "expireAfter": if way == Way::Expiry { &life } else { "Never" },
                    "nodeClassRef": {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "pool"},
                },
            },
            "disruption": {
                "consolidateAfter": consolidate_after,
                "budgets": [{"nodes": format!("{budget}%")}],
            },
        },
    });
    api(cluster, "NodePool").create(&PostParams::default(), &from_json(pool)).await?;
    Ok(())
}

async fn change_template(cluster: &Cluster, template: Value) -> Result<()> {
    let patch = Patch::Merge(json!({"spec": {"template": template}}));
    api(cluster, "NodePool").patch("pool", &PatchParams::default(), &patch).await?;
    Ok(())
}

/// Waits until the peak's nodes are about to expire. Those that replace them never will.
pub async fn wait_for_old_age(cluster: &Cluster, run: &Run) -> Result<()> {
    change_template(cluster, json!({"spec": {"expireAfter": "Never"}})).await?;
    let claims = api(cluster, "NodeClaim").list(&ListParams::default()).await?;
    let born = claims.iter().filter_map(ResourceExt::creation_timestamp).min();
    let born = SystemTime::from(born.context("there is no NodeClaim")?.0);
    sleep(life_of_a_node(run).saturating_sub(born.elapsed()? + LEAD)).await;
    Ok(())
}

/// Has every node of the peak replaced, where that does not come by itself.
pub async fn set_off(cluster: &Cluster, way: Way) -> Result<()> {
    sleep(LEAD).await;
    match way {
        Way::Drift => {
            change_template(cluster, json!({"metadata": {"labels": {"image": "new"}}})).await?;
        }
        Way::Deletion => {
            cluster.kubectl(&["delete", "nodes", "--all", "--wait=false"]).await.success();
        }
        _ => {}
    }
    Ok(())
}

/// The provider terminates nothing, and a Node goes only after a write that lastcall could refuse.
/// A real machine is gone by the time that Karpenter first tries that write, so this listens for it.
pub async fn announce_terminations(cluster: &Cluster, observer: Observer) -> DropGuard {
    let rule = json!({
        "apiGroups": ["karpenter.sh"],
        "apiVersions": ["*"],
        "operations": ["UPDATE"],
        "resources": ["nodeclaims/status"],
    });
    let listen = move |request: Value| {
        let observer = observer.clone();
        async move {
            let status = &request["object"]["status"];
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            if conditions.any(|condition| condition["type"] == "InstanceTerminating")
                && let Some(node) = status["nodeName"].as_str()
            {
                observer.announce_termination(node).await;
            }
            true
        }
    };
    cluster.add_webhook(rule, listen).await
}

pub fn configure(cluster: &Cluster, command: &mut Command) -> Result<()> {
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

    command.env("INSTANCE_TYPES_FILE_PATH", file).env("DISABLE_LEADER_ELECTION", "true");
    // Those are only metrics and events, and they cost CPU.
    command.env("DISABLE_CLUSTER_STATE_OBSERVABILITY", "true");
    Ok(())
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

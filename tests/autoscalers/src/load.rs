//! The pods: the peak, and what is left to run after it.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use lastcall_tests::timeline::CPUS_PER_NODE;
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, KARPENTER_TAINT, Named, eventually_within, from_json, unique,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::{interval, sleep};

use crate::cell::{Cell, Load, Scenario, Variant};

const SET_UP_LIMIT: Duration = Duration::from_secs(300);
/// The service whose pods each need a mount pod on their node.
const MOUNTING: &str = "web";
const MOUNT: &str = "mount";

async fn wait_until_running(pods: &Api<Pod>, labels: &str, count: u32) {
    let running = ListParams::default().labels(labels).fields("status.phase=Running");
    eventually_within(SET_UP_LIMIT, &format!("{count} pods are running"), || async {
        sleep(Duration::from_secs(1)).await;
        (pods.list_metadata(&running).await.ok()?.items.len() == count as usize).then_some(())
    })
    .await;
}

/// Pods that each need a node of their own, and leave room on it for its share of the services.
pub struct Peak {
    pods: Api<Pod>,
    nodes: u32,
}

impl Peak {
    /// With a load that tolerates, so do these, which shows that steering keeps no autoscaler from
    /// starting the first node.
    pub async fn begin(cluster: &Cluster, Scenario { size, load, way, .. }: Scenario) -> Self {
        let taints =
            [CLUSTER_AUTOSCALER_TAINT, KARPENTER_TAINT].into_iter().filter(|_| load.tolerates());
        let tolerations: Vec<_> =
            taints.map(|key| json!({"key": key, "operator": "Exists"})).collect();
        let namespace = cluster.add_namespace().await;
        let nodes = if way.is_by_hand() { 0 } else { size.nodes() };
        let cpus = CPUS_PER_NODE - if load.is_for_outages() { 3 * load.cpus() } else { 1 };
        let (resources, ports) = (
            json!({"requests": {"cpu": cpus.to_string()}}),
            json!([{"containerPort": 80, "hostPort": 80}]),
        );
        let container =
            json!({"name": "app", "image": "app", "resources": resources, "ports": ports});
        for _ in 0..nodes {
            let pod = cluster
                .pod()
                .with(json!({"spec": {"tolerations": tolerations, "containers": [container]}}));
            pod.in_namespace(&namespace).schedule().await;
        }
        Self { pods: Api::namespaced(cluster.client(), &namespace), nodes }
    }

    pub async fn wait_until_running(&self) {
        wait_until_running(&self.pods, "", self.nodes).await;
    }

    pub async fn end(self, cluster: &Cluster) -> Result<()> {
        let nodes = cluster.nodes().list_metadata(&ListParams::default()).await?.items;
        let staying = nodes.iter().filter(|node| node.metadata.deletion_timestamp.is_none());
        let (all, staying) = (nodes.len(), staying.count());
        ensure!(
            self.nodes == 0 || (all == self.nodes as usize && staying == all),
            "the peak should have {} nodes. It has {all}, of which {staying} are staying",
            self.nodes
        );
        let now = DeleteParams::default().grace_period(0);
        self.pods.delete_collection(&now, &ListParams::default()).await?;
        Ok(())
    }
}

/// Starts what runs all the time.
pub async fn start_services(
    cluster: &Cluster,
    Scenario { load, size, way, .. }: Scenario,
    start_seconds: u64,
) -> Result<()> {
    let pod = cluster.pod().asking_for_cpus(load.cpus()).starting_for(start_seconds);
    let post = PostParams::default();
    if load.is_for_outages() {
        let under_budgets = if way.is_by_hand() { 2 } else { 0 };
        for (name, count, replicas) in
            [("pair", 3, 2), ("single", 12, 1), ("guarded", under_budgets, 1)]
        {
            for index in 0..count {
                let service =
                    pod.clone().named(&format!("{name}-{index}")).deployment(replicas).await;
                if name == "guarded" {
                    add_budget(cluster, service.name(), ("minAvailable", 1)).await?;
                }
            }
        }
        wait_until_running(&cluster.pods(), "", 18 + under_budgets).await;
    } else if load == Load::Crowded {
        let tolerating = pod.clone().named("tolerating").tolerating_everything();
        for pod in [pod.named(MOUNTING), tolerating] {
            let service = pod.deployment(size.nodes() / 2).await;
            add_budget(cluster, service.name(), ("maxUnavailable", size.most_down())).await?;
        }
        let exempt = cluster.add_exempt_namespace().await;
        let monitor = cluster.pod().named("monitor").in_namespace(&exempt).tolerating_everything();
        monitor.deployment(size.nodes() / 2).await;
        wait_until_running(&Api::namespaced(cluster.client(), &exempt), "", size.nodes() / 2).await;
        let agent = cluster.pod().named("agent").template();
        let agents: DaemonSet = from_json(json!({
            "metadata": {"name": "agent"},
            "spec": {"selector": {"matchLabels": {"app": "agent"}}, "template": agent},
        }));
        Api::namespaced(cluster.client(), cluster.namespace()).create(&post, &agents).await?;
        wait_until_running(&cluster.pods(), &format!("app!={MOUNT}"), 2 * size.nodes()).await;
    } else if load.has_services() {
        pod.deployment(size.nodes()).await;
        wait_until_running(&cluster.pods(), "", size.nodes()).await;
    }
    sleep(Duration::from_secs(start_seconds)).await;
    Ok(())
}

async fn add_budget(cluster: &Cluster, app: &str, (field, pods): (&str, u32)) -> Result<()> {
    let spec = json!({field: pods, "selector": {"matchLabels": {"app": app}}});
    let budget: PodDisruptionBudget = from_json(json!({"metadata": {"name": app}, "spec": spec}));
    Api::namespaced(cluster.client(), cluster.namespace())
        .create(&PostParams::default(), &budget)
        .await?;
    Ok(())
}

/// Stands in for a storage driver, until it is dropped. It keeps a mount pod on each node that has
/// a pod of its service, and deletes that only once those have gone.
pub async fn keep_mounting(cluster: &Cluster) -> Result<()> {
    let node_of = |pod: &Pod| pod.spec.as_ref()?.node_name.clone();
    let mount =
        json!({"metadata": {"labels": {"app": MOUNT}}, "spec": {"restartPolicy": "OnFailure"}});
    let both = ListParams::default().labels(&format!("app in ({MOUNTING},{MOUNT})"));
    loop {
        sleep(Duration::from_secs(1)).await;
        let pods = cluster.pods().list(&both).await?.into_iter();
        let (mounts, users): (Vec<_>, Vec<_>) = pods.partition(|pod| pod.labels()["app"] == MOUNT);
        let mut in_need: HashSet<_> = users.iter().filter_map(node_of).collect();
        // What fails here is tried again in the next round, as a driver would.
        for mount in &mounts {
            if !node_of(mount).is_some_and(|node| in_need.remove(&node)) {
                let now = DeleteParams::default().grace_period(0);
                let _ = cluster.pods().delete(mount.name(), &now).await;
            }
        }
        for node in in_need {
            let pod = cluster.pod().named(&unique(MOUNT)).tolerating_everything();
            let _ = pod
                .with(mount.clone())
                .with(json!({"spec": {"nodeName": node}}))
                .try_create()
                .await;
        }
    }
}

/// Goes on until it is dropped.
pub async fn keep_creating_jobs(cluster: &Cluster, cell: Cell, seed: u64) {
    let Scenario { autoscaler, load, size, .. } = cell.scenario;
    let (mut dice, mut ticks) = (StdRng::seed_from_u64(seed), interval(Duration::from_secs(2)));
    loop {
        ticks.tick().await;
        let seconds = dice.random_range(size.job_seconds());
        let mut pod = cluster.pod().asking_for_cpus(1).running_for(seconds);
        if load.tolerates() {
            pod = pod.tolerating_everything();
        }
        if cell.variant == Variant::Marks {
            let (key, value) = autoscaler.mark();
            pod = pod.annotated(key, value);
        }
        pod.job().await;
    }
}

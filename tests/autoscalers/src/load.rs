//! The pods: the peak, and what is left to run after it.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use lastcall_tests::{Cluster, PodBuilder, eventually_within};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::{interval, sleep};

use crate::cell::{Cell, Load, Variant};

pub const PEAK_NODES: usize = 40;
/// Every pod that is measured asks for one.
pub const CPUS_PER_NODE: usize = 8;
const SERVICE_PODS: u32 = 40;
const BETWEEN_JOBS: Duration = Duration::from_secs(2);
const JOB_SECONDS: std::ops::RangeInclusive<u64> = 10..=90;
const SET_UP_LIMIT: Duration = Duration::from_secs(300);

fn pod_of(cluster: &Cluster, cpus: usize) -> PodBuilder {
    let requests = json!({"cpu": cpus.to_string()});
    let container = json!({"name": "app", "image": "app", "resources": {"requests": requests}});
    cluster.pod().with(json!({"spec": {"containers": [container]}}))
}

async fn wait_until_running(pods: &Api<Pod>, count: usize) {
    let running = ListParams::default().fields("status.phase=Running");
    eventually_within(SET_UP_LIMIT, &format!("{count} pods are running"), || async {
        sleep(Duration::from_secs(1)).await;
        (pods.list_metadata(&running).await.ok()?.items.len() == count).then_some(())
    })
    .await;
}

/// Pods that each need a node of their own, and leave one CPU free on it.
pub struct Peak(Api<Pod>);

impl Peak {
    pub async fn begin(cluster: &Cluster) -> Self {
        let namespace = cluster.add_namespace().await;
        for _ in 0..PEAK_NODES {
            pod_of(cluster, CPUS_PER_NODE - 1).in_namespace(&namespace).schedule().await;
        }
        Self(Api::namespaced(cluster.client(), &namespace))
    }

    pub async fn wait_until_running(&self) {
        wait_until_running(&self.0, PEAK_NODES).await;
    }

    pub async fn end(self, cluster: &Cluster) -> Result<()> {
        let nodes = cluster.nodes().list_metadata(&ListParams::default()).await?.items.len();
        ensure!(nodes == PEAK_NODES, "the peak has {nodes} nodes, and not {PEAK_NODES}");
        let now = DeleteParams::default().grace_period(0);
        self.0.delete_collection(&now, &ListParams::default()).await?;
        Ok(())
    }
}

pub async fn start_services(cluster: &Cluster) {
    pod_of(cluster, 1).deployment(SERVICE_PODS).await;
    wait_until_running(&cluster.pods(), SERVICE_PODS as usize).await;
}

/// Goes on until it is dropped.
pub async fn keep_creating_jobs(cluster: &Cluster, cell: Cell, seed: u64) {
    let (mut dice, mut ticks) = (StdRng::seed_from_u64(seed), interval(BETWEEN_JOBS));
    loop {
        ticks.tick().await;
        let mut pod = pod_of(cluster, 1).running_for(dice.random_range(JOB_SECONDS));
        if cell.scenario.load == Load::Tolerating {
            pod = pod.tolerating_everything();
        }
        if cell.variant == Variant::Marks {
            let (key, value) = cell.scenario.autoscaler.mark();
            pod = pod.annotated(key, value);
        }
        pod.job().await;
    }
}

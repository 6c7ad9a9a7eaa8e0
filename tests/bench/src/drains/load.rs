//! The Jobs that keep arriving while a pool is replaced, and what delays them on their way.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lastcall_tests::timeline::Observer;
use lastcall_tests::{Cluster, Named, from_json, unique};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::{interval, sleep};
use tokio_util::sync::DropGuard;

const BETWEEN_JOBS: Duration = Duration::from_millis(500);
const JOB_SECONDS: std::ops::RangeInclusive<u64> = 8..=16;
const NEW_VOLUME: Duration = Duration::from_secs(4);
const SLOW_BINDING: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Load {
    /// Ordinary Jobs.
    Plain,
    /// They tolerate every taint.
    Tolerating,
    /// Each waits 4 s for a new volume, once it has been given a node.
    Volumes,
    /// Another webhook holds each binding for 3 s.
    SlowWebhook,
    /// Ordinary Jobs, which lastcall lets finish.
    LetFinish,
}

impl Load {
    /// Goes on until it is dropped. Every run gets the same Jobs.
    pub async fn run(self, cluster: &Cluster, observer: &Observer) {
        match self {
            Self::Plain | Self::Tolerating | Self::LetFinish => self.create_jobs(cluster).await,
            Self::Volumes => {
                add_storage_class(cluster).await;
                tokio::join!(provision_volumes(cluster, observer), self.create_jobs(cluster));
            }
            Self::SlowWebhook => {
                let _webhook = slow_bindings(cluster, observer.clone()).await;
                self.create_jobs(cluster).await;
            }
        }
    }

    async fn create_jobs(self, cluster: &Cluster) {
        let (mut dice, mut ticks) = (StdRng::seed_from_u64(1), interval(BETWEEN_JOBS));
        loop {
            ticks.tick().await;
            let name = unique("job");
            let pod = cluster.pod().named(&name).asking_for_cpus(1);
            let pod = match self {
                Self::Tolerating => pod.tolerating_everything(),
                Self::Volumes => pod.with(new_claim(cluster, &name).await),
                Self::Plain | Self::SlowWebhook | Self::LetFinish => pod,
            };
            pod.running_for(dice.random_range(JOB_SECONDS)).job().await;
        }
    }
}

async fn slow_bindings(cluster: &Cluster, observer: Observer) -> DropGuard {
    let hold = move |request: Value| {
        let observer = observer.clone();
        async move {
            let pod = request["name"].as_str().filter(|_| request["subResource"] == "binding");
            if let Some((job, _)) = pod.and_then(|pod| pod.rsplit_once('-')) {
                sleep(SLOW_BINDING).await;
                observer.excuse(job, SLOW_BINDING);
            }
            true
        }
    };
    cluster.add_placement_webhook(hold).await
}

fn claims(cluster: &Cluster) -> Api<PersistentVolumeClaim> {
    Api::namespaced(cluster.client(), cluster.namespace())
}

async fn add_storage_class(cluster: &Cluster) {
    let class: StorageClass = from_json(json!({
        "metadata": {"name": cluster.namespace()},
        "provisioner": "example.com/disks",
        "volumeBindingMode": "WaitForFirstConsumer",
    }));
    let created = Api::all(cluster.client()).create(&PostParams::default(), &class).await;
    created.expect("create a storage class");
}

/// Gives the fields of a pod that uses it.
async fn new_claim(cluster: &Cluster, name: &str) -> Value {
    let claim = from_json(json!({"metadata": {"name": name}, "spec": {
        "storageClassName": cluster.namespace(),
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }}));
    claims(cluster).create(&PostParams::default(), &claim).await.expect("create a claim");
    json!({"spec": {"volumes": [{"name": "work", "persistentVolumeClaim": {"claimName": name}}]}})
}

/// Stands in for a storage driver, whose volumes any node can use.
async fn provision_volumes(cluster: &Cluster, observer: &Observer) {
    let mut seen = HashSet::new();
    let changed = watcher(claims(cluster), watcher::Config::default()).default_backoff();
    let due = changed.applied_objects().filter_map(|claim| {
        let has_a_node = |claim: &PersistentVolumeClaim| {
            claim.annotations().contains_key("volume.kubernetes.io/selected-node")
        };
        std::future::ready(claim.ok().filter(|one| has_a_node(one) && seen.insert(one.uid())))
    });
    due.for_each_concurrent(None, |claim| async move {
        let (name, began) = (claim.name(), Instant::now());
        sleep(NEW_VOLUME).await;
        let volume: PersistentVolume = from_json(json!({"metadata": {"name": name}, "spec": {
            "storageClassName": cluster.namespace(),
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "csi": {"driver": "disks.example.com", "volumeHandle": name},
            "claimRef": {"namespace": cluster.namespace(), "name": name, "uid": claim.uid()},
        }}));
        let created = Api::all(cluster.client()).create(&PostParams::default(), &volume).await;
        created.expect("create a volume");
        let bound = Patch::Merge(json!({
            "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"volumeName": name},
        }));
        claims(cluster).patch(name, &PatchParams::default(), &bound).await.expect("bind a claim");
        observer.excuse(name, began.elapsed());
    })
    .await;
}

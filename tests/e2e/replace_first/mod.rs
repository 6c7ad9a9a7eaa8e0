//! A pod's replacement starts before its eviction, with the real controller manager.

mod changes;
mod drains;
mod ends;
mod left_alone;
mod rights;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lastcall_tests::{
    Cluster, Named, PodBuilder, START_SECONDS, eventually, from_json, serves, unique, until,
};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::let_finish::hold_of;

const BEING_REPLACED: &str = "lastcall.internal/being-replaced";
const REPLACE_FIRST: &str = "lastcall.internal/replace-first";

/// A Deployment whose pods become Ready only when the test says so.
pub struct Service {
    cluster: Cluster,
    pub deployment: Deployment,
    /// Those that it began with.
    pub first: Vec<Pod>,
    /// The pods that serve, and the fewest that ever did.
    serving: Arc<Mutex<(HashSet<String>, usize)>>,
    _watch: AbortOnDropHandle<()>,
}

fn controller(pod: &Pod) -> &str {
    &pod.owner_references().iter().find(|it| it.controller == Some(true)).unwrap().kind
}

/// Each pod gets a node of its own.
fn apart(pod: PodBuilder) -> PodBuilder {
    let selector = json!({"matchLabels": {"app": pod.build().name()}});
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector});
    pod.with(json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}}))
}

async fn add_nodes<const N: usize>(cluster: &Cluster) -> [Node; N] {
    futures::future::join_all([(); N].map(|()| cluster.add_node())).await.try_into().unwrap()
}

async fn drain(cluster: &Cluster, node: &Node) -> String {
    cluster.kubectl(&["drain", node.name(), "--ignore-daemonsets"]).await.stderr
}

async fn message(cluster: &Cluster, about: &impl Named, reason: &str) -> String {
    cluster.event(about, reason).await.message.unwrap()
}

impl Service {
    pub async fn of(cluster: &Cluster, pod: PodBuilder, replicas: usize) -> Self {
        Box::pin(Self::with(cluster, pod, json!({"replicas": replicas}))).await
    }

    pub async fn with(cluster: &Cluster, pod: PodBuilder, spec: Value) -> Self {
        let replicas = spec["replicas"].as_u64().map_or(1, |it| it.try_into().unwrap());
        let deployment = Box::pin(pod.starting_for(3600).deployment_with(spec)).await;
        let serving = Arc::new(Mutex::new((HashSet::new(), 0)));
        let own = watcher::Config::default().labels(&format!("app={}", deployment.name()));
        let seen = Arc::clone(&serving);
        let watch =
            watcher(cluster.pods(), own).default_backoff().touched_objects().for_each(move |pod| {
                let (pods, fewest) = &mut *seen.lock().unwrap();
                if let Ok(pod) = pod {
                    pods.remove(pod.name());
                    pods.extend(serves(&pod).then(|| pod.name_any()));
                    *fewest = pods.len().min(*fewest);
                }
                async {}
            });
        let watch = AbortOnDropHandle::new(tokio::spawn(watch));
        let mut service = Self {
            cluster: cluster.clone(),
            deployment,
            first: Vec::new(),
            serving,
            _watch: watch,
        };
        service.first = service.settles_at(replicas).await;
        service.serving.lock().unwrap().1 = replicas;
        service
    }

    /// One pod on a cordoned node, beside an open one.
    async fn cordoned(cluster: &Cluster, pod: PodBuilder, spec: Value) -> (Self, Node) {
        let node = cluster.add_node().await;
        let service = Box::pin(Self::with(cluster, pod, spec)).await;
        cluster.add_node().await;
        cluster.cordon(&node).await;
        (service, node)
    }

    async fn pods(&self) -> Vec<Pod> {
        let own = ListParams::default().labels(&format!("app={}", self.deployment.name()));
        self.cluster.pods().list(&own).await.unwrap().items
    }

    /// Asks for the eviction of its first pods, and waits until their replacements are there.
    pub async fn hand_over(&self) -> Vec<Pod> {
        for pod in &self.first {
            let why = hold_of(&self.cluster, pod).await.expect("it was evicted");
            assert!(why.contains("starts its replacement"), "{why}");
        }
        self.starting(self.first.len()).await
    }

    /// Waits until this many pods are not Ready.
    async fn starting(&self, count: usize) -> Vec<Pod> {
        eventually(&format!("{count} pods are starting"), || async {
            let mut pods = self.pods().await;
            pods.retain(|pod| !serves(pod) && pod.metadata.deletion_timestamp.is_none());
            (pods.len() == count).then_some(pods)
        })
        .await
    }

    async fn let_start(&self, pod: &Pod) {
        if pod.annotations()[START_SECONDS] != "0" {
            drop(self.annotate(pod, START_SECONDS, "0").await);
        }
    }

    async fn annotate(&self, pod: &Pod, key: &str, value: &str) -> kube::Result<Pod> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {key: value}}}));
        self.cluster.pods().patch(pod.name(), &PatchParams::default(), &patch).await
    }

    /// Lets every pod start, until it has just this many, each serving and with its `ReplicaSet`.
    pub async fn settles_at(&self, replicas: usize) -> Vec<Pod> {
        let is_settled = |pod: &Pod| {
            serves(pod)
                && controller(pod) == "ReplicaSet"
                && !pod.labels().contains_key(BEING_REPLACED)
        };
        eventually(&format!("it has exactly {replicas} pods"), || async {
            let pods = self.pods().await;
            for pod in &pods {
                self.let_start(pod).await;
            }
            let is_seen =
                self.serving.lock().unwrap().0 == pods.iter().map(ResourceExt::name_any).collect();
            (pods.len() == replicas && pods.iter().all(is_settled) && is_seen).then_some(pods)
        })
        .await
    }

    pub fn fewest(&self) -> usize {
        self.serving.lock().unwrap().1
    }

    /// In the end it has as many pods as it began with, all new, and it never had fewer.
    pub async fn assert_moves_unnoticed(&self) {
        for pod in self.settles_at(self.first.len()).await {
            assert!(
                self.first.iter().all(|old| old.uid() != pod.uid()),
                "{} has stayed",
                pod.name()
            );
        }
        assert_eq!(self.fewest(), self.first.len());
    }

    async fn until_gone(&self, pod: &Pod) {
        until("the old pod has gone", || async { self.cluster.current_pod(pod).await.is_none() })
            .await;
    }

    async fn change(&self, spec: Value) {
        let deployments =
            Api::<Deployment>::namespaced(self.cluster.client(), self.cluster.namespace());
        let patch = Patch::Merge(json!({"spec": spec}));
        deployments.patch(self.deployment.name(), &PatchParams::default(), &patch).await.unwrap();
    }

    pub async fn add_budget(&self, mut spec: Value) {
        let (api, name) =
            (Api::namespaced(self.cluster.client(), self.cluster.namespace()), unique("budget"));
        spec["selector"] = json!({"matchLabels": {"app": self.deployment.name()}});
        let budget: PodDisruptionBudget =
            from_json(json!({"metadata": {"name": name}, "spec": spec}));
        api.create(&PostParams::default(), &budget).await.unwrap();
        let is_counted = || async {
            api.get(&name).await.unwrap().status.is_some_and(|it| it.current_healthy > 0)
        };
        until("the budget is counted", is_counted).await;
    }
}

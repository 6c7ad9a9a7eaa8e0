//! The cluster's nodes and pods, and the changes that keep flowing through it.

use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::{Api, ResourceExt};
use lastcall_tests::{Cluster, Named};
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;

use crate::contenders::Contender;

pub const WRITERS: usize = 16;
/// A kubelet with nothing new to say reports its status this often.
const HEARTBEAT: Duration = Duration::from_secs(300);
const POLICY_PODS: usize = 200;
pub const POD_CHANGES_PER_SECOND: u32 = 50;

pub struct Population {
    pub cluster: Cluster,
    /// Where pods are bound.
    pub open_nodes: Vec<String>,
    /// Cordoned and empty, for verdicts.
    pub spare_nodes: Vec<String>,
    /// The name and UID of each pod that has yet to be bound, by contender.
    unbound: Vec<Vec<(String, String)>>,
}

impl Population {
    pub async fn with_pods(cluster: &Cluster, total: usize) -> Self {
        let mut unbound = Vec::new();
        for contender in Contender::ALL {
            let count = match contender {
                Contender::Policy => total.min(POLICY_PODS),
                _ => total.saturating_sub(POLICY_PODS) / 4,
            };
            let create = |n: usize| async move {
                let pod =
                    cluster.pod().in_namespace(&contender.namespace()).named(&format!("pod-{n}"));
                let pod = pod.owned_by("ReplicaSet", "web").create().await;
                (pod.name().to_owned(), pod.uid().unwrap_or_default())
            };
            unbound
                .push(stream::iter(0..count).map(create).buffer_unordered(WRITERS).collect().await);
        }
        Self { cluster: cluster.clone(), open_nodes: Vec::new(), spare_nodes: Vec::new(), unbound }
    }

    pub fn size(&self) -> usize {
        self.open_nodes.len() + self.spare_nodes.len()
    }

    pub async fn grow_to(&mut self, size: usize) {
        let (first, new_spares) = (self.size(), (size / 5).min(100) - self.spare_nodes.len());
        let cluster = &self.cluster;
        let create = |n: usize| async move {
            let node =
                cluster.node().named(&node_name(n)).with(ten_kilobytes(n < first + new_spares));
            node.create().await.name().to_owned()
        };
        let mut names: Vec<String> =
            stream::iter(first..size).map(create).buffered(WRITERS).collect().await;
        self.open_nodes.extend(names.split_off(new_spares));
        self.spare_nodes.extend(names);
    }

    /// The request that binds one of the contender's pods, as the scheduler would.
    pub fn next_binding(&mut self, contender: Contender) -> http::Request<Vec<u8>> {
        let (name, uid) = self.unbound[contender as usize].pop().expect("there are pods enough");
        let node = &self.open_nodes[rand::random_range(..self.open_nodes.len())];
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": name, "uid": uid},
            "target": {"kind": "Node", "name": node},
        });
        let pods =
            kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", contender.namespace()));
        let body = binding.to_string().into_bytes();
        pods.create_subresource("binding", &name, &PostParams::default(), body).expect("a request")
    }

    /// Status updates at the rate of real kubelets, but at least two a second, until dropped.
    pub fn heartbeats(&self) -> AbortOnDropHandle<()> {
        let (nodes, size) =
            (Api::<PartialObjectMeta<Node>>::all(self.cluster.client()), self.size());
        let pause = HEARTBEAT / u32::try_from(size).expect("a small cluster");
        every(pause.min(Duration::from_millis(500)), move |beat| {
            let (nodes, name) = (nodes.clone(), node_name(beat % size));
            async move {
                let ready = json!({"type": "Ready", "lastHeartbeatTime": now()});
                let patch = Patch::Strategic(json!({"status": {"conditions": [ready]}}));
                // It fails only while the memory run restarts the API server.
                let _ = nodes.patch_status(&name, &PatchParams::default(), &patch).await;
            }
        })
    }

    /// Changes pods until dropped.
    pub fn pod_changes(&self) -> AbortOnDropHandle<()> {
        let (namespace, kind) = (Contender::NoWebhook.namespace(), ApiResource::erase::<Pod>(&()));
        let pods = Api::<DynamicObject>::namespaced_with(self.cluster.client(), &namespace, &kind);
        every(Duration::from_secs(1) / POD_CHANGES_PER_SECOND, move |change| {
            let pods = pods.clone();
            async move {
                let patch = Patch::Merge(json!({"status": {"message": Timestamp::now()}}));
                let changed = pods
                    .patch_status(&format!("pod-{}", change % 500), &PatchParams::default(), &patch)
                    .await;
                changed.expect("change a pod");
            }
        })
    }
}

fn every<F: Future<Output = ()> + Send>(
    pause: Duration,
    action: impl Fn(usize) -> F + Send + 'static,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut ticks = interval(pause);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for count in 0.. {
            ticks.tick().await;
            action(count).await;
        }
    }))
}

fn node_name(n: usize) -> String {
    format!("ip-10-0-{}-{}.eu-west-1.compute.internal", n / 250, n % 250)
}

fn now() -> String {
    Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// The labels, conditions and images that make up most of a real node.
pub fn ten_kilobytes(cordoned: bool) -> Value {
    let labels: Value =
        (0..18).map(|n| (format!("topology.example.com/label-{n}"), "some-value")).collect();
    let conditions = ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map(|kind| {
        let status = if kind == "Ready" { "True" } else { "False" };
        json!({"type": kind, "status": status, "reason": "KubeletHasReported", "message": "kubelet is posting its status",
               "lastHeartbeatTime": now(), "lastTransitionTime": now()})
    });
    let image = |n: usize| {
        let name = format!("registry.example.com/team/service-{n}");
        json!({"names": [format!("{name}@sha256:{n:064x}"), format!("{name}:v1.2.3")], "sizeBytes": 123_456_789})
    };
    json!({
        "metadata": {"labels": labels},
        "spec": {"unschedulable": cordoned},
        "status": {"conditions": conditions, "images": (0..30).map(image).collect::<Vec<_>>()},
    })
}

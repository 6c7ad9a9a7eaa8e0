//! lastcall's installation: the Helm release, its replicas and its Service.

use std::net::SocketAddr;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Secret, Service};
use kube::Api;
use kube::api::{Patch, PatchParams};
use lastcall_client::{NodeClearance, NodeClearanceSpec, Outcome};
use serde_json::{Value, json};

use crate::machine::{binary_in, lock};
use crate::objects::merge;
use crate::stand_in::Routing;
use crate::{Cluster, Endpoint, Metrics, Named, Output, RELEASE, Replica, unique, until};

/// A replica that starts this often while a test waits for it will never be ready.
const CRASH_LOOP: usize = 5;

impl Cluster {
    /// Runs `helm install`, and waits until the replicas are ready, but not until they are warm.
    pub async fn install(&self) {
        binary_in(&self.running.stand_ins.binaries, "lastcall");
        self.upgrade(json!({})).await;
    }

    /// Installs or upgrades with these values merged over the current ones, and waits until ready.
    pub async fn upgrade(&self, values: Value) {
        self.try_upgrade(values).await.success();
        self.wait_until_ready().await;
    }

    /// Like [`Cluster::upgrade`], but returns as soon as Helm does, even if that fails.
    pub async fn try_upgrade(&self, changes: Value) -> Output {
        let mut values = lock(&self.running.values).clone();
        merge(&mut values, changes);
        let file = self.plane().sandbox.write(&unique("values"), values.to_string());
        let (chart, file) = (self.running.chart.to_string_lossy(), file.to_string_lossy());
        let install = ["upgrade", "--install", RELEASE, &chart, "-f", &file];
        // Validation, which `--create-namespace` also brings, costs an older API server seconds of CPU.
        self.plane().ensure_release_namespace().await;
        let output = self.helm(&[&install[..], &["--disable-openapi-validation"]].concat()).await;
        if output.code == Some(0) {
            *lock(&self.running.values) = values;
        }
        output
    }

    /// Scales the Deployment, and waits until the surplus replicas have left.
    pub async fn scale(&self, replicas: usize) {
        let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
        let deployments = self.release_api::<Deployment>();
        deployments.patch(RELEASE, &PatchParams::default(), &patch).await.expect("scale");
        self.wait_until_ready().await;
        self.wait_until_old_replicas_left().await;
    }

    /// Waits until the Deployment has all its replicas, up to date and ready.
    pub async fn wait_until_ready(&self) {
        let started: Vec<_> = self.replicas().into_iter().map(|r| (r.starts(), r)).collect();
        until("every replica is up to date and ready", || async {
            let deployment = self.release_api::<Deployment>().get(RELEASE).await;
            let Some(spec) = deployment.ok().and_then(|deployment| deployment.spec) else {
                return false;
            };
            let replicas = self.replicas();
            for replica in &replicas {
                let known = started.iter().find(|(_, known)| known.name() == replica.name());
                let starts = replica.starts() - known.map_or(0, |(starts, _)| *starts);
                assert!(starts < CRASH_LOOP, "a replica keeps stopping; {}", replica.log_tail());
            }
            i32::try_from(replicas.len()).ok() == spec.replicas
                && replicas.iter().all(|one| one.is_ready() && *one.template() == spec.template)
        })
        .await;
    }

    /// Waits until every replica is ready and warm, so that a verdict can be `Safe`.
    pub async fn wait_until_protecting(&self) {
        self.wait_until_ready().await;
        for replica in self.replicas() {
            until("every replica is protecting", || replica.is_protecting()).await;
        }
    }

    /// Waits until the processes of replaced or surplus replicas have ended.
    pub async fn wait_until_old_replicas_left(&self) {
        let left = || async { !self.running.stand_ins.replicas().iter().any(Replica::is_deleted) };
        until("the old replicas have left", left).await;
    }

    /// The Deployment's replicas, oldest first, without those that it is getting rid of.
    pub fn replicas(&self) -> Vec<Replica> {
        let mut replicas = self.running.stand_ins.replicas();
        replicas.retain(|replica| !replica.is_deleted());
        replicas
    }

    /// Kills every replica and keeps it down, until [`Replica::bring_back`].
    pub async fn kill_all_replicas(&self) {
        for replica in self.replicas() {
            replica.keep_down();
            replica.kill().await;
        }
    }

    /// The metrics of all running replicas together, so that sums cover them all.
    pub async fn metrics(&self) -> Metrics {
        let mut text = String::new();
        for replica in self.replicas().iter().filter(|replica| replica.is_running()) {
            text += &replica.metrics().await.text;
        }
        Metrics { text }
    }

    /// Sends the Service's traffic to this replica, ready or not, and ends other connections.
    pub fn pin_service_to(&self, replica: &Replica) {
        self.running.stand_ins.routing.send_replace(Routing::Pinned(replica.name().to_owned()));
    }

    /// Ends the Service's connections, and every new one.
    pub fn make_service_unreachable(&self) {
        self.running.stand_ins.routing.send_replace(Routing::Unreachable);
    }

    /// Balances the Service over the ready replicas again.
    pub fn restore_service(&self) {
        self.running.stand_ins.routing.send_replace(Routing::Balanced);
    }

    /// The address of the Service's port with this name.
    pub async fn service_address(&self, port: &str) -> SocketAddr {
        let service = self.release_api::<Service>().get(RELEASE).await.expect("read the Service");
        let spec = service.spec.expect("a Service has a spec");
        let named = spec.ports.iter().flatten().find(|named| named.name.as_deref() == Some(port));
        let number = named.unwrap_or_else(|| panic!("the Service has no port named {port}")).port;
        format!("{}:{number}", spec.cluster_ip.unwrap_or_default()).parse().expect("an address")
    }

    /// lastcall's HTTPS port, through the Service.
    pub async fn https(&self) -> Endpoint {
        self.endpoint(self.service_address("https").await).await
    }

    /// One replica's HTTPS port.
    pub async fn https_of(&self, replica: &Replica) -> Endpoint {
        self.endpoint(replica.address("https")).await
    }

    async fn endpoint(&self, address: SocketAddr) -> Endpoint {
        let existing = lock(&self.running.values)["certificates"]["existingSecret"].clone();
        let name = existing.as_str().map_or_else(|| format!("{RELEASE}-tls"), str::to_owned);
        let secret = self.release_api::<Secret>().get(&name).await.expect("read the Secret");
        let ca = secret.data.unwrap_or_default().remove("ca.crt").expect("the Secret has ca.crt");
        Endpoint::new(address, &ca.0)
    }

    /// Objects in lastcall's own namespace.
    pub fn release_api<K>(&self) -> Api<K>
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
    {
        Api::namespaced(self.client(), RELEASE)
    }

    /// Asks for a verdict on the node, with the default timeout and TTL.
    pub async fn clear(&self, node: &Node) -> Outcome {
        self.clear_with(NodeClearanceSpec::new(node.name())).await
    }

    pub async fn clear_with(&self, spec: NodeClearanceSpec) -> Outcome {
        lastcall_client::Client::new(self.client()).clear(spec).await.expect("ask for a verdict")
    }

    /// Deletes the clearance behind an outcome.
    pub async fn release(&self, outcome: &Outcome) {
        let name = outcome.name.as_deref().expect("the outcome has a clearance");
        lastcall_client::Client::new(self.client()).release(name).await.expect("release");
    }

    /// The stored clearances of a node, oldest first.
    pub async fn clearances_of(&self, node: &Node) -> Vec<NodeClearance> {
        let mut clearances = self.all_clearances_of(node).await;
        clearances.retain(|clearance| clearance.spec.decides_a_scale_down());
        clearances
    }

    /// The same with those that only made a cordon or a termination wait.
    pub async fn all_clearances_of(&self, node: &Node) -> Vec<NodeClearance> {
        let api = Api::<NodeClearance>::all(self.client());
        let all = api.list(&kube::api::ListParams::default()).await;
        let mut clearances = all.expect("list clearances").items;
        clearances.retain(|clearance| clearance.spec.node_name == node.name());
        clearances.sort_by_key(|clearance| clearance.metadata.creation_timestamp.clone());
        clearances
    }
}

//! A scripted Karpenter, which makes the real one's calls in the real order.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, DynamicObject, EvictParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::merge;
use crate::{Cluster, KARPENTER_TAINT, Named, eventually, from_json, unique};

const FINALIZER: &str = "karpenter.sh/termination";
const LOAD_BALANCER_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// client-go obeys `Retry-After` this often.
const RETRIES: usize = 10;

#[derive(Clone)]
pub struct Karpenter {
    cluster: Cluster,
    client: Client,
    pub claims: Api<DynamicObject>,
    /// As before 1.10.
    calls_the_cloud_first: bool,
}

/// A node and its `NodeClaim`.
#[derive(Clone)]
pub struct Machine {
    pub node: Node,
    pub claim: DynamicObject,
}

/// How one pass of the termination controller ends.
#[derive(Debug, PartialEq)]
pub enum Pass {
    /// A write was refused, with this message.
    Held(String),
    /// It waits for its own drain, or for the next pass after a write.
    Going,
    /// The machine was terminated with these pods on it, daemons apart.
    Terminated(Vec<String>),
}

impl Cluster {
    /// A current Karpenter whose pod cannot be seen. Defines `NodeClaim`s if need be.
    pub async fn karpenter(&self) -> Karpenter {
        let claims = self.define("karpenter.sh", "v1", "NodeClaim").await;
        let (cluster, client) = (self.clone(), self.client());
        Karpenter { cluster, client, claims, calls_the_cloud_first: false }
    }

    /// Karpenter 1.9, which runs as a pod.
    pub async fn old_karpenter(&self) -> Karpenter {
        let old = self.karpenter_from("registry.example/karpenter/controller:1.9.0").await;
        Karpenter { calls_the_cloud_first: true, ..old }
    }

    /// A current Karpenter, which runs as a pod with this image.
    pub async fn karpenter_from(&self, image: &str) -> Karpenter {
        let client = self.program(image, &[]).await;
        let current = self.karpenter().await;
        let resource = kube::api::ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk(
            "karpenter.sh",
            "v1",
            "NodeClaim",
        ));
        let claims = Api::all_with(client.clone(), &resource);
        Karpenter { client, claims, ..current }
    }

    /// [`Karpenter::taint`], for a node that has no claim.
    pub async fn taint_as_karpenter(&self, node: &Node) -> Result<(), String> {
        patch_node(&self.nodes(), node, false).await
    }

    /// An administrator's client whose token names a stored pod with this image and these flags.
    pub async fn program(&self, image: &str, arguments: &[&str]) -> Client {
        let user = self.user_with_role("cluster-admin").await;
        let container = json!({"name": "main", "image": image, "args": arguments});
        let pod = self.pod().running_as(&user).with(json!({"spec": {"containers": [container]}}));
        self.user_in_pod(&user, &pod.create().await).await.client
    }
}

impl Karpenter {
    pub async fn launch(&self) -> Machine {
        self.launch_with(json!({})).await
    }

    /// Merges these fields into the claim.
    pub async fn launch_with(&self, fields: Value) -> Machine {
        let node = self.cluster.node().with(json!({"metadata": {"finalizers": [FINALIZER]}}));
        Box::pin(async { self.claim(node.create().await, fields).await }).await
    }

    /// Takes over a node that exists.
    pub async fn adopt(&self, node: &Node) -> Machine {
        self.adopt_with(node, json!({})).await
    }

    /// Merges these fields into the claim.
    pub async fn adopt_with(&self, node: &Node, fields: Value) -> Machine {
        let finalizer = json!({"metadata": {"finalizers": [FINALIZER]}});
        self.claim(self.cluster.patch_node(node, finalizer).await.expect("adopt"), fields).await
    }

    async fn claim(&self, node: Node, fields: Value) -> Machine {
        let mut claim = json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": unique("claim"), "finalizers": [FINALIZER]},
            "spec": {"expireAfter": "720h"},
        });
        merge(&mut claim, fields);
        let claim = self.claims.create(&PostParams::default(), &from_json(claim)).await;
        let status = Patch::Merge(json!({"status": {"nodeName": node.name()}}));
        let (claim, params) = (claim.expect("create a NodeClaim"), PatchParams::default());
        let claim = self.claims.patch_status(claim.name(), &params, &status).await;
        Machine { node, claim: claim.expect("register a NodeClaim") }
    }

    /// The first step of a consolidation or a drift. Gives the message of a refusal.
    pub async fn taint(&self, machine: &Machine) -> Result<(), String> {
        patch_node(&self.nodes(), &machine.node, false).await
    }

    /// A whole command for one node: the taint, the reason, and the deletion.
    pub async fn disrupt(&self, machine: &Machine) -> Result<(), String> {
        Box::pin(self.taint(machine)).await?;
        Box::pin(self.give_reason(machine)).await;
        self.delete_claim(machine).await;
        Ok(())
    }

    pub async fn give_reason(&self, machine: &Machine) {
        self.add_condition(machine, "DisruptionReason", "True").await.expect("give a reason");
    }

    /// As after a command, an expiry or an interruption. The Node is deleted next.
    pub async fn delete_claim(&self, machine: &Machine) {
        let deleted = self.claims.delete(machine.claim.name(), &DeleteParams::default()).await;
        deleted.expect("delete the NodeClaim");
        self.cluster.delete_node(&machine.node).await;
    }

    /// One pass over a node that is being deleted.
    pub async fn pass(&self, machine: &Machine) -> Pass {
        Box::pin(self.try_pass(machine)).await.unwrap_or_else(Pass::Held)
    }

    /// Passes until the machine is terminated, and gives the pods that were lost with it.
    pub async fn terminate(&self, machine: &Machine) -> Vec<String> {
        eventually("the machine is terminated", || async {
            match self.pass(machine).await {
                Pass::Terminated(lost) => Some(lost),
                Pass::Held(_) | Pass::Going => None,
            }
        })
        .await
    }

    async fn try_pass(&self, machine: &Machine) -> Result<Pass, String> {
        let claim = self.claims.get(machine.claim.name()).await.map_err(message)?;
        if claim.metadata.deletion_timestamp.is_none() {
            self.claims.delete(claim.name(), &DeleteParams::default()).await.map_err(message)?;
        }
        patch_node(&self.nodes(), &machine.node, true).await?;
        let pods = self.unfinished_pods(machine).await?;
        let is_drained = self.drain(&pods).await;
        let has_begun = conditions(&claim).iter().any(|one| one["type"] == "Drained");
        if !is_drained || !(has_begun || self.calls_the_cloud_first) {
            if !has_begun {
                self.add_condition(machine, "Drained", "Unknown").await?;
            }
            return Ok(Pass::Going);
        }
        // The cloud is called here. Nothing that follows can save a pod.
        let lost = pods.iter().filter(|pod| !is_daemon(pod)).map(ResourceExt::name_any).collect();
        drop(self.add_condition(machine, "InstanceTerminating", "True").await);
        let (params, done) = (PatchParams::default(), json!({"metadata": {"finalizers": null}}));
        drop(self.nodes().patch(machine.node.name(), &params, &Patch::Merge(&done)).await);
        drop(self.claims.patch(claim.name(), &params, &Patch::Merge(&done)).await);
        Ok(Pass::Terminated(lost))
    }

    async fn unfinished_pods(&self, machine: &Machine) -> Result<Vec<Pod>, String> {
        let fields = format!(
            "spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed",
            machine.node.name()
        );
        let on_node = kube::api::ListParams::default().fields(&fields);
        Ok(Api::all(self.client.clone()).list(&on_node).await.map_err(message)?.items)
    }

    /// Evicts the first group that has any pods, and says whether none was left to wait for.
    async fn drain(&self, pods: &[Pod]) -> bool {
        let (daemons, others): (Vec<&Pod>, Vec<&Pod>) = pods
            .iter()
            .filter(|pod| !tolerates_the_taint(pod) && !is_owned_by(pod, "Node"))
            .partition(|pod| is_daemon(pod));
        let group = if others.is_empty() { daemons } else { others };
        for pod in group.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            if !is_protected(pod) {
                let namespace = pod.namespace().unwrap_or_default();
                let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);
                drop(pods.evict(pod.name(), &EvictParams::default()).await);
            }
        }
        group.is_empty()
    }

    async fn add_condition(
        &self,
        machine: &Machine,
        kind: &str,
        status: &str,
    ) -> Result<(), String> {
        let claim = self.claims.get(machine.claim.name()).await.map_err(message)?;
        let (mut conditions, now) = (conditions(&claim), format!("{:.0}", jiff::Timestamp::now()));
        conditions.push(json!({"type": kind, "status": status, "lastTransitionTime": now}));
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": claim.resource_version()},
            "status": {"conditions": conditions},
        }));
        let patched = self.claims.patch_status(claim.name(), &PatchParams::default(), &patch).await;
        patched.map(drop).map_err(message)
    }

    fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }
}

async fn patch_node(nodes: &Api<Node>, node: &Node, with_label: bool) -> Result<(), String> {
    let mut told_to_wait = 0;
    loop {
        let stored = nodes.get(node.name()).await.map_err(message)?;
        let mut taints = stored.spec.clone().and_then(|spec| spec.taints).unwrap_or_default();
        let is_tainted = taints.iter().any(|taint| taint.key == KARPENTER_TAINT);
        if is_tainted && (!with_label || stored.labels().contains_key(LOAD_BALANCER_LABEL)) {
            return Ok(());
        }
        let taint = || from_json(json!({"key": KARPENTER_TAINT, "effect": "NoSchedule"}));
        taints.extend((!is_tainted).then(taint));
        let labels = if with_label { json!({LOAD_BALANCER_LABEL: "karpenter"}) } else { json!({}) };
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": stored.resource_version(), "labels": labels},
            "spec": {"taints": taints},
        }));
        let status = match nodes.patch(stored.name(), &PatchParams::default(), &patch).await {
            Ok(_) => return Ok(()),
            Err(kube::Error::Api(status)) => status,
            Err(error) => return Err(message(error)),
        };
        let wait = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        if status.code == 429 && wait > 0 && told_to_wait < RETRIES {
            told_to_wait += 1;
            sleep(Duration::from_secs(wait.into())).await;
        } else if !status.message.contains("the object has been modified") {
            return Err(status.message);
        }
    }
}

fn conditions(claim: &DynamicObject) -> Vec<Value> {
    claim.data["status"]["conditions"].as_array().cloned().unwrap_or_default()
}

/// It reads only `true` and a number of seconds.
fn is_protected(pod: &Pod) -> bool {
    let Some(value) = pod.annotations().get("karpenter.sh/do-not-disrupt") else { return false };
    let until = || {
        let seconds = value.strip_suffix('s')?.parse().ok()?;
        Some(pod.status.as_ref()?.start_time.as_ref()?.0 + Duration::from_secs(seconds))
    };
    value == "true" || until().is_some_and(|until| jiff::Timestamp::now() < until)
}

fn is_daemon(pod: &Pod) -> bool {
    is_owned_by(pod, "DaemonSet")
}

fn is_owned_by(pod: &Pod, kind: &str) -> bool {
    pod.owner_references().iter().any(|owner| owner.kind == kind)
}

fn tolerates_the_taint(pod: &Pod) -> bool {
    let mut tolerations = pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten());
    tolerations.any(|toleration| {
        toleration.key.as_deref().is_none_or(|key| key == KARPENTER_TAINT)
            && toleration.effect.as_deref().is_none_or(|effect| effect == "NoSchedule")
    })
}

fn message(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        error => error.to_string(),
    }
}

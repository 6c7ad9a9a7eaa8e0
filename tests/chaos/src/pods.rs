//! Short-lived pods of every kind, aimed at one node by every route.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::{Method, Request};
use jiff::Timestamp;
use kube::Client;
use lastcall_tests::{PodBuilder, unique};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::api::{call, delete, get, patiently, send};
use crate::checker::COMPANION_LABEL;
use crate::world::{World, millis};

/// No pod is meant to last this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Scheduler,
    Binding,
    LegacyBinding,
    NodeName,
}

/// One pod's life. Each step may fail, and the pod is then only cleaned up.
pub struct Visit {
    world: Arc<World>,
    dice: StdRng,
    client: Client,
    node: String,
    name: String,
}

impl Visit {
    pub fn new(world: &Arc<World>, node: &str, dice: &mut StdRng) -> Self {
        let client = world.any_client(dice).clone();
        let (world, dice) = (world.clone(), StdRng::from_rng(dice));
        Self { world, dice, client, node: node.to_owned(), name: unique(node) }
    }

    /// Sets off after `delay`, in the background.
    pub fn start(mut self, delay: Duration) {
        tokio::spawn(async move {
            sleep(delay).await;
            let _ = self.visit().await;
            self.leave().await;
        });
    }

    /// Puts a pod on the node that looks as if it had been there for an hour, and that may start a
    /// companion. It stays for a while after this returns.
    pub async fn settle(mut self) {
        let settled = self.place_old_pod().await;
        tokio::spawn(async move {
            if let Ok(pod) = settled {
                sleep(millis(&mut self.dice, 0..600)).await;
                if self.dice.random_bool(0.4) {
                    let mut companion = Self::new(&self.world, &self.node, &mut self.dice);
                    let _ = companion.accompany(&pod).await;
                    companion.leave().await;
                }
                sleep(millis(&mut self.dice, 200..600)).await;
            }
            self.leave().await;
        });
    }

    async fn visit(&mut self) -> Result<()> {
        // The older resource drops the UID, so each such binding blocks its node for a commit bound.
        let way = match self.dice.random_range(0..100) {
            0..25 => Way::Scheduler,
            25..60 => Way::Binding,
            60..65 => Way::LegacyBinding,
            _ => Way::NodeName,
        };
        let pod = self.any_kind(way);
        self.place(pod, way).await?;
        sleep(millis(&mut self.dice, 100..500)).await;
        match self.dice.random_range(0..8) {
            0 => self.set_status(json!({"phase": "Succeeded"})).await?,
            1 => self.set_status(json!({"phase": "Failed"})).await?,
            2 => delete(&self.client, &self.path(), &Value::Null).await?,
            _ => return Ok(()),
        }
        sleep(millis(&mut self.dice, 100..500)).await;
        Ok(())
    }

    async fn place_old_pod(&mut self) -> Result<Value> {
        let pod = self.any_kind(Way::Binding);
        let pod = self.place(pod, Way::Binding).await?;
        let then = (Timestamp::now() - Duration::from_secs(3600)).strftime("%FT%TZ").to_string();
        let scheduled =
            json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": then});
        self.set_status(json!({"phase": "Running", "conditions": [scheduled]})).await?;
        Ok(pod)
    }

    /// Creates the pod with the identity that a token mounted in `creator` would have.
    async fn accompany(&mut self, creator: &Value) -> Result<()> {
        let fields = json!({
            "metadata": {"labels": {COMPANION_LABEL: "true"}},
            "spec": {"nodeName": self.node},
        });
        let pod = serde_json::to_value(self.plain().with(fields).build())?;
        let account = format!("system:serviceaccount:{}:runner", self.world.cluster.namespace());
        let mut request = Request::post(collection(&self.world, "pods"))
            .header("Impersonate-User", account)
            .header("Impersonate-Group", "system:masters");
        for field in ["name", "uid"] {
            let header = format!("Impersonate-Extra-authentication.kubernetes.io%2fpod-{field}");
            request =
                request.header(header, creator["metadata"][field].as_str().unwrap_or_default());
        }
        send(&self.client, request, &pod).await?;
        sleep(millis(&mut self.dice, 100..500)).await;
        Ok(())
    }

    fn plain(&self) -> PodBuilder {
        self.world.cluster.pod().named(&self.name)
    }

    fn any_kind(&mut self, way: Way) -> PodBuilder {
        let pod = self.plain();
        match self.dice.random_range(0..16) {
            0 => pod.of_daemon_set(),
            1 => pod.annotated("cluster-autoscaler.kubernetes.io/daemonset-pod", "true"),
            2 => pod.annotated("lastcall.internal/expendable", "true"),
            3 => pod.priority_class(&self.world.low_priority),
            4 if way == Way::NodeName => pod.annotated("kubernetes.io/config.mirror", "hash"),
            5 | 6 => pod.annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
            7 => pod.annotated("karpenter.sh/do-not-disrupt", "true"),
            8..12 => pod.tolerating_everything(),
            12 => pod,
            _ => pod.owned_by("ReplicaSet", "web"),
        }
    }

    async fn place(&self, pod: PodBuilder, way: Way) -> Result<Value> {
        let spec = match way {
            Way::Scheduler => json!({
                "schedulerName": "default-scheduler",
                "nodeSelector": {"kubernetes.io/hostname": self.node},
            }),
            Way::NodeName => json!({"nodeName": self.node}),
            Way::Binding | Way::LegacyBinding => json!({}),
        };
        let pod = serde_json::to_value(pod.with(json!({"spec": spec})).build())?;
        let pod = call(&self.client, Method::POST, &collection(&self.world, "pods"), &pod).await?;
        let path = match way {
            Way::Binding => format!("{}/binding", self.path()),
            Way::LegacyBinding => collection(&self.world, "bindings"),
            Way::Scheduler | Way::NodeName => return Ok(pod),
        };
        let binding = json!({
            "metadata": {"name": self.name, "uid": pod["metadata"]["uid"]},
            "target": {"name": self.node},
        });
        call(&self.client, Method::POST, &path, &binding).await?;
        Ok(pod)
    }

    async fn set_status(&self, status: Value) -> Result<()> {
        let path = format!("{}/status", self.path());
        call(&self.client, Method::PATCH, &path, &json!({"status": status})).await.map(drop)
    }

    async fn leave(self) {
        let path = self.path();
        let _ = patiently(|| remove(&self.client, &path)).await;
    }

    fn path(&self) -> String {
        format!("{}/{}", collection(&self.world, "pods"), self.name)
    }
}

/// Removes the pods that were stored after their creator had given up, and would block for ever.
pub async fn sweep(world: Arc<World>) -> Result<()> {
    let (client, pods) = (world.cluster.client(), collection(&world, "pods"));
    loop {
        sleep(ABANDONED_AFTER / 4).await;
        let list = get(&client, &pods).await.unwrap_or_default();
        for metadata in list["items"].as_array().into_iter().flatten().map(|pod| &pod["metadata"]) {
            let created: Timestamp = serde_json::from_value(metadata["creationTimestamp"].clone())?;
            if created + ABANDONED_AFTER < Timestamp::now() {
                let name = metadata["name"].as_str().unwrap_or_default();
                let _ = remove(&client, &format!("{pods}/{name}")).await;
            }
        }
    }
}

pub fn collection(world: &World, resource: &str) -> String {
    format!("/api/v1/namespaces/{}/{resource}", world.cluster.namespace())
}

async fn remove(client: &Client, path: &str) -> Result<()> {
    delete(client, path, &json!({"gracePeriodSeconds": 0})).await
}

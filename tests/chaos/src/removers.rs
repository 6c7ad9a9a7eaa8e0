//! A node, and an autoscaler that tries to remove it again and again while pods aim at it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use http::Method;
use kube::Client;
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::api::{CLEARANCES, NODES, call, delete, get, has_code, revision};
use crate::checker::{Asker, Permission};
use crate::hooks::{Answer, Ask, Hook};
use crate::pods::Visit;
use crate::world::{World, millis};

/// The prefix of the nodes that are removed again and again. They run no job.
pub const REUSED: &str = "node";
/// From the start of a round to the cordon or taint. Pods set off on both sides of that moment.
const LEAD_MILLIS: u64 = 150;
const SHORT_TTL: i32 = 3;
const LONG_TTL: i32 = 600;

/// What the remover does with a `Safe`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    DeleteNode,
    Release,
    Reopen,
    Expire,
    /// Keeps it standing through the faults, while replicas restart and rejoin.
    Keep,
}

pub struct Remover {
    pub world: Arc<World>,
    pub index: usize,
    pub node: String,
    pub dice: StdRng,
}

impl Remover {
    /// Takes the hooks in turn.
    pub async fn run(mut self, hooks: Vec<Hook>, stop: CancellationToken) -> Result<()> {
        for hook in hooks.into_iter().cycle().take_while(|_| !stop.is_cancelled()) {
            if self.index >= self.world.active_removers.load(Relaxed)
                || self.round(hook).await.is_err()
            {
                sleep(Duration::from_millis(300)).await;
            }
        }
        Ok(())
    }

    async fn round(&mut self, hook: Hook) -> Result<()> {
        let world = self.world.clone();
        let client = world.any_client(&mut self.dice);
        open_node(client, &self.node).await?;
        let ending = match self.dice.random_range(0..20) {
            // Nothing else would end its `Safe`.
            _ if hook == Hook::PlainList => Ending::Release,
            _ if self.index == 0 && hook.asker() == Asker::Caller => Ending::Keep,
            0 => Ending::Expire,
            1..6 => Ending::DeleteNode,
            6..12 => Ending::Release,
            _ => Ending::Reopen,
        };
        if self.dice.random_bool(if hook.taint().is_some() { 0.4 } else { 0.2 }) {
            Visit::new(&world, &self.node, &mut self.dice).settle().await;
        }
        let pods = [0, 0, 1, 1, 2][self.dice.random_range(0..5)];
        self.aim_pods(pods, 2 * LEAD_MILLIS);
        sleep(Duration::from_millis(LEAD_MILLIS)).await;
        // lastcall has meanwhile taken its stamp off the reopened node, which changes its version.
        let node = open_node(client, &self.node).await?;

        let ttl = if ending == Ending::Expire { SHORT_TTL } else { LONG_TTL };
        let ask = Ask { world: &world, client, name: &self.node, node: &node, ttl };
        let Answer::Yes { clearance } = ask.through(hook).await? else {
            sleep(millis(&mut self.dice, 0..300)).await;
            return Ok(());
        };
        // The gRPC proxy also lets an instance go that has no node, as while a name is reused.
        let (path, uid) = (format!("{NODES}/{}", self.node), &node["metadata"]["uid"]);
        if get(client, &path).await?["metadata"]["uid"] == *uid {
            let (node, after) = (self.node.clone(), revision(&node)?);
            let permission = Permission { hook: hook.name(), asker: hook.asker(), node, after };
            world.permissions.lock().expect("no holder panics").push(permission);
        }

        let (pods, stay) = match ending {
            Ending::Keep => (20, 12_000),
            Ending::Expire => (6, 3500),
            _ => (1, 200),
        };
        self.aim_pods(pods, stay);
        sleep(Duration::from_millis(stay)).await;
        match (ending, clearance) {
            (Ending::DeleteNode, _) => {
                delete(client, &path, &json!({"preconditions": {"uid": uid}})).await
            }
            (Ending::Release, Some(name)) => {
                delete(client, &format!("{CLEARANCES}/{name}"), &Value::Null).await
            }
            _ => Ok(()),
        }
    }

    fn aim_pods(&mut self, count: usize, within_millis: u64) {
        for _ in 0..count {
            let delay = millis(&mut self.dice, 0..within_millis);
            Visit::new(&self.world, &self.node, &mut self.dice).start(delay);
        }
    }
}

/// Registers the node if it is gone, and takes its cordon and taints away.
pub async fn open_node(client: &Client, name: &str) -> Result<Value> {
    let path = format!("{NODES}/{name}");
    match get(client, &path).await {
        Ok(node) if node["spec"]["unschedulable"].is_null() && node["spec"]["taints"].is_null() => {
            Ok(node)
        }
        Ok(node) => {
            let spec = json!({"unschedulable": null, "taints": null});
            change(client, &node, spec, false).await
        }
        Err(error) if has_code(&error, 404) => {
            let room = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
            let node = json!({
                "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
                "spec": {"providerID": format!("local:///{name}")},
                "status": {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]},
            });
            call(client, Method::POST, NODES, &node).await
        }
        Err(error) => Err(error),
    }
}

/// Only this version of the node is patched, so a write that is stored late undoes no later one.
pub async fn change(client: &Client, node: &Value, spec: Value, ungated: bool) -> Result<Value> {
    let metadata = &node["metadata"];
    let annotations = json!({"lastcall.internal/ungated": ungated.then_some("true")});
    let change = json!({
        "metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": annotations},
        "spec": spec,
    });
    let path = format!("{NODES}/{}", metadata["name"].as_str().unwrap_or_default());
    call(client, Method::PATCH, &path, &change).await
}

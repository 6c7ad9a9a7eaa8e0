//! Deployments whose nodes are drained through the faults, two nodes at once. The real controllers
//! replace their pods. The checker sees from the history whether one fell below its floor.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use kube::Client;
use lastcall_tests::{PATIENCE, unique};
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::api::{NODES, call, create, delete, get, patiently};
use crate::checker::{BEING_REPLACED_LABEL, FLOOR_LABEL};
use crate::removers::open_node;
use crate::world::{OPEN_NODE, World};

const PAUSE: Duration = Duration::from_millis(700);
/// Their names and replicas. Each has a floor of one, so the pair's evictions could count on each other.
const DEPLOYMENTS: [(&str, usize); 2] = [("single", 1), ("pair", 2)];

struct Round<'a> {
    world: &'a World,
    client: Client,
    name: String,
    nodes: [String; 2],
}

/// Drains two nodes at least.
pub async fn drain(
    world: Arc<World>,
    prefix: &'static str,
    mut dice: StdRng,
    stop: CancellationToken,
) -> Result<()> {
    loop {
        let (name, client) = (unique(prefix), world.any_client(&mut dice).clone());
        let round = Round {
            world: &world,
            client,
            nodes: ["a", "b"].map(|it| format!("{name}-{it}")),
            name,
        };
        round.set_up().await?;
        let other = world.any_client(&mut dice);
        // Half of the drains are stopped as soon as they are held.
        let keeps_asking = dice.random_bool(0.5);
        tokio::try_join!(
            round.drain(&round.client, &round.nodes[0], keeps_asking),
            round.drain(other, &round.nodes[1], keeps_asking),
            round.until_settled(&[OPEN_NODE; 2], &mut dice),
        )?;
        round.tear_down().await?;
        if stop.is_cancelled() {
            return Ok(());
        }
    }
}

impl Round<'_> {
    async fn set_up(&self) -> Result<()> {
        for node in &self.nodes {
            patiently(|| open_node(&self.client, node)).await?;
        }
        for (kind, replicas) in DEPLOYMENTS {
            let name = format!("{}-{kind}", self.name);
            let labels = json!({"app": name, "round": self.name, FLOOR_LABEL: "1"});
            let pod = self.world.served.pod().build().spec;
            let deployment = json!({"metadata": {"name": name, "labels": labels}, "spec": {
                "replicas": replicas,
                "strategy": {"rollingUpdate": {"maxUnavailable": 1}},
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            }});
            create(&self.client, &self.all("deployments"), &deployment).await?;
        }
        self.until_settled(
            &[&self.nodes[0], &self.nodes[1]],
            &mut rand::SeedableRng::seed_from_u64(0),
        )
        .await
    }

    async fn drain(&self, client: &Client, node: &str, keeps_asking: bool) -> Result<()> {
        let (path, cordon) = (format!("{NODES}/{node}"), json!({"spec": {"unschedulable": true}}));
        let mut left = patiently(|| self.pods()).await?;
        left.retain(|pod| pod["spec"]["nodeName"] == node);
        patiently(|| call(client, Method::PATCH, &path, &cordon)).await?;
        while let Some(pod) = left.pop() {
            let name = pod["metadata"]["name"].as_str().unwrap_or_default();
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            let path = format!("{}/{name}/eviction", self.all("pods"));
            let Err(why) = call(client, Method::POST, &path, &eviction).await else { continue };
            let is_held = why.to_string().contains("starts its replacement");
            if !(crate::api::has_code(&why, 404) || (is_held && !keeps_asking)) {
                left.insert(0, pod);
                sleep(PAUSE).await;
            }
        }
        Ok(())
    }

    /// Does the scheduler's and the kubelets' work, until each Deployment has exactly its own pods, on these nodes.
    async fn until_settled(&self, nodes: &[&str; 2], dice: &mut StdRng) -> Result<()> {
        let began = Instant::now();
        loop {
            let pods = self.pods().await.unwrap_or_default();
            let is_own = |pod: &&Value| {
                is_ready(pod)
                    && pod["metadata"]["labels"][BEING_REPLACED_LABEL].is_null()
                    && pod["metadata"]["deletionTimestamp"].is_null()
                    && nodes.iter().any(|node| pod["spec"]["nodeName"] == *node)
            };
            let has_its_pods = |(kind, replicas): &(&str, usize)| {
                let all = || {
                    pods.iter().filter(|pod| {
                        pod["metadata"]["labels"]["app"] == format!("{}-{kind}", self.name)
                    })
                };
                (all().count(), all().filter(is_own).count()) == (*replicas, *replicas)
            };
            if DEPLOYMENTS.iter().all(has_its_pods) {
                return Ok(());
            }
            ensure!(
                began.elapsed() < 3 * PATIENCE,
                "the Deployments of {} do not have exactly their own pods: {}",
                self.name,
                json!(pods)
            );
            for (pod, node) in pods.iter().zip(nodes.iter().cycle()) {
                let _ = self.tend(pod, node, dice.random_bool(0.4)).await;
            }
            sleep(PAUSE).await;
        }
    }

    async fn tend(&self, pod: &Value, node: &str, starts: bool) -> Result<()> {
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        let path = format!("{}/{name}", self.all("pods"));
        if pod["metadata"]["deletionTimestamp"].is_string() {
            delete(&self.client, &path, &json!({"gracePeriodSeconds": 0})).await?;
        } else if pod["spec"]["nodeName"].is_null() {
            let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": node}});
            call(&self.client, Method::POST, &format!("{path}/binding"), &binding).await?;
        } else if starts && !is_ready(pod) {
            let mut conditions =
                pod["status"]["conditions"].as_array().cloned().unwrap_or_default();
            conditions.push(json!({"type": "Ready", "status": "True", "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())}));
            let version = json!({"resourceVersion": pod["metadata"]["resourceVersion"]});
            let status = json!({"metadata": version, "status": {"phase": "Running", "conditions": conditions}});
            call(&self.client, Method::PATCH, &format!("{path}/status"), &status).await?;
        }
        Ok(())
    }

    /// No garbage collector runs.
    async fn tear_down(&self) -> Result<()> {
        let own = ["deployments", "replicasets", "pods"].map(|it| self.own(it));
        for path in own.into_iter().chain(self.nodes.iter().map(|node| format!("{NODES}/{node}"))) {
            let now = json!({"gracePeriodSeconds": 0});
            patiently(|| delete(&self.client, &path, &now)).await?;
        }
        Ok(())
    }

    async fn pods(&self) -> Result<Vec<Value>> {
        Ok(get(&self.client, &self.own("pods")).await?["items"]
            .as_array()
            .cloned()
            .unwrap_or_default())
    }

    fn own(&self, resource: &str) -> String {
        format!("{}?labelSelector=round={}", self.all(resource), self.name)
    }

    fn all(&self, resource: &str) -> String {
        let group = if resource == "pods" { "api" } else { "apis/apps" };
        format!("/{group}/v1/namespaces/{}/{resource}", self.world.served.namespace())
    }
}

fn is_ready(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running"
}

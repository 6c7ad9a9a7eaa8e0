//! Nodes with running jobs, which are drained through the faults: by a cordon and evictions, or by
//! Karpenter. The checker sees from the history whether a job was cut short.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use kube::Client;
use lastcall_tests::{Machine, Pass, PodBuilder, from_json, unique};
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::api::{CLAIMS, NODES, call, create, delete, get, patch_unless_gone, patiently};
use crate::checker::ROLE_LABEL;
use crate::pods::Visit;
use crate::removers::open_node;
use crate::world::{World, millis};

/// Well within `letFinish.limit`, so that no eviction of a job is ever due.
pub const LONG_JOBS: Duration = Duration::from_mins(20);
pub const SHORT_JOBS: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(300);
/// While jobs run, so that the drains leave the machine to the races.
const SLOW_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drain {
    /// As `kubectl drain` does.
    Cordon,
    Karpenter,
}

pub struct Drainer {
    pub world: Arc<World>,
    pub drain: Drain,
    /// Of its nodes' names.
    pub prefix: &'static str,
    /// The longest that its jobs run. They also finish when the run stops.
    pub jobs: Duration,
    pub dice: StdRng,
}

/// One node's drain.
struct Round<'a> {
    world: &'a Arc<World>,
    client: Client,
    node: String,
    jobs_end: Instant,
    stop: &'a CancellationToken,
    /// The jobs that lastcall has said it waits for.
    held: HashSet<String>,
}

impl Drainer {
    /// Drains one node at least.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        loop {
            let client = self.world.any_client(&mut self.dice).clone();
            let jobs_end =
                Instant::now() + self.jobs.saturating_sub(millis(&mut self.dice, 0..4000));
            let (world, node, held) = (&self.world, unique(self.prefix), HashSet::new());
            let mut round = Round { world, client, node, jobs_end, stop: &stop, held };
            let node = round.set_up().await?;
            match self.drain {
                Drain::Cordon => round.cordon_and_evict().await?,
                Drain::Karpenter => round.terminate(node, &mut self.dice).await?,
            }
            self.world.held_jobs.fetch_add(round.held.len().try_into()?, Relaxed);
            if stop.is_cancelled() {
                return Ok(());
            }
        }
    }
}

impl Round<'_> {
    /// A job and a service's pod, each with a twin that Karpenter's drain would leave behind.
    async fn set_up(&self) -> Result<Value> {
        let node = patiently(|| open_node(&self.client, &self.node)).await?;
        let pod = self.world.drained.pod();
        let job = pod.clone().of_job().owned_by("Job", "build");
        for (role, pod) in [("job", job), ("service", pod.owned_by("ReplicaSet", "web"))] {
            let fields = json!({"metadata": {"labels": {ROLE_LABEL: role}}, "spec": {"nodeName": self.node}});
            let pod = pod.with(fields);
            self.start(pod.clone(), role).await?;
            self.start(pod.tolerating_everything(), &format!("tolerating-{role}")).await?;
        }
        Ok(node)
    }

    async fn start(&self, pod: PodBuilder, kind: &str) -> Result<()> {
        let name = format!("{}-{kind}", self.node);
        create(&self.client, &self.pods(), &serde_json::to_value(pod.named(&name).build())?)
            .await?;
        patiently(|| self.set_phase(&name, "Running")).await
    }

    async fn cordon_and_evict(&mut self) -> Result<()> {
        self.patch_node(json!({"spec": {"unschedulable": true}})).await?;
        loop {
            match self.tend().await {
                Ok(left) if left.is_empty() => break,
                Ok(left) => {
                    for pod in left {
                        self.evict(pod).await;
                    }
                }
                Err(_) => {}
            }
            self.pause().await?;
        }
        self.delete_node().await
    }

    async fn evict(&mut self, pod: String) {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let path = format!("{}/{pod}/eviction", self.pods());
        let answer = call(&self.client, Method::POST, &path, &eviction).await;
        self.held
            .extend(answer.is_err_and(|why| why.to_string().contains("to finish")).then_some(pod));
    }

    /// As when the node expires, which deletes it before it is tainted.
    async fn terminate(&mut self, node: Value, dice: &mut StdRng) -> Result<()> {
        let finalizers = json!(["karpenter.sh/termination"]);
        self.patch_node(json!({"metadata": {"finalizers": finalizers}})).await?;
        let claim = json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": self.node, "finalizers": finalizers},
        });
        create(&self.client, CLAIMS, &claim).await?;
        let claim_path = format!("{CLAIMS}/{}", self.node);
        let (path, status) =
            (format!("{claim_path}/status"), json!({"status": {"nodeName": self.node}}));
        patiently(|| call(&self.client, Method::PATCH, &path, &status)).await?;
        self.delete_node().await?;

        let machine = Machine { node: from_json(node), claim: from_json(claim) };
        loop {
            // The race for the last write begins when the jobs end.
            if self.are_jobs_over() {
                Visit::new(self.world, &self.node, dice).start(millis(dice, 0..800));
            }
            let _ = self.tend().await;
            match self.world.karpenter.pass(&machine).await {
                Pass::Terminated(_) => break,
                Pass::Held(why) if why.contains("runs a job") && !self.are_jobs_over() => {
                    self.held.insert(format!("{}-tolerating-job", self.node));
                }
                Pass::Held(_) | Pass::Going => {}
            }
            self.pause().await?;
        }
        // A fault may have kept the last pass from letting these go.
        let done = json!({"metadata": {"finalizers": null}});
        for path in [format!("{NODES}/{}", self.node), claim_path] {
            patiently(|| patch_unless_gone(&self.client, &path, &done)).await?;
        }
        Ok(())
    }

    /// Does a kubelet's work, and gives the names of the pods that have not been evicted.
    async fn tend(&self) -> Result<Vec<String>> {
        let on_node = format!("{}?fieldSelector=spec.nodeName={}", self.pods(), self.node);
        let (list, mut left) = (get(&self.client, &on_node).await?, Vec::new());
        for pod in list["items"].as_array().into_iter().flatten() {
            let name = pod["metadata"]["name"].as_str().unwrap_or_default();
            let is_job = pod["metadata"]["labels"][ROLE_LABEL] == "job";
            if pod["metadata"]["deletionTimestamp"].is_string()
                || pod["status"]["phase"] == "Succeeded"
            {
                let (path, now) =
                    (format!("{}/{name}", self.pods()), json!({"gracePeriodSeconds": 0}));
                delete(&self.client, &path, &now).await?;
                continue;
            }
            if is_job && self.are_jobs_over() {
                self.set_phase(name, "Succeeded").await?;
            }
            left.push(name.to_owned());
        }
        Ok(left)
    }

    fn are_jobs_over(&self) -> bool {
        self.stop.is_cancelled() || Instant::now() >= self.jobs_end
    }

    async fn pause(&mut self) -> Result<()> {
        if self.stop.is_cancelled() {
            self.jobs_end = self.jobs_end.min(Instant::now());
        }
        let is_stranded = self.jobs_end.elapsed() > 2 * lastcall_tests::PATIENCE;
        ensure!(!is_stranded, "{} is still held, long after its jobs have finished", self.node);
        sleep(if self.are_jobs_over() { RETRY } else { SLOW_RETRY }).await;
        Ok(())
    }

    async fn set_phase(&self, pod: &str, phase: &str) -> Result<()> {
        let (path, status) =
            (format!("{}/{pod}/status", self.pods()), json!({"status": {"phase": phase}}));
        call(&self.client, Method::PATCH, &path, &status).await.map(drop)
    }

    async fn patch_node(&self, change: Value) -> Result<()> {
        let path = format!("{NODES}/{}", self.node);
        patiently(|| call(&self.client, Method::PATCH, &path, &change)).await.map(drop)
    }

    async fn delete_node(&self) -> Result<()> {
        let path = format!("{NODES}/{}", self.node);
        patiently(|| delete(&self.client, &path, &Value::Null)).await
    }

    fn pods(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.world.drained.namespace())
    }
}

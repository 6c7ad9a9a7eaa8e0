//! Autoscalers that know nothing of lastcall, under a stream of short pods.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Terminations, is_finished};
use crate::objects::TENANT_LABEL;
use crate::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, PATIENCE, refusal};

const NODES: usize = 16;
const BATCH: usize = 10;
/// From the autoscaler's last look to its first taint, as in a real incident.
const LOOK_TO_TAINT: Duration = Duration::from_millis(400);
/// Stands for the 15 s after which Karpenter checks a decision.
const VALIDATION: Duration = Duration::from_millis(150);

const POD_INTERVAL: Duration = Duration::from_millis(100);
const POD_LIFE: Duration = Duration::from_secs(1);
/// Fewer than there are nodes, so that some are always empty, however slow the machine.
const MOST_PODS: usize = 8;

/// A run goes on until it has terminated this many nodes, and this many pods have got in its way.
const ENOUGH: usize = 5;

/// Whose order of calls a scripted autoscaler follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Autoscaler {
    /// 1.23: look, then update up to ten nodes in turn with the taint, terminating each at once.
    /// A refused taint ends the batch.
    ClusterAutoscaler,
    /// Look, check again, patch the taint onto the nodes, and drain and terminate each. A refused
    /// taint drops that node alone. Its drain misses only pods that tolerate the taint, so these do.
    Karpenter,
}

/// What a scripted autoscaler did.
#[derive(Debug, Default)]
pub struct Run {
    /// How many pods were bound.
    pub pods: usize,
    /// How many nodes it terminated.
    pub terminated: usize,
    /// The message of each refused taint.
    pub refusals: Vec<String>,
    pub lost: Vec<String>,
}

impl Autoscaler {
    pub const ALL: [Self; 2] = [Self::ClusterAutoscaler, Self::Karpenter];

    /// Scales down, round after round, while pods that run for a second keep arriving.
    pub async fn run_under_short_pods(self, cluster: &Cluster) -> Run {
        let mut scaler = Scaler::new(self, cluster).await;
        let (cluster, done) = (scaler.cluster.clone(), CancellationToken::new());
        tokio::join!(stream_short_pods(&cluster, self == Self::Karpenter, &done), async {
            let started = Instant::now();
            while started.elapsed() < PATIENCE {
                scaler.round().await;
                let Terminations { nodes, lost } = &scaler.terminations;
                let saved = scaler.refusals.iter().filter(|why| why.contains(cluster.namespace()));
                if nodes.len() >= ENOUGH && lost.len() + saved.count() >= ENOUGH {
                    break;
                }
            }
            done.cancel();
        });
        scaler.report().await
    }

    /// Scales down one batch of nodes while no pod arrives.
    pub async fn run_idle(self, cluster: &Cluster) -> Run {
        let mut scaler = Scaler::new(self, cluster).await;
        scaler.round().await;
        scaler.report().await
    }
}

struct Scaler {
    kind: Autoscaler,
    cluster: Cluster,
    terminations: Terminations,
    refusals: Vec<String>,
}

impl Scaler {
    async fn new(kind: Autoscaler, cluster: &Cluster) -> Self {
        let cluster = cluster.another_tenant().await;
        for _ in 0..NODES {
            cluster.add_node().await;
        }
        Self { kind, cluster, terminations: Terminations::default(), refusals: Vec::new() }
    }

    async fn round(&mut self) {
        let mut batch = self.empty_nodes().await;
        batch.truncate(BATCH);
        match self.kind {
            Autoscaler::ClusterAutoscaler => {
                sleep(LOOK_TO_TAINT).await;
                for node in &batch {
                    let tainted = self.cluster.try_taint(node, CLUSTER_AUTOSCALER_TAINT).await;
                    if tainted.is_err() {
                        self.refusals.push(refusal(tainted));
                        break;
                    }
                    self.terminations.terminate(&self.cluster, node).await;
                }
            }
            Autoscaler::Karpenter => {
                self.remove_as_karpenter(batch).await;
            }
        }
        for _ in own_nodes(&self.cluster).await.len()..NODES {
            self.cluster.add_node().await;
        }
    }

    async fn remove_as_karpenter(&mut self, mut batch: Vec<Node>) {
        let karpenter = self.cluster.karpenter().await;
        sleep(VALIDATION).await;
        let still_empty = self.empty_nodes().await;
        batch.retain(|node| still_empty.iter().any(|empty| empty.name() == node.name()));
        sleep(LOOK_TO_TAINT).await;
        let taints = batch.iter().map(|node| self.cluster.taint_as_karpenter(node));
        let mut tainted = Vec::new();
        for (node, answer) in batch.iter().zip(join_all(taints).await) {
            match answer {
                Ok(()) => tainted.push(node.clone()),
                Err(why) => self.refusals.push(why),
            }
        }
        let terminations = tainted.iter().map(async |node| {
            let machine = karpenter.adopt(node).await;
            karpenter.give_reason(&machine).await;
            karpenter.delete_claim(&machine).await;
            karpenter.terminate(&machine).await
        });
        self.terminations.lost.extend(join_all(terminations).await.into_iter().flatten());
        self.terminations.nodes.extend(tainted);
    }

    async fn empty_nodes(&self) -> Vec<Node> {
        let mut nodes = own_nodes(&self.cluster).await;
        let pods = own_pods(&self.cluster).await;
        let busy: HashSet<_> =
            pods.iter().filter(|pod| !is_finished(pod)).filter_map(node_name).collect();
        nodes.retain(|node| !busy.contains(node.name()));
        nodes
    }

    async fn report(self) -> Run {
        Run {
            pods: own_pods(&self.cluster).await.iter().filter_map(node_name).count(),
            terminated: self.terminations.nodes.len(),
            refusals: self.refusals,
            lost: self.terminations.lost_pods(&self.cluster).await,
        }
    }
}

/// Creates pods, and finishes each a second after it is bound, unless its node has gone.
async fn stream_short_pods(cluster: &Cluster, tolerating: bool, done: &CancellationToken) {
    let unfinished = ListParams::default().fields("status.phase!=Succeeded");
    let mut bound_at = HashMap::new();
    while !done.is_cancelled() {
        let mut pods = cluster.pods().list(&unfinished).await.expect("list pods").items;
        let nodes = own_nodes(cluster).await;
        pods.retain(|pod| {
            node_name(pod).is_none_or(|on| nodes.iter().any(|node| node.name() == on))
        });
        for pod in pods.iter().filter(|pod| node_name(pod).is_some()) {
            let since = bound_at.entry(pod.name().to_owned()).or_insert_with(Instant::now);
            if since.elapsed() >= POD_LIFE {
                cluster.set_phase(pod, "Succeeded").await;
            }
        }
        if pods.len() < MOST_PODS {
            let pod = cluster.pod().asking_for_cpus(2);
            if tolerating { pod.tolerating_everything() } else { pod }.schedule().await;
        }
        sleep(POD_INTERVAL).await;
    }
}

async fn own_nodes(cluster: &Cluster) -> Vec<Node> {
    let own = ListParams::default().labels(&format!("{TENANT_LABEL}={}", cluster.namespace()));
    cluster.nodes().list(&own).await.expect("list nodes").items
}

async fn own_pods(cluster: &Cluster) -> Vec<Pod> {
    cluster.pods().list(&ListParams::default()).await.expect("list pods").items
}

fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

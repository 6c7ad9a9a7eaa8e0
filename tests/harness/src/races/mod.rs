//! Scripted scale-downs that lose pods unless lastcall stops them. The demo and the tests play the
//! same ones. The scheduler is real, and a lost pod is one that the API server holds, unfinished,
//! on a node that was terminated.

mod scripted;
mod short_pods;

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, Pod};
pub use scripted::{Race, Step, Story};
pub use short_pods::{Autoscaler, Run};

use crate::{Cluster, Named};

/// The nodes that a scripted autoscaler has terminated, and the pods that they took along.
#[derive(Default)]
struct Terminations {
    nodes: Vec<Node>,
    lost: BTreeSet<String>,
}

impl Terminations {
    async fn terminate(&mut self, cluster: &Cluster, node: &Node) {
        self.lost.extend(unfinished_pods_on(cluster, node).await);
        cluster.delete_node(node).await;
        self.nodes.push(node.clone());
    }

    /// Includes the pods that were stored on a node after it had gone.
    async fn lost_pods(mut self, cluster: &Cluster) -> Vec<String> {
        for node in &self.nodes {
            self.lost.extend(unfinished_pods_on(cluster, node).await);
        }
        self.lost.into_iter().collect()
    }
}

async fn unfinished_pods_on(cluster: &Cluster, node: &Node) -> Vec<String> {
    let pods = cluster.pods_on(node).await;
    pods.iter().filter(|pod| !is_finished(pod)).map(|pod| pod.name().to_owned()).collect()
}

fn is_finished(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Succeeded"))
}

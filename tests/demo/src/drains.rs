//! Stories of plain drains.

use kube::api::ListParams;
use lastcall_tests::{Cluster, Named, eventually, serves, unique};
use serde_json::json;

pub fn say(actor: &str, text: &str) {
    println!("  {actor:<12}{text}");
}

/// Gives 1 if the job was killed.
pub async fn a_job_on_a_draining_node(cluster: &Cluster) -> usize {
    let cluster = cluster.another_tenant().await;
    let node = cluster.add_node().await;
    let job = cluster.pod().named(&unique("build")).of_job();
    let job = job.annotated("lastcall.internal/let-finish", "true").bind(&node).await;
    cluster.set_phase(&job, "Running").await;
    say("operator", &format!("runs kubectl drain while {} is running", job.name()));

    let kubelet = async {
        let held = eventually("the eviction is answered", || async {
            let pod = cluster.current_pod(&job).await;
            if pod.is_none_or(|pod| pod.metadata.deletion_timestamp.is_some()) {
                return Some(false);
            }
            cluster.events(&job, "EvictionHeld").await.pop().map(|_| true)
        })
        .await;
        if held {
            say("lastcall", "holds the eviction");
            cluster.set_phase(&job, "Succeeded").await;
            say("job", "finishes, and the drain ends");
        } else {
            say("job", "is evicted half way");
        }
        !held
    };
    let drain = ["drain", node.name(), "--force"];
    let (killed, drained) = tokio::join!(kubelet, cluster.kubectl(&drain));
    drained.success();
    killed.into()
}

/// Gives 1 if the service went down.
pub async fn a_service_of_one_pod(cluster: &Cluster) -> usize {
    let cluster = cluster.another_tenant().await;
    let node = cluster.add_node().await;
    let web = cluster.pod().named(&unique("web")).starting_for(3).deployment_with(json!({})).await;
    let pods = async || cluster.pods().list(&ListParams::default()).await.unwrap().items;
    let old = eventually("it serves", || async { pods().await.into_iter().find(serves) }).await;
    cluster.add_node().await;
    say("operator", &format!("runs kubectl drain on the node of {}'s only pod", web.name()));

    let watcher = async {
        let was_down = eventually("the pod is evicted", || async {
            let (old, new): (Vec<_>, Vec<_>) =
                pods().await.into_iter().filter(serves).partition(|pod| pod.name() == old.name());
            old.is_empty().then_some(new.is_empty())
        })
        .await;
        if was_down {
            say("service", "is down until its next pod has started");
        } else {
            say("lastcall", "holds the eviction until a new pod is Ready on another node");
        }
        was_down
    };
    let drain = ["drain", node.name()];
    let (was_down, drained) = tokio::join!(watcher, cluster.kubectl(&drain));
    drained.success();
    was_down.into()
}

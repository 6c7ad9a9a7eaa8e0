//! Stories of drains, which lose a pod with no autoscaler's race.

use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, Pass, eventually, unique};

fn say(actor: &str, text: &str) {
    println!("           {actor:<11}{text}");
}

/// Gives how many pods were lost.
pub async fn a_job_on_a_draining_node(cluster: &Cluster) -> usize {
    let cluster = cluster.another_tenant().await;
    let node = cluster.add_node().await;
    let job = cluster.pod().named(&unique("build")).of_job();
    let job = job.annotated("lastcall.internal/let-finish", "true").bind(&node).await;
    cluster.set_phase(&job, "Running").await;
    say("operator", &format!("runs kubectl drain while {} is running", job.name()));

    let kubelet = async {
        let held = eventually("the eviction is answered", || async {
            let evicted = cluster.current_pod(&job).await?.metadata.deletion_timestamp.is_some();
            if evicted {
                Some(None)
            } else {
                cluster.events(&job, "EvictionHeld").await.pop().map(Some)
            }
        })
        .await;
        if let Some(event) = &held {
            say("lastcall", event.message.as_deref().unwrap_or_default());
            cluster.set_phase(&job, "Succeeded").await;
            say("job", "finishes");
        } else {
            cluster.delete_pod(&job).await;
            say("job", "is evicted half way");
        }
        held.is_none()
    };
    let drain = ["drain", node.name(), "--force"];
    let (killed, drained) = tokio::join!(kubelet, cluster.kubectl(&drain));
    drained.success();
    say("operator", "sees the drain complete");
    killed.into()
}

/// Gives how many pods were lost.
pub async fn a_plain_drain(cluster: &Cluster) -> usize {
    let cluster = cluster.another_tenant().await;
    let (busy, going) = (cluster.add_node().await, cluster.add_node().await);
    cluster.pod().asking_for_cpus(4).bind(&busy).await;
    cluster.kubectl(&["drain", going.name()]).await.success();
    say("operator", "runs kubectl drain, which cordons the node and finds nothing to evict");

    let pod = cluster.pod().asking_for_cpus(1).named(&unique("build"));
    let pod = pod.of_job().tolerating_everything().schedule().await;
    say("user", &format!("creates {}, which tolerates every taint", pod.name()));
    let is_lost = cluster.wait_until_bound(&pod).await == going.name();
    say("scheduler", if is_lost { "binds it to the drained node" } else { "binds it elsewhere" });
    cluster.delete_node(&going).await;
    say("operator", "terminates the node");
    is_lost.into()
}

/// Gives how many pods were lost.
pub async fn a_node_that_expires(cluster: &Cluster) -> usize {
    let cluster = cluster.another_tenant().await;
    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    let job = cluster.pod().named(&unique("build")).of_job().tolerating_everything();
    let job = job.bind(&machine.node).await;
    cluster.set_phase(&job, "Running").await;
    karpenter.delete_claim(&machine).await;
    say("Karpenter", &format!("drains the node but for {}, which tolerates its taint", job.name()));

    let hold = eventually("Karpenter is held for the job, or goes on", || async {
        match karpenter.pass(&machine).await {
            Pass::Held(why) => {
                why.split_once("termination held: node").map(|(_, why)| Some(why.to_owned()))
            }
            Pass::Going | Pass::Terminated(_) => Some(None),
        }
    });
    if let Some(why) = hold.await {
        say("lastcall", &format!("holds the termination: node{why}"));
        cluster.set_phase(&job, "Succeeded").await;
        say("job", "finishes");
    }
    let lost = karpenter.terminate(&machine).await;
    say("Karpenter", "terminates the machine");
    lost.len()
}

/// Gives how many pods were lost.
pub async fn a_pod_that_tolerates_everything(cluster: &Cluster) -> usize {
    let cluster = cluster.another_tenant().await;
    let (busy, going) = (cluster.add_node().await, cluster.add_node().await);
    cluster.pod().asking_for_cpus(4).bind(&busy).await;
    cluster.taint(&going, CLUSTER_AUTOSCALER_TAINT).await;
    say("autoscaler", "taints the emptiest node");

    let pod = cluster.pod().asking_for_cpus(1).named(&unique("web"));
    let pod = pod.tolerating_everything().schedule().await;
    say("user", &format!("creates {}, which tolerates every taint", pod.name()));
    if pod.spec.as_ref().is_some_and(|spec| spec.affinity.is_some()) {
        say("lastcall", "gives it an affinity that avoids that node");
    }
    let is_lost = cluster.wait_until_bound(&pod).await == going.name();
    say(
        "scheduler",
        if is_lost { "binds it to the tainted node" } else { "binds it to another node" },
    );
    cluster.delete_node(&going).await;
    say("autoscaler", "terminates the node");
    is_lost.into()
}

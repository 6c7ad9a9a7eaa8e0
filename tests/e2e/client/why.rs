//! `kubectl lastcall why`, for what still exists.

use kube::api::EvictParams;
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, Named, Output, refusal, run, until,
};
use serde_json::json;

use super::assert_exit;
use super::record::wait_for_entry;
use crate::clearances::{cleared, cordoned_node};

async fn why(cluster: &Cluster, kind: &str, name: &str) -> Output {
    cluster.lastcall(&["why", &format!("{kind}/{name}"), "-n", cluster.namespace()]).await
}

#[tokio::test]
async fn it_names_what_closes_a_node_and_each_pod_that_holds_it() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let node = cluster.add_node().await;
    let job = cluster
        .pod()
        .owned_by("Job", "train")
        .annotated("lastcall.internal/let-finish", "2h")
        .bind(&node)
        .await;
    let pinned = cluster.pod().annotated("karpenter.sh/do-not-disrupt", "true").bind(&node).await;
    let agent = cluster.pod().of_daemon_set().bind(&node).await;
    cluster.set_phase(&job, "Running").await;
    cluster.taint(&node, TAINT).await;
    crate::placements::wait_until_closed(&cluster, &node).await;
    let (pods, params) = (cluster.pods(), EvictParams::default());
    assert!(refusal(pods.evict(job.name(), &params).await).contains("eviction held"));

    let output = why(&cluster, "node", node.name()).await;

    let waits = format!("{}: lastcall waits for it until", job.name());
    let kept = format!("{}: it is annotated karpenter.sh/do-not-disrupt", pinned.name());
    assert_exit(
        &output,
        0,
        &[&format!("closed by taint {TAINT}, until"), "held by 2 pods", &waits, &kept],
    );
    assert!(!output.stdout.contains(agent.name()), "{output:?}");
    assert_exit(&why(&cluster, "pod", job.name()).await, 0, &["holds its node", "let-finish"]);
    let held = format!("{} waits for {}/{} until", node.name(), cluster.namespace(), job.name());
    until("doctor names the job", || async {
        cluster.lastcall(&["doctor"]).await.stdout.contains(&held)
    })
    .await;

    cluster.set_phase(&job, "Succeeded").await;
    pods.evict(pinned.name(), &params).await.unwrap();
    for kind in ["JobFinished", "PodEvicted"] {
        wait_for_entry(&cluster, &node, kind).await;
    }
    cluster.delete_pod(&pinned).await;
    assert_exit(&why(&cluster, "pod", pinned.name()).await, 0, &["was evicted at", node.name()]);
    let audit = cluster.lastcall(&["audit", "-n", cluster.namespace()]).await;
    let totals = [
        "jobs waited for:        1, of 1 owner",
        "jobs finished:          1",
        "pods evicted:           1",
    ];
    assert_exit(&audit, 0, &totals);
    let metrics = cluster.metrics().await;
    assert!(metrics.count("lastcall_jobs_finished_total", &[]) > 0);
    assert!(metrics.count("lastcall_node_hold_seconds_total", &[]) > 0);
}

#[tokio::test]
async fn it_explains_a_pending_pod_and_a_clearance_and_says_when_lastcall_is_not_involved() {
    let cluster = Cluster::shared().await;
    let (closed, open) = (cordoned_node(&cluster).await, cluster.add_node().await);
    let clearance = cleared(&cluster, &closed).await.name.unwrap();
    let (denied, bystander) = (cluster.pod().create().await, cluster.bind_new_pod(&open).await);
    assert!(refusal(cluster.bind(&denied, &closed).await).contains("being removed"));
    wait_for_entry(&cluster, &closed, "BindingRejected").await;

    assert_exit(
        &why(&cluster, "pod", denied.name()).await,
        0,
        &["is Pending", "denied it a node 1 time", &clearance],
    );
    assert_exit(
        &why(&cluster, "node", closed.name()).await,
        0,
        &[&format!("release {clearance}"), "No pod holds it"],
    );
    assert_exit(
        &why(&cluster, "node", open.name()).await,
        0,
        &["is open", "nothing to do with it"],
    );
    assert_exit(&why(&cluster, "pod", bystander.name()).await, 0, &["nothing to do with it"]);
    for (kind, name) in [("node", open.name()), ("pod", bystander.name())] {
        assert_exit(
            &why(&cluster, kind, &format!("{name}x")).await,
            4,
            &[&format!("Did you mean {name}")],
        );
    }
    assert_exit(&why(&cluster, "nod", "a").await, 2, &["did you mean node/a?"]);

    let reader =
        cluster.user(json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])).await;
    let mut command = cluster.lastcall_command();
    let partial =
        run(command.args(["why", "pod", denied.name()]).env("KUBECONFIG", &reader.kubeconfig))
            .await;
    assert_exit(&partial, 0, &["is Pending", "may be incomplete", "forbidden"]);
}

//! `remove` over time, and while a part of the cluster is away. The cases share a private cluster.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use lastcall_client::NodeClearance;
use lastcall_rules::DRAIN_TAINT;
use lastcall_tests::{Cluster, Named, Route, refusal, until};
use serde_json::json;
use tokio::time::sleep;

use super::assert_exit;
use super::pool::{Pool, names};

const MAX_TAINT_AGE: Duration = Duration::from_secs(12);

#[tokio::test]
async fn remove_outlasts_limits_and_restarts_and_drains_only_where_lastcall_runs() {
    let values = json!({"maxTaintAge": format!("{}s", MAX_TAINT_AGE.as_secs())});
    let cluster = Cluster::builder().values(values).start().await;

    Box::pin(nodes_stay_closed_past_the_ttl_and_the_maximum_age(&cluster)).await;
    Box::pin(commands_that_succeed_during_a_restart_are_recorded(&cluster)).await;
    Box::pin(without_the_cordon_gate_a_taint_closes_the_node(&cluster)).await;
    Box::pin(leases_that_an_uninstall_left_do_not_start_a_drain(&cluster)).await;
}

async fn marked_job(cluster: &Cluster, node: &Node) -> Pod {
    let job = cluster.pod().annotated("lastcall.internal/let-finish", "true").bind(node).await;
    cluster.set_phase(&job, "Running").await;
    job
}

async fn tolerating_pod(cluster: &Cluster, node: &Node) -> kube::Result<Pod> {
    cluster.pod().tolerating_everything().place(node, Route::Binding).await
}

async fn nodes_stay_closed_past_the_ttl_and_the_maximum_age(cluster: &Cluster) {
    let pool = Pool::on(cluster.another_tenant().await, 2).await;
    let (cluster, [waiting, removed]) = (&pool.cluster, &pool.nodes[..]) else { unreachable!() };
    let (_spare, parked) = (cluster.add_node().await, cluster.add_node().await);
    let job = marked_job(cluster, waiting).await;
    let run = pool.start(&["--drain", "--ttl=10s"]);
    run.says("removed (1 of 2)").await;

    // A plain cordon that came later shows when these two would have been parked.
    cluster.cordon(&parked).await;
    sleep(MAX_TAINT_AGE).await;
    until("it is parked", || async { tolerating_pod(cluster, &parked).await.is_ok() }).await;

    assert!(!cluster.clearances_of(removed).await.iter().any(NodeClearance::stands));
    assert!(pool.refuses_pinned_pod(removed).await.contains("lastcall"));
    assert!(refusal(tolerating_pod(cluster, waiting).await).contains("lastcall"));
    cluster.set_phase(&job, "Succeeded").await;
    assert_exit(&run.finish().await, 0, &["Removed 2 of 2"]);
    cluster.lastcall(&["release", removed.name()]).await.success();
    cluster.uncordon(removed).await;
    until("it is open", || async { tolerating_pod(cluster, removed).await.is_ok() }).await;
}

async fn commands_that_succeed_during_a_restart_are_recorded(cluster: &Cluster) {
    let pool = Pool::on(cluster.another_tenant().await, 4).await;
    let hold = |on| (0..3).for_each(|n| pool.set(&format!("hold-{}", pool.nodes[n].name()), on));
    hold(true);
    let run = pool.start(&["--drain", "--parallel=3"]);
    pool.until_terminated(3).await;

    cluster.kill_api_server(0).await;
    hold(false);
    // The length of the outage is the case.
    sleep(Duration::from_secs(6)).await;
    cluster.restart_api_server(0).await;

    let output = run.finish().await;
    assert_exit(&output, 0, &["Removed 4 of 4"]);
    assert!(!output.stderr.contains("unfinished"), "{output:?}");
    assert_exit(&pool.remove(&["--retry"]).await, 0, &["4 removed by another run"]);
    assert_eq!(pool.terminated(), names(&pool.nodes));
}

async fn without_the_cordon_gate_a_taint_closes_the_node(cluster: &Cluster) {
    cluster.upgrade(json!({"cordonGate": {"enabled": false}})).await;
    cluster.wait_until_old_replicas_left().await;
    let pool = Pool::on(cluster.another_tenant().await, 1).await;
    let (cluster, node) = (&pool.cluster, &pool.nodes[0]);
    marked_job(cluster, node).await;
    let run = pool.start(&["--drain"]);
    run.says("waiting for 1 job").await;

    assert!(refusal(tolerating_pod(cluster, node).await).contains(DRAIN_TAINT));

    cluster.lastcall(&["release", node.name()]).await.success();
    assert_exit(&run.finish().await, 3, &["its claim was released"]);
    cluster.uncordon(node).await;
    pool.assert_as_found(node).await;
}

async fn leases_that_an_uninstall_left_do_not_start_a_drain(cluster: &Cluster) {
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    cluster.kill_all_replicas().await;
    cluster.helm(&["uninstall", "lastcall"]).await.success();
    let leases = cluster.release_api::<Lease>().list(&ListParams::default()).await.unwrap().items;
    let lasts = leases[0].spec.as_ref().unwrap().lease_duration_seconds.unwrap();
    sleep(lastcall_api::seconds(lasts + 2)).await;

    let output =
        cluster.lastcall(&["remove", node.name(), "--drain", "--force", "--", "true"]).await;

    assert_exit(&output, 1, &["lastcall is not running"]);
    assert_eq!(cluster.current_pod(&pod).await.unwrap().metadata.deletion_timestamp, None);
    assert!(!cluster.is_cordoned(&node).await);
}

//! The harness itself: the other tests are worth only as much as it is.

use std::path::Path;

use lastcall_tests::{Cluster, Named, Route, refusal, until};
use serde_json::json;

#[tokio::test]
async fn the_scheduler_keeps_each_tests_pods_on_its_own_nodes() {
    let cluster = Cluster::shared_unguarded().await;
    cluster.another_tenant().await.add_node().await;
    let node = cluster.add_node().await;

    for _ in 0..5 {
        let pod = cluster.pod().schedule().await;
        assert_eq!(cluster.wait_until_bound(&pod).await, node.name());
    }
}

#[tokio::test]
async fn a_held_placement_is_stored_only_once_it_is_allowed() {
    let cluster = Cluster::shared_unguarded().await;
    for route in Route::ALL {
        let node = cluster.add_node().await;
        let hold = cluster.hold_placements_on(&node).await;

        let (placed, ()) = tokio::join!(cluster.pod().place(&node, route), async {
            hold.arrived().await;
            assert_eq!(cluster.pods_on(&node).await, []);
            hold.allow();
        });

        assert_eq!(cluster.pods_on(&node).await, [placed.unwrap()]);
    }
}

#[tokio::test]
async fn a_user_may_do_only_what_the_rules_say() {
    let cluster = Cluster::shared_unguarded().await;
    let node = cluster.add_node().await;
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["create"]}]);
    let user = cluster.user(rules).await;

    let bound = cluster.pod().created_by(&user).place(&node, Route::Binding).await;

    assert!(refusal(bound).contains("cannot create resource \"pods/binding\""));
}

#[tokio::test]
async fn a_dropped_cluster_leaves_no_process_and_no_file() {
    let cluster = Cluster::builder().unguarded().start().await;
    cluster.restart_api_server(0).await;
    let process = Path::new("/proc").join(cluster.api_server_pid(0).to_string());
    let paths = [process, cluster.kubeconfig().to_owned(), cluster.logs().to_owned()];
    assert!(paths.iter().all(|path| path.exists()));
    cluster.pause_etcd();

    drop(cluster);

    until("everything is gone", || async { !paths.iter().any(|path| path.exists()) }).await;
}

//! The harness itself: the other tests are worth only as much as it is.

use std::path::Path;

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::batch::v1::Job;
use kube::Api;
use kube::api::ListParams;
use kube::runtime::wait::{Condition, conditions};
use lastcall_tests::{Cluster, Named, RELEASE, Route, refusal, until};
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

#[tokio::test]
async fn an_evicted_pod_of_a_deployment_goes_and_is_replaced() {
    let cluster = Cluster::shared_with_controllers().await;
    cluster.add_node().await;
    let web = cluster.pod().deployment(1).await;
    let first = cluster.wait_until_running(&web, 1).await.remove(0);

    cluster.evict(&first).await;

    until("the pod is gone", || async { cluster.current_pod(&first).await.is_none() }).await;
    let deployments = Api::<Deployment>::namespaced(cluster.client(), cluster.namespace());
    assert_ne!(cluster.wait_until_running(&web, 1).await[0].name(), first.name());
    until("the Deployment is available", || async {
        deployments.get(web.name()).await.unwrap().status.unwrap().available_replicas == Some(1)
    })
    .await;
}

#[tokio::test]
async fn a_job_completes_once_its_time_is_up() {
    let cluster = Cluster::shared_with_controllers().await;
    cluster.add_node().await;

    let job = cluster.pod().running_for(2).job().await;

    let jobs = Api::<Job>::namespaced(cluster.client(), cluster.namespace());
    let current = || async { jobs.get(job.name()).await.unwrap() };
    until("the Job is complete", || async {
        conditions::is_job_completed().matches_object(Some(&current().await))
    })
    .await;
    let status = current().await.status.unwrap();
    let ran = status.completion_time.unwrap().0.duration_since(status.start_time.unwrap().0);
    assert!(ran.as_secs() >= 2, "{ran}");
}

#[tokio::test]
async fn the_controller_manager_leaves_lastcalls_own_deployment_to_the_stand_in() {
    let cluster = Cluster::shared_with_controllers().await;
    let deployment = cluster.release_api::<Deployment>().get(RELEASE).await.unwrap();

    cluster.event(&deployment, "ReplicaSetCreateError").await;

    let sets = cluster.release_api::<ReplicaSet>().list(&ListParams::default()).await.unwrap();
    assert_eq!(sets.items, []);
    assert_eq!(deployment.status.unwrap().ready_replicas, Some(2));
}

//! A cordon closes a node, with the real scheduler and the real `kubectl drain`.

use k8s_openapi::api::core::v1::{Node, Pod};
use lastcall_tests::{Cluster, Named, PodBuilder, Route, refusal, until};
use serde_json::json;

use crate::let_finish::{LET_FINISH, hold_of, quick, running};
use crate::placements::wait_until_closed;
use crate::steering::{asking_for, wait_for_label};

async fn drain(cluster: &Cluster, node: &Node) -> lastcall_tests::Output {
    cluster.kubectl(&["drain", "--force", node.name()]).await
}

/// The scheduler prefers the first, which is empty.
async fn two_nodes(cluster: &Cluster) -> (Node, Node) {
    let (empty, busy) = (cluster.add_node().await, cluster.add_node().await);
    asking_for("4", cluster.pod()).bind(&busy).await;
    (empty, busy)
}

fn small(cluster: &Cluster) -> PodBuilder {
    asking_for("1", quick(cluster.pod()))
}

#[tokio::test]
async fn a_pod_that_is_bound_after_the_drain_has_listed_the_node_is_denied_only_with_lastcall() {
    let (cluster, unguarded) = tokio::join!(Cluster::shared(), Cluster::shared_unguarded());
    for (cluster, is_denied) in [(&unguarded, false), (&cluster, true)] {
        let (node, _) = two_nodes(cluster).await;
        let late = cluster.pod().create().await;
        drain(cluster, &node).await.success();

        // As the scheduler does once the volume of a pod that it has placed is there.
        let bound = cluster.bind(&late, &node).await;

        let message = bound.is_err().then(|| refusal(bound));
        assert_eq!(message.map(|it| it.contains("is being removed")), is_denied.then_some(true));
    }
}

#[tokio::test]
async fn tolerating_pods_avoid_a_cordoned_node_and_only_with_lastcall() {
    let (cluster, unguarded) = tokio::join!(Cluster::shared(), Cluster::shared_unguarded());
    let (node, _) = two_nodes(&unguarded).await;
    drain(&unguarded, &node).await.success();
    let pod = small(&unguarded).tolerating_everything().schedule().await;
    assert_eq!(unguarded.wait_until_bound(&pod).await, node.name());

    let (node, other) = two_nodes(&cluster).await;
    drain(&cluster, &node).await.success();
    wait_for_label(&cluster, &node, true).await;
    for _ in 0..3 {
        let pod = small(&cluster).tolerating_everything().schedule().await;
        assert_eq!(cluster.wait_until_bound(&pod).await, other.name());
    }
    let unsteered = cluster.pod().tolerating_everything().place(&node, Route::Binding).await;
    assert!(refusal(unsteered).contains("it is cordoned"));
    assert_eq!(cluster.pods_on(&node).await, []);
    assert_eq!(cluster.events(&node, "ScaleDownCleared").await, [], "a cordon is no scale-down");
}

#[tokio::test]
async fn the_drain_sees_a_binding_that_another_webhook_holds_and_only_with_lastcall() {
    let (cluster, unguarded) = tokio::join!(Cluster::shared(), Cluster::shared_unguarded());
    for (cluster, is_seen) in [(&unguarded, false), (&cluster, true)] {
        let (node, pod) = (cluster.add_node().await, cluster.pod().create().await);
        let hold = cluster.hold_placements_on(&node).await;
        // The drain's first two calls. On a busy machine, kubectl may not start within a request's time.
        let drain = async {
            hold.arrived().await;
            cluster.cordon(&node).await;
            let listed = cluster.pods_on(&node).await;
            hold.allow();
            listed
        };
        let slow_webhook = async {
            let is_waiting = async || {
                let clearances = cluster.all_clearances_of(&node).await;
                let mut acks = clearances.iter().flat_map(|it| &it.status).flat_map(|it| &it.acks);
                acks.any(|ack| ack.in_flight_count > 0)
            };
            if is_seen {
                until("the cordon waits for the binding", is_waiting).await;
                hold.allow();
            }
        };

        let (bound, listed, ()) = tokio::join!(cluster.bind(&pod, &node), drain, slow_webhook);

        bound.unwrap();
        assert_eq!(listed.len(), usize::from(is_seen));
    }
}

#[tokio::test]
async fn a_cordon_succeeds_even_if_a_placement_is_never_stored() {
    let cluster = Cluster::shared_strict().await;
    let node = cluster.add_node().await;
    let hold = cluster.hold_placements_on(&node).await;
    let cordon = async {
        hold.arrived().await;
        cluster.kubectl(&["cordon", node.name()]).await
    };

    let (_, cordoned) = tokio::join!(cluster.pod().place(&node, Route::Binding), cordon);

    assert!(cordoned.stderr.contains("cordon allowed, but"), "{cordoned:?}");
    assert!(cordoned.code == Some(0) && cluster.is_cordoned(&node).await);
    cluster.event(&node, "ScaleDownUnverified").await;
}

#[tokio::test]
async fn whatever_asks_for_the_cordoned_node_starts_there() {
    let cluster = Cluster::shared().await;
    let (node, _) = two_nodes(&cluster).await;
    cluster.cordon(&node).await;
    wait_for_label(&cluster, &node, true).await;
    let by_name = json!({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"});

    let upgrade = json!({"spec": {"tolerations": [by_name, {"operator": "Exists"}]}});
    for pod in [cluster.pod().with(upgrade), cluster.pod().tolerating_everything()] {
        let pod = pod.owned_by("Job", "upgrade").schedule_on(&node).await;
        assert_eq!(cluster.wait_until_bound(&pod).await, node.name());
    }
    cluster.pod().tolerating_the_cordon().bind(&node).await;
    cluster.pod().place(&node, Route::NodeName).await.unwrap();
    let (target, namespace) = (format!("node/{}", node.name()), cluster.namespace());
    cluster.kubectl(&["debug", &target, "--image=shell", "-n", namespace]).await.success();
    assert_eq!(cluster.pods_on(&node).await.len(), 5);
}

async fn lands(cluster: &Cluster, node: &Node) -> Pod {
    let pod = cluster.pod().tolerating_everything().create().await;
    until("a tolerating pod lands", || async { cluster.bind(&pod, node).await.is_ok() }).await;
    pod
}

#[tokio::test]
async fn a_cordon_of_unknown_age_or_with_a_spoiled_stamp_is_parked() {
    let cluster = Cluster::shared().await;
    let (spoiled, _) = two_nodes(&cluster).await;
    let old = cluster.node().with(json!({"spec": {"unschedulable": true}})).create().await;
    cluster.cordon(&spoiled).await;
    wait_for_label(&cluster, &spoiled, true).await;
    let stamp = json!({"metadata": {"annotations": {"lastcall.internal/closing": "yesterday"}}});
    cluster.patch_node(&spoiled, stamp).await.unwrap();

    for node in [&old, &spoiled] {
        wait_for_label(&cluster, node, false).await;
        lands(&cluster, node).await;
    }
    assert!(cluster.metrics().await.count("lastcall_unreadable_stamps", &[]) > 0);
    cluster.delete_node(&spoiled).await;
}

#[tokio::test]
async fn audit_mode_neither_stamps_a_cordoned_node_nor_keeps_pods_off_it() {
    let cluster = Cluster::shared_audit().await;
    let (node, _) = two_nodes(&cluster).await;
    cluster.cordon(&node).await;

    until("a placement is recorded", || async {
        cluster.pod().bind(&node).await;
        let denials = [("decision", "would_deny"), ("reason", "Cordoned")];
        cluster.metrics().await.count("lastcall_admissions_total", &denials) > 0
    })
    .await;

    assert_eq!(cluster.current_node(&node).await.metadata.annotations, None);
    assert_eq!(cluster.all_clearances_of(&node).await.len(), 0);
}

/// Needs a private cluster with `letFinish`, a short `maxTaintAge`, and no node in service.
pub async fn a_cordon_parks_and_closes_anew(cluster: &Cluster) {
    let node = cluster.add_node().await;
    let job = running(cluster, cluster.pod().annotated(LET_FINISH, "true"), &node).await;
    cluster.cordon(&node).await;
    cluster.pod().tolerating_everything().bind(&node).await;

    cluster.uncordon(&node).await;
    cluster.add_node().await;
    cluster.cordon(&node).await;
    wait_for_label(cluster, &node, true).await;
    wait_for_label(cluster, &node, false).await;
    lands(cluster, &node).await;
    assert!(refusal(cluster.pod().place(&node, Route::Binding).await).contains("it is cordoned"));
    assert_eq!(cluster.events(&node, "StuckTaint").await, [], "a parked node is quiet");

    let drain_began = jiff::Timestamp::now();
    let hold = hold_of(cluster, &job).await.unwrap();
    let until = hold.split_once("until ").unwrap().1.split_once(' ').unwrap().0;
    let left = until.parse::<jiff::Timestamp>().unwrap().duration_since(drain_began);
    assert!(left.as_secs() >= 3599, "it gets the whole limit: {hold}");
    wait_for_label(cluster, &node, true).await;
    wait_until_closed(cluster, &node).await;
}

//! The deletion gate, on Karpenter's `NodeClaim`s.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use lastcall_tests::{
    Cluster, KARPENTER_TAINT as KARPENTER, Named, NodeClaims, Route, eventually, refusal, until,
};
use serde_json::json;

use crate::taint_gate::{adding, aged, refusal_of};

/// A tainted node with a Job's pod that tolerates every taint and has run for five minutes.
async fn node_with_a_job(cluster: &Cluster) -> (Node, Pod) {
    let node = cluster.add_node().await;
    let job = aged(cluster, cluster.pod().of_job().tolerating_everything(), &node, 300).await;
    assert_eq!(refusal_of(cluster, &node, KARPENTER).await, None);
    (node, job)
}

/// Asks until the gate has made up its mind, and gives the reason for a hold.
async fn outcome(claims: &NodeClaims, claim: &kube::api::DynamicObject) -> Option<String> {
    eventually("the gate has checked the node", || async {
        Some(claims.try_delete(claim).await.err())
            .filter(|held| held.as_ref().is_none_or(|why| !why.contains("still checking")))
    })
    .await
}

#[tokio::test]
async fn a_job_that_the_drain_would_leave_behind_finishes_first_and_only_with_lastcall() {
    let (cluster, unguarded) = tokio::join!(Cluster::shared(), Cluster::shared_unguarded());
    let (claims, (node, _)) = (unguarded.node_claims().await, node_with_a_job(&unguarded).await);
    assert_eq!(claims.try_delete(&claims.add(&node).await).await, Ok(()));

    let (claims, (node, job)) = (cluster.node_claims().await, node_with_a_job(&cluster).await);
    let claim = claims.add(&node).await;
    let why = outcome(&claims, &claim).await.unwrap();

    assert!(
        why.contains("runs a job") && why.contains("until 20") && !why.contains(job.name()),
        "{why}"
    );
    assert!(cluster.event(&node, "DeletionHeld").await.message.unwrap().contains(job.name()));
    let newcomer = cluster.pod().tolerating_everything().place(&node, Route::Binding).await;
    assert!(refusal(newcomer).contains("is being removed"));
    let held = [("gate", "deletion"), ("decision", "held"), ("reason", "JobsRunning")];
    assert!(cluster.metrics().await.count("lastcall_admissions_total", &held) >= 1);
    cluster.set_phase(&job, "Succeeded").await;
    claims.delete_patiently(&claim).await;
    assert_eq!(cluster.clearances_of(&node).await.len(), 1, "the taint gate's clearance served");
}

#[tokio::test]
async fn nothing_is_held_for_a_service_or_on_a_node_that_is_going_anyway() {
    let cluster = Cluster::shared().await;
    let claims = cluster.node_claims().await;
    let of_service = cluster.add_node().await;
    aged(&cluster, cluster.pod().tolerating_everything(), &of_service, 300).await;
    cluster.taint(&of_service, KARPENTER).await;
    assert_eq!(outcome(&claims, &claims.add(&of_service).await).await, None);

    for change in ["spot notice", "not ready", "ungated", "untainted"] {
        let (node, _) = node_with_a_job(&cluster).await;
        let claim = claims.add(&node).await;
        assert!(outcome(&claims, &claim).await.unwrap().contains("runs a job"));
        match change {
            "spot notice" => cluster.taint(&node, "aws-node-termination-handler/spot-itn").await,
            "not ready" => {
                let status =
                    json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
                let (nodes, params) = (cluster.nodes(), PatchParams::default());
                nodes.patch_status(node.name(), &params, &Patch::Merge(status)).await.unwrap();
            }
            "ungated" => {
                let ungated =
                    json!({"metadata": {"annotations": {"lastcall.internal/ungated": "true"}}});
                cluster.patch_node(&node, ungated).await.unwrap();
            }
            _ => cluster.untaint(&node, KARPENTER).await,
        }
        until(&format!("a node that is {change} goes"), || async {
            claims.try_delete(&claim).await.is_ok()
        })
        .await;
    }
}

#[tokio::test]
async fn a_deletion_waits_for_a_binding_in_flight_and_then_for_its_job() {
    let slow = Cluster::builder().api_server_flag("--request-timeout=14s");
    let cluster = slow.values(json!({"commitBound": "15s"})).audit_log().start().await;
    let (claims, node) = (cluster.node_claims().await, cluster.add_node().await);
    let claim = claims.add(&node).await;
    aged(&cluster, cluster.pod(), &node, 300).await;
    let job = cluster.pod().of_job().tolerating_everything().create().await;
    let hold = cluster.hold_placements_on(&node).await;
    let karpenter = async {
        hold.arrived().await;
        let answers =
            (refusal_of(&cluster, &node, KARPENTER).await, claims.try_delete(&claim).await);
        hold.allow();
        answers
    };

    let (bound, (taint, deletion)) = tokio::join!(cluster.bind(&job, &node), karpenter);

    bound.unwrap();
    assert_eq!(taint, None);
    assert!(deletion.unwrap_err().contains("still checking"));
    assert!(outcome(&claims, &claim).await.unwrap().contains("runs a job"));

    // A replica reads the pods again every 3 s, which takes up to three lists.
    let reads = || {
        cluster
            .api_calls()
            .iter()
            .filter(|call| call.resource == "pods" && call.verb == "list")
            .count()
    };
    let (before, began) = (reads(), std::time::Instant::now());
    for _ in 0..100 {
        claims.try_delete(&claim).await.unwrap_err();
    }
    let allowed = 2 * 3 * (began.elapsed().as_secs() / 3 + 1);
    assert!((reads() - before) as u64 <= allowed, "{} lists for 100 retries", reads() - before);
    assert_eq!(cluster.clearances_of(&node).await.len(), 1);
}

#[tokio::test]
async fn audit_mode_lets_the_deletion_through_and_records_the_hold() {
    let cluster = Cluster::shared_audit().await;
    let (claims, (node, job)) = (cluster.node_claims().await, node_with_a_job(&cluster).await);

    assert_eq!(claims.try_delete(&claims.add(&node).await).await, Ok(()));

    let message = cluster.event(&node, "DeletionHeld").await.message.unwrap();
    assert!(message.contains("would have been held") && message.contains(job.name()), "{message}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn of_300_nodes_tainted_at_once_every_empty_one_goes_and_none_with_a_fresh_pod() {
    const CALLS_AT_ONCE: usize = 32;
    // The API server takes longer than the usual 5 s for some of these.
    let slow = Cluster::builder().api_server_flag("--request-timeout=19s");
    let cluster = slow.values(json!({"commitBound": "20s", "leaseDuration": "20s"})).start().await;
    let claims = cluster.node_claims().await;
    let fleet = stream::iter(0..300).map(|_| async {
        let node = cluster.add_node().await;
        let claim = claims.add(&node).await;
        (node, claim)
    });
    let fleet: Vec<_> = fleet.buffered(8).collect().await;

    // `make bench` sends all the calls at once, which beside other tests would stall the API server.
    let taints = stream::iter(fleet.iter().enumerate()).map(async |(index, (node, _))| {
        if index % 10 == 0 {
            cluster.pod().of_job().tolerating_everything().bind(node).await;
        }
        let tainted = cluster.patch_node(node, adding(KARPENTER)).await;
        tainted.is_ok() || !refusal(tainted).contains("may not have known")
    });
    let tainted: Vec<bool> = taints.buffered(CALLS_AT_ONCE).collect().await;
    let deletions =
        stream::iter(fleet.iter().zip(tainted)).map(async |((_, claim), is_tainted)| {
            is_tainted && outcome(&claims, claim).await.is_none()
        });
    let went: Vec<bool> = deletions.buffered(CALLS_AT_ONCE).collect().await;

    assert_eq!(went, (0..300).map(|index| index % 10 != 0).collect::<Vec<_>>());
    let unchecked = [("gate", "deletion"), ("reason", "Unknown")];
    assert_eq!(cluster.metrics().await.count("lastcall_admissions_total", &unchecked), 0);
}

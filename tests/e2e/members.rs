//! The protocol when members lag, die, pause, leave or stop being called.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use lastcall_client::{NodeClearanceSpec, Outcome, Reason, Verdict};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, Named, PodNames, RELEASE, Replica, eventually,
    until,
};
use serde_json::json;

use crate::clearances::{cleared, cordoned_node};
use crate::placements::taint_and_wait;
use crate::reviews::{binding_review, post_placement};

async fn lease_of(cluster: &Cluster, replica: &Replica) -> Option<String> {
    let leases = cluster.release_api::<Lease>().list(&ListParams::default()).await.unwrap();
    let holds = |lease: &Lease| {
        lease.spec.as_ref().unwrap().holder_identity.as_deref() == Some(replica.name())
    };
    leases.into_iter().find(holds).map(|lease| lease.name().to_owned())
}

/// Asks with a short timeout until a member, and not the client's own deadline, gives the answer.
pub async fn clear_briefly(cluster: &Cluster, node: &Node) -> Outcome {
    eventually("a member answers", || async {
        let mut spec = NodeClearanceSpec::new(node.name());
        spec.timeout_seconds = 2;
        Some(cluster.clear_with(spec).await).filter(|outcome| outcome.reason != Reason::NoAnswer)
    })
    .await
}

#[tokio::test]
async fn a_member_that_falls_behind_allows_nothing_that_it_cannot_know() {
    let cluster = &Cluster::builder().api_links().start().await;

    Box::pin(a_lagging_member_denies_nothing_stale_and_is_waited_for(cluster)).await;
    Box::pin(a_member_that_is_cut_off_turns_unready_and_allows_nothing(cluster)).await;
    Box::pin(a_member_that_was_paused_past_its_lease_allows_nothing_until_it_has_joined_again(
        cluster,
    ))
    .await;
}

async fn a_lagging_member_denies_nothing_stale_and_is_waited_for(cluster: &Cluster) {
    let lagging = &cluster.replicas()[0];
    let node = cluster.add_node().await;
    taint_and_wait(cluster, &node, TAINT).await;

    lagging.stall_watch("nodes");
    cluster.untaint(&node, TAINT).await;
    until("the untaint is held back", || async { lagging.held_back() > 0 }).await;
    let review = binding_review(&cluster.pod().create().await, node.name());
    let answer = post_placement(&cluster.https_of(lagging).await, &review).await;
    assert_eq!(answer.json()["response"]["allowed"], true, "{answer:?}");
    lagging.reconnect();

    let empty = cordoned_node(cluster).await;
    let occupied = cordoned_node(cluster).await;
    let pod = cluster.bind_new_pod(&occupied).await;
    lagging.stall_watch("nodeclearances");
    let outcome = clear_briefly(cluster, &empty).await;
    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Unknown, Reason::AcksMissing));
    assert!(
        outcome.message.contains(&lease_of(cluster, lagging).await.unwrap()),
        "{}",
        outcome.message
    );
    assert_eq!(cluster.clear(&occupied).await.pod_names(), [pod.name()], "Abort needs no acks");

    lagging.reconnect();
    cleared(cluster, &empty).await;
}

async fn a_member_that_is_cut_off_turns_unready_and_allows_nothing(cluster: &Cluster) {
    let replica = &cluster.replicas()[0];
    let (open, closed) = (cluster.add_node().await, cordoned_node(cluster).await);
    cleared(cluster, &closed).await;
    let (https, pod) =
        (cluster.https_of(replica).await, cluster.pod().tolerating_the_cordon().create().await);

    replica.cut_off();
    until("it is unready", || async { !replica.is_ready() }).await;

    let answer = post_placement(&https, &binding_review(&pod, open.name())).await;
    assert_eq!(answer.status, 503);
    assert!(answer.body.contains("does not hold its Lease"), "{answer:?}");
    let answer = post_placement(&https, &binding_review(&pod, closed.name())).await;
    assert!(
        answer.json()["response"]["status"]["message"].as_str().unwrap().contains("(clearance ")
    );
    let body = json!({"nodeName": closed.name(), "timeoutSeconds": 1}).to_string();
    assert_eq!(https.post("/v1/clearances", Some(cluster.admin_token()), body).await.status, 503);
    assert!(!replica.is_protecting().await);

    replica.reconnect();
    cluster.wait_until_protecting().await;
    assert_eq!(replica.starts(), 1);
}

#[tokio::test]
async fn there_is_no_safe_while_a_killed_members_binding_can_be_stored() {
    // The API server must be able to hold the binding while this test works.
    let slow = Cluster::builder()
        .api_server_flag("--request-timeout=14s")
        .values(json!({"commitBound": "15s"}));
    let cluster = slow.start().await;
    let victim = &cluster.replicas()[0];
    let node = cordoned_node(&cluster).await;
    let pod = cluster.pod().tolerating_the_cordon().create().await;
    let hold = cluster.hold_placements_on(&node).await;
    cluster.pin_service_to(victim);
    let crash = async {
        hold.arrived().await;
        // The survivor's canary must keep passing, so that only the dead member's Lease stands in the way.
        cluster.pin_service_to(&cluster.replicas()[1]);
        victim.keep_down();
        victim.kill().await;
        let while_in_flight = clear_briefly(&cluster, &node).await;
        hold.allow();
        while_in_flight
    };

    let (bound, while_in_flight) = tokio::join!(cluster.bind(&pod, &node), crash);

    bound.unwrap();
    assert_eq!(while_in_flight.verdict, Verdict::Unknown, "{while_in_flight:?}");
    assert_eq!(cluster.clear(&node).await.pod_names(), [pod.name()]);
    cluster.delete_pod(&pod).await;
    cleared(&cluster, &node).await;
    assert_eq!(lease_of(&cluster, victim).await, None, "Safe waited until the Lease was reaped");
}

async fn a_member_that_was_paused_past_its_lease_allows_nothing_until_it_has_joined_again(
    cluster: &Cluster,
) {
    let sleeper = &cluster.replicas()[0];
    let (node, open) = (cordoned_node(cluster).await, cluster.add_node().await);
    let (https, pod) =
        (cluster.https_of(sleeper).await, cluster.pod().tolerating_the_cordon().create().await);
    let old_lease = lease_of(cluster, sleeper).await;

    cluster.pin_service_to(&cluster.replicas()[1]);
    sleeper.stall_watch("nodeclearances");
    sleeper.pause();
    cleared(cluster, &node).await;
    assert_eq!(lease_of(cluster, sleeper).await, None);
    sleeper.resume();

    let answer = || async { post_placement(&https, &binding_review(&pod, node.name())).await };
    let denial = eventually("it has joined again", || async {
        Some(answer().await).filter(|a| a.status != 503)
    })
    .await;
    assert!(denial.body.contains("(clearance "), "its first real answer: {denial:?}");
    assert_ne!(lease_of(cluster, sleeper).await, old_lease);
    let allowed =
        || async { post_placement(&https, &binding_review(&pod, open.name())).await.status == 200 };
    until("it allows again", allowed).await;
}

#[tokio::test]
async fn a_leaving_member_answers_for_its_ledger_and_then_gives_up_its_lease() {
    let cluster = Cluster::start().await;
    let leaver = &cluster.replicas()[0];
    let node = cordoned_node(&cluster).await;
    let pod = cluster.pod().tolerating_the_cordon().create().await;
    let admitted = std::time::Instant::now();
    post_placement(&cluster.https_of(leaver).await, &binding_review(&pod, node.name())).await;

    leaver.keep_down();
    let exit = leaver.terminate();
    until("it is unready", || async { !leaver.is_ready() }).await;
    assert_eq!(cluster.clear(&node).await.reason, Reason::PlacementInFlight);

    assert!(exit.await.unwrap().success());
    assert!(admitted.elapsed().as_secs() >= 6, "it stayed for the commit bound");
    assert_eq!(lease_of(&cluster, leaver).await, None);
    cleared(&cluster, &node).await;
}

#[tokio::test]
async fn nothing_is_safe_before_the_warm_up_or_after_the_webhook_is_deleted() {
    let cluster = Cluster::builder().unguarded().start().await;
    let node = cordoned_node(&cluster).await;
    let installing = std::time::Instant::now();
    cluster.install().await;
    cleared(&cluster, &node).await;
    assert!(installing.elapsed().as_secs() >= 6, "Safe waited for a commit bound");
    for replica in cluster.replicas() {
        replica.wait_for_log("protecting: the API server calls lastcall").await;
    }

    let webhooks = Api::<ValidatingWebhookConfiguration>::all(cluster.client());
    webhooks.delete(RELEASE, &DeleteParams::default()).await.unwrap();
    until("no replica protects", || async {
        cluster.metrics().await.value("lastcall_protecting") < 1.0
    })
    .await;

    let outcome = clear_briefly(&cluster, &cordoned_node(&cluster).await).await;
    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Unknown, Reason::NotWarm));
    cluster.replicas()[0].wait_for_log("the API server did not ask lastcall").await;
}

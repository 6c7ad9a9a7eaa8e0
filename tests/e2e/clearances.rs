//! Verdicts, and how long a clearance closes its node.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use lastcall_client::{NodeClearance, NodeClearanceSpec, Outcome, PodState, Reason, Verdict};
use lastcall_tests::{Cluster, Named, PodNames, Route, refusal, unique, until};
use serde_json::json;

use crate::reviews::{binding_review, post_placement};

pub async fn cordoned_node(cluster: &Cluster) -> Node {
    cluster.node().with(json!({"spec": {"unschedulable": true}})).create().await
}

pub async fn cleared(cluster: &Cluster, node: &Node) -> Outcome {
    let outcome = cluster.clear(node).await;
    assert_eq!(outcome.verdict, Verdict::Safe, "{outcome:?}");
    outcome
}

pub async fn wait_until_a_pod_lands(cluster: &Cluster, node: &Node) {
    let pod = cluster.pod().tolerating_the_cordon().create().await;
    until("the node is open", || async { cluster.bind(&pod, node).await.is_ok() }).await;
}

async fn wait_until_ended(cluster: &Cluster, node: &Node) {
    until("the clearance has ended", || async {
        let clearances = cluster.clearances_of(node).await;
        !clearances.is_empty() && clearances.iter().all(|clearance| !clearance.stands())
    })
    .await;
}

#[tokio::test]
async fn a_pod_bound_just_before_the_taint_aborts_the_scale_down() {
    let cluster = Cluster::shared().await;
    let node = cluster.node().annotated("lastcall.internal/ungated", "true").create().await;
    let pod = cluster.bind_new_pod(&node).await;
    cluster.taint(&node, lastcall_tests::CLUSTER_AUTOSCALER_TAINT).await;

    let outcome = cluster.clear(&node).await;

    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Abort, Reason::PodsPresent));
    assert_eq!(outcome.pod_names(), [pod.name()]);
    assert_eq!((outcome.pods[0].state, &outcome.pods[0].uid), (PodState::Bound, &pod.uid()));
    assert!(cluster.event(&node, "ScaleDownAborted").await.message.unwrap().contains(pod.name()));
}

#[tokio::test]
async fn a_drain_is_not_over_while_a_newcomer_or_an_evicted_pod_remains() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;
    let known = cluster.bind_new_pod(&node).await;
    let newcomer = cluster.bind_new_pod(&node).await;
    cluster.delete_pod(&known).await;
    assert_eq!(cluster.clear(&node).await.pod_names(), [newcomer.name()]);

    cluster.evict(&newcomer).await;
    assert_eq!(
        cluster.clear(&node).await.pod_names(),
        [newcomer.name()],
        "within its grace period"
    );

    cluster.delete_pod(&newcomer).await;
    cleared(&cluster, &node).await;
}

#[tokio::test]
async fn safe_closes_every_route_and_has_every_members_ack() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;

    let outcome = cleared(&cluster, &node).await;

    assert_eq!(outcome.node_uid, node.uid());
    assert!(cluster.clearances_of(&node).await[0].status.as_ref().unwrap().acks.len() >= 2);
    for route in Route::ALL {
        let message = refusal(cluster.pod().place(&node, route).await);
        assert!(
            message.contains(&format!("(clearance {})", outcome.name.as_ref().unwrap())),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_binding_in_flight_aborts_whichever_replica_admitted_it() {
    let cluster = Cluster::shared().await;
    for replica in cluster.replicas() {
        let node = cordoned_node(&cluster).await;
        let pod = cluster.pod().tolerating_the_cordon().create().await;
        let answer =
            post_placement(&cluster.https_of(&replica).await, &binding_review(&pod, node.name()))
                .await;
        assert_eq!(answer.json()["response"]["allowed"], true);

        let outcome = cluster.clear(&node).await;

        assert_eq!(
            (outcome.reason, outcome.pod_names()),
            (Reason::PlacementInFlight, vec![pod.name()])
        );
        assert_eq!(outcome.pods[0].state, PodState::InFlight);
    }
}

#[tokio::test]
async fn a_placement_that_another_webhook_holds_aborts_on_every_route() {
    for route in Route::ALL {
        let cluster = Cluster::shared().await;
        let node = cordoned_node(&cluster).await;
        let hold = cluster.hold_placements_on(&node).await;
        let verdict = async {
            let pod = hold.arrived().await;
            assert_eq!(cluster.pods_on(&node).await, [], "the node looks empty");
            let outcome = cluster.clear(&node).await;
            hold.deny();
            (pod, outcome)
        };

        let (_, (pod, outcome)) =
            tokio::join!(cluster.pod().tolerating_the_cordon().place(&node, route), verdict);

        assert_eq!(
            (outcome.reason, outcome.pod_names()),
            (Reason::PlacementInFlight, vec![&*pod]),
            "{route:?}"
        );
        // It was never stored, so the node can go once it no longer can be.
        until("the entry expires", || async {
            cluster.clear(&node).await.verdict == Verdict::Safe
        })
        .await;
    }
}

#[tokio::test]
async fn a_namesake_elsewhere_does_not_settle_a_create_in_flight() {
    let cluster = Cluster::shared().await;
    let (node, other) = (cordoned_node(&cluster).await, cluster.add_node().await);
    let member = cluster.pod().named("db-0").owned_by("StatefulSet", "db");
    member.clone().bind(&other).await;
    let hold = cluster.hold_placements_on(&node).await;
    let verdict = async {
        hold.arrived().await;
        let outcome = cluster.clear(&node).await;
        hold.deny();
        outcome
    };

    let (_, outcome) = tokio::join!(member.place(&node, Route::NodeName), verdict);

    assert_eq!((outcome.reason, outcome.pod_names()), (Reason::PlacementInFlight, vec!["db-0"]));
}

#[tokio::test]
async fn a_crowded_node_is_read_to_its_last_page() {
    let cluster = Cluster::builder().audit_log().unguarded().start().await;
    let node = cordoned_node(&cluster).await;
    let (cluster, node) = (&cluster, &node);
    stream::iter(0..5600)
        .for_each_concurrent(8, |n| async move {
            if n < 5000 {
                let pod = cluster.pod().place(node, Route::NodeName).await.unwrap();
                cluster.set_phase(&pod, "Succeeded").await;
            } else {
                // Together they are too large for one page.
                let agent = cluster.pod().of_daemon_set().annotated("padding", &"x".repeat(8000));
                agent.place(node, Route::NodeName).await.unwrap();
            }
        })
        .await;
    let last = cluster.pod().named("zzz").place(node, Route::NodeName).await.unwrap();
    cluster.install().await;

    assert_eq!(cluster.clear(node).await.pod_names(), ["zzz"]);
    assert!(
        cluster
            .api_calls()
            .iter()
            .any(|call| call.resource == "pods" && call.uri.contains("continue="))
    );

    cluster.set_phase(&last, "Failed").await;
    cleared(cluster, node).await;
}

#[tokio::test]
async fn many_recent_pods_are_settled_and_counted() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;
    let pods = futures::future::join_all((0..25).map(|_| cluster.bind_new_pod(&node))).await;

    let outcome = cluster.clear(&node).await;
    assert_eq!((outcome.pods.len(), outcome.pod_count), (20, 25));
    assert!(outcome.message.contains("and 22 more are on node"), "{}", outcome.message);

    futures::future::join_all(pods.iter().map(|pod| cluster.set_phase(pod, "Succeeded"))).await;
    cleared(&cluster, &node).await;
}

#[tokio::test]
async fn a_node_that_is_missing_or_replaced_is_gone_and_an_open_one_is_aborted() {
    let cluster = Cluster::shared().await;
    let (name, typo) = (unique("worker"), |name: &str| name.replacen("or", "ro", 1));
    let node = cluster.node().named(&name).create().await;
    assert_eq!(cluster.clear(&node).await.reason, Reason::NodeOpen);

    let mistyped = cluster.clear_with(NodeClearanceSpec::new(typo(&name))).await;
    assert_eq!((mistyped.verdict, mistyped.reason), (Verdict::Gone, Reason::NodeNotFound));
    assert!(mistyped.message.contains(&format!("Did you mean {name}")), "{}", mistyped.message);

    cluster.delete_node(&node).await;
    assert_eq!(cluster.clear(&node).await.verdict, Verdict::Gone);

    cluster.node().named(&name).with(json!({"spec": {"unschedulable": true}})).create().await;
    let mut pinned = NodeClearanceSpec::new(&name);
    pinned.node_uid = node.uid();
    let replaced = cluster.clear_with(pinned).await;
    assert_eq!((replaced.verdict, replaced.reason), (Verdict::Gone, Reason::NodeReplaced));
}

#[tokio::test]
async fn safe_ends_with_an_uncordon_a_replacement_or_its_ttl() {
    let cluster = Cluster::shared().await;
    let (uncordoned, replaced, expiring) =
        tokio::join!(cordoned_node(&cluster), cordoned_node(&cluster), cordoned_node(&cluster));
    cleared(&cluster, &uncordoned).await;
    cleared(&cluster, &replaced).await;
    let mut brief = NodeClearanceSpec::new(expiring.name());
    brief.ttl_seconds = 3;
    let asked = std::time::Instant::now();
    cluster.clear_with(brief).await;

    cluster.uncordon(&uncordoned).await;
    cluster.delete_node(&replaced).await;
    cluster
        .node()
        .named(replaced.name())
        .with(json!({"spec": {"unschedulable": true}}))
        .create()
        .await;

    for node in [&uncordoned, &replaced, &expiring] {
        wait_until_a_pod_lands(&cluster, node).await;
    }
    assert!(asked.elapsed().as_secs_f64() >= 2.5, "a TTL does not end early");
    wait_until_ended(&cluster, &uncordoned).await;
    wait_until_ended(&cluster, &replaced).await;
    assert_eq!(
        cluster.clearances_of(&uncordoned).await[0].verdict(),
        Some(Verdict::Safe),
        "the trail keeps it"
    );
}

#[tokio::test]
async fn a_node_stays_closed_until_its_last_caller_releases() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;
    let (first, second) = tokio::join!(cleared(&cluster, &node), cleared(&cluster, &node));

    cluster.release(&first).await;
    // Every member has seen the release once it has acknowledged something later.
    cleared(&cluster, &cordoned_node(&cluster).await).await;
    let message = refusal(cluster.pod().tolerating_the_cordon().place(&node, Route::Binding).await);
    assert!(message.contains(second.name.as_ref().unwrap()), "{message}");

    cluster.release(&second).await;
    wait_until_a_pod_lands(&cluster, &node).await;
}

#[tokio::test]
async fn a_clearance_cannot_be_pointed_at_another_node() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;
    let name = cleared(&cluster, &node).await.name.unwrap();

    let edit = Patch::Merge(json!({"spec": {"nodeName": "another"}}));
    let edited = Api::<NodeClearance>::all(cluster.client())
        .patch(&name, &PatchParams::default(), &edit)
        .await;

    if cluster.minor_version() >= 25 {
        assert!(refusal(edited).contains("spec is immutable"));
    }
    assert!(
        refusal(cluster.pod().tolerating_the_cordon().place(&node, Route::Binding).await)
            .contains(&name)
    );
}

//! The taint gate. A needless refusal costs minutes of scale-down, so most of this is what must pass.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use lastcall_client::{Reason, Verdict};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as AUTOSCALER, Cluster, KARPENTER_TAINT as KARPENTER, Named,
    PodBuilder, Route, eventually, refusal, until,
};
use serde_json::{Value, json};

use crate::clearances::wait_until_a_pod_lands;
use crate::reviews::review;

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

pub fn adding(key: &str) -> Value {
    json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}})
}

/// The gate's refusal of one attempt, if any. Cluster Autoscaler updates and Karpenter patches.
pub async fn refusal_of(cluster: &Cluster, node: &Node, key: &str) -> Option<String> {
    if key == KARPENTER {
        return cluster.taint_as_karpenter(node).await.err();
    }
    let tainted = cluster.try_taint(node, key).await;
    tainted.is_err().then(|| refusal(tainted))
}

pub async fn aged(cluster: &Cluster, pod: PodBuilder, node: &Node, seconds: u64) -> Pod {
    let pod = pod.bind(node).await;
    cluster.backdate(&pod, Duration::from_secs(seconds)).await;
    pod
}

async fn old(cluster: &Cluster, pod: PodBuilder, node: &Node) -> Pod {
    aged(cluster, pod, node, 120).await
}

#[tokio::test]
async fn a_refusal_names_the_pod_and_leaves_the_node_usable() {
    let cluster = Cluster::shared_strict().await;
    for key in [AUTOSCALER, KARPENTER] {
        let node = cluster.add_node().await;
        let pod = cluster.bind_new_pod(&node).await;

        let message = refusal_of(&cluster, &node, key).await.unwrap();

        assert!(
            message.contains(&format!("taint {key} refused")) && message.contains(pod.name()),
            "{message}"
        );
        assert!(cluster.clearances_of(&node).await.iter().all(|clearance| !clearance.stands()));
        assert_eq!(cluster.current_node(&node).await.spec.unwrap().taints, None);
        wait_until_a_pod_lands(&cluster, &node).await;
    }
}

#[tokio::test]
async fn a_node_without_workload_is_never_refused_and_is_closed_at_once() {
    let cluster = Cluster::shared_strict().await;
    for key in [AUTOSCALER, KARPENTER] {
        let node = cluster.add_node().await;
        cluster.pod().of_daemon_set().bind(&node).await;
        cluster.set_phase(&cluster.bind_new_pod(&node).await, "Succeeded").await;
        cluster.delete_pod(&cluster.bind_new_pod(&node).await).await;

        assert_eq!(refusal_of(&cluster, &node, key).await, None);

        assert!(
            refusal(cluster.pod().place(&node, Route::Binding).await).contains("is being removed")
        );
        cluster.untaint(&node, key).await;
        wait_until_a_pod_lands(&cluster, &node).await;
    }
}

#[tokio::test]
async fn cluster_autoscaler_may_drain_old_pods_unless_one_must_not_be_evicted() {
    let cluster = Cluster::shared_strict().await;
    let (drainable, pinned) = (cluster.add_node().await, cluster.add_node().await);
    old(&cluster, cluster.pod(), &drainable).await;
    let unevictable = cluster.pod().annotated(SAFE_TO_EVICT, "false");
    let pod = old(&cluster, unevictable, &pinned).await;

    assert_eq!(refusal_of(&cluster, &drainable, AUTOSCALER).await, None);
    assert!(refusal_of(&cluster, &pinned, AUTOSCALER).await.unwrap().contains(pod.name()));
}

#[tokio::test]
async fn without_the_deletion_gate_a_new_pod_that_karpenters_drain_would_not_evict_refuses_the_taint()
 {
    let cluster =
        Cluster::builder().values(json!({"deletionGate": {"enabled": false}})).start().await;
    for (newcomer, refused) in [
        (cluster.pod(), false),
        (cluster.pod().tolerating_everything(), true),
        (cluster.pod().annotated("karpenter.sh/do-not-disrupt", "true"), true),
    ] {
        let node = cluster.add_node().await;
        old(&cluster, cluster.pod().tolerating_everything(), &node).await;
        let pod = newcomer.bind(&node).await;

        let message = refusal_of(&cluster, &node, KARPENTER).await;

        assert_eq!(message.map(|message| message.contains(pod.name())), refused.then_some(true));
    }
}

#[tokio::test]
async fn a_placement_in_flight_refuses_the_taint() {
    let cluster = Cluster::shared_strict().await;
    let node = cluster.add_node().await;
    let hold = cluster.hold_placements_on(&node).await;
    let gate = async {
        let pod = hold.arrived().await;
        let message = refusal_of(&cluster, &node, AUTOSCALER).await;
        hold.deny();
        (pod, message.unwrap())
    };

    let (_, (pod, message)) = tokio::join!(cluster.pod().place(&node, Route::Binding), gate);

    assert!(message.contains(&format!("{pod} is being placed on")), "{message}");
}

#[tokio::test]
async fn every_other_update_passes_without_a_clearance() {
    let cluster = Cluster::shared_strict().await;
    let deleting =
        cluster.node().with(json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}}));
    let (deleting, plain) = (deleting.create().await, cluster.add_node().await);
    let ungated = cluster.node().annotated("lastcall.internal/ungated", "true").create().await;
    for node in [&deleting, &plain, &ungated] {
        cluster.bind_new_pod(node).await;
    }
    cluster.delete_node(&deleting).await;

    cluster.patch_node(&deleting, adding(KARPENTER)).await.unwrap();
    cluster.taint(&ungated, AUTOSCALER).await;
    let dry_run = PatchParams { dry_run: true, ..PatchParams::default() };
    cluster.nodes().patch(plain.name(), &dry_run, &Patch::Merge(adding(AUTOSCALER))).await.unwrap();
    cluster.patch_node(&plain, json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap();
    for key in ["dedicated", "aws-node-termination-handler/spot-itn", AUTOSCALER] {
        cluster.taint(&plain, key).await;
    }

    for node in [&deleting, &plain, &ungated] {
        assert_eq!(cluster.clearances_of(node).await.len(), 0, "{}", node.name());
    }
}

#[tokio::test]
async fn a_node_whose_status_keeps_changing_is_not_refused_for_that() {
    let cluster = Cluster::shared_strict().await;
    let node = cluster.add_node().await;
    let heartbeats = async {
        for beat in 0..40 {
            let status =
                Patch::Merge(json!({"status": {"nodeInfo": {"bootID": beat.to_string()}}}));
            cluster
                .nodes()
                .patch_status(node.name(), &PatchParams::default(), &status)
                .await
                .unwrap();
        }
    };

    let ((), message) = tokio::join!(heartbeats, refusal_of(&cluster, &node, KARPENTER));

    assert_eq!(message, None);
    assert_eq!(cluster.events(&node, "ScaleDownAborted").await, []);
}

#[tokio::test]
async fn a_made_up_review_neither_closes_a_node_nor_learns_its_pods() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    let mut before = json!(node);
    before["metadata"]["resourceVersion"] = "1".into();
    let mut after = before.clone();
    after["spec"] = adding(AUTOSCALER)["spec"].clone();
    let mut made_up = review("nodes", "UPDATE", "", &after);
    made_up["request"]["oldObject"] = before;

    let answer = cluster.https().await.post("/admit/node", None, made_up.to_string()).await;

    assert_eq!(answer.json()["response"]["allowed"], true);
    assert!(!answer.body.contains(pod.name()));
    assert_eq!(cluster.clearances_of(&node).await.len(), 0);
}

#[tokio::test]
async fn a_taint_that_is_never_stored_closes_the_node_only_while_it_could_be() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let mut after = json!(node);
    after["spec"] = adding(AUTOSCALER)["spec"].clone();
    let mut admitted = review("nodes", "UPDATE", "", &after);
    admitted["request"]["oldObject"] = json!(node);
    let https = cluster.https().await;

    until("the gate clears the node", || async {
        https.post("/admit/node", None, admitted.to_string()).await;
        cluster
            .clearances_of(&node)
            .await
            .iter()
            .any(|c| c.stands() && c.verdict() == Some(Verdict::Safe))
    })
    .await;

    assert!(refusal(cluster.pod().place(&node, Route::Binding).await).contains("(clearance "));
    wait_until_a_pod_lands(&cluster, &node).await;
}

#[tokio::test]
async fn audit_mode_lets_the_taint_through_and_records_the_refusal() {
    let cluster = Cluster::shared_audit().await;
    let node = cluster.add_node().await;
    let pod = cluster.pod().annotated(SAFE_TO_EVICT, "false").bind(&node).await;

    let taint = format!("{AUTOSCALER}:NoSchedule");
    let warned = cluster.kubectl(&["taint", "node", node.name(), &taint]).await;

    assert!(warned.code == Some(0) && warned.stderr.contains("would have refused"), "{warned:?}");
    let message = cluster.event(&node, "ScaleDownAborted").await.message.unwrap();
    assert!(
        message.contains("would have been aborted") && message.contains(pod.name()),
        "{message}"
    );
    let clearances = cluster.clearances_of(&node).await;
    assert!(clearances.iter().all(|c| c.spec.taint_gate.as_ref().unwrap().advisory));
    let listed = cluster.kubectl(&["get", "nodeclearances", clearances[0].name()]).await.success();
    assert!(
        ["Advisory", "Abort", "PodsPresent"].iter().all(|cell| listed.contains(cell)),
        "{listed}"
    );
}

#[tokio::test]
async fn with_no_verdict_it_asks_again_and_then_allows_unless_it_is_strict() {
    for strict in [false, true] {
        // It stays cold for the whole test.
        let gate = json!({"strict": strict, "autoscalerLooksAgain": false});
        let values = json!({"commitBound": "10m", "replicaCount": 1, "taintGate": gate});
        let cluster = Cluster::builder().values(values).cold().start().await;
        let (empty, occupied) = (cluster.add_node().await, cluster.add_node().await);
        cluster.bind_new_pod(&occupied).await;
        until("the gate is called", || async {
            cluster.untaint(&occupied, AUTOSCALER).await;
            let message = refusal_of(&cluster, &occupied, AUTOSCALER).await;
            message.is_some_and(|message| message.contains("may not have known"))
        })
        .await;

        let message = refusal_of(&cluster, &empty, AUTOSCALER).await;

        assert_eq!(
            message.map(|message| message.contains("could not check")),
            strict.then_some(true)
        );
        cluster.event(&empty, "ScaleDownUnverified").await;
        let reason = eventually("the clearance has its verdict", || async {
            cluster.clearances_of(&empty).await.pop()?.status?.reason
        });
        assert_eq!(reason.await, Reason::NotWarm);
        let metrics = cluster.metrics().await;
        let answers = |decision, reason| {
            metrics.count(
                "lastcall_admissions_total",
                &[("gate", "taint"), ("decision", decision), ("reason", reason)],
            )
        };
        assert!(answers("held", "NoVerdictYet") >= 1, "it asks again while that is free");
        assert_eq!(answers(if strict { "denied" } else { "allowed" }, "Unknown"), 1);
    }
}

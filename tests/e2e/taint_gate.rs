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

fn adding(key: &str) -> Value {
    json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}})
}

/// The gate's refusal, if any. Cluster Autoscaler updates and Karpenter patches. In strict mode
/// an `Unknown` is a refusal too, which on a busy machine is no reason to fail.
async fn refusal_of(cluster: &Cluster, node: &Node, key: &str) -> Option<String> {
    eventually("the gate has a verdict", || async {
        let tainted = if key == KARPENTER {
            cluster.patch_node(node, adding(key)).await
        } else {
            cluster.try_taint(node, key).await
        };
        let message = tainted.is_err().then(|| refusal(tainted));
        Some(message).filter(|m| m.as_ref().is_none_or(|m| !m.contains("could not check")))
    })
    .await
}

async fn old(cluster: &Cluster, pod: PodBuilder, node: &Node) -> Pod {
    let pod = pod.bind(node).await;
    cluster.backdate(&pod, Duration::from_secs(120)).await;
    pod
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
    let unevictable =
        cluster.pod().annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
    let pod = old(&cluster, unevictable, &pinned).await;

    assert_eq!(refusal_of(&cluster, &drainable, AUTOSCALER).await, None);
    assert!(refusal_of(&cluster, &pinned, AUTOSCALER).await.unwrap().contains(pod.name()));
}

#[tokio::test]
async fn karpenter_may_drain_a_new_pod_along_with_old_ones_unless_the_drain_would_not_evict_it() {
    let cluster = Cluster::shared_strict().await;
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
    cluster.cordon(&plain).await;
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
    let pod = cluster.bind_new_pod(&node).await;

    let taint = format!("{AUTOSCALER}:NoSchedule");
    let warned = eventually("the gate has a verdict", || async {
        cluster.untaint(&node, AUTOSCALER).await;
        let tainted = cluster.kubectl(&["taint", "node", node.name(), &taint]).await;
        Some(tainted).filter(|output| !output.stderr.contains("could not check"))
    })
    .await;

    assert!(warned.code == Some(0) && warned.stderr.contains("would have refused"), "{warned:?}");
    let message = cluster.event(&node, "ScaleDownAborted").await.message.unwrap();
    assert!(
        message.contains("would have been aborted") && message.contains(pod.name()),
        "{message}"
    );
    let clearances = cluster.clearances_of(&node).await;
    assert!(clearances.iter().all(|c| c.spec.taint_gate.as_ref().unwrap().advisory));
}

#[tokio::test]
async fn unknown_allows_with_a_warning_unless_the_gate_is_strict() {
    for strict in [false, true] {
        // It stays cold for the whole test.
        let values =
            json!({"commitBound": "10m", "replicaCount": 1, "taintGate": {"strict": strict}});
        let cluster = Cluster::builder().values(values).cold().start().await;
        let (empty, occupied) = (cluster.add_node().await, cluster.add_node().await);
        cluster.bind_new_pod(&occupied).await;
        let taint = |node: &Node| {
            let (cluster, node) = (cluster.clone(), node.clone());
            async move {
                cluster.untaint(&node, AUTOSCALER).await;
                cluster
                    .kubectl(&["taint", "node", node.name(), &format!("{AUTOSCALER}:NoSchedule")])
                    .await
            }
        };

        let output = eventually("the gate is called", || async {
            Some(taint(&empty).await)
                .filter(|output| output.stderr.contains("lastcall is not warm"))
        })
        .await;

        assert_eq!(output.code != Some(0), strict, "{output:?}");
        cluster.event(&empty, "ScaleDownUnverified").await;
        let reasons =
            cluster.clearances_of(&empty).await.into_iter().filter_map(|c| c.status?.reason);
        assert!(reasons.into_iter().any(|reason| reason == Reason::NotWarm));
        until("a cold member still sees a pod", || async {
            taint(&occupied).await.stderr.contains("may not have known")
        })
        .await;
    }
}

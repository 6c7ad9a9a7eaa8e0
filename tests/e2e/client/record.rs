//! The record that outlives events, as `audit` and `why` read it.

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use lastcall_api::ScaleDownRecord;
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, Named, refusal, until};
use serde_json::json;

use super::assert_exit;

pub async fn pages(cluster: &Cluster) -> Vec<ScaleDownRecord> {
    Api::all(cluster.client()).list(&ListParams::default()).await.unwrap().items
}

pub async fn wait_for_entry(cluster: &Cluster, node: &Node, kind: &str) {
    until(&format!("the record has {kind}"), || async {
        let mut entries = pages(cluster).await.into_iter().flat_map(|page| page.spec.entries);
        entries.any(|entry| entry.node == node.name() && format!("{:?}", entry.kind) == kind)
    })
    .await;
}

#[tokio::test]
async fn with_every_event_and_clearance_deleted_audit_and_why_tell_the_same() {
    let cluster = Cluster::start().await;
    let build = || cluster.pod().owned_by("Job", "=build");
    let (busy, drained) = (cluster.add_node().await, cluster.add_node().await);
    let (blocker, victim) = (build().bind(&busy).await, build().bind(&drained).await);
    cluster.cordon(&busy).await;
    assert_exit(&cluster.lastcall(&["clear", busy.name(), "--requester=@night"]).await, 3, &[]);
    cluster.taint(&drained, TAINT).await;
    crate::placements::wait_until_closed(&cluster, &drained).await;
    let denied = build().create().await;
    for _ in 0..3 {
        assert!(refusal(cluster.bind(&denied, &drained).await).contains("being removed"));
    }
    let spot = cluster.add_node().await;
    let interrupted = cluster.bind_new_pod(&spot).await;
    cluster.taint(&spot, "aws-node-termination-handler/spot-itn").await;
    for (node, pod) in [(&drained, &victim), (&spot, &interrupted)] {
        cluster.delete_node(node).await;
        cluster.event(pod, "PodLost").await;
        wait_for_entry(&cluster, node, "PodLost").await;
        cluster.delete_pod(pod).await;
    }
    wait_for_entry(&cluster, &drained, "BindingRejected").await;
    wait_for_entry(&cluster, &busy, "ScaleDownAborted").await;
    let here = ["-n", cluster.namespace()];
    let audit =
        async |flags: &[&str]| cluster.lastcall(&[&["audit"], &here[..], flags].concat()).await;
    let before = audit(&["--since=7d", "-ojson"]).await.json();

    cluster.kubectl(&["delete", "events,nodeclearances", "--all", "-A"]).await.success();

    let after = audit(&["--since=7d", "-ojson"]).await.json();
    assert_eq!(after["summary"], before["summary"]);
    for (total, count) in [("podsLost", 2), ("scaleDownsAborted", 1), ("podsRejected", 1)] {
        assert_eq!(
            (&before["totals"][total], &after["totals"][total]),
            (&json!(count), &json!(count)),
            "{total}"
        );
    }
    let pods = json!({"saved": 1, "lost": 1, "lostPreventably": 1});
    assert_eq!(
        after["summary"]["owners"][0],
        json!({"namespace": here[1], "owner": "Job/=build", "pods": pods})
    );
    assert!(after["summary"]["podsSteered"].is_null(), "lastcall was not there 7 days ago");
    assert_exit(
        &audit(&["--since=7d"]).await,
        0,
        &["pods steered:           unknown", "does not cover"],
    );
    assert_exit(
        &audit(&[]).await,
        0,
        &["pods steered:           0", "not needed, as the record covers the time"],
    );
    let csv = audit(&["--pod", blocker.name(), "-ocsv"]).await.success();
    assert!(csv.lines().count() == 2 && csv.contains(",Job/=build,'@night,"), "{csv}");
    let counted = async |name| cluster.metrics().await.count(name, &[]);
    until("the saved pod is counted", || async { counted("lastcall_pods_saved_total").await == 1 })
        .await;
    assert_eq!(counted("lastcall_scale_downs_aborted_total").await, 1);

    let why = async |what: &str, name: &str| {
        cluster.lastcall(&["why", what, name, here[0], here[1]]).await
    };
    let scale_down =
        format!("removal of node {} was asked for by admin with taint {TAINT}", drained.name());
    assert_exit(
        &why("pod", victim.name()).await,
        0,
        &["died with node", &scale_down, "kubectl lastcall remove --drain"],
    );
    assert_exit(&why("node", drained.name()).await, 0, &[&scale_down, "1 pod died with it"]);
    let unlucky = why("pod", interrupted.name()).await;
    assert_exit(&unlucky, 0, &["spot-itn", "nothing can stop"]);
    assert!(!unlucky.stdout.contains("ask lastcall first"), "{unlucky:?}");
}

#[tokio::test]
async fn the_record_drops_pages_that_are_too_old() {
    let values = json!({"replicaCount": 1, "history": {"maxAge": "3s"}});
    let cluster = Cluster::builder().values(values).cold().start().await;
    until("it has a page", || async { pages(&cluster).await.len() == 1 }).await;
    let (first, replica) = (pages(&cluster).await.remove(0), &cluster.replicas()[0]);

    replica.terminate().await.unwrap();

    let node = cluster.node().tainted(TAINT).create().await;
    until("the old page is pruned", || async {
        let _ = cluster.pod().place(&node, lastcall_tests::Route::NodeName).await;
        let left = pages(&cluster).await;
        !left.is_empty() && left.iter().all(|page| page.name() != first.name())
    })
    .await;
}

#[tokio::test]
async fn with_nothing_installed_audit_says_unknown_and_never_zero() {
    let cluster = Cluster::shared_unguarded().await;

    let output = cluster.lastcall(&["audit"]).await;

    assert_exit(&output, 0, &["pods lost:              unknown", "record:     not read"]);
    assert!(!output.stdout.contains(" 0\n"), "{output:?}");
    assert!(cluster.lastcall(&["audit", "-ojson"]).await.json()["summary"]["podsLost"].is_null());
}

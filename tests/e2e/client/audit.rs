//! `kubectl lastcall audit`.

use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, Output, User, refusal, run};
use serde_json::json;

use super::assert_exit;

async fn audit_as(cluster: &Cluster, user: &User, flags: &[&str]) -> Output {
    run(cluster.lastcall_command().arg("audit").args(flags).env("KUBECONFIG", &user.kubeconfig))
        .await
}

#[track_caller]
fn assert_line(output: &Output, texts: &[&str]) {
    let lines = output.stdout.lines().filter(|line| texts.iter().all(|text| line.contains(text)));
    assert_eq!(lines.count(), 1, "not one line with {texts:?} in:\n{}", output.stdout);
}

#[tokio::test]
async fn it_tells_which_pod_stopped_which_scale_down_after_the_node_is_gone() {
    let cluster = Cluster::shared().await;
    let auditor = cluster.user_with_role("lastcall-auditor").await;
    let (a, b) = (cluster.add_node().await, cluster.add_node().await);
    let pinned = cluster.pod().annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
    let (on_a, on_b) = (pinned.bind(&a).await, cluster.bind_new_pod(&b).await);
    assert!(refusal(cluster.try_taint(&a, CLUSTER_AUTOSCALER_TAINT).await).contains(on_a.name()));
    cluster.cordon(&b).await;
    let odd_requester = "--requester=night\x1b[2J\nshift";
    assert_exit(&cluster.lastcall(&["clear", b.name(), odd_requester]).await, 3, &[]);
    cluster.event(&b, "ScaleDownAborted").await;
    cluster.delete_pod(&on_a).await;
    cluster.delete_node(&a).await;
    cluster.delete_node(&b).await;
    for (node, kind) in [(&a, "ScaleDownAborted"), (&b, "ScaleDownAborted"), (&b, "PodLost")] {
        super::record::wait_for_entry(&cluster, node, kind).await;
    }

    let output = audit_as(&cluster, &auditor, &["-n", cluster.namespace(), "--since=1h"]).await;
    let by_node = audit_as(&cluster, &auditor, &["--node", b.name(), "-o", "json"]).await.json();

    assert_exit(&output, 0, &["scale-downs aborted:    2", "pods lost:              1 or more"]);
    assert_line(&output, &["scale-down aborted", a.name(), on_a.name()]);
    assert_line(&output, &["scale-down aborted", b.name(), on_b.name(), "night?[2J?shift"]);
    assert_line(&output, &["POD LOST", b.name(), on_b.name()]);
    assert_line(&output, &["events:", "back to"]);
    assert_line(&output, &["clearances:", "back to"]);
    let kinds: Vec<_> = by_node["entries"].as_array().unwrap().iter().map(|e| &e["kind"]).collect();
    assert_eq!(kinds, ["ScaleDownAborted", "NodeRemoved", "PodLost"]);
}

#[tokio::test]
async fn a_caller_who_may_read_one_source_gets_that_and_a_note() {
    let cluster = Cluster::shared().await;
    let node = cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
    let rejected = cluster.pod().create().await;
    assert!(refusal(cluster.bind(&rejected, &node).await).contains("being removed"));
    cluster.event(&rejected, "BindingRejected").await;
    let busy = cluster.add_node().await;
    cluster.bind_new_pod(&busy).await;
    cluster.cordon(&busy).await;
    cluster.clear(&busy).await;
    let may_list = |group, resource| {
        cluster.user(json!([{"apiGroups": [group], "resources": [resource], "verbs": ["list"]}]))
    };
    let here = ["-n", cluster.namespace()];

    let events = audit_as(&cluster, &may_list("", "events").await, &here).await;
    let clearances =
        audit_as(&cluster, &may_list("lastcall.internal", "nodeclearances").await, &here).await;
    let neither = audit_as(&cluster, &cluster.user(json!([])).await, &here).await;

    assert_exit(&events, 0, &[]);
    assert_line(&events, &["pod rejected", node.name(), rejected.name()]);
    assert_line(&events, &["clearances: not read", "forbidden"]);
    assert_exit(&clearances, 0, &[]);
    assert_line(&clearances, &["scale-down aborted", busy.name()]);
    assert_line(&clearances, &["events:", "not read", "forbidden"]);
    assert_exit(&neither, 1, &["neither events nor clearances"]);
}

#[tokio::test]
async fn audit_mode_shows_what_enforcing_would_have_stopped() {
    let cluster = Cluster::shared_audit().await;
    let node = cluster.add_node().await;
    let early =
        cluster.pod().annotated(crate::taint_gate::SAFE_TO_EVICT, "false").bind(&node).await;
    cluster.taint(&node, CLUSTER_AUTOSCALER_TAINT).await;
    let tainted = cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
    let late = cluster.bind_new_pod(&tainted).await;
    super::record::wait_for_entry(&cluster, &node, "ScaleDownAborted").await;
    super::record::wait_for_entry(&cluster, &tainted, "BindingRejected").await;

    let output = cluster.lastcall(&["audit", "-n", cluster.namespace()]).await;

    assert_line(&output, &["would have aborted scale-down", early.name()]);
    assert_line(&output, &["would have rejected pod", late.name()]);
    assert_line(&output, &["pods saved:             0; 2 more in enforce mode"]);
    assert_line(&output, &["scale-downs aborted:    0; 1 more in enforce mode"]);
}

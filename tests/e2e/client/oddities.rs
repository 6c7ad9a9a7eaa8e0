//! The command line on a cluster with odd objects, and `doctor` on one that is in trouble.

use lastcall_tests::{Cluster, Named, RELEASE, eventually, until};
use serde_json::{Value, json};

use super::doctor::findings;
use super::{Background, assert_exit};

/// The API server takes this, and it is later than a `Timestamp` can be.
const END_OF_TIME: &str = "9999-12-31T23:59:59Z";
const END_OF_MICRO_TIME: &str = "9999-12-31T23:59:59.000000Z";
const CANARY: &str = "canary";
const CLEARANCES: &str = "/apis/lastcall.internal/v1alpha1/nodeclearances";

/// Untyped, since the typed client could neither write these objects nor read the answer.
pub async fn send(
    cluster: &Cluster,
    method: &str,
    path: &str,
    body: &Value,
) -> kube::Result<String> {
    let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
    cluster.client().request_text(request.body(body.to_string().into_bytes()).unwrap()).await
}

async fn diagnosis(cluster: &Cluster, check: &str, status: &str, cause: &str) -> Value {
    eventually(&format!("{check} says {cause:?}"), || async {
        let report = cluster.lastcall(&["doctor", "-ojson"]).await.json();
        findings(&report, check, status).contains(cause).then_some(report)
    })
    .await
}

/// One cluster serves all these stories, since each breaks it further.
#[tokio::test]
async fn odd_objects_stop_no_command_and_doctor_names_the_true_cause() {
    let values = json!({"strict": true, "canaryNamespace": CANARY});
    let cluster = &Cluster::builder().values(values).unguarded().start().await;
    cluster.create_namespace(CANARY).await;
    cluster.install().await;
    cluster.wait_until_protecting().await;

    an_odd_node_pod_and_lease_do_not_stop_a_removal(cluster).await;
    the_canarys_namespace_goes(cluster).await;
    strict_mode_blocks_pods(cluster).await;
    an_odd_clearance_event_and_lease_are_named(cluster).await;
}

async fn add_odd_lease(cluster: &Cluster, namespace: &str) {
    let metadata = json!({"name": "odd-lease", "labels": {lastcall_api::MEMBER_LABEL: "true"}});
    let lease = json!({"metadata": metadata, "spec": {"renewTime": END_OF_MICRO_TIME}});
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
    send(cluster, "POST", &path, &lease).await.unwrap();
}

async fn an_odd_node_pod_and_lease_do_not_stop_a_removal(cluster: &Cluster) {
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    let node_path = format!("/api/v1/nodes/{}", node.name());
    let pod_path = format!("/api/v1/namespaces/{}/pods/{}", cluster.namespace(), pod.name());
    let taint = json!({"key": "odd", "effect": "NoExecute", "timeAdded": END_OF_TIME});
    let writer = json!({"manager": "odd", "operation": "Update", "apiVersion": "v1",
        "time": END_OF_TIME, "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {}}});
    let metadata =
        json!({"managedFields": [writer], "annotations": {"lastcall.internal/removal": "{"}});
    let odd_node = json!({"metadata": metadata, "spec": {"taints": [taint]}});
    send(cluster, "PATCH", &node_path, &odd_node).await.unwrap();
    let stored = send(cluster, "PATCH", &pod_path, &json!({"metadata": metadata})).await.unwrap();
    assert!(stored.contains(END_OF_TIME));
    add_odd_lease(cluster, cluster.namespace()).await;

    let run = Background::lastcall(cluster, &["remove", node.name(), "--wait=5m", "--", "true"]);
    run.says("waiting for 1 pod").await;
    let cleared = cluster.lastcall(&["clear", node.name(), "--wait=1s"]).await;
    send(cluster, "DELETE", &pod_path, &json!({"gracePeriodSeconds": 0})).await.unwrap();

    assert_exit(&cleared, 3, &[pod.name()]);
    assert_exit(&run.finish().await, 0, &["odd-lease cannot be read", "Removed 1 of 1"]);
    assert_exit(&cluster.lastcall(&["release", node.name()]).await, 0, &["1 clearance"]);
    let stored = cluster.kubectl(&["get", "node", node.name(), "-ojson"]).await.json();
    assert_eq!(stored["spec"]["taints"], json!([taint]));
}

async fn the_canarys_namespace_goes(cluster: &Cluster) {
    let path = format!("/api/v1/namespaces/{CANARY}");
    send(cluster, "DELETE", &path, &json!({})).await.unwrap();

    let report = diagnosis(cluster, "canary", "failed", "canary is being deleted").await;
    assert!(!report.to_string().contains("firewall"), "{report}");
    assert_eq!(findings(&report, "strict", "failed"), "");

    let mut namespace = cluster.kubectl(&["get", "namespace", CANARY, "-ojson"]).await.json();
    namespace["spec"]["finalizers"] = json!([]);
    send(cluster, "PUT", &format!("{path}/finalize"), &namespace).await.unwrap();
    diagnosis(cluster, "canary", "failed", "canary does not exist").await;
    cluster.create_namespace(CANARY).await;
}

async fn strict_mode_blocks_pods(cluster: &Cluster) {
    let (node, pod) = (cluster.add_node().await, cluster.pod().create().await);
    cluster.kill_all_replicas().await;
    until("pods are blocked", || async { cluster.bind_dry_run(&pod, &node).await.is_err() }).await;

    let report = diagnosis(cluster, "strict", "failed", "strict mode is blocking pods").await;

    let fix = findings(&report, "strict", "failed");
    assert!(fix.contains("kubectl delete validatingwebhookconfiguration lastcall`"), "{fix}");
}

/// So that a clearance can be stored as it could under the first release's schema.
pub async fn unbound_the_window(cluster: &Cluster) {
    let window = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/taintGate\
        /properties/windowSeconds";
    let loosen =
        json!([{"op": "replace", "path": window, "value": {"type": "integer"}}]).to_string();
    let crd = "crd/nodeclearances.lastcall.internal";
    cluster.kubectl(&["patch", crd, "--type=json", "-p", &loosen]).await.success();
}

async fn an_odd_clearance_event_and_lease_are_named(cluster: &Cluster) {
    unbound_the_window(cluster).await;
    let gate =
        json!({"taintKey": "k", "nodeResourceVersion": "1", "windowSeconds": 3_000_000_000_u64});
    let clearance = json!({
        "apiVersion": "lastcall.internal/v1alpha1",
        "kind": "NodeClearance",
        "metadata": {"name": "odd-clearance", "finalizers": ["tests.lastcall.internal/keep"]},
        "spec": {"nodeName": "any", "taintGate": gate},
    });
    until("it is stored", || async { send(cluster, "POST", CLEARANCES, &clearance).await.is_ok() })
        .await;
    let event = json!({
        "metadata": {"name": "odd-event", "labels": {lastcall_api::EVENT_LABEL: "true"}},
        "involvedObject": {"kind": "Node", "name": "any"},
        "lastTimestamp": END_OF_TIME,
    });
    send(cluster, "POST", "/api/v1/namespaces/default/events", &event).await.unwrap();
    add_odd_lease(cluster, RELEASE).await;

    let doctor = cluster.lastcall(&["doctor", "-ojson"]).await;
    let audit = cluster.lastcall(&["audit"]).await;

    assert_exit(&doctor, 1, &["Event default/odd-event cannot be read"]);
    let report = doctor.json();
    assert!(findings(&report, "clearances", "failed").contains("odd-clearance"), "{report}");
    assert!(findings(&report, "members", "warning").contains("odd-lease"), "{report}");
    let said = ["odd-clearance cannot be read", "odd-event cannot be read", "cleared:    1"];
    assert_exit(&audit, 0, &said);
    assert_exit(&cluster.lastcall(&["release", "odd-clearance"]).await, 0, &["Released"]);
}

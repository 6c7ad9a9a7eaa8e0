//! Reviews for tests that call a replica directly, as the API server would.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use lastcall_tests::{Endpoint, Named, Response};
use serde_json::{Value, json};

pub fn review(resource: &str, operation: &str, namespace: &str, object: &Value) -> Value {
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "review-1",
            "resource": {"group": "", "version": "v1", "resource": resource},
            "subResource": subresource,
            "operation": operation,
            "namespace": namespace,
            "userInfo": {"username": "tester"},
            "object": object,
        },
    })
}

pub fn binding_review(pod: &Pod, node: &str) -> Value {
    let binding =
        json!({"metadata": {"name": pod.name(), "uid": pod.uid()}, "target": {"name": node}});
    review("pods/binding", "CREATE", &pod.namespace().unwrap(), &binding)
}

pub fn create_review(namespace: &str, name: &str, node: &Node) -> Value {
    let metadata = json!({"namespace": namespace, "name": name, "uid": name});
    review(
        "pods",
        "CREATE",
        namespace,
        &json!({"metadata": metadata, "spec": {"nodeName": node.name()}}),
    )
}

pub async fn post_placement(replica: &Endpoint, review: &Value) -> Response {
    replica.post("/admit/placement", None, review.to_string()).await
}

//! The server's routes and metrics.

use std::collections::BTreeSet;

use lastcall_tests::{Named, Response, get};
use serde_json::json;

use super::{assert_kept, cluster, release_to_pin, shape};
use crate::clearances::cordoned_node;
use crate::reviews::{binding_review, review};

#[tokio::test]
async fn every_released_route_answers_as_it_did() {
    let cluster = cluster().await;
    let (https, caller) = (cluster.https().await, cluster.user_with_role("lastcall-caller").await);
    let (empty, busy) = (cordoned_node(&cluster).await, cordoned_node(&cluster).await);
    let pod = cluster.bind_new_pod(&busy).await;
    let token = Some(caller.token.as_str());
    let mut facts = BTreeSet::new();
    let mut note = |request: &str, answer: &Response| {
        facts.insert(format!("{request}: status {}", answer.status.as_u16()));
        facts.extend(shape(request, &serde_json::from_str(&answer.body).unwrap_or_default()));
    };

    for path in ["/healthz", "/readyz", "/metrics"] {
        let answer = get(cluster.replicas()[0].address("metrics"), path).await.unwrap();
        note(&format!("GET {path}"), &answer);
    }
    let mut update = review("nodes", "UPDATE", "", &json!(busy));
    update["request"]["oldObject"] = json!(busy);
    for (path, review) in
        [("/admit/placement", binding_review(&pod, busy.name())), ("/admit/node", update)]
    {
        note(&format!("POST {path}"), &https.post(path, None, review.to_string()).await);
    }
    let every_field = json!({
        "nodeName": empty.name(), "nodeUID": empty.metadata.uid, "requester": "a test",
        "timeoutSeconds": 60, "ttlSeconds": 600,
    });
    for (case, token, body) in [
        ("Safe", token, every_field),
        ("Abort", token, json!({"providerID": format!("local:///{}", busy.name())})),
        ("Gone", token, json!({"nodeName": "no-such-node"})),
        ("malformed", token, json!({})),
        ("anonymous", None, json!({"nodeName": empty.name()})),
    ] {
        let answer = https.post("/v1/clearances", token, body.to_string()).await;
        note(&format!("POST /v1/clearances, {case}"), &answer);
    }
    let path = format!("/v1/clearances/{}", cluster.clearances_of(&empty).await[0].name());
    for case in ["standing", "missing"] {
        note(&format!("DELETE /v1/clearances/NAME, {case}"), &https.delete(&path, token).await);
    }

    assert_kept("routes.txt", facts);
}

#[tokio::test]
async fn every_released_metric_keeps_its_type_and_its_labels() {
    let metrics = cluster().await.metrics().await;

    let mut facts = BTreeSet::new();
    for line in metrics.text.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            facts.insert(name_and_type.replace(' ', " is a "));
        } else if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#'))
        {
            let labels = labels.split_once('}').unwrap().0.split(',');
            let labels = labels.filter(|label| !label.starts_with("le="));
            // The manual names no reason for an admission, so a release adds none.
            let is_pinning = name == "lastcall_admissions_total" && release_to_pin().is_some();
            let labels = labels.filter(|label| !(is_pinning && label.starts_with("reason=")));
            facts.extend(labels.map(|label| format!("{name} has {label}")));
        }
    }

    assert_kept("metrics.txt", facts);
}

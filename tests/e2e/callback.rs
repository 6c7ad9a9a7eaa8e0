//! The HTTP callback.

use lastcall_tests::{Cluster, Named, Route, refusal};
use serde_json::json;

use crate::clearances::{cordoned_node, wait_until_a_pod_lands};

const CLEARANCES: &str = "/v1/clearances";

#[tokio::test]
async fn each_verdict_has_its_status_and_safe_can_be_released() {
    let cluster = Cluster::shared().await;
    let (https, caller) = (cluster.https().await, cluster.user_with_role("lastcall-caller").await);
    let ask =
        |body: serde_json::Value| https.post(CLEARANCES, Some(&caller.token), body.to_string());
    let (empty, occupied) = (cordoned_node(&cluster).await, cordoned_node(&cluster).await);
    let pod = cluster.bind_new_pod(&occupied).await;

    let aborted = ask(json!({"nodeName": occupied.name(), "requester": "my-script"})).await;
    assert_eq!(aborted.status, 409);
    assert_eq!(aborted.json()["pods"][0]["name"], pod.name());
    assert_eq!(
        cluster.clearances_of(&occupied).await[0].spec.requester.as_deref(),
        Some("my-script")
    );
    for missing in [json!({"nodeName": "no-such-node"}), json!({"providerID": "local:///nothing"})]
    {
        let gone = ask(missing).await;
        assert_eq!((gone.status.as_u16(), &gone.json()["verdict"]), (410, &json!("Gone")));
    }

    let safe = ask(json!({"providerID": format!("local:///{}", empty.name())})).await;
    assert_eq!((safe.status.as_u16(), &safe.json()["verdict"]), (200, &json!("Safe")));
    assert_eq!(cluster.clearances_of(&empty).await[0].spec.requester, Some(caller.name.clone()));
    assert!(refusal(cluster.pod().place(&empty, Route::Binding).await).contains("(clearance "));

    let path = format!("{CLEARANCES}/{}", safe.json()["name"].as_str().unwrap());
    assert_eq!(https.delete(&path, Some(&caller.token)).await.status, 200);
    assert_eq!(https.delete(&path, Some(&caller.token)).await.status, 404);
    wait_until_a_pod_lands(&cluster, &empty).await;
}

#[tokio::test]
async fn a_caller_needs_a_token_and_the_same_verb_on_clearances() {
    let cluster = Cluster::shared().await;
    let (https, node) = (cluster.https().await, cordoned_node(&cluster).await);
    let body = || json!({"nodeName": node.name()}).to_string();
    let only = |verb| json!([{"apiGroups": ["lastcall.internal"], "resources": ["nodeclearances"], "verbs": [verb]}]);
    let (creator, deleter) =
        (cluster.user(only("create")).await, cluster.user(only("delete")).await);

    for (token, status, why) in [
        (None, 401, "send a Kubernetes token"),
        (Some("made-up"), 401, "does not accept this token"),
        (Some(&*deleter.token), 403, "may not create nodeclearances"),
    ] {
        let answer = https.post(CLEARANCES, token, body()).await;
        assert!(answer.status == status && answer.body.contains(why), "{answer:?}");
    }
    assert_eq!(cluster.clearances_of(&node).await.len(), 0);

    let safe = https.post(CLEARANCES, Some(&creator.token), body()).await.json();
    let path = format!("{CLEARANCES}/{}", safe["name"].as_str().unwrap());
    assert_eq!(https.delete(&path, None).await.status, 401);
    assert!(https.delete(&path, Some(&creator.token)).await.body.contains("may not delete"));
    assert_eq!(https.delete(&path, Some(&deleter.token)).await.status, 200);
}

#[tokio::test]
async fn a_bad_request_names_its_cause() {
    let cluster = Cluster::shared().await;
    let https = cluster.https().await;
    let twins = format!("local:///{}", cluster.namespace());
    for _ in 0..2 {
        cluster.node().provider_id(&twins).create().await;
    }
    // Node events arrive in order, so after this every replica knows the twins.
    crate::placements::taint_and_wait(
        &cluster,
        &cluster.add_node().await,
        lastcall_tests::KARPENTER_TAINT,
    )
    .await;

    for (body, status, why) in [
        (String::new(), 400, "send a JSON object"),
        ("[\"node-a\"]".into(), 400, "send a JSON object"),
        ("{\"nodeName\": \"a".into(), 400, "EOF while parsing"),
        (json!({}).to_string(), 400, "either nodeName or providerID"),
        (
            json!({"nodeName": "a", "providerID": "b"}).to_string(),
            400,
            "either nodeName or providerID",
        ),
        (json!({"nodeName": "../a"}).to_string(), 400, "is not a node's name"),
        (json!({"node": "a"}).to_string(), 400, "unknown field `node`"),
        (json!({"nodeName": "a", "taintGate": {}}).to_string(), 400, "unknown field `taintGate`"),
        (
            json!({"nodeName": "a", "timeoutSeconds": 0}).to_string(),
            400,
            "timeoutSeconds must be from 1",
        ),
        (json!({"nodeName": "a", "nodeUID": ""}).to_string(), 400, "nodeUID"),
        (json!({"providerID": twins}).to_string(), 400, "both have provider ID"),
        (json!({"requester": "x".repeat(17_000)}).to_string(), 413, "larger than 16384 bytes"),
    ] {
        let answer = https.post(CLEARANCES, Some(cluster.admin_token()), body).await;
        assert!(answer.status == status && answer.body.contains(why), "{why}: {answer:?}");
    }
}

#[tokio::test]
async fn a_token_is_reviewed_once_for_many_calls() {
    let cluster =
        Cluster::builder().audit_log().values(json!({"replicaCount": 1})).cold().start().await;
    let https = cluster.https().await;

    for _ in 0..5 {
        let answer =
            https.post(CLEARANCES, Some(cluster.admin_token()), r#"{"nodeName": "a"}"#).await;
        assert_eq!(answer.status, 410);
    }

    for review in ["tokenreviews", "subjectaccessreviews"] {
        assert_eq!(
            cluster.api_calls().iter().filter(|call| call.resource == review).count(),
            1,
            "{review}"
        );
    }
}

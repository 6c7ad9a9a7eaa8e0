//! The faults that leave every process running, and make its work harder.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use lastcall_tests::{RELEASE, Replica, unique};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::api::{CLEARANCES, call, delete, patiently};
use crate::world::{API_SERVERS, World};

/// The API server takes it, and it is later than lastcall's timestamps can be.
const END_OF_TIME: &str = "9999-12-31T23:59:59Z";
const LEVEL: &str = "chaos";

pub async fn odd_clearance(world: &World) -> Result<String> {
    let (client, name) = (world.cluster.client(), unique("odd"));
    let writer = json!({"manager": "odd", "operation": "Update", "apiVersion": "lastcall.internal/v1alpha1",
        "time": END_OF_TIME, "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {}}});
    let clearance = json!({
        "apiVersion": "lastcall.internal/v1alpha1",
        "kind": "NodeClearance",
        "metadata": {"name": name},
        "spec": {"nodeName": "odd"},
    });
    call(&client, Method::POST, CLEARANCES, &clearance).await?;
    let (path, odd) =
        (format!("{CLEARANCES}/{name}"), json!({"metadata": {"managedFields": [writer]}}));
    let stored = call(&client, Method::PATCH, &path, &odd).await?;
    sleep(Duration::from_secs(2)).await;
    patiently(|| delete(&client, &path, &Value::Null)).await?;
    let decoded = serde_json::from_value::<lastcall_client::NodeClearance>(stored);
    ensure!(decoded.is_err(), "it can be decoded");
    Ok(format!("{name} was stored for 2 s"))
}

pub async fn refuse_reviews(world: &World, replica: &Replica) -> Result<String> {
    let https = world.hooks.callback.at(replica.address("https"));
    let _crowd = https.crowd_out_large_reviews().await.context("its memory was not filled")?;
    let review = http::Request::post("/admit/placement").body(" ".repeat(100_000))?;
    let status = https.send(review).await?.status;
    ensure!(status == 429, "a large review got {status}");
    Ok(format!("{}: a review got {status}", replica.name()))
}

/// Gives lastcall a priority level of its own that has room for almost nothing, and no queue.
pub async fn throttle(world: &World, duration: Duration) -> Result<String> {
    let client = world.cluster.client();
    let (version, mut limited) = match world.cluster.minor_version() {
        29.. => ("v1", json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0})),
        _ => ("v1beta2", json!({"assuredConcurrencyShares": 1})),
    };
    limited["limitResponse"] = json!({"type": "Reject"});
    let everything = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": true, "namespaces": ["*"]});
    let account = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": RELEASE, "name": RELEASE}});
    let schema = json!({
        "priorityLevelConfiguration": {"name": LEVEL},
        "matchingPrecedence": 100,
        "rules": [{"subjects": [account], "resourceRules": [everything]}],
    });
    let group = format!("/apis/flowcontrol.apiserver.k8s.io/{version}");
    let objects = [
        ("prioritylevelconfigurations", json!({"type": "Limited", "limited": limited})),
        ("flowschemas", schema),
    ];

    let before = rejections(world).await;
    for (resource, spec) in &objects {
        let object = json!({"metadata": {"name": LEVEL}, "spec": spec});
        // The level may be there already. The count of rejections shows whether it worked.
        let _ = call(&client, Method::POST, &format!("{group}/{resource}"), &object).await;
    }
    sleep(duration).await;
    let rejected = rejections(world).await.saturating_sub(before);
    let schema = format!("{group}/flowschemas/{LEVEL}");
    patiently(|| delete(&client, &schema, &Value::Null)).await?;
    ensure!(rejected > 0, "no call was rejected");
    Ok(format!("the API servers rejected {rejected} calls in {duration:.1?}"))
}

async fn rejections(world: &World) -> u64 {
    let mut text = String::new();
    for index in 0..API_SERVERS {
        let request = http::Request::get("/metrics").body(Vec::new()).expect("a request");
        text += &world.cluster.client_of(index).request_text(request).await.unwrap_or_default();
    }
    let (metrics, name) =
        (lastcall_tests::Metrics { text }, "apiserver_flowcontrol_rejected_requests_total");
    let level = [("priority_level", LEVEL)];
    if metrics.has(name, &level) { metrics.count(name, &level) } else { 0 }
}

//! Nothing that the API server accepts stops a replica, `doctor` or `audit`.

use lastcall_api::{MEMBER_ANNOTATION, MEMBER_LABEL};
use lastcall_client::{Reason, Verdict};
use lastcall_tests::{Cluster, Named, RELEASE, refusal, unique, until};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::clearances::{cleared, cordoned_node};
use crate::client::oddities::send;
use crate::members::clear_briefly;

const GROUP: &str = "/apis/lastcall.internal/v1alpha1";
const TIMES: [&str; 4] = [
    "0001-01-01T00:00:00Z",
    "1970-01-01T00:00:00Z",
    "2030-01-01T00:00:00+23:59",
    "9999-12-31T23:59:59Z",
];
const WORDS: [&str; 10] = [
    "",
    "a",
    "odd-node",
    "Safe",
    "Abort",
    "Bound",
    "Full",
    "SecondLook",
    "PodLost",
    "\u{1b}[2J\n=ü",
];

/// A value that this part of a CRD's schema may well accept, at its extremes.
fn generate(schema: &Value, dice: &mut StdRng) -> Value {
    match schema["type"].as_str().unwrap() {
        "object" => {
            let required = |name: &str| {
                schema["required"].as_array().is_some_and(|all| all.contains(&json!(name)))
            };
            let mut object = json!({});
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                if required(name) || dice.random_bool(0.6) {
                    object[name] = generate(property, dice);
                }
            }
            object
        }
        "array" => (0..dice.random_range(0..3)).map(|_| generate(&schema["items"], dice)).collect(),
        "boolean" => dice.random_bool(0.5).into(),
        "integer" => {
            let bound = |name: &str| {
                schema[name].as_f64().unwrap_or_else(|| panic!("a number has no {name}: {schema}"))
            };
            format!("{:.0}", bound(["minimum", "maximum"].choose(dice).unwrap())).parse().unwrap()
        }
        _ if schema["format"] == "date-time" => json!(TIMES.choose(dice)),
        _ => match schema["pattern"]
            .as_str()
            .and_then(|pattern| pattern.strip_prefix("^(")?.strip_suffix(")$"))
        {
            Some(words) => json!(words.split('|').collect::<Vec<_>>().choose(dice)),
            None if schema["pattern"].is_string() => "odd-node".into(),
            None => json!(WORDS.choose(dice)),
        },
    }
}

async fn store_generated(cluster: &Cluster, crd: &Value, dice: &mut StdRng) -> usize {
    let (names, mut stored) = (&crd["spec"]["names"], 0);
    let path = format!("{GROUP}/{}", names["plural"].as_str().unwrap());
    let properties = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
    for _ in 0..60 {
        let name = unique("generated");
        let object = json!({
            "apiVersion": "lastcall.internal/v1alpha1",
            "kind": names["kind"],
            "metadata": {"name": name},
            "spec": generate(&properties["spec"], dice),
        });
        if send(cluster, "POST", &path, &object).await.is_err() {
            continue;
        }
        stored += 1;
        if properties["status"].is_object() {
            let status = json!({"status": generate(&properties["status"], dice)});
            let _ = send(cluster, "PATCH", &format!("{path}/{name}/status"), &status).await;
        }
    }
    stored
}

#[tokio::test]
async fn nothing_that_is_stored_stops_a_replica() {
    let cluster = &Cluster::start().await;

    Box::pin(an_unreadable_clearance_is_refused_or_keeps_only_its_own_node_from_safe(cluster))
        .await;
    Box::pin(objects_from_the_crds_own_schemas_and_odd_leases_stop_nothing(cluster)).await;
}

async fn objects_from_the_crds_own_schemas_and_odd_leases_stop_nothing(cluster: &Cluster) {
    let mut dice = StdRng::seed_from_u64(13);
    for crd in [lastcall_api::crd(), lastcall_api::record_crd()] {
        let stored = store_generated(cluster, &json!(crd), &mut dice).await;
        assert!(stored >= 30, "only {stored} of the generated objects were accepted");
    }
    let absurd =
        [json!(0), json!(u64::MAX), json!(-1), json!(1e300), json!("soon"), json!(86_400_000)];
    for (index, millis) in absurd.iter().enumerate() {
        let info =
            json!({"leaseDurationMillis": millis, "commitBoundMillis": absurd.choose(&mut dice)});
        let lease = json!({
            "metadata": {"name": unique("odd"), "labels": {MEMBER_LABEL: "true"}, "annotations": {MEMBER_ANNOTATION: info.to_string()}},
            "spec": {"leaseDurationSeconds": i32::MAX, "renewTime": (["9999-12-31T23:59:59.000000Z", "0001-01-01T00:00:01.000000Z"][index % 2])},
        });
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{RELEASE}/leases");
        send(cluster, "POST", &path, &lease).await.unwrap();
    }

    // The odd Leases count as dead members, with this release's own durations.
    cleared(cluster, &cordoned_node(cluster).await).await;
    let replica = &cluster.replicas()[0];
    replica.kill().await;
    until("a new replica turns ready", || async { replica.starts() == 2 && replica.is_ready() })
        .await;
    assert_eq!(cluster.replicas()[1].starts(), 1);
    assert!(cluster.lastcall(&["doctor", "-ojson"]).await.json()["checks"].is_array());
    assert!(!cluster.lastcall(&["audit"]).await.success().contains('\u{1b}'));
    cluster.node().named("odd-node").create().await;
    assert_eq!(cluster.lastcall(&["why", "node/odd-node"]).await.code, Some(0));
}

async fn an_unreadable_clearance_is_refused_or_keeps_only_its_own_node_from_safe(
    cluster: &Cluster,
) {
    let (node, path) = (cordoned_node(cluster).await, format!("{GROUP}/nodeclearances"));
    let gate =
        json!({"taintKey": "k", "nodeResourceVersion": "1", "windowSeconds": 3_000_000_000_u64});
    let clearance = json!({
        "apiVersion": "lastcall.internal/v1alpha1",
        "kind": "NodeClearance",
        "metadata": {"name": "odd"},
        "spec": {"nodeName": node.name(), "taintGate": gate},
    });
    assert!(refusal(send(cluster, "POST", &path, &clearance).await).contains("windowSeconds"));

    crate::client::oddities::unbound_the_window(cluster).await;
    until("it is stored", || async { send(cluster, "POST", &path, &clearance).await.is_ok() })
        .await;

    assert!(
        cluster
            .event(&node, "ClearanceUnreadable")
            .await
            .message
            .unwrap()
            .contains("delete nodeclearance odd")
    );
    let unreadable =
        || async { cluster.metrics().await.count("lastcall_unreadable_clearances", &[]) };
    until("both replicas count it", || async { unreadable().await == 2 }).await;
    let outcome = clear_briefly(cluster, &node).await;
    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Unknown, Reason::ClearanceUnreadable));
    cleared(cluster, &cordoned_node(cluster).await).await;

    send(cluster, "DELETE", &format!("{path}/odd"), &json!({})).await.unwrap();
    until("both replicas forget it", || async { unreadable().await == 0 }).await;
    cleared(cluster, &node).await;
}

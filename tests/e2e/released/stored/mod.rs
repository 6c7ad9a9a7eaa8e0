//! What a release has left in a cluster when it is upgraded.

mod record;

use std::collections::BTreeMap;
use std::fs;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use lastcall_api::MemberInfo;
use lastcall_client::{NodeClearance, Reason, Verdict};
use lastcall_tests::{Cluster, Named, Route, eventually, from_json, refusal, until};
use serde_json::{Value, json};

use super::{fixture, leaves};
use crate::clearances::{cleared, cordoned_node};
use crate::members::clear_briefly;

const SECRET: &str = "lastcall-tls";
const STAMP: &str = "lastcall.internal/closing";

/// The file of this name from each release that has one.
fn written(name: &str) -> Vec<Value> {
    let releases = fs::read_dir(fixture("stored")).unwrap().map(|entry| entry.unwrap().path());
    let files = releases.filter_map(|release| fs::read(release.join(name)).ok());
    let written: Vec<_> = files.map(|file| serde_json::from_slice(&file).unwrap()).collect();
    assert!(!written.is_empty(), "no release has {name}");
    written
}

fn page_api(cluster: &Cluster) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk("lastcall.internal", "v1alpha1", "ScaleDownRecord");
    Api::all_with(cluster.client(), &ApiResource::from_gvk(&kind))
}

/// Each clearance under a name that says what kind it is.
fn clearances() -> Vec<(String, Value)> {
    written("clearances.json").into_iter().flat_map(from_json::<BTreeMap<_, _>>).collect()
}

#[track_caller]
fn assert_contains(whole: &Value, part: &Value, what: &str) {
    let kept = leaves("", whole);
    let lost: Vec<_> = leaves("", part).into_iter().filter(|leaf| !kept.contains(leaf)).collect();
    assert!(lost.is_empty(), "{what} lost {lost:?}");
}

/// The Secret's type, and the labels of the PEM blocks under each key.
fn layout(secret: &Secret) -> Value {
    let blocks = secret.data.iter().flatten().map(|(key, pem)| {
        let lines = str::from_utf8(&pem.0).unwrap().lines();
        let labels = lines.filter_map(|line| line.strip_prefix("-----BEGIN "));
        (key.clone(), labels.map(|label| label.trim_end_matches('-')).collect::<Value>())
    });
    json!({"name": secret.name(), "type": secret.type_, "data": blocks.collect::<Value>()})
}

#[test]
fn the_types_read_every_field_that_a_release_wrote() {
    for (kind, stored) in clearances() {
        assert_contains(&json!(from_json::<NodeClearance>(stored.clone())), &stored, &kind);
    }
    for stored in written("lease.json") {
        let lease: Lease = from_json(stored);
        let info = &lease.annotations()["lastcall.internal/member-info"];
        let mut info: Value = serde_json::from_str(info).unwrap();
        info.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        assert_contains(&json!(MemberInfo::of(&lease).unwrap()), &info, "the Lease");
    }
    for stored in written("stamps.json").into_iter().flat_map(from_json::<Vec<Value>>) {
        let text = stored["metadata"]["annotations"][STAMP].as_str().unwrap();
        let node: lastcall_rules::nodes::node::NodeObject = from_json(stored.clone());
        let stamp = node.metadata.annotations.stamp.readable(Timestamp::MAX).unwrap();
        assert_contains(&json!(stamp), &serde_json::from_str(text).unwrap(), "a stamp");
    }
}

/// Stores the clearance as it was written, for a new node that is as the old one was.
async fn restore(cluster: &Cluster, kind: &str, stored: &Value) -> Node {
    let spec = from_json::<NodeClearance>(stored.clone()).spec;
    let node = cluster.node().named(&spec.node_name);
    let closed = spec.taint_gate.map_or(json!({"unschedulable": true}), |gate| {
        json!({"taints": [{"key": gate.taint_key, "value": gate.taint_value, "effect": "NoSchedule"}]})
    });
    let node = node.with(json!({"spec": closed})).create().await;
    let mut stored = stored.clone();
    for section in ["spec", "status"] {
        if let Some(uid) = stored[section].get_mut("nodeUID") {
            *uid = json!(node.uid());
        }
    }
    let resource = ApiResource::erase::<NodeClearance>(&());
    let api = Api::<DynamicObject>::all_with(cluster.client(), &resource);
    let created = api.create(&PostParams::default(), &from_json(stored.clone())).await.unwrap();
    let status = Patch::Merge(json!({"status": stored["status"]}));
    let kept = api.patch_status(created.name(), &PatchParams::default(), &status).await.unwrap();
    assert_contains(&kept.data, &json!({"spec": stored["spec"], "status": stored["status"]}), kind);
    node
}

#[tokio::test]
async fn new_replicas_take_over_a_releases_clearances_record_and_certificate() {
    // The ended clearances would otherwise be deleted for their age.
    let history = json!({"history": {"maxAge": "3650d"}});
    let cluster = Cluster::builder().values(history).cold().start().await;
    cluster.scale(0).await;
    let mut restored = Vec::new();
    for (kind, stored) in clearances() {
        let node = restore(&cluster, &kind, &stored).await;
        restored.push((kind, from_json::<NodeClearance>(stored), node));
    }
    for record in written("record.json") {
        for page in record["pages"].as_array().unwrap() {
            let (pages, post) = (page_api(&cluster), PostParams::default());
            let kept = pages.create(&post, &from_json(page.clone())).await.unwrap();
            assert_contains(&kept.data["spec"], &page["spec"], "a page of the record");
        }
    }
    // No private key is kept, so a new Secret is cut down to the released layout.
    let secrets = cluster.release_api::<Secret>();
    let mut secret = secrets.get(SECRET).await.unwrap();
    for released in written("secret.json") {
        assert_contains(&layout(&secret), &released, "the Secret");
        secret.data.as_mut().unwrap().retain(|key, _| released["data"].get(key).is_some());
    }
    let secret = secrets.replace(SECRET, &PostParams::default(), &secret).await.unwrap();

    cluster.scale(2).await;
    cluster.wait_until_protecting().await;

    assert_contains(&json!(secrets.get(SECRET).await.unwrap().data), &json!(secret.data), SECRET);
    for record in written("record.json") {
        let audit = ["audit", "-ojson", "--namespace", record["namespace"].as_str().unwrap()];
        let audit = cluster.lastcall(&audit).await.json();
        assert_contains(&audit["summary"], &record["summary"], &format!("{audit:#}"));
        for unmeasured in ["podsReplacedFirst", "jobSecondsSaved", "nodeSecondsHeld"] {
            assert_eq!(audit["summary"].get(unmeasured), Some(&Value::Null), "{audit:#}");
        }
    }
    for (kind, stored, node) in restored {
        let decided = || async { cluster.clearances_of(&node).await[0].verdict() };
        let verdict = eventually(&format!("{kind} has a verdict"), decided).await;
        assert_eq!(verdict, stored.verdict().unwrap_or(Verdict::Safe), "{kind}");
        if stored.spec.taint_gate.is_none() {
            let placed = cluster.pod().tolerating_the_cordon().place(&node, Route::Binding).await;
            if stored.stands() {
                assert!(refusal(placed).contains(stored.name()), "{kind}");
            } else {
                placed.unwrap();
            }
        }
    }
}

#[tokio::test]
async fn a_releases_member_is_waited_for_until_it_falls_silent() {
    let cluster = Cluster::start().await;
    let leases = cluster.release_api::<Lease>();
    for stored in written("lease.json") {
        let lease = leases.create(&PostParams::default(), &from_json(stored)).await.unwrap();
        let node = cordoned_node(&cluster).await;
        let keep_alive = until("the Lease is no longer needed", || async {
            let now = MicroTime(Timestamp::now());
            let renewal = Patch::Merge(json!({"spec": {"renewTime": now}}));
            leases.patch(lease.name(), &PatchParams::default(), &renewal).await.unwrap();
            false
        });

        let outcome = tokio::select! {
            outcome = clear_briefly(&cluster, &node) => outcome,
            () = keep_alive => unreachable!(),
        };

        assert_eq!((outcome.verdict, outcome.reason), (Verdict::Unknown, Reason::AcksMissing));
        assert!(outcome.message.contains(lease.name()), "{}", outcome.message);
        cleared(&cluster, &node).await;
        assert_eq!(leases.get_opt(lease.name()).await.unwrap(), None);
    }
}

#[tokio::test]
async fn remove_carries_on_from_what_a_releases_run_left_on_a_node() {
    let cluster = Cluster::shared().await;
    for claims in written("claims.json") {
        for (stage, result) in [
            ("Claimed", "Removed"),
            ("Started", "Unfinished"),
            ("Removed", "AlreadyRemoved"),
            ("Failed", "Unfinished"),
        ] {
            let node = cluster.node().with(claims[stage].clone()).create().await;

            let report = cluster.lastcall(&["remove", "-ojson", node.name(), "--", "true"]).await;

            assert_eq!(report.json()["nodes"][0]["result"], result, "{stage}: {report:?}");
            cluster.lastcall(&["release", node.name()]).await.success();
            let taints = cluster.current_node(&node).await.spec.unwrap().taints;
            assert!(!taints.iter().flatten().any(|taint| taint.key.starts_with("lastcall")));
        }
    }
}

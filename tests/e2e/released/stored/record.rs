//! Has a release write the stored fixtures.

use std::collections::BTreeMap;
use std::fs;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, ListParams, PostParams};
use lastcall_client::{NodeClearance, NodeClearanceSpec};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, KARPENTER_TAINT, Named, Route, eventually, run, unique,
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{SECRET, layout};
use crate::clearances::{cleared, cordoned_node};
use crate::members::clear_briefly;
use crate::released::{PIN, builder, fixture, program, release_to_pin};

/// Without what the API server added.
fn as_written(mut object: Value) -> Value {
    let added = ["managedFields", "resourceVersion", "uid", "generation"];
    object["metadata"].as_object_mut().unwrap().retain(|key, _| !added.contains(&key.as_str()));
    object
}

struct Recorder {
    cluster: Cluster,
    clearances: BTreeMap<&'static str, Value>,
}

impl Recorder {
    /// Waits until the node's clearance has this field in its status. Today's types are not used,
    /// since they could add or drop a field.
    async fn keep(&mut self, kind: &'static str, node: &Node, field: &str) {
        let resource = ApiResource::erase::<NodeClearance>(&());
        let api = Api::<DynamicObject>::all_with(self.cluster.client(), &resource);
        let stored = eventually(kind, || async {
            let all = api.list(&ListParams::default()).await.unwrap();
            all.into_iter().map(|object| json!(object)).find(|object| {
                object["spec"]["nodeName"] == node.name()
                    && object["status"].pointer(field).is_some()
            })
        });
        self.clearances.insert(kind, as_written(stored.await));
    }

    async fn callers(&mut self) {
        let cluster = &self.cluster.clone();
        let node = cordoned_node(cluster).await;
        let mut spec = NodeClearanceSpec::new(node.name());
        (spec.node_uid, spec.requester) = (node.metadata.uid.clone(), Some("a-script".into()));
        cluster.clear_with(spec).await;
        self.keep("Safe, standing", &node, "/verdict").await;

        let node = cordoned_node(cluster).await;
        cleared(cluster, &node).await;
        cluster.uncordon(&node).await;
        self.keep("Safe, ended", &node, "/endedAt").await;

        let (busy, open, gone) =
            (cordoned_node(cluster).await, cluster.add_node().await, cluster.add_node().await);
        cluster.bind_new_pod(&busy).await;
        cluster.delete_node(&gone).await;
        for (kind, node) in [("Abort, a pod", busy), ("Abort, open", open), ("Gone", gone)] {
            cluster.clear(&node).await;
            self.keep(kind, &node, "/endedAt").await;
        }

        let node = cordoned_node(cluster).await;
        let hold = cluster.hold_placements_on(&node).await;
        let (placed, ()) = tokio::join!(cluster.pod().place(&node, Route::Binding), async {
            hold.arrived().await;
            cluster.clear(&node).await;
            hold.allow();
        });
        placed.unwrap();
        self.keep("Abort, in flight", &node, "/endedAt").await;
    }

    async fn taint_gate(&mut self) {
        let cluster = &self.cluster.clone();
        for (kind, mode, key, has_pod) in [
            ("taint gate, Safe", "enforce", CLUSTER_AUTOSCALER_TAINT, false),
            ("taint gate, Abort", "enforce", KARPENTER_TAINT, true),
            ("advisory, Safe", "audit", KARPENTER_TAINT, false),
            ("advisory, Abort", "audit", CLUSTER_AUTOSCALER_TAINT, true),
        ] {
            let node = cluster.node().labelled("mode", mode).create().await;
            if has_pod {
                cluster.bind_new_pod(&node).await;
            }
            let refused = cluster.try_taint(&node, key).await.is_err();
            assert_eq!(refused, has_pod && mode == "enforce", "{kind}");
            self.keep(kind, &node, "/verdict").await;
        }
    }

    async fn with_a_silent_member(&mut self) {
        let cluster = &self.cluster.clone();
        cluster.replicas()[0].stall_watch("nodeclearances");
        let node = cordoned_node(cluster).await;
        clear_briefly(cluster, &node).await;
        self.keep("Unknown", &node, "/endedAt").await;

        let node = cordoned_node(cluster).await;
        let pending = NodeClearance::new(&unique("pending"), NodeClearanceSpec::new(node.name()));
        Api::all(cluster.client()).create(&PostParams::default(), &pending).await.unwrap();
        self.keep("pending", &node, "/acks/0").await;
    }
}

#[tokio::test]
#[ignore = "`make pin` runs it"]
async fn a_release_writes_its_fixtures() {
    assert!(release_to_pin().is_some(), "set {PIN}");
    let cluster = builder().api_links().values(json!({"enforceOn": "mode!=audit"})).start().await;
    let mut recorder = Recorder { cluster: cluster.clone(), clearances: BTreeMap::new() };
    Box::pin(recorder.callers()).await;
    recorder.taint_gate().await;
    recorder.with_a_silent_member().await;
    let leases = cluster.release_api::<Lease>().list(&ListParams::default()).await.unwrap();
    let secret = cluster.release_api::<Secret>().get(SECRET).await.unwrap();

    let version = run(Command::new(program("lastcall")).arg("--version")).await.success();
    let directory = fixture("stored").join(version.split_whitespace().last().unwrap());
    fs::create_dir_all(&directory).unwrap();
    for (name, contents) in [
        ("clearances.json", json!(recorder.clearances)),
        ("lease.json", as_written(json!(leases.items[0]))),
        ("secret.json", layout(&secret)),
    ] {
        fs::write(directory.join(name), format!("{contents:#}\n")).unwrap();
    }
}

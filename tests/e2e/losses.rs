//! Counting the pods that died with their nodes, when that is hard.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::{ListParams, PostParams};
use lastcall_tests::{Cluster, TENANT_LABEL, from_json, until};
use serde_json::{Value, json};

const WRITERS: usize = 8;

async fn until_pods_have_their_events(cluster: &Cluster, pods: u64) {
    until(&format!("{pods} lost pods have their events"), || async {
        let lost = ListParams::default().fields("reason=PodLost");
        let events = Api::<Event>::all(cluster.client());
        events.list_metadata(&lost).await.unwrap().items.len() as u64 >= pods
    })
    .await;
}

#[tokio::test]
async fn the_pods_of_many_nodes_that_go_at_once_are_counted_once_each() {
    // `make bench ARGS="--only losses"` does this with 500 nodes of 30 pods.
    const NODES: u64 = 60;
    const PODS: u64 = 10;
    let cluster = Cluster::builder().values(json!({"leaseDuration": "20s"})).cold().start().await;
    let nodes = cluster.add_busy_nodes(NODES, PODS, WRITERS).await;

    cluster.delete_nodes(&nodes, WRITERS).await;

    let count = async |name| cluster.metrics().await.count(name, &[]);
    until("both replicas have seen every node go", || async {
        count("lastcall_nodes_removed_total").await == 2 * NODES
    })
    .await;
    // Events are written at a bounded rate, so one wait for them all would time the machine.
    for reported in 1..=NODES {
        until_pods_have_their_events(&cluster, reported * PODS).await;
    }
    assert_eq!(count("lastcall_pods_lost_total").await, NODES * PODS);
    let audit = cluster.lastcall(&["audit", "-ojson"]).await.json();
    assert_eq!(audit["summary"]["podsLost"], NODES * PODS);
}

#[tokio::test]
async fn a_loss_is_counted_once_whether_or_not_a_failed_write_of_its_event_was_stored() {
    let cluster = Cluster::builder().values(json!({"leaseDuration": "20s"})).cold().start().await;
    let (failed, stores) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(Mutex::new(false)));
    let events = Api::<Event>::namespaced(cluster.client(), "default");
    let fail_each_first_try = {
        let (failed, stores, events) = (failed.clone(), stores.clone(), events.clone());
        move |request: Value| {
            let (event, events) = (request["object"].clone(), events.clone());
            let writer = format!("{} {}", event["metadata"]["name"], event["reportingInstance"]);
            let fails = request["dryRun"] == true
                || event["reason"] == "WorkloadLost" && failed.lock().unwrap().insert(writer);
            let stores = *stores.lock().unwrap();
            async move {
                // As when the answer to a write is lost. Only the first replica's can be stored.
                if fails && stores {
                    drop(events.create(&PostParams::default(), &from_json(event)).await);
                }
                !fails
            }
        }
    };
    // A node's events are in this namespace.
    let tenant = format!("{TENANT_LABEL}={}", cluster.namespace());
    cluster.kubectl(&["label", "--overwrite", "namespace", "default", &tenant]).await.success();
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["events"]});
    let _webhook = cluster.add_webhook(rule, fail_each_first_try).await;
    let probe = from_json(json!({"metadata": {"name": "probe"}, "involvedObject": {}}));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    until("the API server calls the webhook", || async {
        events.create(&dry_run, &probe).await.is_err_and(|error| error.to_string().contains("held"))
    })
    .await;

    for (lost, is_stored) in [(1, false), (2, true)] {
        *stores.lock().unwrap() = is_stored;
        let nodes = cluster.add_busy_nodes(1, 1, WRITERS).await;
        cluster.delete_nodes(&nodes, WRITERS).await;
        until_pods_have_their_events(&cluster, lost).await;
        until("both replicas have failed at the node's event", || async {
            failed.lock().unwrap().len() as u64 == 2 * lost
        })
        .await;
    }

    // A replica that leaves first finishes its events, so its log is then whole.
    let mut reports = 0;
    for replica in cluster.replicas() {
        assert!(replica.terminate().await.unwrap().success());
        reports += replica.logs().matches(r#""reason":"PodLost""#).count();
    }
    assert_eq!(reports, 2);
}

/// Such a list takes a seat that all service accounts share, even once its caller has left.
#[tokio::test]
async fn only_one_list_at_a_time_waits_for_an_api_servers_cache_that_is_behind() {
    const NODES: u64 = 20;
    const API_SERVER_WAITS: Duration = Duration::from_secs(3);
    let builder = Cluster::builder().values(json!({"replicaCount": 1, "leaseDuration": "20s"}));
    let cluster = builder.etcd_link().audit_log().cold().start().await;
    let nodes = cluster.add_busy_nodes(NODES, 1, WRITERS).await;
    cluster.freeze_pod_cache(Some(Duration::from_millis(200)));
    let began = Instant::now();

    cluster.delete_nodes(&nodes, WRITERS).await;

    until("every pod is counted", || async {
        cluster.metrics().await.count("lastcall_pods_lost_total", &[]) == NODES
    })
    .await;
    let mut waited = cluster.api_calls();
    waited.retain(|call| call.resource == "pods" && call.uri.contains("NotOlderThan"));
    waited.retain(|call| !call.uri.contains("resourceVersion=0&"));
    let in_turn = 1 + began.elapsed().as_secs() / API_SERVER_WAITS.as_secs();
    assert!((1..=in_turn).contains(&(waited.len() as u64)), "{waited:#?}");
}

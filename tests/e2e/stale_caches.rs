//! Caches that have fallen behind: a replica's own, and the API server's.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::ListParams;
use lastcall_client::{Reason, Verdict};
use lastcall_tests::{Cluster, Named, PodNames, until};
use serde_json::json;

use crate::clearances::{cleared, cordoned_node};
use crate::reviews::{binding_review, post_placement};

const SPOT_NOTICE: &str = "aws-node-termination-handler/spot-itn";

/// A restarted API server has no history, so it answers a watch that resumes with 410.
#[tokio::test]
async fn a_replica_whose_watch_has_expired_lists_again_and_catches_up() {
    // The Lease outlasts the outage, since a replica that joins again lists in any case.
    let builder = Cluster::builder().values(json!({"leaseDuration": "5m"}));
    let cluster = builder.api_servers(2).audit_log().start().await;
    let replica = &cluster.replicas()[1];
    let (https, pod) =
        (cluster.https_of(replica).await, cluster.pod().tolerating_the_cordon().create().await);
    let allows = async |node: &Node| {
        let answer = post_placement(&https, &binding_review(&pod, node.name())).await;
        answer.json()["response"]["allowed"] == true
    };
    let lists_of = |resource: &str| {
        let calls = cluster.api_calls();
        calls.iter().filter(|call| call.verb == "list" && call.resource == resource).count()
    };
    let (tainted, deleted) = (cluster.add_node().await, cluster.add_node().await);
    let released = cordoned_node(&cluster).await;
    let clearance = cleared(&cluster, &released).await;
    assert!(allows(&tainted).await && allows(&deleted).await && !allows(&released).await);

    cluster.kill_api_server(1).await;
    cluster.taint(&tainted, SPOT_NOTICE).await;
    cluster.delete_node(&deleted).await;
    cluster.release(&clearance).await;
    let before = ["nodes", "nodeclearances"].map(|resource| (resource, lists_of(resource)));
    assert!(allows(&tainted).await && allows(&deleted).await, "the replica has missed it all");
    cluster.restart_api_server(1).await;

    for (resource, lists) in before {
        until(&format!("it lists {resource} again"), || async { lists_of(resource) > lists }).await;
    }
    until("it has caught up", || async {
        !allows(&tainted).await && !allows(&deleted).await && allows(&released).await
    })
    .await;
    assert_eq!(replica.starts(), 1);
}

#[tokio::test]
async fn a_verdict_sees_a_pod_that_the_api_servers_cache_does_not_have_yet() {
    let cluster = Cluster::builder().etcd_link().start().await;
    let node = cordoned_node(&cluster).await;
    let on_node = ListParams::default().fields(&format!("spec.nodeName={}", node.name()));
    let cached = || async {
        let pods = Api::<Pod>::all(cluster.client());
        pods.list(&on_node.clone().match_any()).await.unwrap().items
    };
    // A pod from here is in no ledger, so only the list can find it.
    let ignored = cluster.add_namespace().await;
    cluster.kubectl(&["label", "namespace", &ignored, "lastcall.internal/ignore="]).await.success();

    // As in a large cluster, so that a caller who also asks the cache hears from that first.
    cluster.freeze_pod_cache(Some(std::time::Duration::from_secs(1)));
    let pod = cluster.pod().in_namespace(&ignored).bind(&node).await;
    let outcome = cluster.clear(&node).await;

    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Abort, Reason::PodsPresent));
    assert_eq!(outcome.pod_names(), [pod.name()]);
    assert_eq!(cached().await, [], "the cache was stale throughout");
    cluster.freeze_pod_cache(None);
    until("the cache has caught up", || async { !cached().await.is_empty() }).await;
}

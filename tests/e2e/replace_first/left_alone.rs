//! The pods that are evicted as they would be without `replaceFirst`, and are not touched.

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use lastcall_tests::{Cluster, Named, TENANT_LABEL, until};
use serde_json::json;

use super::{REPLACE_FIRST, Service, message};
use crate::client::assert_exit;
use crate::let_finish::{hold_for, hold_of};

fn assert_untouched(cluster: &Cluster, pod: &Pod) {
    let mut calls = cluster.api_calls().into_iter();
    assert!(
        !calls.any(|it| it.verb == "patch" && it.name == pod.name()),
        "{} was patched",
        pod.name()
    );
}

#[tokio::test]
async fn one_of_twenty_replicas_passes_at_once() {
    let cluster = Cluster::shared_replacing_first().await;
    let node = cluster.node().pod_capacity(1).create().await;
    let mut web = Service::of(&cluster, cluster.pod(), 1).await;
    cluster.add_node().await;
    web.change(json!({"replicas": 20})).await;
    web.settles_at(20).await;
    cluster.cordon(&node).await;
    let pod = web.first.remove(0);

    assert_eq!(hold_of(&cluster, &pod).await, None);

    assert_untouched(&cluster, &pod);
}

#[tokio::test]
async fn a_dry_run_audit_mode_and_an_open_node_change_no_pod() {
    let cluster = Cluster::shared_replacing_first().await;
    let (web, node) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    let said = cluster.kubectl(&["drain", node.name(), "--dry-run=server"]).await;
    assert!(said.code == Some(0) && said.stderr.contains("but it is a dry run"), "{said:?}");
    cluster.uncordon(&node).await;
    assert_eq!(hold_of(&cluster, &web.first[0]).await, None);
    assert_untouched(&cluster, &web.first[0]);

    let cluster = cluster.another_tenant().await;
    let node = cluster.node().labelled("audited", "true").create().await;
    let web = Service::of(&cluster, cluster.pod(), 1).await;
    cluster.add_node().await;
    assert!(super::drain(&cluster, &node).await.contains("but is in audit mode"));
    assert_untouched(&cluster, &web.first[0]);
    assert!(message(&cluster, &web.deployment, "ReplacementStarted").await.contains("would have"));
    until("the audit counts it", || async {
        let summary = &cluster
            .lastcall(&["audit", "-ojson", "-n", cluster.namespace()])
            .await
            .json()["summary"];
        [
            &summary["podsWouldBeReplacedFirst"],
            &summary["podsReplacedFirst"],
            &summary["podsEvicted"],
        ] == [1, 0, 1]
    })
    .await;
}

#[tokio::test]
async fn a_pod_that_cannot_be_replaced_safely_is_left_alone_and_why_says_so() {
    let cluster = Cluster::shared_replacing_first().await;
    let node = cluster.node().labelled("zone", "a").create().await;
    let claim = cluster.add_volume(TENANT_LABEL, cluster.namespace()).await;
    let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"});
    let spread = cluster.pod().with(json!({"spec": {"topologySpreadConstraints": [spread]}}));
    let no_surge = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    let cases = [
        (cluster.pod(), json!({"strategy": {"type": "Recreate"}}), "never runs an extra pod"),
        (cluster.pod(), json!({"strategy": no_surge}), "never runs an extra pod"),
        (cluster.pod().mounting(&claim), json!({}), "only one node can mount"),
        (spread, json!({"replicas": 2}), "out of its own zone"),
        (cluster.pod().annotated(REPLACE_FIRST, " False"), json!({}), "replace-first=false"),
        (cluster.pod().annotated(REPLACE_FIRST, "yes please"), json!({}), "neither true nor false"),
        (cluster.pod(), json!({}), "is paused"),
        (cluster.pod(), json!({}), "maxUnavailable 0"),
    ];
    let services =
        join_all(cases.iter().cloned().map(|(pod, spec, _)| Service::with(&cluster, pod, spec)))
            .await;
    services[6].change(json!({"paused": true})).await;
    services[7].add_budget(json!({"maxUnavailable": 0})).await;
    let insisting =
        Service::of(&cluster, cluster.pod().mounting(&claim).annotated(REPLACE_FIRST, "true"), 1)
            .await;
    let hurried = Service::of(&cluster, cluster.pod(), 1).await;
    cluster.node().labelled("zone", "a").create().await;
    cluster.cordon(&node).await;

    let why = cluster.lastcall(&["why", &format!("node/{}", node.name())]).await;

    assert_exit(&why, 0, &["lastcall starts its replacement first"]);
    for (web, (_, _, reason)) in services.iter().zip(cases) {
        let pod = &web.first[0];
        let line = why.stdout.lines().find(|line| line.contains(pod.name())).unwrap();
        assert!(line.contains("not replaced first, because") && line.contains(reason), "{line}");
        let refusal = hold_of(&cluster, pod).await;
        assert_eq!(
            refusal.is_some_and(|it| it.contains("disruption budget") || panic!("{it}")),
            reason.starts_with("max")
        );
        assert_untouched(&cluster, pod);
    }
    assert!(
        message(&cluster, &services[5].first[0], "AnnotationNotUnderstood")
            .await
            .contains("Write true or false")
    );
    insisting.hand_over().await;
    insisting.assert_moves_unnoticed().await;
    let fleetlock = cluster.program("quay.io/poseidon/fleetlock:v0.4.0", &[]).await;
    assert_eq!(hold_for(fleetlock, &hurried.first[0]).await, None, "it never asks twice");

    let cluster = cluster.another_tenant().await;
    cluster
        .kubectl(&["label", "namespace", cluster.namespace(), "unreplaced=true"])
        .await
        .success();
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    assert_eq!(hold_of(&cluster, &web.first[0]).await, None);
}

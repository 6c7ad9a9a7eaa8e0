//! Faults in which lastcall could be wrong, or unprotected, without anyone noticing.

use std::time::{Duration, Instant};

use kube::Api;
use kube::api::{Patch, PatchParams};
use lastcall_client::{NodeClearance, NodeClearanceSpec, Reason, Verdict};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, ClusterBuilder, Named, PodNames, Route, eventually,
    refusal, until,
};
use serde_json::json;

use crate::clearances::{cleared, cordoned_node};
use crate::members::clear_briefly;
use crate::reviews::{binding_review, post_placement};
use crate::taint_gate::refusal_of;

fn one_replica() -> ClusterBuilder {
    Cluster::builder().values(json!({"replicaCount": 1}))
}

/// The API server can hold a placement while the test works.
fn slow(builder: ClusterBuilder) -> ClusterBuilder {
    builder.api_server_flag("--request-timeout=14s").values(json!({"commitBound": "15s"}))
}

async fn until_doctor_says(cluster: &Cluster, text: &str) {
    until(&format!("doctor fails with {text:?}"), || async {
        let output = cluster.lastcall(&["doctor"]).await;
        output.code == Some(1) && output.stdout.contains(text)
    })
    .await;
}

async fn until_unprotected(cluster: &Cluster) {
    until("no replica protects", || async {
        cluster.metrics().await.count("lastcall_protecting", &[]) == 0
    })
    .await;
}

#[tokio::test]
async fn after_a_refused_review_nothing_is_safe_while_its_placement_can_be_stored() {
    let cluster = slow(one_replica()).audit_log().start().await;
    let (https, node) = (cluster.https().await, cordoned_node(&cluster).await);
    let refused = || async {
        cluster.metrics().await.count("lastcall_requests_refused_total", &[("cause", "busy")])
    };
    let hold = cluster.hold_placements_on(&node).await;
    let _crowd = eventually("large reviews are refused", || https.crowd_out_large_reviews()).await;
    let before = refused().await;
    assert!(cluster.replicas()[0].is_protecting().await, "no placement has been missed yet");

    let meanwhile = async {
        hold.arrived().await;
        until("the real review is refused", || async { refused().await > before }).await;
        let outcome = clear_briefly(&cluster, &node).await;
        let is_protecting = cluster.replicas()[0].is_protecting().await;
        hold.allow();
        (outcome, is_protecting)
    };
    let (pod, (outcome, is_protecting)) =
        tokio::join!(cluster.pod().large(100_000).place(&node, Route::NodeName), meanwhile);

    let pod = pod.unwrap();
    assert_eq!((outcome.verdict, is_protecting), (Verdict::Unknown, false), "{outcome:?}");
    assert_eq!(cluster.clear(&node).await.pod_names(), [pod.name()]);
    until("the API server logs the fail-open", || async { cluster.failed_open() == [pod.name()] })
        .await;

    cluster.wait_until_protecting().await;
    assert_eq!(https.post("/admit/placement", None, "{").await.status, 400);
    assert_eq!(
        clear_briefly(&cluster, &cordoned_node(&cluster).await).await.verdict,
        Verdict::Unknown
    );
}

#[tokio::test]
async fn after_one_failed_canary_a_binding_in_the_ledger_still_counts() {
    let values = json!({"taintGate": {"autoscalerLooksAgain": false}});
    let cluster = slow(Cluster::builder()).values(values).api_links().start().await;
    let (replica, node) = (&cluster.replicas()[0], cluster.add_node().await);
    let pod = cluster.pod().create().await;
    replica.fail_one_canary().await;
    until("it is no longer warm", || async { !replica.is_protecting().await }).await;

    post_placement(&cluster.https_of(replica).await, &binding_review(&pod, node.name())).await;
    cluster.pin_service_to(&cluster.replicas()[1]);

    let message = refusal_of(&cluster, &node, TAINT).await.unwrap();
    assert!(message.contains(&format!("{} is being placed on", pod.name())), "{message}");
}

#[tokio::test]
async fn a_pod_that_lands_under_a_safe_ends_it_and_stops_the_command() {
    let cluster = Cluster::shared().await;
    let exempt = cluster.add_namespace().await;
    cluster
        .kubectl(&["label", "namespace", &exempt, "lastcall.internal/ignore=true"])
        .await
        .success();
    let (node, started) = (cluster.add_node().await, cluster.temp_dir().join("started"));
    let script = [
        "remove",
        node.name(),
        "--",
        "sh",
        "-c",
        "touch \"$0\"; sleep 80",
        started.to_str().unwrap(),
    ];
    let intrude = async {
        until("the command runs", || async { started.exists() }).await;
        eventually("the pod lands", || async {
            cluster.pod().in_namespace(&exempt).place(&node, Route::NodeName).await.ok()
        })
        .await
    };

    let (output, pod) = tokio::join!(cluster.lastcall(&script), intrude);

    assert!(output.code == Some(1) && output.stderr.contains("was stopped"), "{output:?}");
    let status = cluster.clearances_of(&node).await.remove(0).status.unwrap();
    assert_eq!(status.revoked_by.unwrap().name, pod.name());
    assert!(cluster.event(&node, "ClearanceRevoked").await.message.unwrap().contains(pod.name()));
    assert!(cluster.metrics().await.count("lastcall_clearances_revoked_total", &[]) > 0);
}

#[tokio::test]
async fn a_restart_neither_ends_nor_prolongs_a_clearance() {
    let cluster = &one_replica().start().await;

    Box::pin(editing_a_standing_clearance_does_not_reopen_its_first_node(cluster)).await;
    // No verdict is `Safe` until the Lease of the killed replica has been waited out.
    cleared(cluster, &cordoned_node(cluster).await).await;
    Box::pin(a_clearance_ends_though_no_replica_lives_for_its_ttl_and_never_early(cluster)).await;
}

async fn a_clearance_ends_though_no_replica_lives_for_its_ttl_and_never_early(cluster: &Cluster) {
    const TTL: Duration = Duration::from_secs(20);
    let (replica, node) = (&cluster.replicas()[0], cordoned_node(cluster).await);
    let mut spec = NodeClearanceSpec::new(node.name());
    (spec.ttl_seconds, spec.timeout_seconds) = (20, 10);
    let (asked, starts) = (Instant::now(), replica.starts());
    assert_eq!(cluster.clear_with(spec).await.verdict, Verdict::Safe);

    let replace = async {
        loop {
            replica.kill().await;
            tokio::time::sleep(TTL / 2).await;
        }
    };
    tokio::select! {
        () = replace => {}
        () = until("it ends", || async { !cluster.clearances_of(&node).await[0].stands() }) => {}
    }

    assert!(asked.elapsed() >= TTL && replica.starts() > starts + 1);
}

#[tokio::test]
async fn the_metric_and_doctor_show_unchecked_taints_a_failing_watch_and_a_missing_crd() {
    let cluster = one_replica().values(json!({"leaseDuration": "10s"})).start().await;
    let status_writes = json!({
        "apiGroups": ["lastcall.internal"],
        "apiVersions": ["*"],
        "operations": ["UPDATE"],
        "resources": ["nodeclearances/status"],
    });
    let webhook = cluster.add_webhook(status_writes, |_| async { false }).await;
    until("taints that pass unchecked turn the metric off", || async {
        let nodes = futures::future::join_all((0..3).map(|_| cluster.add_node())).await;
        futures::future::join_all(nodes.iter().map(|node| cluster.try_taint(node, TAINT))).await;
        !cluster.replicas()[0].is_protecting().await
    })
    .await;
    until_doctor_says(&cluster, "got no verdict in time").await;
    let unchecked = [("gate", "taint"), ("decision", "allowed"), ("reason", "Unknown")];
    assert!(cluster.metrics().await.count("lastcall_admissions_total", &unchecked) >= 3);
    drop(webhook);
    let webhooks = ["delete", "validatingwebhookconfigurations", "-l", "!app.kubernetes.io/name"];
    cluster.kubectl(&webhooks).await.success();
    until("verdicts turn it on again", || async {
        cluster.clear(&cordoned_node(&cluster).await).await;
        cluster.replicas()[0].is_protecting().await
    })
    .await;

    cluster.kubectl(&["delete", "crd", "nodeclearances.lastcall.internal"]).await.success();

    until_unprotected(&cluster).await;
    until_doctor_says(&cluster, "no NodeClearance resource").await;
    until_doctor_says(&cluster, "cannot watch clearances").await;
}

#[tokio::test]
async fn a_canary_that_another_release_answers_proves_nothing() {
    let cluster = Cluster::shared().await;
    let canary = async |node: &str| {
        let pod = cluster.pod().named(lastcall_api::CANARY_POD).build();
        let node = lastcall_tests::from_json(json!({"metadata": {"name": node}}));
        refusal(cluster.bind_dry_run(&pod, &node).await).contains(lastcall_api::CANARY_MESSAGE)
    };

    assert!(canary(&lastcall_api::canary_node("lastcall", "lastcall")).await);
    assert!(!canary(&lastcall_api::canary_node("other", "lastcall")).await);
}

#[tokio::test]
async fn in_audit_mode_a_strict_release_that_is_down_stops_no_pod() {
    let cluster = one_replica().values(json!({"strict": true})).cold().start().await;
    cluster.upgrade(json!({"mode": "audit"})).await;
    let node = cluster.add_node().await;

    cluster.kill_all_replicas().await;

    for route in Route::ALL {
        cluster.pod().place(&node, route).await.unwrap();
    }
}

#[tokio::test]
async fn a_busy_node_is_not_gone_by_another_spelling_of_its_id_over_http() {
    let cluster = Cluster::shared().await;
    let (https, id) = (cluster.https().await, cluster.namespace());
    let azure = format!("azure:///subscriptions/{id}/resourceGroups/MC_Shop/virtualMachines/7");
    let oci = format!("ocid1.instance.oc1.phx.{id}");
    for (stored, given) in
        [(azure.clone(), azure.to_lowercase()), (format!("oci://{oci}"), oci.clone())]
    {
        let node = cluster.node().provider_id(&stored).create().await;
        let pod = cluster.bind_new_pod(&node).await;
        cluster.cordon(&node).await;

        let body = json!({"providerID": given}).to_string();
        let answer = https.post("/v1/clearances", Some(cluster.admin_token()), body).await;

        assert!(answer.status == 409 && answer.body.contains(pod.name()), "{answer:?}");
    }
    let misnamed = cluster.clear_with(NodeClearanceSpec::new(oci)).await;
    assert_eq!((misnamed.verdict, misnamed.reason), (Verdict::Unknown, Reason::NodeMisnamed));
}

async fn editing_a_standing_clearance_does_not_reopen_its_first_node(cluster: &Cluster) {
    let (first, second) = (cordoned_node(cluster).await, cordoned_node(cluster).await);
    let name = cleared(cluster, &first).await.name.unwrap();
    // Clusters before 1.25 have no validation rules.
    let rules = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/x-kubernetes-validations";
    let loosen = json!([{"op": "add", "path": rules, "value": []}]).to_string();
    cluster
        .kubectl(&["patch", "crd/nodeclearances.lastcall.internal", "--type=json", "-p", &loosen])
        .await
        .success();
    let (api, edit) = (
        Api::<NodeClearance>::all(cluster.client()),
        Patch::Merge(json!({"spec": {"nodeName": second.name()}})),
    );
    until("it is edited", || async {
        api.patch(&name, &PatchParams::default(), &edit).await.is_ok()
    })
    .await;

    let replica = &cluster.replicas()[0];
    replica.kill().await;
    until("it has restarted", || async { replica.starts() == 2 && replica.is_ready() }).await;

    let review =
        binding_review(&cluster.pod().tolerating_the_cordon().create().await, first.name());
    let answer = post_placement(&cluster.https_of(replica).await, &review).await;
    assert!(answer.body.contains(&format!("(clearance {name})")), "{answer:?}");
}

#[tokio::test]
async fn a_taint_over_pods_that_cannot_be_listed_in_time_is_refused_but_not_for_ever() {
    let values = json!({"leaseDuration": "20s", "taintGate": {"autoscalerLooksAgain": false}});
    let cluster = one_replica().values(values).etcd_link().start().await;
    let node = cluster.add_node().await;
    // Some hundred pods of 200 KB each have the same effect.
    cluster.freeze_pod_cache(Some(Duration::from_secs(60)));
    cluster.bind_new_pod(&node).await;

    let message = refusal_of(&cluster, &node, TAINT).await.unwrap();

    assert!(message.contains("could not be listed in time"), "{message}");
    until("the taint passes", || async { refusal_of(&cluster, &node, TAINT).await.is_none() })
        .await;
}

//! What `audit` says was saved, what that cost, and when it cannot be sure.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::PostParams;
use lastcall_client::NodeClearance;
use lastcall_tests::{
    Cluster, KARPENTER_TAINT, Named, RELEASE, Route, eventually, from_json, refusal, until,
};
use serde_json::{Value, json};

use super::assert_exit;
use super::record::wait_for_entry;
use super::why::start;
use crate::deletion_gate::not_ready_for;
use crate::let_finish::{LET_FINISH, hold_of, quick, running};

async fn audit(cluster: &Cluster) -> Value {
    cluster.lastcall(&["audit", "-ojson", "-n", cluster.namespace()]).await.json()
}

async fn summary_with(cluster: &Cluster, total: &str, count: u32) -> Value {
    eventually(&format!("{total} is {count}"), || async {
        Some(audit(cluster).await["summary"].take()).filter(|it| it[total] == count)
    })
    .await
}

/// Jobs that have run for an hour on a node whose drain waits for them.
async fn held_jobs(cluster: &Cluster, count: usize) -> (Node, Vec<Pod>) {
    let (node, _spare) = (cluster.add_node().await, cluster.add_node().await);
    let job = async |_| {
        let job =
            quick(cluster.pod().of_job().owned_by("Job", "build")).annotated(LET_FINISH, "true");
        let job = job.bind(&node).await;
        start(cluster, &job, Duration::from_hours(1)).await;
        job
    };
    let jobs = join_all((0..count).map(job)).await;
    cluster.cordon(&node).await;
    for job in &jobs {
        assert!(hold_of(cluster, job).await.is_some());
    }
    wait_for_entry(cluster, &node, "EvictionHeld").await;
    (node, jobs)
}

#[tokio::test]
async fn jobs_that_finish_while_the_replicas_roll_are_counted_once_and_break_glass_is_unknown() {
    let cluster = Cluster::builder().values(json!({"letFinish": {"enabled": true}})).start().await;
    let began = std::time::Instant::now();
    let (_, jobs) = held_jobs(&cluster, 10).await;
    let finish = async |jobs: &[Pod]| {
        drop(join_all(jobs.iter().map(|job| cluster.set_phase(job, "Succeeded"))).await);
    };

    cluster.try_upgrade(json!({"letFinish": {"limit": "2h"}})).await.success();
    finish(&jobs[..5]).await;
    cluster.wait_until_ready().await;
    cluster.wait_until_old_replicas_left().await;
    let are_followed = || async { cluster.metrics().await.count("lastcall_held_jobs", &[]) == 10 };
    until("both new replicas follow the other five, though neither was asked", are_followed).await;
    finish(&jobs[5..]).await;

    let summary = summary_with(&cluster, "podsSaved", 10).await;
    let [saved, held, longest] = ["jobSecondsSaved", "nodeSecondsHeld", "longestWaitSeconds"]
        .map(|it| summary[it].as_u64().unwrap());
    assert!((36_000..36_000 + 10 * began.elapsed().as_secs()).contains(&saved), "{summary}");
    assert!(held == longest && (1..=began.elapsed().as_secs()).contains(&held), "{summary}");
    assert_exit(
        &cluster.lastcall(&["audit"]).await,
        0,
        &["10 pods and ", "10.0 hours of work", "of node time, and the longest wait took"],
    );
    let counted = async |name| cluster.metrics().await.count(name, &[]);
    until("the new replicas count theirs once", || async {
        counted("lastcall_pods_saved_total").await >= 5
    })
    .await;
    let each = counted("lastcall_job_seconds_saved_total").await
        / counted("lastcall_pods_saved_total").await;
    assert!(each.abs_diff(saved / 10) <= began.elapsed().as_secs(), "{each} s for each job");

    let cluster = cluster.another_tenant().await;
    let since = format!("--since={}", jiff::Timestamp::now());
    let evicted = async || {
        cluster.lastcall(&["audit", "-ojson", &since]).await.json()["summary"]["podsEvicted"].take()
    };
    assert_eq!(evicted().await, 0);
    cluster.kubectl(&["delete", "validatingwebhookconfiguration", RELEASE]).await.success();
    let node = cluster.add_node().await;
    running(&cluster, quick(cluster.pod()), &node).await;
    cluster.kubectl(&["drain", node.name(), "--force"]).await.success();
    until("it is unknown", || async { evicted().await.is_null() }).await;
    assert_exit(
        &cluster.lastcall(&["audit", &since]).await,
        0,
        &["pods evicted:           unknown", "does not cover"],
    );
}

#[tokio::test]
async fn a_held_job_that_dies_with_its_machine_is_lost() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let (node, jobs) = held_jobs(&cluster, 3).await;
    let gone = json!({"name": "app", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": {"terminated": {"exitCode": 255, "reason": "Unknown"}}});

    cluster.patch_pod_status(&jobs[0], json!({"phase": "Failed", "reason": "Terminated"})).await;
    cluster
        .patch_pod_status(&jobs[1], json!({"phase": "Failed", "containerStatuses": [gone]}))
        .await;
    not_ready_for(&cluster, &node, 120).await;
    until("the last is evicted", || async { hold_of(&cluster, &jobs[2]).await.is_none() }).await;

    let summary = summary_with(&cluster, "podsLost", 3).await;
    assert_eq!(summary["owners"][0]["pods"], json!({"lost": 3, "jobHeld": 3}));
    join_all(jobs.iter().map(|job| cluster.event(job, "PodLost"))).await;
}

#[tokio::test]
async fn an_aborted_drain_and_a_pod_that_would_only_have_been_evicted_save_nothing() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let (node, _) = held_jobs(&cluster, 1).await;
    cluster.uncordon(&node).await;
    wait_for_entry(&cluster, &node, "WaitEnded").await;

    // This is the clearance with which the gate closes a node while it holds Karpenter's taint.
    let node = cluster.add_node().await;
    let next = cluster.pod().create().await;
    let gate = json!({
        "taintKey": KARPENTER_TAINT,
        "nodeResourceVersion": node.metadata.resource_version,
        "windowSeconds": 5,
        "followUp": "DeletionGate",
    });
    let spec = json!({"nodeName": node.name(), "taintGate": gate});
    let clearance: NodeClearance =
        from_json(json!({"metadata": {"name": node.name()}, "spec": spec}));
    Api::all(cluster.client()).create(&PostParams::default(), &clearance).await.unwrap();
    until("every replica has closed the node", || async {
        cluster.clearances_of(&node).await[0].verdict().is_some()
    })
    .await;
    assert!(refusal(cluster.bind(&next, &node).await).contains("being removed"));

    // A pod that is being created cannot be read, and aborts a scale-down.
    let busy = cluster.add_node().await;
    let (pod, on, hold) = (cluster.pod(), busy.clone(), cluster.hold_placements_on(&busy).await);
    let unread = tokio::spawn(async move { pod.place(&on, Route::NodeName).await });
    hold.arrived().await;
    assert!(cluster.try_taint(&busy, lastcall_tests::CLUSTER_AUTOSCALER_TAINT).await.is_err());
    wait_for_entry(&cluster, &busy, "ScaleDownAborted").await;
    wait_for_entry(&cluster, &node, "BindingRejected").await;
    hold.deny();
    drop(unread.await);

    let report = audit(&cluster).await;
    assert_eq!(report["summary"]["jobsHeld"], 1);
    assert!(report["summary"]["podsSaved"].as_u64().is_none_or(|it| it == 0), "{report:#}");
}

#[tokio::test]
async fn lastcall_would_not_have_saved_a_pod_in_an_exempt_namespace() {
    let values = json!({"mode": "audit", "deletionGate": {"enabled": false}});
    let cluster = Cluster::builder().values(values).start().await;
    let (exempt, node) = (cluster.add_exempt_namespace().await, cluster.add_node().await);
    cluster.taint(&node, lastcall_tests::CLUSTER_AUTOSCALER_TAINT).await;
    let tainted = jiff::Timestamp::now();
    until("a pod would count as late", || async {
        jiff::Timestamp::now() > tainted + Duration::from_secs(2)
    })
    .await;
    cluster.pod().in_namespace(&exempt).tolerating_everything().bind(&node).await;
    cluster.pod().tolerating_everything().bind(&node).await;

    cluster.delete_node(&node).await;

    wait_for_entry(&cluster, &node, "PodLost").await;
    let of = async |namespace: &str| {
        cluster.lastcall(&["audit", "-ojson", "-n", namespace]).await.json()
    };
    let (report, control) = (of(&exempt).await, of(cluster.namespace()).await);
    assert_eq!(report["summary"]["owners"][0]["pods"], json!({"lost": 1, "lostPreventably": 1}));
    assert_eq!(control["summary"]["podsWouldBeSaved"], 1);
    assert!(report["summary"]["podsEvicted"].is_null(), "no replica is asked about that namespace");
}

#[tokio::test]
async fn a_workload_that_was_evicted_three_times_is_named() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let of = |name| running(&cluster, quick(cluster.pod().owned_by("StatefulSet", name)), &node);
    let pods = join_all(["cache", "cache", "cache", "db", "db"].map(of)).await;
    cluster.cordon(&node).await;

    join_all(pods.iter().map(|pod| hold_of(&cluster, pod))).await;

    assert_eq!(
        summary_with(&cluster, "podsEvicted", 5).await["evictedOften"].as_array().unwrap().len(),
        1
    );
    let named = format!("three times or more: StatefulSet/cache in {} (3).", cluster.namespace());
    assert_exit(&cluster.lastcall(&["audit", "-n", cluster.namespace()]).await, 0, &[&named]);
}

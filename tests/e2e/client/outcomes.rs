//! `audit` says what happened to each pod, and the metrics count the same.

use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, Connection, Named, Protocol, Replica, Route,
    eventually, from_json, refusal, until,
};
use serde_json::{Value, json};

use super::assert_exit;
use super::record::{pages, wait_for_entry};
use crate::deletion_gate::{held_for_a_job, tolerating_job};
use crate::let_finish::{LET_FINISH, hold_of, quick, running};
use crate::reviews::{binding_review, post_placement, review};

pub async fn audit(cluster: &Cluster) -> Value {
    cluster.lastcall(&["audit", "-n", cluster.namespace(), "-ojson"]).await.json()
}

/// The pod's only entry, once that has this outcome.
pub async fn ended(cluster: &Cluster, pod: &Pod, outcome: &str) -> Value {
    let arguments = ["audit", "-n", cluster.namespace(), "--pod", pod.name(), "-ojson"];
    eventually(&format!("{} is {outcome}", pod.name()), || async {
        let mut entries = cluster.lastcall(&arguments).await.json()["entries"].take();
        let entries = entries.as_array_mut().unwrap();
        // Another test's closed node may have had the pod steered.
        entries.retain(|entry| {
            entry["kind"] != "PodSteered"
                && !entry["kind"].as_str().unwrap().starts_with("ScaleDown")
        });
        entries.pop().filter(|entry| entry["outcome"] == outcome && entries.is_empty())
    })
    .await
}

#[track_caller]
fn assert_counts(audit: &Value, expected: &[(&str, u64)]) {
    for (count, expected) in expected {
        assert_eq!(
            audit["summary"][count].as_u64().unwrap_or(0),
            *expected,
            "{count} in {audit:#}"
        );
    }
}

async fn job_on(cluster: &Cluster, node: &Node, let_finish: &str) -> Pod {
    let job = quick(cluster.pod()).of_job().owned_by("Job", "report");
    running(cluster, job.annotated(LET_FINISH, let_finish), node).await
}

#[tokio::test]
async fn a_held_job_has_finished_only_if_it_did_and_otherwise_audit_says_what_ended_it() {
    let cluster = &Cluster::shared_letting_jobs_finish().await;
    let [node, reopened, doomed] = [(); 3].map(|()| cluster.add_node());
    let (node, reopened, doomed) = tokio::join!(node, reopened, doomed);
    let jobs =
        [&node, &node, &node, &node, &reopened, &doomed].map(|on| job_on(cluster, on, "true"));
    let jobs: [Pod; 6] = join_all(jobs).await.try_into().unwrap();
    join_all([&node, &reopened, &doomed].map(|node| cluster.cordon(node))).await;
    for job in &jobs {
        assert!(hold_of(cluster, job).await.is_some());
    }
    let [finished, deleted, released, overdue, stayed, lost] = &jobs;
    let evict_after = async |pod: &Pod, value: &str| {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {LET_FINISH: value}}}));
        cluster.pods().patch(pod.name(), &PatchParams::default(), &patch).await.unwrap();
        until("it is evicted", || async { hold_of(cluster, pod).await.is_none() }).await;
    };
    until("they are on record", || async { audit(cluster).await["summary"]["jobsHeld"] == 6 })
        .await;

    cluster.set_phase(finished, "Succeeded").await;
    cluster.delete_pod(deleted).await;
    evict_after(released, "false").await;
    evict_after(overdue, "1s").await;
    cluster.uncordon(&reopened).await;
    cluster.delete_node(&doomed).await;

    for (pod, outcome, field, value) in [
        (finished, "Finished", "saved", json!(true)),
        (deleted, "Deleted", "saved", Value::Null),
        (released, "Evicted", "endedBy", json!("Annotation")),
        (overdue, "Evicted", "endedBy", json!("Limit")),
        (stayed, "Stayed", "saved", Value::Null),
        (lost, "Lost", "cause", json!("GaveUp")),
    ] {
        assert_eq!(ended(cluster, pod, outcome).await[field], value, "{outcome}");
    }
    let counts = [("jobsHeld", 6), ("jobsFinished", 1), ("podsEvicted", 2), ("podsDeleted", 1)];
    let others = [("jobsEvictedAtLimit", 1), ("podsLost", 1), ("podsSaved", 1), ("podsUnknown", 0)];
    assert_counts(&audit(cluster).await, &[counts, others].concat());
    let text = cluster.lastcall(&["audit", "-n", cluster.namespace()]).await;
    assert_exit(&text, 0, &["1 at their limit", "1 deleted first", "annotated let-finish=false"]);
    let csv = cluster.lastcall(&["audit", "-n", cluster.namespace(), "-ocsv"]).await.success();
    let rows = |outcome| csv.lines().filter(|row| row.contains(&format!(",{outcome},"))).count();
    assert_eq!(
        [rows("Finished"), rows("Evicted"), rows("Lost"), csv.lines().count()],
        [1, 2, 1, 7]
    );
    cluster.event(overdue, "JobEvictedAtLimit").await;
    cluster.event(finished, "JobFinished").await;
    assert_eq!(cluster.events(deleted, "JobFinished").await, []);
}

#[tokio::test]
async fn under_karpenter_each_job_counts_and_its_deadline_is_named() {
    let cluster = &Cluster::shared_letting_jobs_finish().await;
    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    let jobs = join_all((0..29).map(|_| tolerating_job(cluster, &machine.node))).await;
    let annotated = job_on(cluster, &machine.node, "true").await;
    let web = running(cluster, quick(cluster.pod()).tolerating_everything(), &machine.node).await;
    karpenter.delete_claim(&machine).await;
    held_for_a_job(&karpenter, &machine).await;
    let count = async |what: &str| audit(cluster).await["summary"][what].take();
    until("30 jobs hold the node", || async { count("jobsHeld").await == 30 }).await;
    let evicted = ended(cluster, &web, "Evicted").await;
    assert_eq!((&evicted["endedBy"], &evicted["saved"]), (&json!("Lastcall"), &json!(true)));

    join_all(jobs[1..].iter().map(|job| cluster.set_phase(job, "Succeeded"))).await;
    until("28 have finished", || async { count("jobsFinished").await == 28 }).await;
    let deadline = format!("{:.0}", jiff::Timestamp::now());
    let deadline = json!({"karpenter.sh/nodeclaim-termination-timestamp": deadline});
    let patch = Patch::Merge(json!({"metadata": {"annotations": deadline}}));
    karpenter.claims.patch(machine.claim.name(), &PatchParams::default(), &patch).await.unwrap();
    until("its eviction is held no more", || async {
        hold_of(cluster, &annotated).await.is_none()
    })
    .await;

    for job in [&jobs[0], &annotated] {
        assert_eq!(ended(cluster, job, "Evicted").await["endedBy"], "Deadline");
    }
    assert_counts(&audit(cluster).await, &[("jobsFinished", 28), ("podsSaved", 29)]);
}

#[tokio::test]
async fn what_did_not_happen_is_not_counted() {
    let cluster = &Cluster::shared().await;
    let (drained, closed) =
        (cluster.add_node().await, cluster.node().tainted(TAINT).create().await);
    let labelled = json!({"metadata": {"labels": {"app": "db"}}});
    let kept = running(cluster, cluster.pod().with(labelled), &drained).await;
    let evicted = running(cluster, quick(cluster.pod()), &drained).await;
    join_all((0..25).map(|_| cluster.bind_new_pod(&drained))).await;
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}});
    let budget: PodDisruptionBudget = from_json(json!({"metadata": {"name": "db"}, "spec": spec}));
    let budgets = Api::namespaced(cluster.client(), cluster.namespace());
    budgets.create(&PostParams::default(), &budget).await.unwrap();
    // With no controller to do this, the API server would tell the client to try again.
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": 0, "desiredHealthy": 1, "expectedPods": 1});
    let status = Patch::Merge(json!({"status": status}));
    budgets.patch_status("db", &PatchParams::default(), &status).await.unwrap();
    cluster.cordon(&drained).await;
    crate::placements::wait_until_closed(cluster, &closed).await;

    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": kept.name()}});
    let file = cluster.temp_dir().join("eviction.json");
    std::fs::write(&file, eviction.to_string()).unwrap();
    let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", cluster.namespace(), kept.name());
    let refused = cluster.kubectl(&["create", "--raw", &path, "-f", file.to_str().unwrap()]).await;
    assert!(refused.stderr.contains("disruption budget"), "{refused:?}");
    // An older cluster cannot tell this from the eviction.
    if cluster.minor_version() >= 26 {
        cluster.delete_pod(&kept).await;
    }
    assert_exit(&cluster.lastcall(&["clear", drained.name()]).await, 3, &[]);
    for _ in 0..5 {
        let pinned = cluster.pod().of_job().owned_by("Job", "backup");
        assert!(refusal(pinned.place(&closed, Route::NodeName).await).contains("being removed"));
    }
    let elsewhere = json!({"spec": {"nodeSelector": {"pool": "that-no-closed-node-is-in"}}});
    let unsteered = cluster.pod().tolerating_everything().with(elsewhere).create().await;
    assert_eq!(crate::steering::terms_of(&unsteered), Value::Null);
    wait_for_entry(cluster, &drained, "ScaleDownAborted").await;
    assert_eq!(hold_of(cluster, &evicted).await, None);

    ended(cluster, &evicted, "Evicted").await;
    let audit = eventually("the five denials are on record", || async {
        Some(audit(cluster).await).filter(|audit| audit["totals"]["placementsRejected"] == 5)
    })
    .await;
    assert_counts(&audit, &[("podsEvicted", 1), ("podsSaved", 1), ("podsSteered", 0)]);
    let kinds: Vec<_> = audit["entries"].as_array().unwrap().iter().map(|it| &it["kind"]).collect();
    assert_eq!(kinds.iter().filter(|kind| **kind == "BindingRejected").count(), 1, "{audit:#}");
}

#[tokio::test]
async fn a_cordon_and_a_termination_are_no_verdicts_and_leave_a_node_quiet() {
    let cluster = &Cluster::shared().await;
    let (karpenter, cordoned) = (cluster.karpenter().await, cluster.add_node().await);
    let machine = karpenter.launch().await;
    let parked = cluster.node().with(json!({"spec": {"unschedulable": true}})).create().await;
    cluster.bind_new_pod(&cordoned).await;
    cluster.cordon(&cordoned).await;
    karpenter.delete_claim(&machine).await;
    karpenter.terminate(&machine).await;
    wait_for_entry(cluster, &machine.node, "NodeRemoved").await;

    for (node, kinds) in [(&cordoned, &[][..]), (&parked, &[]), (&machine.node, &["NodeRemoved"])] {
        // A time that the record does not cover makes it read the clearances too.
        let audit =
            cluster.lastcall(&["audit", "--since=7d", "--node", node.name(), "-ojson"]).await;
        let entries = audit.json()["entries"].take();
        let found: Vec<_> = entries.as_array().unwrap().iter().map(|it| &it["kind"]).collect();
        assert_eq!(found, kinds);
        let about = format!("--field-selector=involvedObject.name={}", node.name());
        assert_eq!(cluster.kubectl(&["get", "events", "-A", "-oname", &about]).await.success(), "");
    }
}

/// Each replica is asked directly, so that both see every pod.
async fn ask_both_to_evict(cluster: &Cluster, jobs: &[Pod]) {
    for replica in &cluster.replicas() {
        let mut connection =
            Connection::open(&cluster.https_of(replica).await, Protocol::Http1).await;
        for job in jobs {
            let eviction = json!({"metadata": {"name": job.name()}});
            let review = review("pods/eviction", "CREATE", cluster.namespace(), &eviction);
            let answer =
                connection.post("/admit/eviction", None, review.to_string()).await.unwrap();
            assert!(answer.1.contains("eviction held"), "{answer:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn retries_and_replicas_add_nothing_and_a_loss_outlasts_the_rest_of_the_record() {
    const JOBS: usize = 300;
    let let_finish = json!({"enabled": true});
    let values =
        json!({"letFinish": let_finish, "history": {"maxCount": 5}, "leaseDuration": "8s"});
    let cluster = &Cluster::builder().values(values).start().await;
    let (doomed, node) = (cluster.add_node().await, cluster.add_node().await);
    let _spare = cluster.add_node().await;
    let lost = cluster.bind_new_pod(&doomed).await;
    cluster.delete_node(&doomed).await;
    ended(cluster, &lost, "Lost").await;
    let jobs = stream::iter(0..JOBS).map(|_| job_on(cluster, &node, "true"));
    let jobs: Vec<_> = jobs.buffer_unordered(8).collect().await;
    cluster.cordon(&node).await;
    let on_record = async |pod: &Pod, kind: &str| {
        let entries = pages(cluster).await.into_iter().flat_map(|page| page.spec.entries);
        let of_kind = entries.filter(|entry| format!("{:?}", entry.kind) == kind);
        of_kind.filter(|entry| entry.pods.iter().any(|it| it.name == pod.name())).count()
    };

    for _ in 0..5 {
        ask_both_to_evict(cluster, &jobs).await;
    }

    let denied = cluster.pod().create().await;
    for replica in &cluster.replicas() {
        let review = binding_review(&denied, node.name());
        post_placement(&cluster.https_of(replica).await, &review).await;
    }
    until("both have written it all", || async {
        on_record(&denied, "BindingRejected").await == 2
    })
    .await;
    let written = pages(cluster).await.into_iter().map(|page| page.spec.number).max().unwrap();
    // Three pages hold them, and a replica that stalls on a busy machine begins another.
    assert!(written <= 4, "page {written} for {JOBS} jobs");

    for job in &jobs[..130] {
        cluster.set_phase(job, "Succeeded").await;
    }
    until("pages have been pruned", || async {
        let numbers: Vec<_> = pages(cluster).await.iter().map(|page| page.spec.number).collect();
        numbers.len() <= 5 && numbers.iter().any(|number| *number >= 3)
    })
    .await;
    assert_eq!(on_record(&lost, "PodLost").await, 2);
    let counted = async |name| cluster.metrics().await.count(name, &[]);
    until("each is counted", || async { counted("lastcall_pods_saved_total").await >= 131 }).await;
    for replica in &cluster.replicas() {
        let written =
            || async { replica.metrics().await.count("lastcall_events_written_total", &[]) };
        until("it has no more events to write", || async {
            let before = written().await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            written().await == before
        })
        .await;
    }
    let names =
        ["lastcall_jobs_finished_total", "lastcall_pods_saved_total", "lastcall_pods_lost_total"];
    assert_eq!(join_all(names.map(&counted)).await, [130, 131, 1]);
}

#[tokio::test]
async fn a_loss_while_every_replica_is_paused_is_never_a_complete_zero() {
    let cluster = &Cluster::start().await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    until("the record is whole", || async { audit(cluster).await["summary"]["podsLost"] == 0 })
        .await;

    cluster.replicas().iter().for_each(Replica::pause);
    cluster.delete_node(&node).await;
    cluster.delete_pod(&pod).await;

    let is_unknown = || async { audit(cluster).await["summary"]["podsLost"].is_null() };
    until("their Leases have run out", is_unknown).await;
    cluster.replicas().iter().for_each(Replica::resume);
    cluster.wait_until_protecting().await;
    wait_for_entry(cluster, &node, "NodeRemoved").await;
    let audit = audit(cluster).await;
    assert!(audit["summary"]["podsLost"].is_null(), "{audit:#}");
    assert_eq!(audit["coverage"]["complete"], false);
}

#[tokio::test]
async fn a_loss_while_no_replica_can_watch_nodes_is_never_a_complete_zero() {
    let cluster = &Cluster::builder().api_links().start().await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    until("the record is whole", || async { audit(cluster).await["summary"]["podsLost"] == 0 })
        .await;

    cluster.replicas().iter().for_each(|replica| replica.stall_watch("nodes"));
    cluster.delete_node(&node).await;
    cluster.delete_pod(&pod).await;

    let is_unknown = || async { audit(cluster).await["summary"]["podsLost"].is_null() };
    until("the record shows a gap while it lasts", is_unknown).await;
    cluster.replicas().iter().for_each(Replica::reconnect);
    wait_for_entry(cluster, &node, "NodeRemoved").await;
    assert!(is_unknown().await);
}

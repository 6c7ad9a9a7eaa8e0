//! The eviction gate, and for how long a draining node stays closed.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::EvictParams;
use kube::{Api, Client, ResourceExt};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, KARPENTER_TAINT as KARPENTER, Named, PodBuilder,
    Route, eventually, refusal, until,
};
use serde_json::json;

use crate::client::doctor::findings;
use crate::deletion_gate::{not_ready_for, spot};

pub const LET_FINISH: &str = "lastcall.internal/let-finish";

/// With no grace period, so that an eviction removes it even where no kubelet runs.
pub fn quick(pod: PodBuilder) -> PodBuilder {
    pod.with(json!({"spec": {"terminationGracePeriodSeconds": 0}}))
}

/// Neither evicted nor deleted.
pub async fn is_there(cluster: &Cluster, pod: &Pod) -> bool {
    cluster.current_pod(pod).await.is_some_and(|pod| pod.metadata.deletion_timestamp.is_none())
}

pub async fn running(cluster: &Cluster, pod: PodBuilder, node: &Node) -> Pod {
    let pod = Box::pin(pod.bind(node)).await;
    cluster.set_phase(&pod, "Running").await;
    pod
}

/// The message of a 429, which is how an eviction is held.
pub async fn hold_of(cluster: &Cluster, pod: &Pod) -> Option<String> {
    hold_for(cluster.client(), pod).await
}

pub async fn hold_for(drainer: Client, pod: &Pod) -> Option<String> {
    let pods = Api::<Pod>::namespaced(drainer, &pod.namespace().unwrap());
    match pods.evict(pod.name(), &EvictParams::default()).await {
        Ok(_) => None,
        Err(kube::Error::Api(status)) if status.code == 429 => Some(status.message),
        Err(error) => panic!("cannot evict: {error}"),
    }
}

/// One in which [`Cluster::shared_letting_jobs_finish`] waits for every job.
pub async fn add_selected_namespace(cluster: &Cluster) -> String {
    let selected = cluster.add_namespace().await;
    cluster.kubectl(&["label", "namespace", &selected, "jobs=finish"]).await.success();
    selected
}

#[tokio::test]
async fn kubectl_drain_waits_for_a_job_and_then_finishes_and_only_with_let_finish() {
    let plain = Cluster::shared().await;
    let node = plain.add_node().await;
    let job = running(&plain, plain.pod().annotated(LET_FINISH, "true"), &node).await;
    plain.cordon(&node).await;
    assert_eq!(hold_of(&plain, &job).await, None);

    let cluster = Cluster::shared_letting_jobs_finish().await;
    let node = cluster.add_node().await;
    let job = cluster.pod().of_job().owned_by("Job", "report").annotated(LET_FINISH, "2h");
    let job = running(&cluster, job, &node).await;
    let kubelet = async {
        let event = cluster.event(&job, "EvictionHeld").await;
        assert_eq!(cluster.current_pod(&job).await.unwrap().metadata.deletion_timestamp, None);
        cluster.set_phase(&job, "Succeeded").await;
        event
    };

    let drain = ["drain", node.name()];
    let (drained, event) = tokio::join!(cluster.kubectl(&drain), kubelet);

    let until = &event.annotations()["lastcall.internal/until"];
    let waits = format!("{} of Job report to finish, until {until}", job.name());
    assert!(
        drained.stderr.contains(&waits) && event.message.as_ref().unwrap().contains(&waits),
        "{drained:?}"
    );
    let left = until.parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
    assert!((110..=120).contains(&left.as_mins()), "{left:?}");
    assert!(drained.success().contains("drained"));
}

/// The tables of `outlook` have every kind of pod. This shows that the gate reads what they rest on.
#[tokio::test]
async fn only_a_job_at_work_in_a_selected_namespace_on_a_node_that_goes_by_choice_is_held() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let selected = add_selected_namespace(&cluster).await;
    let in_selected = || cluster.pod().in_namespace(&selected);
    let marked = |value| cluster.pod().annotated(LET_FINISH, value);
    let node = cluster.add_node().await;
    let pods =
        [in_selected().of_job(), cluster.pod().of_job(), marked("soon"), in_selected().of_job()];
    let pods = join_all(pods.map(|pod| running(&cluster, pod, &node))).await;
    let [job, unselected, odd, done] = &pods[..] else { unreachable!() };
    let status = |name, state: &str| json!({"name": name, "state": {state: {}}});
    let only_a_proxy = [status("app", "terminated"), status("istio-proxy", "running")];
    cluster.patch_pod_status(done, json!({"containerStatuses": only_a_proxy})).await;
    // With only new pods, the taint gate would refuse.
    cluster.backdate(job, Duration::from_hours(2)).await;
    cluster.taint(&node, KARPENTER).await;

    for (pod, held) in [(job, true), (unselected, false), (odd, true), (done, false)] {
        let named = hold_of(&cluster, pod).await.map(|why| why.contains(pod.name()));
        assert_eq!(named, held.then_some(true), "{pod:#?}");
    }
    let warning = cluster.event(odd, "AnnotationNotUnderstood").await.message.unwrap();
    assert!(warning.contains(odd.name()) && warning.contains("default limit"), "{warning}");

    for state in ["open", "not ready"] {
        let node = cluster.add_node().await;
        let job = running(&cluster, marked("true"), &node).await;
        if state == "not ready" {
            not_ready_for(&cluster, &node, 61).await;
            cluster.cordon(&node).await;
        }
        assert_eq!(hold_of(&cluster, &job).await, None, "{state}");
    }
}

#[tokio::test]
async fn a_held_job_keeps_its_log_shipper_and_its_mount_pod() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    for key in [Some(TAINT), None] {
        let node = cluster.add_node().await;
        let job = running(&cluster, cluster.pod().annotated(LET_FINISH, "true"), &node).await;
        let shipper = running(&cluster, cluster.pod().of_daemon_set(), &node).await;
        let mount = cluster.pod().place(&node, Route::NodeName).await.unwrap();
        let web = running(&cluster, cluster.pod(), &node).await;
        match key {
            Some(key) => cluster.taint(&node, key).await,
            None => cluster.cordon(&node).await,
        }

        // Cluster Autoscaler sends them all at once, so the job's may come last.
        for pod in [&shipper, &mount] {
            assert!(hold_of(&cluster, pod).await.unwrap().contains("which may need"));
        }
        assert_eq!(hold_of(&cluster, &web).await, None);

        cluster.set_phase(&job, "Succeeded").await;
        for pod in [&shipper, &mount] {
            until("it may go", || async { hold_of(&cluster, pod).await.is_none() }).await;
        }
    }
}

#[tokio::test]
async fn nothing_is_held_on_an_interruption_that_no_taint_announces() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let job = || cluster.pod().annotated(LET_FINISH, "true");

    let handler =
        cluster.program("registry.example/aws-node-termination-handler:v1.25.1", &[]).await;
    let node = cluster.add_node().await;
    let pod = running(&cluster, job(), &node).await;
    cluster.cordon(&node).await;
    assert!(hold_of(&cluster, &pod).await.is_some());
    assert_eq!(hold_for(handler, &pod).await, None);

    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch_with(spot()).await;
    let pod = running(&cluster, quick(job()), &machine.node).await;
    karpenter.delete_claim(&machine).await;
    karpenter.terminate(&machine).await;
    assert!(!is_there(&cluster, &pod).await);
}

#[tokio::test]
async fn audit_mode_counts_the_job_that_it_would_have_saved() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let saved = [("gate", "eviction"), ("decision", "would_deny")];
    let before = cluster.metrics().await.count("lastcall_admissions_total", &saved);
    let node = cluster.node().labelled("audited", "true").create().await;
    let job = running(&cluster, cluster.pod().annotated(LET_FINISH, "true"), &node).await;
    cluster.cordon(&node).await;

    assert_eq!(hold_of(&cluster, &job).await, None);

    assert!(cluster.event(&job, "EvictionHeld").await.message.unwrap().contains("would have held"));
    assert!(cluster.metrics().await.count("lastcall_admissions_total", &saved) > before);
}

#[tokio::test]
async fn a_node_outlasts_the_maximum_taint_age_only_while_it_is_being_deleted_or_waits_for_a_job() {
    // The gate's clearance lasts a commit bound, which is longer.
    let values = json!({"maxTaintAge": "4s", "commitBound": "12s", "letFinish": {"enabled": true}});
    let cluster = Cluster::builder().values(values).start().await;
    let deleting =
        cluster.node().with(json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}}));
    let (deleting, waiting, forgotten) =
        (deleting.create().await, cluster.add_node().await, cluster.add_node().await);
    let job = running(&cluster, cluster.pod().annotated(LET_FINISH, "true"), &waiting).await;
    cluster.delete_node(&deleting).await;
    for node in [&deleting, &waiting, &forgotten] {
        cluster.taint(node, TAINT).await;
    }

    assert!(hold_of(&cluster, &job).await.is_some());

    cluster.event(&forgotten, "StuckTaint").await;

    assert!(cluster.clearances_of(&forgotten).await.iter().all(|clearance| !clearance.stands()));
    until("both replicas have reopened it", || async {
        cluster.metrics().await.count("lastcall_stuck_taints", &[]) == 2
    })
    .await;
    cluster.bind_new_pod(&forgotten).await;
    for node in [&deleting, &waiting] {
        assert!(
            refusal(cluster.pod().place(node, Route::Binding).await).contains("is being removed")
        );
        assert_eq!(cluster.events(node, "StuckTaint").await, []);
    }
    let stuck = eventually("doctor names the forgotten node", || async {
        let report = cluster.lastcall(&["doctor", "-ojson"]).await.json();
        Some(findings(&report, "stuck-taints", "warning"))
            .filter(|all| all.contains(forgotten.name()))
    })
    .await;
    assert!(!stuck.contains(deleting.name()) && !stuck.contains(waiting.name()), "{stuck}");
    cluster.set_phase(&job, "Succeeded").await;
    cluster.event(&waiting, "StuckTaint").await;

    crate::steering::wait_for_label(&cluster, &forgotten, false).await;
    Box::pin(crate::cordons::a_cordon_parks_and_closes_anew(&cluster)).await;
}

//! `kubectl lastcall scan`, on a cluster without lastcall.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::Deployment;
use kube::Api;
use kube::api::PostParams;
use lastcall_tests::races::{Autoscaler, Race};
use lastcall_tests::{Cluster, Route, from_json, run};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Background, assert_exit};

async fn add_old_autoscaler(cluster: &Cluster) {
    let container = json!({"name": "main", "image": "registry.example/cluster-autoscaler:v1.25.3"});
    let labels = json!({"app": "autoscaler"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let deployment: Deployment =
        from_json(json!({"metadata": {"name": "autoscaler"}, "spec": spec}));
    let api = Api::namespaced(cluster.client(), cluster.namespace());
    api.create(&PostParams::default(), &deployment).await.unwrap();
}

#[tokio::test]
async fn it_finds_the_autoscaler_the_workloads_at_risk_and_the_values_that_fit() {
    let cluster = Cluster::shared_unguarded().await;
    let node = cluster.add_node().await;
    add_old_autoscaler(&cluster).await;
    let _webhook = cluster.add_placement_webhook(|_| async { true }).await;
    let of = |name| {
        cluster
            .pod()
            .owned_by("ReplicaSet", name)
            .with(json!({"spec": {"schedulerName": "default-scheduler"}}))
    };
    for _ in 0..2 {
        of("blanket").tolerating_everything().create().await;
    }
    of("pinned").place(&node, Route::NodeName).await.unwrap();
    cluster.pod().owned_by("ReplicaSet", "gang").bind(&node).await;
    of("batch").of_job().create().await;
    of("marked").of_job().annotated("karpenter.sh/do-not-disrupt", "true").create().await;
    of("plain").create().await;
    cluster.pod().of_daemon_set().bind(&node).await;

    let report = cluster.lastcall(&["scan", "-n", cluster.namespace(), "-ojson"]).await.json();

    let row = |owner: &str, pods: u32, risk: &str| json!({"namespace": cluster.namespace(), "owner": format!("ReplicaSet/{owner}"), "pods": pods, "risks": [risk]});
    let rows = [
        row("blanket", 2, "ToleratesTaint"),
        row("batch", 1, "UnprotectedJob"),
        row("gang", 1, "OtherScheduler"),
        row("pinned", 1, "NamesItsNode"),
    ];
    assert_eq!(report["atRisk"], json!(rows));
    assert!(!report["webhooks"].as_array().unwrap().is_empty(), "{report}");
    let said = [
        "v1.25.3",
        "does not look again",
        "--set taintGate.autoscalerLooksAgain=false",
        "--set letFinish.jobs=true",
    ];
    assert_exit(&cluster.lastcall(&["scan", "-n", cluster.namespace()]).await, 0, &said);

    let reader =
        cluster.user(json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])).await;
    let partial = cluster.lastcall(&["scan", "--as", &reader.name]).await;
    assert_exit(&partial, 0, &["ReplicaSet/", "unknown: see the note", "forbidden"]);
    let watching =
        run(cluster.lastcall_command().args(["scan", "--watch=1m", "--as", &reader.name])).await;
    assert_exit(&watching, 1, &["--watch needs to list and watch"]);
}

#[tokio::test]
async fn doctor_warns_of_an_autoscaler_that_does_not_look_again() {
    let cluster = Cluster::shared_audit().await;
    add_old_autoscaler(&cluster).await;

    let report = cluster.lastcall(&["doctor", "-ojson"]).await.json();

    let warning = super::doctor::findings(&report, "autoscalers", "warning");
    assert_eq!(
        warning.contains("autoscalerLooksAgain=false"),
        cluster.minor_version() >= 26,
        "{report}"
    );
}

#[tokio::test]
async fn watching_the_demos_stories_it_counts_the_same_lost_pods() {
    let cluster = Cluster::builder().unguarded().start().await;
    let scan = Background::lastcall(&cluster, &["scan", "--watch=1h", "-ojson"]);
    scan.says("watching:").await;

    let mut lost = BTreeSet::new();
    for race in Race::ALL {
        lost.extend(race.play_unguarded(&cluster).await.lost);
    }
    lost.extend(Autoscaler::ClusterAutoscaler.run_under_short_pods(&cluster).await.lost);
    for pod in &lost {
        scan.says(&format!("{pod} died with")).await;
    }
    scan.signal(Signal::SIGINT);

    let watched = scan.finish().await.json()["watched"].take();
    let pods = watched["pods"].as_array().unwrap().iter();
    let seen: BTreeSet<_> = pods
        .map(|one| one["pod"].as_str().unwrap().split_once('/').unwrap().1.to_owned())
        .collect();
    assert!(lost.len() >= 4);
    assert_eq!((seen, &watched["podsLost"]), (lost.clone(), &json!(lost.len())));
    assert_eq!(watched["savedBy"], json!({"Installing": lost.len()}));
}

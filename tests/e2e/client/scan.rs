//! `kubectl lastcall scan`, on a cluster without lastcall.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use lastcall_api::MemberInfo;
use lastcall_tests::races::{Autoscaler, Race};
use lastcall_tests::{Cluster, Named, RELEASE, Route, chart, eventually, from_json, run, unique};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::why::start;
use super::{Background, assert_exit};

pub async fn deploy(cluster: &Cluster, image: &str, arguments: &[&str]) {
    let container =
        json!({"name": "main", "image": format!("registry.example/{image}"), "args": arguments});
    let labels = json!({"app": "autoscaler"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let deployment: Deployment =
        from_json(json!({"metadata": {"name": unique("autoscaler")}, "spec": spec}));
    let api = Api::namespaced(cluster.client(), cluster.namespace());
    api.create(&PostParams::default(), &deployment).await.unwrap();
}

/// One with spot machines and this `terminationGracePeriod`. Gives its name.
pub async fn add_node_pool(cluster: &Cluster, grace: &str) -> String {
    let (name, spot) = (
        unique("pool"),
        json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]}),
    );
    let spec =
        json!({"template": {"spec": {"terminationGracePeriod": grace, "requirements": [spot]}}});
    let pool = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec});
    let pools = cluster.define("karpenter.sh", "v1", "NodePool").await;
    pools.create(&PostParams::default(), &from_json(pool)).await.unwrap();
    name
}

#[tokio::test]
async fn it_finds_the_autoscaler_the_workloads_at_risk_and_the_values_that_fit() {
    let cluster = Cluster::shared_unguarded().await;
    let node = cluster.add_node().await;
    deploy(&cluster, "cluster-autoscaler:v1.25.3", &[]).await;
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
    of("plain").create().await;
    cluster.pod().of_daemon_set().bind(&node).await;

    let report = cluster.lastcall(&["scan", "-n", cluster.namespace(), "-ojson"]).await.json();

    let row = |owner: &str, pods: u32, risk: &str| json!({"namespace": cluster.namespace(), "owner": format!("ReplicaSet/{owner}"), "pods": pods, "risks": [risk], "workHours": 0.0});
    let rows = [
        row("blanket", 2, "ToleratesTaint"),
        row("batch", 1, "UnprotectedJob"),
        row("gang", 1, "OtherScheduler"),
        row("pinned", 1, "NamesItsNode"),
    ];
    assert_eq!(report["atRisk"], json!(rows));
    assert!(!report["webhooks"].as_array().unwrap().is_empty(), "{report}");
    let said = ["v1.25.3", "does not look again", "--set letFinish.jobs=true"];
    assert_exit(&cluster.lastcall(&["scan", "-n", cluster.namespace()]).await, 0, &said);

    let reader =
        cluster.user(json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])).await;
    let partial = cluster.lastcall(&["scan", "--as", &reader.name]).await;
    assert_exit(&partial, 0, &["ReplicaSet/", "unknown: see the note", "forbidden"]);
    let watching =
        run(cluster.lastcall_command().args(["scan", "--watch=1m", "--as", &reader.name])).await;
    assert_exit(&watching, 1, &["--watch needs to list and watch"]);
}

/// These need a cluster where no other test's removers are.
#[tokio::test]
async fn it_makes_the_case_for_lastcall_and_gives_values_that_install() {
    let cluster = Cluster::builder().unguarded().start().await;

    it_counts_the_pods_that_the_races_lose(&cluster).await;
    Box::pin(it_counts_the_work_that_a_drain_would_kill(&cluster)).await;
    its_values_install(&cluster).await;
}

async fn it_counts_the_pods_that_the_races_lose(cluster: &Cluster) {
    let scan = Background::lastcall(cluster, &["scan", "--watch=1h", "-ojson"]);
    scan.says("watching:").await;

    let mut lost = BTreeMap::new();
    for race in Race::ALL {
        // Only the taint gate stops that one, and these stories' nodes are ungated.
        let remedies: &[_] = if race == Race::Early { &["None"] } else { &["Installing"] };
        lost.extend(race.play_unguarded(cluster).await.lost.into_iter().map(|pod| (pod, remedies)));
    }
    let short = Autoscaler::ClusterAutoscaler.run_under_short_pods(cluster).await.lost;
    lost.extend(short.into_iter().map(|pod| (pod, &["Installing", "NoSecondLook"][..])));
    // A short pod may finish between the autoscaler's last list and its node's deletion.
    let unfinished = ListParams::default().fields("status.phase!=Succeeded");
    let unfinished = Api::<Pod>::all(cluster.client()).list(&unfinished).await.unwrap();
    let surely_lost: Vec<_> =
        unfinished.iter().map(Named::name).filter(|pod| lost.contains_key(*pod)).collect();
    for pod in &surely_lost {
        scan.says(&format!("{pod} died with")).await;
    }
    scan.signal(Signal::SIGINT);

    let watched = scan.finish().await.json()["watched"].take();
    assert!(surely_lost.len() >= 4);
    assert_eq!(watched["podsLost"], watched["pods"].as_array().unwrap().len());
    for said in watched["pods"].as_array().unwrap() {
        let remedies = lost[said["pod"].as_str().unwrap().split_once('/').unwrap().1];
        assert!(remedies.iter().any(|remedy| said["savedBy"] == *remedy), "{said}");
    }
}

async fn it_counts_the_work_that_a_drain_would_kill(cluster: &Cluster) {
    let (cluster, owner) = (
        &cluster.another_tenant().await,
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": "1", "controller": true}),
    );
    let (node, job) = (cluster.add_node().await, cluster.pod().job().await);
    let jobs = Api::<Job>::namespaced(cluster.client(), cluster.namespace());
    let adoption = Patch::Merge(json!({"metadata": {"ownerReferences": [owner]}}));
    jobs.patch(job.name(), &PatchParams::default(), &adoption).await.unwrap();
    let of_job = || cluster.pod().of_job().owned_by("Job", job.name());
    let marked =
        cluster.pod().named("marked").of_job().annotated("karpenter.sh/do-not-disrupt", "true");
    for (pod, minutes) in [(of_job(), 120), (of_job(), 180), (marked, 30), (cluster.pod(), 540)] {
        start(cluster, &pod.bind(&node).await, Duration::from_mins(minutes)).await;
    }
    let at_risk = async || {
        let report = cluster.lastcall(&["scan", "-n", cluster.namespace(), "-ojson"]).await.json();
        let hours = |row: &Value| {
            format!("{} {:.1}", row["owner"].as_str().unwrap(), row["workHours"].as_f64().unwrap())
        };
        let rows =
            report["atRisk"].as_array().unwrap().iter().filter(|row| row["workHours"] != 0.0);
        rows.map(hours).collect::<Vec<_>>()
    };

    assert_eq!(at_risk().await, ["CronJob/nightly 5.0", "Pod/marked 0.5"]);
    deploy(cluster, "karpenter/controller:1.14.1", &[]).await;
    assert_eq!(at_risk().await, ["CronJob/nightly 5.0"], "only Karpenter honours that mark");
}

async fn its_values_install(cluster: &Cluster) {
    deploy(cluster, "cluster-autoscaler:v1.34.0", &["--expendable-pods-priority-cutoff=0"]).await;
    cluster.node().labelled("kops.k8s.io/instancegroup", "a").create().await;
    let pool = add_node_pool(cluster, "20m").await;
    let said = [
        "kOps (nodes labelled kops.k8s.io/instancegroup) cordons",
        "after 15m and fails the upgrade",
        "raise --max-pod-eviction-time",
        &format!("NodePool {pool} stops waiting for a job after 20m"),
        &format!("NodePool {pool} asks for spot"),
    ];
    assert_exit(&cluster.lastcall(&["scan"]).await, 0, &said);
    assert_exit(&cluster.lastcall(&["doctor", "-ovalues"]).await, 2, &["only scan writes values"]);

    let (values, file) = (
        cluster.lastcall(&["scan", "-ovalues"]).await.success(),
        cluster.temp_dir().join("values.yaml"),
    );

    std::fs::write(&file, &values).unwrap();
    let (chart, file) = (chart(), file.to_str().unwrap());
    let install = [
        "install",
        RELEASE,
        chart.to_str().unwrap(),
        "-f",
        file,
        "--set=replicaCount=1",
        "--create-namespace",
    ];
    let ports = [
        ("service.port", cluster.free_address()),
        ("ports.https", cluster.free_address()),
        ("ports.metrics", cluster.free_address()),
    ];
    let ports = ports.map(|(key, address)| format!("--set={key}={}", address.port()));
    cluster.helm(&[&install[..], &ports.each_ref().map(String::as_str)].concat()).await.success();
    let config = eventually("the replica publishes its config", || async {
        let leases = cluster.release_api::<Lease>().list(&ListParams::default()).await.unwrap();
        Some(leases.iter().find_map(MemberInfo::of)?.config)
    })
    .await;
    let set = (
        config.audit,
        config.workload.priority_cutoff,
        config.gates.let_finish_jobs,
        config.gates.cordon_limit(),
    );
    assert_eq!(set, (true, 0, true, Duration::from_mins(12)), "{values}");
    let again = cluster.lastcall(&["scan", "-ojson"]).await.json();
    assert_eq!(again["values"], json!([]), "{again:#}");
}

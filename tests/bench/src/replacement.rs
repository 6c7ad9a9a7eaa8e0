//! Replacing a pool of 30 nodes: `kubectl lastcall remove --drain` beside a `kubectl drain` loop.

use std::collections::HashSet;
use std::time::Instant;

use futures::TryStreamExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ListParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lastcall_tests::{Cluster, Named, Output, eventually, from_json};
use serde_json::json;

use crate::report::{Report, Target};
use crate::samples::{figure, float};

const NODES: usize = 30;
const WEB_PODS: u32 = 41;
const JOB_SECONDS: u64 = 5;

/// The cloud: the Node goes, and another registers at once. A slower one would favour `--parallel`.
const TERMINATE: &str = r#"
    kubectl delete node "$LASTCALL_NODE" --wait=false &&
    sed "s/NEW_NODE/new-$LASTCALL_NODE/g" node.json | kubectl create --validate=false -f -"#;
const LOOP: &str = r#"
    for node in $(kubectl get nodes -l "$POOL" -o name); do
      kubectl drain "$node" --ignore-daemonsets --timeout=5m
      LASTCALL_NODE=${node#node/} sh -c "$TERMINATE"
    done"#;
const REMOVE: &str =
    r#"kubectl lastcall remove -l "$POOL" --drain --parallel 5 -- sh -c "$TERMINATE""#;

struct Figures {
    seconds: f64,
    evictions_per_pod: f64,
    jobs_killed: f64,
}

pub async fn measure(report: &mut Report) {
    let values = json!({"letFinish": {"enabled": true, "jobs": true}});
    let cluster = Cluster::builder().values(values).controller_manager().kubelets().start().await;
    let by_loop = Box::pin(replace(&cluster.another_tenant().await, LOOP)).await;
    let by_remove = Box::pin(replace(&cluster.another_tenant().await, REMOVE)).await;

    report.begin_column(NODES);
    report.note("replacing the pool, kubectl drain loop (s)", figure(by_loop.seconds));
    report.note("replacing the pool, remove --parallel 5 (s)", figure(by_remove.seconds));
    report.judge("times as fast", by_loop.seconds / by_remove.seconds, Target::AtLeast(3.0));
    report.note("evictions a web pod, loop", figure(by_loop.evictions_per_pod));
    report.judge("evictions a web pod, remove", by_remove.evictions_per_pod, Target::AtMost(1.1));
    report.note("Jobs killed, loop", figure(by_loop.jobs_killed));
    report.judge("Jobs killed, remove", by_remove.jobs_killed, Target::AtMost(0.0));
}

/// The pool has 41 web pods under a budget, a Deployment that tolerates everything, and a Job
/// on its first node, which `letFinish.jobs` covers.
/// One new node is there from the start, as in a rolling update's surge.
async fn replace(cluster: &Cluster, script: &str) -> Figures {
    let tenant = cluster.namespace();
    let mut nodes = Vec::new();
    for number in 0..NODES {
        let node = cluster.node().named(&format!("{tenant}-{number:02}"));
        nodes.push(node.labelled("old", tenant).create().await);
    }
    let web = cluster.pod().deployment(WEB_PODS).await;
    cluster.wait_until_running(&web, WEB_PODS as usize).await;
    cluster.wait_until_running(&cluster.pod().tolerating_everything().deployment(1).await, 1).await;
    let budget: PodDisruptionBudget = from_json(json!({"metadata": {"name": "web"}, "spec": {
        "maxUnavailable": "10%", "selector": {"matchLabels": {"app": web.name()}},
    }}));
    let budgets = Api::namespaced(cluster.client(), tenant);
    budgets.create(&PostParams::default(), &budget).await.expect("create a budget");

    let (mut surge, directory) = (cluster.add_node().await, cluster.temp_dir());
    let name = surge.name_any();
    surge.metadata = from_json(json!({"name": name, "labels": surge.labels()}));
    let template = serde_json::to_string(&surge).expect("JSON").replace(&name, "NEW_NODE");
    std::fs::write(directory.join("node.json"), template).expect("write the new nodes' template");
    let job = cluster.pod().running_for(JOB_SECONDS);
    let first = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": nodes[0].name()}}});
    let job = job.with(first).job().await;
    cluster.wait_until_running(&job, 1).await;

    let mut seen = HashSet::new();
    let web_pods = watcher::Config::default().labels(&format!("app={}", web.name()));
    let observe = watcher(cluster.pods(), web_pods).touched_objects().try_for_each(|pod| {
        seen.insert(pod.uid());
        async { Ok(()) }
    });
    let mut command = cluster.command("sh");
    command.args(["-ec", script]).current_dir(directory);
    command.env("POOL", format!("old={tenant}")).env("TERMINATE", TERMINATE);
    let began = Instant::now();
    let work = async {
        Output::from(command.output().await.expect("run the script")).success();
        cluster.wait_until_running(&web, WEB_PODS as usize).await;
    };
    tokio::select! {
        () = work => {}
        ended = observe => panic!("the watch on the web pods ended: {ended:?}"),
    }
    let seconds = began.elapsed().as_secs_f64();

    let old = ListParams::default().labels(&format!("old={tenant}"));
    let left = cluster.nodes().list(&old).await.expect("list nodes").items;
    assert!(left.is_empty(), "{} nodes were not replaced", left.len());
    let jobs = Api::<Job>::namespaced(cluster.client(), tenant);
    let killed = eventually("the Job has ended", || async {
        let status = jobs.get(job.name()).await.expect("read the Job").status?;
        status.failed.or(status.succeeded.map(|_| 0))
    })
    .await;
    let pods = f64::from(WEB_PODS);
    Figures {
        seconds,
        evictions_per_pod: float(seen.len()) / pods - 1.0,
        jobs_killed: killed.into(),
    }
}

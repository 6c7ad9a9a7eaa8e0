//! `remove --drain`.

use std::collections::HashMap;

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use lastcall_tests::{Cluster, Named, Route, run, until};
use nix::sys::signal::Signal;
use serde_json::json;

use super::assert_exit;
use super::pool::{Pool, names};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

fn is_serving(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    phase == Some("Running") && pod.metadata.deletion_timestamp.is_none()
}

async fn assert_undisturbed(pool: &Pool, pod: &Pod) {
    assert!(pool.cluster.current_pod(pod).await.is_some_and(|pod| is_serving(&pod)));
}

#[tokio::test]
async fn a_pool_of_30_is_drained_within_its_budget_and_few_pods_move_twice() {
    let pool = Pool::of(30).await;
    let cluster = &pool.cluster;
    let web = cluster.pod().deployment(41).await;
    let pods = cluster.wait_until_running(&web, 41).await;
    pool.budget(&web, json!({"minAvailable": 37}), 41).await;
    // These are soon fuller than any candidate, so only the marks keep pods coming to them.
    let spares = [cluster.add_node().await, cluster.add_node().await];
    let mut serving: HashMap<_, _> = pods.iter().map(|pod| (pod.name_any(), true)).collect();
    let mut fewest = 41;
    let changes = watcher(cluster.pods(), watcher::Config::default()).touched_objects();
    let observe = changes.try_for_each(|pod| {
        serving.insert(pod.name_any(), is_serving(&pod));
        fewest = fewest.min(serving.values().filter(|serves| **serves).count());
        async { Ok(()) }
    });

    let run = pool.start(&["--drain", "--parallel=5", "-ojson"]);
    // On a loaded machine the whole pool takes longer than one wait may.
    let drain = async {
        for count in 1..=30 {
            pool.until_terminated(count).await;
        }
        run.finish().await
    };
    let output = tokio::select! {
        output = drain => output,
        ended = observe => panic!("{ended:?}"),
    };

    assert_exit(&output, 0, &["removed (30 of 30)"]);
    assert_eq!(pool.terminated(), names(&pool.nodes));
    let report = output.json();
    let evicted =
        report["nodes"].as_array().unwrap().iter().filter_map(|n| n["evicted"].as_array());
    let reported: usize = evicted.map(Vec::len).sum();
    // Each eviction makes a new pod. The run's own count lacks any whose answer was lost.
    let evictions = serving.len() - 41;
    assert!((30..=evictions).contains(&reported), "{reported} of {evictions} were reported");
    assert!((41..=45).contains(&evictions), "{evictions} evictions");
    assert!((37..41).contains(&fewest), "only {fewest} pods were serving");
    for pod in cluster.wait_until_running(&web, 41).await {
        assert!(names(&spares).contains(&pod.spec.unwrap().node_name.unwrap()));
    }
}

/// The Node object stays, so without steering the scheduler would choose it for ever.
#[tokio::test]
async fn a_deployment_that_tolerates_everything_moves_off_the_emptiest_node() {
    let pool = Pool::of(1).await;
    let cluster = &pool.cluster;
    let tolerant = cluster.pod().tolerating_everything().deployment(1).await;
    cluster.wait_until_running(&tolerant, 1).await;
    let fuller = cluster.add_node().await;
    let requests = json!({"requests": {"cpu": "6", "memory": "24Gi"}});
    let large = json!({"containers": [{"name": "app", "image": "app", "resources": requests}]});
    cluster.pod().with(json!({"spec": large})).bind(&fuller).await;

    let output = pool.remove(&["--drain"]).await;

    assert_exit(&output, 0, &["Removed 1 of 1 node; evicted 1 pod."]);
    let moved = cluster.wait_until_running(&tolerant, 1).await.remove(0);
    assert_eq!(cluster.node_of(&moved).await.unwrap(), fuller.name());
}

#[tokio::test]
async fn marked_jobs_are_waited_for_while_the_other_nodes_go_on() {
    let pool = Pool::of(4).await;
    let [first, second, plain, empty] = &pool.nodes[..] else { unreachable!() };
    let pod = || pool.cluster.pod();
    let jobs = [
        pool.job_on(first, pod().annotated(SAFE_TO_EVICT, "false")).await,
        pool.job_on(second, pod().annotated("karpenter.sh/do-not-disrupt", "true")).await,
    ];
    pool.job_on(plain, pod()).await;

    let run = pool.start(&["--drain", "--wait=5m"]);
    run.says("removed (2 of 4)").await;

    assert_eq!(pool.terminated(), names([plain, empty]));
    for job in &jobs {
        run.says(&format!("waiting for 1 job: {}/{}", pool.cluster.namespace(), job.name())).await;
        run.says("s, until ").await;
        assert_undisturbed(&pool, job).await;
        pool.cluster.set_phase(job, "Succeeded").await;
    }
    assert_exit(&run.finish().await, 0, &["Removed 4 of 4 nodes; evicted 1 pod."]);
}

#[tokio::test]
async fn a_job_that_outlasts_the_wait_or_the_run_keeps_its_node() {
    let pool = Pool::of(2).await;
    let [busy, empty] = &pool.nodes[..] else { unreachable!() };
    let job = pool.job_on(busy, pool.cluster.pod().annotated(SAFE_TO_EVICT, "false")).await;

    let run = pool.start(&["--parallel=1", "--wait=5m"]);
    run.says("removed (1 of 2)").await;
    run.signal(Signal::SIGINT);
    assert_exit(&run.finish().await, 1, &["interrupted"]);
    let output = pool.remove(&["--drain", "--wait=1s"]).await;

    assert_exit(&output, 3, &["--wait ran out", job.name()]);
    assert_eq!(pool.terminated(), names([empty]));
    assert_undisturbed(&pool, &job).await;
    pool.assert_as_found(busy).await;
}

#[tokio::test]
async fn a_service_that_is_marked_not_to_be_evicted_is_not_called_a_job() {
    let pool = Pool::of(1).await;
    let database = pool.cluster.pod().annotated(SAFE_TO_EVICT, "false").stateful_set().await;
    pool.cluster.wait_until_running(&database, 1).await;

    let dry_run = run(&mut pool.bare_command(&["--drain", "--dry-run"])).await;
    let output = pool.remove(&["--drain", "--wait=1s"]).await;

    for said in [dry_run, output].map(|it| it.stdout + &it.stderr) {
        assert!(said.contains("1 pod marked not to be evicted") && !said.contains("job"), "{said}");
    }
}

#[tokio::test]
async fn nothing_is_evicted_without_the_flags_and_rights_that_it_takes() {
    let pool = Pool::of(1).await;
    let (cluster, node) = (&pool.cluster, &pool.nodes[0]);
    let scratch = json!({"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}});
    let managed = pool.job_on(node, cluster.pod().with(scratch)).await;
    let bare = cluster.bind_new_pod(node).await;
    let remover = cluster.user_with_role("lastcall-remover").await;
    let all = ["--drain", "--force", "--delete-emptydir-data", "--ignore-daemonsets"];
    let unmanaged = format!("{} (--force", bare.name());
    let local = format!("{} (--delete-emptydir-data", managed.name());
    let dry_run = async |flags: &[&str]| run(pool.bare_command(flags).arg("--dry-run")).await;

    assert_exit(&pool.remove(&[]).await, 3, &["2 pods"]);
    assert_exit(&pool.remove(&all[..1]).await, 3, &[&unmanaged, &local]);
    assert_exit(&pool.remove(&all[..2]).await, 3, &[&local]);
    assert_exit(&dry_run(&all[..1]).await, 3, &[&unmanaged, &local]);
    assert_exit(&dry_run(&all).await, 0, &["would evict 2 pods", bare.name(), managed.name()]);
    let refused = run(pool.command(&all).env("KUBECONFIG", remover.kubeconfig)).await;
    assert_exit(&refused, 1, &["lastcall-drainer", "forbidden"]);

    assert_undisturbed(&pool, &managed).await;
    assert_undisturbed(&pool, &bare).await;
    pool.assert_as_found(node).await;
    assert_exit(&pool.remove(&all).await, 0, &["evicted 2 pods"]);
}

/// As Longhorn does for a node's instance manager.
#[tokio::test]
async fn a_budget_that_is_lifted_once_the_other_pods_have_gone_does_not_keep_the_node() {
    let pool = Pool::of(1).await;
    let (cluster, node) = (&pool.cluster, &pool.nodes[0]);
    let manager = cluster.pod().deployment(1).await;
    let user = pool.job_on(node, cluster.pod()).await;
    let budget = pool.budget(&manager, json!({"minAvailable": 1}), 1).await;

    let run = pool.start(&["--drain"]);
    until("the other pod has gone", || async { cluster.current_pod(&user).await.is_none() }).await;
    run.says(&budget).await;
    // It is set to wait for all of --drain-timeout, and so for an operator who takes 75 s.
    let until_then = |minutes: u64| {
        (jiff::Timestamp::now() + std::time::Duration::from_mins(minutes))
            .strftime("until %H:%M")
            .to_string()
    };
    let said = run.read("stderr");
    assert!(
        (8..=10).any(|minutes| said
            .lines()
            .any(|it| it.contains(&budget) && it.contains(&until_then(minutes)))),
        "{said}"
    );
    cluster.kubectl(&["delete", "pdb", &budget, "-n", cluster.namespace()]).await.success();

    assert_exit(&run.finish().await, 0, &["Removed 1 of 1 node; evicted 2 pods."]);
}

#[tokio::test]
async fn a_budget_that_allows_no_eviction_is_named_and_costs_only_one_node_its_pods() {
    let pool = Pool::of(2).await;
    let cluster = &pool.cluster;
    let ports = json!([{"containerPort": 80, "hostPort": 80}]);
    let apart = json!({"spec": {"containers": [{"name": "app", "image": "app", "ports": ports}]}});
    let database = cluster.pod().with(apart).deployment(2).await;
    let bystander = pool.job_on(&pool.nodes[1], cluster.pod()).await;
    let budget = pool.budget(&database, json!({"maxUnavailable": 0}), 2).await;

    let dry_run = run(&mut pool.bare_command(&["--drain", "--dry-run"])).await;
    let output = pool.remove(&["--drain", "--drain-timeout=5s"]).await;

    for output in [dry_run, output] {
        assert_exit(&output, 3, &[]);
        let named = output.stdout.matches(&format!("{budget} allows no eviction")).count();
        assert_eq!((named, output.stdout.contains("never")), (2, false), "{output:?}");
    }
    assert_undisturbed(&pool, &bystander).await;
    for node in &pool.nodes {
        pool.assert_as_found(node).await;
    }
}

#[tokio::test]
async fn a_budget_that_stays_used_up_is_named_when_the_drain_times_out() {
    let pool = Pool::of(1).await;
    let web = pool.cluster.pod().deployment(2).await;
    let budget = pool.budget(&web, json!({"minAvailable": 1}), 2).await;

    // The first pod's replacement has nowhere to go.
    let output = pool.remove(&["--drain", "--drain-timeout=5s"]).await;

    assert_exit(&output, 3, &["--drain-timeout ran out", &budget, "evicted 1 pod."]);
    pool.assert_as_found(&pool.nodes[0]).await;
}

#[tokio::test]
async fn a_job_that_the_gate_would_hold_is_waited_for_before_anything_is_evicted() {
    let pool = Pool::on(Cluster::shared_letting_jobs_finish().await, 1).await;
    let (cluster, node) = (&pool.cluster, &pool.nodes[0]);
    let label = ["label", "namespace", cluster.namespace(), "jobs=finish"];
    cluster.kubectl(&label).await.success();
    let job = cluster.pod().of_job().owned_by("Job", "report").bind(node).await;
    let database = cluster.pod().owned_by("StatefulSet", "database").bind(node).await;
    for pod in [&job, &database] {
        cluster.set_phase(pod, "Running").await;
    }
    let id = |pod: &Pod| json!([format!("{}/{}", cluster.namespace(), pod.name())]);

    let plan = run(&mut pool.bare_command(&["--drain", "--dry-run", "-ojson"])).await.json();
    assert_eq!(plan["nodes"][0]["waitsFor"], id(&job));
    assert_eq!(plan["nodes"][0]["evicted"], id(&database));

    let hasty = pool.remove(&["--drain", "--wait=2s"]).await;
    assert_exit(&hasty, 3, &["--wait ran out", job.name()]);
    pool.assert_as_found(node).await;

    // No kubelet runs here, so only a pod with no grace period goes.
    let run = pool.start(&["--drain", "--drain-timeout=30s", "--grace-period=0"]);
    run.says("waiting for 1 job").await;
    assert_undisturbed(&pool, &database).await;
    cluster.set_phase(&job, "Succeeded").await;
    assert_exit(&run.finish().await, 0, &["Removed 1 of 1 node; evicted 1 pod."]);
}

#[tokio::test]
async fn a_drain_lets_in_what_a_cordon_does_and_ends_when_someone_uncordons() {
    let pool = Pool::of(1).await;
    let (cluster, node) = (&pool.cluster, &pool.nodes[0]);
    let job = pool.job_on(node, cluster.pod().annotated(SAFE_TO_EVICT, "false")).await;
    let web = pool.job_on(node, cluster.pod()).await;
    let given_up = pool.start(&["--drain"]);
    given_up.says("waiting for 1 job").await;
    cluster.uncordon(node).await;
    assert_exit(&given_up.finish().await, 3, &["someone has uncordoned it"]);
    assert_undisturbed(&pool, &web).await;
    pool.assert_as_found(node).await;

    let run = pool.start(&["--drain"]);
    run.says("waiting for 1 job").await;
    let clean_up = cluster.pod().place(node, Route::NodeName).await.unwrap();
    cluster.set_phase(&job, "Succeeded").await;
    run.says(&format!("waiting, as no controller would replace {}", cluster.namespace())).await;
    cluster.set_phase(&clean_up, "Succeeded").await;

    assert_exit(&run.finish().await, 0, &["Removed 1 of 1 node; evicted 1 pod."]);
}

//! A hold is hundreds of retries, and must outlast whatever goes wrong during any one of them.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{EvictParams, Patch, PatchParams};
use lastcall_tests::{Cluster, Named, Pass, Replica, Route, eventually, until};
use serde_json::json;
use tokio::time::sleep;

use crate::deletion_gate::{NOBODY, held_for_a_job, tolerating_job};
use crate::let_finish::{LET_FINISH, hold_of, is_there, quick, running};
use crate::steering::wait_for_label;

async fn try_to_evict(cluster: &Cluster, pod: &Pod) -> Result<(), String> {
    let evicted = cluster.pods().evict(pod.name(), &EvictParams::default()).await;
    evicted.map(drop).map_err(|error| error.to_string())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_fault_ends_a_hold_and_a_retry_needs_no_api_call() {
    let let_finish = json!({"enabled": true, "jobs": true});
    let values = json!({"letFinish": let_finish, "leaseDuration": "8s", "maxTaintAge": "4s"});
    let cluster = Cluster::builder().values(values).api_links().audit_log().start().await;
    let (karpenter, node) = (cluster.karpenter().await, cluster.add_node().await);
    let (machine, _spare) = (karpenter.launch().await, cluster.add_node().await);
    let left_behind = tolerating_job(&cluster, &machine.node).await;
    let jobs = join_all((0..5).map(|_| running(&cluster, cluster.pod().of_job(), &node))).await;
    karpenter.disrupt(&machine).await.unwrap();
    cluster.cordon(&node).await;
    held_for_a_job(&karpenter, &machine).await;
    let replicas = cluster.replicas();
    let told_by = async |replica: &Replica| {
        cluster.pin_service_to(replica);
        eventually("it holds the job", || async {
            try_to_evict(&cluster, &jobs[0]).await.err().filter(|why| why.contains("waits for"))
        })
        .await
    };
    told_by(&replicas[0]).await;
    wait_for_label(&cluster, &node, true).await;
    let first = told_by(&replicas[1]).await;
    assert_eq!(told_by(&replicas[0]).await, first, "the replicas agree on the time");
    cluster.restore_service();

    until("both replicas follow the jobs", || async {
        let metrics = join_all(replicas.iter().map(Replica::metrics)).await;
        metrics.iter().all(|one| one.count("lastcall_held_jobs", &[]) >= 5)
    })
    .await;
    let reads = || {
        let calls = cluster.api_calls();
        let of_these =
            |name: &str| name == node.name() || jobs.iter().any(|job| job.name() == name);
        calls.iter().filter(|call| call.verb == "get" && of_these(&call.name)).count()
    };
    let before = reads();
    for job in jobs.iter().cycle().take(200) {
        try_to_evict(&cluster, job).await.unwrap_err();
    }
    assert_eq!(reads(), before);

    let drainers = async {
        loop {
            for answer in join_all(jobs.iter().map(|job| try_to_evict(&cluster, job))).await {
                answer.expect_err("a job was evicted");
            }
            let pass = karpenter.pass(&machine).await;
            assert!(matches!(pass, Pass::Held(_)), "{pass:?}");
            sleep(Duration::from_millis(100)).await;
        }
    };
    let faults = async {
        cluster.pause_etcd();
        sleep(Duration::from_secs(4)).await;
        cluster.resume_etcd();
        // No call of theirs is answered, which is the worst that throttling can do.
        replicas.iter().for_each(Replica::cut_off);
        sleep(Duration::from_secs(5)).await;
        replicas.iter().for_each(Replica::reconnect);
        replicas[0].pause();
        sleep(Duration::from_secs(12)).await;
        replicas[0].resume();
        replicas[1].kill().await;
        cluster.wait_until_ready().await;
    };
    tokio::select! {
        never = drainers => never,
        () = faults => {}
    }

    assert_eq!(told_by(&replicas[1]).await, first, "so does one that has just started");
    cluster.restore_service();
    let mut events = cluster.events(&jobs[0], "EvictionHeld").await;
    events.retain(|event| first.contains(event.message.as_ref().unwrap()));
    assert_eq!(events.len(), 1, "only one of them tells of it: {events:#?}");
    wait_for_label(&cluster, &node, true).await;
    assert!(is_there(&cluster, &left_behind).await);
    for pod in [&jobs[0], &left_behind] {
        cluster.set_phase(pod, "Succeeded").await;
    }
    until("its hold ends", || async { try_to_evict(&cluster, &jobs[0]).await.is_ok() }).await;
    assert_eq!(karpenter.terminate(&machine).await, NOBODY);
}

#[tokio::test]
async fn a_replica_that_is_cut_off_lets_no_job_go() {
    let values = json!({"letFinish": {"enabled": true, "jobs": true}});
    let cluster = &Cluster::builder().values(values).api_links().start().await;

    Box::pin(a_replica_that_cannot_read_lets_no_job_go_on_what_it_remembers(cluster)).await;
    cluster.replicas()[0].reconnect();
    cluster.restore_service();
    cluster.wait_until_protecting().await;
    Box::pin(a_replica_that_missed_the_taint_of_a_deleting_node_evicts_no_job(cluster)).await;
}

async fn a_replica_that_cannot_read_lets_no_job_go_on_what_it_remembers(cluster: &Cluster) {
    let (node, _spare) = (cluster.add_node().await, cluster.add_node().await);
    let late = running(cluster, cluster.pod(), &node).await;
    let held = running(cluster, cluster.pod().annotated(LET_FINISH, "true"), &node).await;
    let replica = &cluster.replicas()[0];
    cluster.pin_service_to(replica);
    cluster.cordon(&node).await;
    until("it watches the node's pods", || async {
        assert!(hold_of(cluster, &held).await.is_some());
        replica.metrics().await.count("lastcall_held_jobs", &[]) >= 1
    })
    .await;

    replica.cut_off();
    let asks = Patch::Merge(json!({"metadata": {"annotations": {LET_FINISH: "true"}}}));
    cluster.pods().patch(late.name(), &PatchParams::default(), &asks).await.unwrap();

    let why = try_to_evict(cluster, &late).await.expect_err("the job was evicted");
    assert!(why.contains("eviction held: lastcall could not check pod"), "{why}");
}

async fn a_replica_that_missed_the_taint_of_a_deleting_node_evicts_no_job(cluster: &Cluster) {
    let (karpenter, replica) = (cluster.karpenter().await, &cluster.replicas()[0]);
    let machine = karpenter.launch().await;
    let job = running(cluster, cluster.pod().of_job(), &machine.node).await;
    let daemon = running(cluster, cluster.pod().of_daemon_set(), &machine.node).await;
    cluster.pin_service_to(replica);
    cluster.delete_node(&machine.node).await;
    let counted = [("gate", "eviction"), ("reason", "NotWaitedFor")];
    // A daemon's eviction is answered only once the node's pods are listed.
    until("it remembers the job on a node that is only being deleted", || async {
        try_to_evict(cluster, &daemon).await.unwrap();
        replica.metrics().await.count("lastcall_admissions_total", &counted) > 0
    })
    .await;

    replica.stall_watch("nodes");
    karpenter.taint(&machine).await.unwrap();

    let why = try_to_evict(cluster, &job).await.expect_err("the job was evicted");
    assert!(why.contains("to finish"), "{why}");
    replica.cut_off();
    let why = try_to_evict(cluster, &job).await.expect_err("the job was evicted");
    assert!(why.contains("eviction held: lastcall could not check pod"), "{why}");
}

#[tokio::test]
async fn a_replica_that_has_never_seen_a_node_and_cannot_read_keeps_its_machine() {
    let cluster = &Cluster::builder().api_links().start().await;
    let (karpenter, replica) = (cluster.karpenter().await, &cluster.replicas()[0]);
    cluster.pin_service_to(&cluster.replicas()[1]);
    replica.cut_off();
    let machine = karpenter.launch().await;
    tolerating_job(cluster, &machine.node).await;
    karpenter.delete_claim(&machine).await;
    held_for_a_job(&karpenter, &machine).await;

    cluster.pin_service_to(replica);

    let held = [("gate", "deletion"), ("decision", "held")];
    until("it has been asked", || async {
        let pass = karpenter.pass(&machine).await;
        assert!(matches!(pass, Pass::Held(_)), "{pass:?}");
        replica.metrics().await.count("lastcall_admissions_total", &held) > 0
    })
    .await;
}

#[tokio::test]
async fn every_hold_ends_at_its_limit_also_while_lastcall_is_down() {
    let values = json!({"letFinish": {"enabled": true, "limit": "12s", "cordonLimit": "4s"}});
    let cluster = Cluster::builder().values(values).start().await;
    let (karpenter, node) = (cluster.karpenter().await, cluster.add_node().await);
    let machine = karpenter.launch().await;
    let left_behind = tolerating_job(&cluster, &machine.node).await;
    let job = || quick(cluster.pod()).annotated(LET_FINISH, "true");
    let first = running(&cluster, job(), &node).await;
    karpenter.disrupt(&machine).await.unwrap();
    held_for_a_job(&karpenter, &machine).await;
    cluster.cordon(&node).await;
    assert!(hold_of(&cluster, &first).await.is_some());

    let newest_is_evicted = async || {
        let newest = job().place(&node, Route::NodeName).await.unwrap();
        cluster.set_phase(&newest, "Running").await;
        let is_held = hold_of(&cluster, &newest).await.is_some();
        sleep(Duration::from_millis(200)).await;
        !is_held
    };
    until("a runner's newest job is evicted", || Box::pin(newest_is_evicted())).await;
    assert_eq!(karpenter.terminate(&machine).await, NOBODY);
    assert!(!is_there(&cluster, &left_behind).await, "it was evicted at its limit");

    let other = running(&cluster, quick(cluster.pod()), &cluster.add_node().await).await;
    cluster.kill_all_replicas().await;
    let message = try_to_evict(&cluster, &other).await.unwrap_err();
    assert!(message.contains("eviction.lastcall.internal"), "{message}");
    cluster
        .try_upgrade(json!({"letFinish": {"failOpen": true}, "replicaCount": 0}))
        .await
        .success();
    until("evictions pass", || async { try_to_evict(&cluster, &other).await.is_ok() }).await;

    let machine = karpenter.launch().await;
    let web = running(&cluster, quick(cluster.pod()), &machine.node).await;
    cluster.cordon(&machine.node).await;
    karpenter.disrupt(&machine).await.unwrap();
    let pass = karpenter.pass(&machine).await;
    assert!(matches!(&pass, Pass::Held(why) if why.contains("bounded-deletion")), "{pass:?}");
    assert!(!is_there(&cluster, &web).await, "the drain goes on");
    assert_eq!(karpenter.terminate(&machine).await, NOBODY);
}

//! No drain takes a service down.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, ResourceExt};
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, until};
use serde_json::json;

use super::{BEING_REPLACED, Service, add_nodes, apart, controller, drain, message};
use crate::client::assert_exit;
use crate::client::pool::Pool;
use crate::let_finish::{LET_FINISH, hold_of, is_there, running};

#[tokio::test]
async fn a_single_replica_stays_up_through_a_drain_and_only_with_replace_first() {
    let plain = Cluster::shared_with_controllers().await;
    let (web, node) = Service::cordoned(&plain, plain.pod(), json!({})).await;
    drain(&plain, &node).await;
    web.settles_at(1).await;
    assert_eq!(web.fewest(), 0);

    let cluster = Cluster::shared_replacing_first().await;
    let node = cluster.add_node().await;
    let services = join_all([(); 3].map(|()| Service::of(&cluster, cluster.pod(), 1))).await;
    services[1].add_budget(json!({"minAvailable": 1})).await;
    services[2].add_budget(json!({"minAvailable": "100%"})).await;
    cluster.add_node().await;
    let (web, old) = (&services[0], &services[0].first[0]);
    let why = || async {
        cluster.lastcall(&["why", &format!("pod/{}", old.name()), "-n", cluster.namespace()]).await
    };
    let starting = async {
        join_all(services.iter().map(|it| it.starting(1))).await;
        let stored = cluster.current_pod(old).await.unwrap();
        assert_eq!(
            (controller(&stored), &*stored.owner_references()[0].kind),
            ("Deployment", "ReplicaSet")
        );
        assert!(stored.labels().contains_key(BEING_REPLACED));
        assert_exit(&why().await, 0, &["keeps serving until its replacement is available"]);
        assert!(cluster.lastcall(&["doctor"]).await.stdout.contains("being replaced: "));
        join_all(services.iter().map(Service::assert_moves_unnoticed)).await;
    };

    let (said, ()) = tokio::join!(drain(&cluster, &node), starting);

    assert!(
        said.contains(&format!("keeps serving while Deployment {}", web.deployment.name())),
        "{said}"
    );
    assert!(cluster.pods_on(&node).await.is_empty());
    for reason in ["ReplacementStarted", "PodReplaced"] {
        assert_eq!(
            message(&cluster, old, reason).await,
            message(&cluster, &web.deployment, reason).await
        );
    }
    until("the audit counts them", || async {
        let summary = &cluster
            .lastcall(&["audit", "-ojson", "-n", cluster.namespace()])
            .await
            .json()["summary"];
        [&summary["podsReplacedFirst"], &summary["podsEvicted"], &summary["jobsHeld"]] == [3, 3, 0]
    })
    .await;
    assert_exit(&why().await, 0, &["It served until its replacement was available"]);
}

#[tokio::test]
async fn two_replicas_stay_up_on_one_node_that_reopens_and_on_two_that_were_parked() {
    let cluster = Cluster::shared_replacing_first().await;
    let (web, node) = Service::cordoned(&cluster, cluster.pod(), json!({"replicas": 2})).await;
    web.hand_over().await;
    cluster.uncordon(&node).await;
    crate::steering::wait_for_label(&cluster, &node, false).await;
    for pod in &web.first {
        assert!(hold_of(&cluster, pod).await.is_some(), "a drain that goes on is still held");
    }
    web.assert_moves_unnoticed().await;

    let cluster = cluster.another_tenant().await;
    let nodes = add_nodes::<2>(&cluster).await;
    // Either pod would be enough, so each eviction could count on the other.
    let strategy = json!({"rollingUpdate": {"maxUnavailable": 1}});
    let web =
        Service::with(&cluster, apart(cluster.pod()), json!({"replicas": 2, "strategy": strategy}))
            .await;
    add_nodes::<2>(&cluster).await;
    let long_ago = Timestamp::now() - Duration::from_hours(5);
    let stamp = json!({"since": long_ago, "renewed": long_ago, "signs": ["cordon"]}).to_string();
    for node in &nodes {
        let parked = json!({"metadata": {"annotations": {"lastcall.internal/closing": stamp}}, "spec": {"unschedulable": true}});
        cluster.patch_node(node, parked).await.unwrap();
    }
    let holds = join_all(web.first.iter().map(|pod| hold_of(&cluster, pod))).await;
    assert!(holds.iter().all(Option::is_some), "{holds:?}");
    web.starting(2).await;
    web.settles_at(2).await;
    assert!(web.fewest() >= 1);
}

#[tokio::test]
async fn each_of_three_cordoned_nodes_is_drained_as_soon_as_its_own_replacement_is_available() {
    let cluster = Cluster::shared_replacing_first().await;
    let nodes = add_nodes::<3>(&cluster).await;
    let web = Service::of(&cluster, apart(cluster.pod()), 3).await;
    add_nodes::<3>(&cluster).await;
    join_all(nodes.iter().map(|node| cluster.cordon(node))).await;

    for (index, pod) in web.first.iter().enumerate() {
        assert!(hold_of(&cluster, pod).await.is_some());
        web.let_start(&web.starting(1).await[0]).await;
        web.until_gone(pod).await;
        for later in &web.first[index + 1..] {
            assert_eq!(&cluster.current_pod(later).await.unwrap(), later);
        }
    }

    web.assert_moves_unnoticed().await;
}

#[tokio::test]
async fn a_replacement_may_need_a_new_node_and_may_be_drained_in_its_turn() {
    let cluster = Cluster::shared_replacing_first().await;
    let node = cluster.add_node().await;
    let web = Service::of(&cluster, cluster.pod(), 1).await;
    cluster.node().pod_capacity(0).create().await;
    cluster.cordon(&node).await;
    let second = web.hand_over().await.remove(0);
    web.let_start(&second).await;
    cluster.event(&web.first[0], "ReplacementStarted").await;
    assert!(is_there(&cluster, &web.first[0]).await);

    let next = cluster.add_node().await;
    web.assert_moves_unnoticed().await;
    let last = cluster.add_node().await;
    cluster.cordon(&next).await;
    assert!(hold_of(&cluster, &second).await.is_some());
    let third = web.starting(1).await.remove(0);
    cluster.wait_until_bound(&third).await;
    cluster.add_node().await;
    cluster.cordon(&last).await;
    assert_eq!(hold_of(&cluster, &third).await, None, "it serves nobody yet");

    web.until_gone(&third).await;
    web.assert_moves_unnoticed().await;
}

#[tokio::test]
async fn cluster_autoscaler_leaves_the_daemons_and_may_give_up() {
    let cluster = Cluster::shared_replacing_first().await;
    let node = cluster.add_node().await;
    let web = Service::of(&cluster, cluster.pod(), 1).await;
    let agent = cluster.pod().annotated("cluster-autoscaler.kubernetes.io/daemonset-pod", "true");
    let agent = running(&cluster, agent, &node).await;
    cluster.add_node().await;
    cluster.taint(&node, CLUSTER_AUTOSCALER_TAINT).await;

    let (daemon, _) = tokio::join!(hold_of(&cluster, &agent), web.hand_over());

    assert!(daemon.unwrap().contains("which may need"));
    let stored = cluster.current_pod(&web.first[0]).await.unwrap();
    assert_eq!(stored.annotations()["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");
    cluster.untaint(&node, CLUSTER_AUTOSCALER_TAINT).await;
    web.assert_moves_unnoticed().await;
    assert!(is_there(&cluster, &agent).await);
}

#[tokio::test]
async fn the_deletion_gate_and_remove_replace_first_too() {
    let cluster = Cluster::shared_replacing_first().await;
    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    let (plain, tolerating) = tokio::join!(
        Service::of(&cluster, cluster.pod(), 1),
        Service::of(&cluster, cluster.pod().tolerating_everything(), 1),
    );
    cluster.add_node().await;
    karpenter.delete_claim(&machine).await;
    let starting = async {
        for web in [&plain, &tolerating] {
            web.starting(1).await;
            let stored = cluster.current_pod(&web.first[0]).await.unwrap();
            assert!(stored.annotations()["karpenter.sh/do-not-disrupt"].ends_with('s'));
            web.assert_moves_unnoticed().await;
        }
    };
    assert_eq!(tokio::join!(karpenter.terminate(&machine), starting).0, [""; 0]);

    let pool = Pool::on(cluster.another_tenant().await, 1).await;
    let web = Service::of(&pool.cluster, pool.cluster.pod(), 1).await;
    web.add_budget(json!({"minAvailable": 1})).await;
    pool.cluster.add_node().await;
    let dry_run = lastcall_tests::run(&mut pool.bare_command(&["--drain", "--dry-run"])).await;
    assert_exit(&dry_run, 0, &["would evict 1 pod"]);
    let run = pool.start(&["--drain"]);
    run.says("starts its replacement").await;
    web.starting(1).await;
    web.assert_moves_unnoticed().await;
    assert_exit(&run.finish().await, 0, &["Removed 1 of 1 node; evicted 1 pod."]);
}

#[tokio::test]
async fn min_ready_seconds_a_readiness_gate_and_let_finish_are_waited_for() {
    let cluster = Cluster::shared_replacing_first().await;
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({"minReadySeconds": 6})).await;
    let new = web.hand_over().await.remove(0);
    let began = Timestamp::now();
    web.let_start(&new).await;
    web.until_gone(&web.first[0]).await;
    assert!(Timestamp::now() >= began + Duration::from_secs(5));

    let cluster = cluster.another_tenant().await;
    let gated = cluster
        .pod()
        .with(json!({"spec": {"readinessGates": [{"conditionType": "tests/balancer"}]}}));
    let (node, app) = (cluster.add_node().await, gated.build());
    let open_gate = async |pod: &k8s_openapi::api::core::v1::Pod| {
        let open = kube::api::Patch::Strategic(
            json!({"status": {"conditions": [{"type": "tests/balancer", "status": "True"}]}}),
        );
        cluster
            .pods()
            .patch_status(pod.name(), &kube::api::PatchParams::default(), &open)
            .await
            .unwrap();
    };
    let (web, ()) =
        tokio::join!(Service::of(&cluster, gated.annotated(LET_FINISH, "true"), 1), async {
            open_gate(&cluster.wait_until_running(&app, 1).await[0]).await;
        });
    cluster.add_node().await;
    cluster.cordon(&node).await;
    let old = &web.first[0];
    assert!(hold_of(&cluster, old).await.unwrap().contains("to finish"));
    assert_eq!(web.pods().await.len(), 1);
    web.annotate(old, LET_FINISH, "false").await.unwrap();
    until("it is handed over", || async {
        hold_of(&cluster, old).await.unwrap().contains("replacement")
    })
    .await;
    let new = web.starting(1).await.remove(0);
    web.let_start(&new).await;
    cluster.wait_until_running(&app, 2).await;
    cluster.event(old, "ReplacementStarted").await;
    assert!(is_there(&cluster, old).await);
    open_gate(&new).await;
    web.assert_moves_unnoticed().await;
}

#[tokio::test]
async fn a_retry_makes_no_api_call_and_no_pods_are_listed_until_a_replacement_is_ready() {
    let cluster = Cluster::shared_replacing_first().await;
    let (web, node) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    let old = &web.first[0];
    web.hand_over().await;
    cluster.event(old, "ReplacementStarted").await;
    let reads = || {
        let calls = cluster.api_calls().into_iter();
        calls
            .filter(|it| it.verb == "get" && [old.name(), node.name()].contains(&&*it.name))
            .count()
    };
    let before = reads();
    assert!(before > 0);

    for _ in 0..20 {
        assert!(hold_of(&cluster, old).await.is_some());
    }

    assert_eq!(reads(), before);

    let (name, deployments) = (
        web.deployment.name(),
        Api::<Deployment>::namespaced(cluster.client(), cluster.namespace()),
    );
    until("its status shows no Ready pod", || async {
        deployments.get(name).await.unwrap().status.unwrap().ready_replicas.is_none()
    })
    .await;
    let calls = |verb| {
        cluster.api_calls().iter().filter(|it| it.verb == verb && it.uri.contains(name)).count()
    };
    let lists = calls("list");
    for limit in 1..=6 {
        let looks = calls("get");
        web.change(json!({"revisionHistoryLimit": limit})).await;
        until("a replica has read it again", || async { calls("get") > looks }).await;
    }
    assert!(calls("list") <= lists + 2, "only one for each replica may have been under way");
    web.assert_moves_unnoticed().await;
    assert!(calls("list") > lists);
}

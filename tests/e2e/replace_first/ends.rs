//! A hand-over ends also when no replacement comes, or lastcall dies.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use lastcall_tests::{Cluster, Named, RELEASE, Replica, from_json, until};
use serde_json::json;

use super::{BEING_REPLACED, REPLACE_FIRST, Service, add_nodes, apart, message};
use crate::client::doctor::findings;
use crate::let_finish::{hold_of, is_there};

async fn with_limit(limit: &str) -> Cluster {
    let values =
        json!({"replaceFirst": {"enabled": true, "limit": limit}, "letFinish": {"limit": "20s"}});
    Cluster::builder().values(values).controller_manager().kubelets().start().await
}

async fn is_evicted_at_the_limit(cluster: Cluster, state: &str) {
    let node = cluster.add_node().await;
    let web = Service::of(&cluster, cluster.pod(), 1).await;
    cluster.node().pod_capacity(u32::from(state != "cannot be scheduled")).create().await;
    cluster.cordon(&node).await;
    let (began, old) = (Timestamp::now(), &web.first[0]);
    let new = web.hand_over().await.remove(0);
    if state == "keeps crashing" {
        cluster.wait_until_running(&web.deployment, 2).await;
        let container = json!({"name": "app", "image": "app", "imageID": "", "ready": false, "restartCount": 3});
        cluster.patch_pod_status(&new, json!({"containerStatuses": [container]})).await;
    }

    web.until_gone(old).await;

    assert!(Timestamp::now() >= began + Duration::from_secs(9));
    let why = message(&cluster, &web.deployment, "ReplacementFailed").await;
    assert!(why.contains(&format!("pod {} {state}", new.name())), "{why}");
    assert!(is_there(&cluster, &new).await, "what it has done so far is not thrown away");
}

async fn is_handed_back_once(cluster: Cluster) {
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    web.add_budget(json!({"minAvailable": 1})).await;
    let (old, new) = (&web.first[0], web.hand_over().await.remove(0));

    assert!(message(&cluster, old, "PodHandedBack").await.contains("its eviction was refused"));

    web.until_gone(&new).await;
    let back = cluster.current_pod(old).await.unwrap();
    assert_eq!((back.labels(), back.owner_references()), (old.labels(), old.owner_references()));
    until("only the budget refuses", || async {
        hold_of(&cluster, old).await.unwrap().contains("disruption budget")
    })
    .await;
    assert_eq!((web.pods().await, web.fewest()), (vec![back], 1));
}

#[tokio::test]
async fn a_hold_ends_at_its_limit_and_also_when_every_replica_has_died() {
    let cluster = with_limit("10s").await;
    let states = ["cannot be scheduled", "keeps crashing", "runs, but is not Ready"];
    let evicted = states.map(async |state| {
        Box::pin(is_evicted_at_the_limit(cluster.another_tenant().await, state)).await;
    });
    tokio::join!(join_all(evicted), Box::pin(is_handed_back_once(cluster.another_tenant().await)));
    let metrics = cluster.metrics().await;
    let ended = |outcome| metrics.count("lastcall_hand_overs_total", &[("outcome", outcome)]);
    assert_eq!(["replaced", "evicted", "handed_back"].map(ended), [0, 3, 1]);

    // The operator stops the drain, and the replicas that were asked are no more.
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    let new = web.hand_over().await.remove(0);
    cluster.kill_all_replicas().await;
    join_all(cluster.replicas().iter().map(Replica::bring_back)).await;
    assert!(message(&cluster, &web.first[0], "PodHandedBack").await.contains("nobody is asking"));
    web.until_gone(&new).await;
    assert_eq!((web.settles_at(1).await[0].uid(), web.fewest()), (web.first[0].uid(), 1));

    let cluster = cluster.another_tenant().await;
    cluster.wait_until_protecting().await;
    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    let web = Service::of(&cluster, cluster.pod(), 1).await;
    cluster.add_node().await;
    karpenter.delete_claim(&machine).await;
    karpenter.pass(&machine).await;
    web.starting(1).await;
    assert!(
        cluster
            .current_pod(&web.first[0])
            .await
            .unwrap()
            .annotations()
            .contains_key("karpenter.sh/do-not-disrupt")
    );
    cluster.kill_all_replicas().await;
    assert_eq!(karpenter.terminate(&machine).await, [""; 0]);
    web.settles_at(1).await;
}

#[tokio::test]
async fn any_replica_finishes_a_hand_over_and_doctor_names_one_that_is_left() {
    let cluster = with_limit("5m").await;
    let nodes = add_nodes::<2>(&cluster).await;
    let strategy = json!({"rollingUpdate": {"maxUnavailable": 1}});
    let web =
        Service::with(&cluster, apart(cluster.pod()), json!({"replicas": 2, "strategy": strategy}))
            .await;
    add_nodes::<2>(&cluster).await;
    join_all(nodes.iter().map(|node| cluster.cordon(node))).await;
    for (replica, pod) in cluster.replicas().iter().zip(&web.first) {
        cluster.pin_service_to(replica);
        // A request on a connection that has just been cut would fail open.
        let dry_run = [
            "drain",
            "--dry-run=server",
            "--pod-selector",
            &format!("app={}", web.deployment.name()),
            &cluster.node_of(pod).await.unwrap(),
        ]
        .map(String::from);
        let dry_run = dry_run.each_ref().map(String::as_str);
        until("that replica answers", || async {
            cluster.kubectl(&dry_run).await.stderr.contains("it is a dry run")
        })
        .await;
        assert!(hold_of(&cluster, pod).await.is_some());
        let held = replica
            .metrics()
            .await
            .count("lastcall_admissions_total", &[("reason", "BeingReplaced")]);
        assert_eq!(held, 1);
    }
    cluster.restore_service();
    cluster.kill_all_replicas().await;
    for pod in web.starting(2).await {
        web.let_start(&pod).await;
    }
    web.starting(0).await;
    join_all(cluster.replicas().iter().map(Replica::bring_back)).await;
    web.assert_moves_unnoticed().await;

    let cluster = cluster.another_tenant().await;
    cluster.wait_until_protecting().await;
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    let new = web.hand_over().await.remove(0);
    cluster.upgrade(json!({"replaceFirst": {"enabled": false}})).await;
    cluster.wait_until_old_replicas_left().await;
    web.let_start(&new).await;
    web.starting(0).await;
    let left_over =
        async || cluster.replicas()[0].metrics().await.count("lastcall_hand_overs_left_over", &[]);
    until("the alert's gauge shows it", || async { left_over().await == 1 }).await;
    let clean_up = format!("kubectl delete pods -A -l {BEING_REPLACED}");
    for is_installed in [true, false] {
        if !is_installed {
            cluster.helm(&["uninstall", RELEASE]).await.success();
        }
        let doctor = cluster.lastcall(&["doctor", "-ojson"]).await.json();
        assert!(
            findings(&doctor, "hand-overs", "warning").contains(web.first[0].name()),
            "{doctor:#}"
        );
        assert!(doctor.to_string().contains(&clean_up));
    }
    assert!(include_str!("../../../docs/install.md").contains(&clean_up));
    cluster.kubectl(&clean_up.split(' ').skip(1).collect::<Vec<_>>()).await.success();
    web.assert_moves_unnoticed().await;
}

#[tokio::test]
async fn a_quota_an_interruption_or_the_annotation_ends_a_hold_at_once() {
    let cluster = Cluster::shared_replacing_first().await;
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    let (quotas, one) = (
        Api::<ResourceQuota>::namespaced(cluster.client(), cluster.namespace()),
        json!({"pods": "1"}),
    );
    let quota = from_json(json!({"metadata": {"name": "full"}, "spec": {"hard": one}}));
    quotas.create(&PostParams::default(), &quota).await.unwrap();
    let used_up = Patch::Merge(json!({"status": {"hard": one, "used": one}}));
    quotas.patch_status("full", &PatchParams::default(), &used_up).await.unwrap();
    until("the quota is in force", || async { cluster.pod().try_create().await.is_err() }).await;
    until("the eviction passes", || async { hold_of(&cluster, &web.first[0]).await.is_none() })
        .await;
    assert!(message(&cluster, &web.first[0], "PodHandedBack").await.contains("cannot be created"));

    for is_interrupted in [true, false] {
        let cluster = cluster.another_tenant().await;
        let (web, node) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
        web.hand_over().await;
        if is_interrupted {
            cluster.taint(&node, "aws-node-termination-handler/spot-itn").await;
            web.until_gone(&web.first[0]).await;
        } else {
            web.annotate(&web.first[0], REPLACE_FIRST, "false").await.unwrap();
            let evict = || async {
                cluster.pods().evict(web.first[0].name(), &kube::api::EvictParams::default()).await
            };
            until("it is evicted", || async {
                evict().await.is_ok() || !is_there(&cluster, &web.first[0]).await
            })
            .await;
        }
        web.settles_at(1).await;
    }
}

//! What callers get when nobody answers, or the API server itself is in trouble.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use lastcall_client::{Client, Error, NodeClearance, NodeClearanceSpec, Outcome, Reason, Verdict};
use lastcall_tests::{Cluster, Named, eventually, until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{Background, assert_exit};

/// A 1 s timeout, the second that the client allows itself, and room for a loaded machine.
const IN_TIME: Duration = Duration::from_secs(4);

const ENDED_AT: &str = "2030-01-01T00:00:00Z";

/// The resource is there, but no replica: the test writes whatever verdict there is.
async fn cluster_without_replicas() -> Cluster {
    let cluster = Cluster::builder().unguarded().start().await;
    let crd = lastcall_api::crd();
    Api::all(cluster.client()).create(&PostParams::default(), &crd).await.unwrap();
    until_served(&cluster).await;
    cluster
}

async fn until_served(cluster: &Cluster) {
    let (api, dry_run) =
        (Api::all(cluster.client()), PostParams { dry_run: true, field_manager: None });
    let probe = NodeClearance::new("probe", NodeClearanceSpec::new("probe"));
    until("clearances are served", || async { api.create(&dry_run, &probe).await.is_ok() }).await;
}

async fn clear_within_a_second(cluster: &Cluster, node: &Node) -> Result<Outcome, Error> {
    let mut spec = NodeClearanceSpec::new(node.name());
    spec.timeout_seconds = 1;
    let began = Instant::now();
    let result = Client::new(cluster.client()).clear(spec).await;
    assert!(began.elapsed() < IN_TIME, "it took {:?}", began.elapsed());
    result
}

async fn pending(cluster: &Cluster) -> (Node, String, JoinHandle<Result<Outcome, Error>>) {
    let node = cluster.add_node().await;
    let (client, mut spec) = (Client::new(cluster.client()), NodeClearanceSpec::new(node.name()));
    spec.timeout_seconds = 600;
    let asking = tokio::spawn(async move { client.clear(spec).await });
    let name = pending_name(cluster, &node).await;
    (node, name, asking)
}

async fn pending_name(cluster: &Cluster, node: &Node) -> String {
    let stored =
        || async { cluster.clearances_of(node).await.into_iter().find(NodeClearance::stands) };
    eventually("the clearance is stored", stored).await.name().to_owned()
}

async fn answer(cluster: &Cluster, clearance: &str, status: Value) {
    let (api, patch) = (Api::<NodeClearance>::all(cluster.client()), json!({"status": status}));
    api.patch_status(clearance, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
}

async fn until_no_clearance(cluster: &Cluster, node: &Node) {
    until("the clearance is deleted", || async { cluster.clearances_of(node).await.is_empty() })
        .await;
}

#[track_caller]
fn assert_unknown(result: Result<Outcome, Error>, reason: Reason) {
    let outcome = result.unwrap();
    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Unknown, reason), "{outcome:?}");
}

/// One cluster serves all these stories, since the last ones break it.
#[tokio::test]
async fn without_replicas_or_an_api_server_the_answer_is_in_time_and_never_safe() {
    let cluster = &cluster_without_replicas().await;
    tokio::join!(
        no_verdict_is_unknown_and_leaves_nothing(cluster),
        a_caller_that_goes_away_leaves_nothing(cluster),
        a_clearance_that_is_over_is_not_safe(cluster),
        a_caller_that_may_not_watch_is_told_so(cluster),
        remove_skips_a_node_without_a_verdict(cluster),
        an_interrupt_releases_a_pending_clearance(cluster),
        wait_asks_again_after_a_placement_in_flight(cluster),
    );
    the_wait_survives_a_restart_of_the_api_server(cluster).await;
    a_hanging_or_dead_api_server_is_not_waited_for(cluster).await;
}

async fn no_verdict_is_unknown_and_leaves_nothing(cluster: &Cluster) {
    let node = cluster.add_node().await;

    assert_unknown(clear_within_a_second(cluster, &node).await, Reason::NoAnswer);
    until_no_clearance(cluster, &node).await;

    let output = cluster.lastcall(&["clear", node.name(), "--timeout=2s"]).await;
    assert_exit(&output, 5, &["Unknown (NoAnswer)"]);
}

async fn a_caller_that_goes_away_leaves_nothing(cluster: &Cluster) {
    let (node, _, asking) = pending(cluster).await;
    asking.abort();
    until_no_clearance(cluster, &node).await;
}

async fn a_clearance_that_is_over_is_not_safe(cluster: &Cluster) {
    let (_, name, asking) = pending(cluster).await;
    answer(cluster, &name, json!({"verdict": "Safe", "endedAt": ENDED_AT})).await;
    assert_unknown(asking.await.unwrap(), Reason::Ended);

    let (_, name, asking) = pending(cluster).await;
    assert!(Client::new(cluster.client()).release(&name).await.unwrap());
    assert_unknown(asking.await.unwrap(), Reason::Ended);
}

async fn a_caller_that_may_not_watch_is_told_so(cluster: &Cluster) {
    let node = cluster.add_node().await;
    let rule = json!({"apiGroups": ["lastcall.internal"], "resources": ["*"], "verbs": ["create", "delete"]});
    let user = cluster.user(json!([rule])).await;

    let result = Client::new(user.client).clear(NodeClearanceSpec::new(node.name())).await;

    assert!(matches!(result, Err(Error::Watch(_))), "{result:?}");
    until_no_clearance(cluster, &node).await;
}

async fn remove_skips_a_node_without_a_verdict(cluster: &Cluster) {
    let (a, b) = (cluster.add_node().await, cluster.add_node().await);

    let arguments = ["remove", a.name(), b.name(), "--timeout=1s", "-ojson", "--", "true"];
    let output = cluster.lastcall(&arguments).await;

    assert_exit(&output, 5, &[]);
    assert_eq!(output.json()["nodes"][1]["result"], "Unknown");
    assert!(!cluster.is_cordoned(&a).await && !cluster.is_cordoned(&b).await);
}

async fn an_interrupt_releases_a_pending_clearance(cluster: &Cluster) {
    for (verb, command) in [("clear", &[][..]), ("remove", &["--", "true"])] {
        let node = cluster.add_node().await;
        let run = Background::lastcall(cluster, &[&[verb, node.name()], command].concat());
        run.says("waiting for lastcall's replicas").await;
        assert_eq!(cluster.clearances_of(&node).await.len(), 1);

        run.signal(Signal::SIGINT);

        assert_exit(&run.finish().await, 1, &["interrupted"]);
        until_no_clearance(cluster, &node).await;
        assert!(!cluster.is_cordoned(&node).await);
    }
}

async fn wait_asks_again_after_a_placement_in_flight(cluster: &Cluster) {
    let node = cluster.add_node().await;
    cluster.cordon(&node).await;
    let run = Background::lastcall(cluster, &["clear", node.name(), "--wait=5m", "--timeout=5m"]);

    let in_flight = json!({"verdict": "Abort", "reason": "PlacementInFlight", "endedAt": ENDED_AT});
    answer(cluster, &pending_name(cluster, &node).await, in_flight).await;
    answer(cluster, &pending_name(cluster, &node).await, json!({"verdict": "Safe"})).await;

    assert_exit(&run.finish().await, 0, &["still waiting", "Safe"]);
    assert_eq!(cluster.clearances_of(&node).await.len(), 2);
}

async fn the_wait_survives_a_restart_of_the_api_server(cluster: &Cluster) {
    let node = cluster.add_node().await;
    let run = Background::lastcall(cluster, &["clear", node.name(), "--timeout=5m"]);
    run.says("waiting for lastcall's replicas").await;
    let name = pending_name(cluster, &node).await;

    cluster.restart_api_server(0).await;
    until_served(cluster).await;
    answer(cluster, &name, json!({"verdict": "Safe", "reason": "NodeEmpty"})).await;

    assert_exit(&run.finish().await, 0, &["Safe (NodeEmpty)"]);
}

async fn a_hanging_or_dead_api_server_is_not_waited_for(cluster: &Cluster) {
    let node = cluster.add_node().await;

    cluster.pause_etcd();
    assert_unknown(clear_within_a_second(cluster, &node).await, Reason::NoAnswer);
    let by_id = cluster.lastcall(&["clear", "local:///any", "--timeout=1s"]).await;
    assert_exit(&by_id, 1, &["no answer from https://"]);
    cluster.resume_etcd();

    cluster.kill_api_server(0).await;
    let result = clear_within_a_second(cluster, &node).await;
    assert!(matches!(result, Err(Error::Create(_))), "{result:?}");
    for arguments in [
        &["clear", "a"][..],
        &["release", "a"],
        &["remove", "a", "--", "true"],
        &["audit"],
        &["doctor"],
    ] {
        assert_exit(&cluster.lastcall(arguments).await, 1, &["Connection refused"]);
    }
}

#[tokio::test]
async fn a_cluster_without_lastcall_says_so() {
    let cluster = Cluster::shared_unguarded().await;
    let node = cluster.add_node().await;

    let result = Client::new(cluster.client()).clear(NodeClearanceSpec::new(node.name())).await;
    let removal = cluster.lastcall(&["remove", node.name(), "--", "true"]).await;

    assert!(matches!(result, Err(Error::NotInstalled)), "{result:?}");
    assert_exit(&removal, 1, &["lastcall is not installed"]);
    assert!(!cluster.is_cordoned(&node).await);
    assert_exit(&cluster.lastcall(&["doctor"]).await, 1, &["lastcall is not installed", "helm"]);
}

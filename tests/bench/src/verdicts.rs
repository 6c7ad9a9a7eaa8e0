//! How long a verdict takes: with pods changing, and in a quiet cluster.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::Api;
use kube::api::{ListParams, PostParams};
use lastcall_client::{NodeClearanceSpec, Outcome, Verdict};
use lastcall_tests::{Cluster, eventually, from_json, unique};
use serde_json::json;
use tokio::time::sleep;

use crate::ROUNDS;
use crate::binds::calls_for_work;
use crate::population::Population;
use crate::report::{Report, Target};
use crate::samples::{Samples, figure, float};

const VERDICTS_PER_ROUND: usize = 12;
const QUIET_VERDICTS: usize = 21;
/// What a verdict may cost, in plain writes.
const WRITES: f64 = 25.0;

pub async fn clear(cluster: &Cluster, node: &str) -> Outcome {
    let outcome = cluster.clear_with(NodeClearanceSpec::new(node)).await;
    assert_eq!(outcome.verdict, Verdict::Safe, "{outcome:?}");
    outcome
}

/// Waits until the replicas have written their events, and gives their calls so far.
pub async fn settled_calls(cluster: &Cluster) -> usize {
    eventually("the replicas are idle", || async {
        let before = calls_for_work(cluster);
        sleep(Duration::from_millis(500)).await;
        (calls_for_work(cluster) == before).then_some(before)
    })
    .await
}

pub async fn measure(population: &Population, report: &mut Report) {
    let changes = population.pod_changes();
    one_at_a_time(population, report).await;
    reopening(population, report).await;
    drop(changes);
    quiet(population, report).await;
}

async fn one_at_a_time(population: &Population, report: &mut Report) {
    let cluster = &population.cluster;
    let maps = Api::<ConfigMap>::namespaced(cluster.client(), cluster.namespace());
    let mut nodes = population.spare_nodes.iter().cycle();
    let (mut writes, mut verdicts) = (Samples::default(), Samples::default());
    let calls_before = settled_calls(cluster).await;
    for _ in 0..ROUNDS {
        let (mut write, mut verdict) = (Samples::default(), Samples::default());
        for node in nodes.by_ref().take(VERDICTS_PER_ROUND) {
            let map = from_json(json!({"metadata": {"name": unique("write")}}));
            write.time(maps.create(&PostParams::default(), &map)).await.expect("a plain write");
            cluster.release(&verdict.time(clear(cluster, node)).await).await;
            // Otherwise each would start at the same point between two pod changes.
            sleep(Duration::from_millis(rand::random_range(20..60))).await;
        }
        writes.0.push(write.median());
        verdicts.0.push(verdict.median());
    }
    let calls = settled_calls(cluster).await - calls_before;
    report.note("plain write, median ms", writes.with_range());
    report.note("verdict with pods changing, median ms", verdicts.with_range());
    report.judge(
        "verdict ÷ plain write",
        verdicts.median() / writes.median(),
        Target::AtMost(WRITES),
    );
    report.note(
        "API calls by both replicas for a clearance",
        figure(float(calls) / float(ROUNDS * VERDICTS_PER_ROUND)),
    );
}

async fn reopening(population: &Population, report: &mut Report) {
    let cluster = &population.cluster;
    let node: Node = cluster.nodes().get(&population.spare_nodes[0]).await.expect("read a node");
    let pod = cluster.pod().create().await;
    let mut reopenings = Samples::default();
    for _ in 0..ROUNDS {
        clear(cluster, &population.spare_nodes[0]).await;
        cluster.uncordon(&node).await;
        let deadline = Instant::now() + Duration::from_secs(30);
        let reopened = async {
            while cluster.bind_dry_run(&pod, &node).await.is_err() {
                assert!(Instant::now() < deadline, "the node stays closed");
            }
        };
        reopenings.time(reopened).await;
        cluster.cordon(&node).await;
    }
    cluster.delete_pod(&pod).await;
    report.judge("uncordon to open again, slowest, ms", reopenings.max(), Target::AtMost(1000.0));
}

async fn quiet(population: &Population, report: &mut Report) {
    let cluster = &population.cluster;
    let pods = Api::<k8s_openapi::api::core::v1::Pod>::all(cluster.client());
    let (mut lists, mut verdicts) = (Samples::default(), Samples::default());
    for node in population.spare_nodes.iter().cycle().take(QUIET_VERDICTS) {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        // In a fixed order, the API server's garbage collections can keep falling on one of them.
        let list_first: bool = rand::random();
        for is_list in [list_first, !list_first] {
            if is_list {
                lists.time(pods.list(&on_node)).await.expect("list a node's pods");
            } else {
                cluster.release(&verdicts.time(clear(cluster, node)).await).await;
            }
        }
    }
    report.note("plain consistent list of a node's pods, ms", lists.with_range());
    report.note("verdict in a quiet cluster, ms", verdicts.with_range());
    // The verdict contains such a list.
    report.judge("that ÷ the plain list", verdicts.median() / lists.median(), Target::AtMost(1.2));
}

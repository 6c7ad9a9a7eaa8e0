//! 1,000 Deployments of one replica are drained at once, and wait for nodes for their replacements.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::api::{EvictParams, ListParams};
use lastcall_tests::timeline::Observer;
use lastcall_tests::{Cluster, Named, eventually_within};
use serde_json::json;
use tokio::time::sleep;

use crate::binds::work_calls;
use crate::population::WRITERS;
use crate::report::{Report, Target};
use crate::samples::{figure, float};
use crate::{peak_memory, production};

const NODES: u64 = 10;
pub const PODS: usize = 1000;
/// As many evictions as one `kubectl drain` of a full node sends at once.
pub const OF_ONE_NODE: usize = 100;
const RETRIES: usize = 4;
/// As `kubectl drain` does.
const BETWEEN_TRIES: Duration = Duration::from_secs(5);
const CHART_LIMIT_MIB: f64 = 256.0;
const HANDED_OVER: &str = "lastcall.internal/being-replaced";

pub async fn measure(at_once: usize, report: &mut Report) {
    let values = json!({"replaceFirst": {"enabled": true, "limit": "20m"}});
    let cluster = production()
        .values(values)
        .controller_manager()
        .kubelets()
        .audit_log()
        .cold()
        .start()
        .await;
    let nodes = cluster.add_busy_nodes(NODES, 0, WRITERS).await;
    stream::iter(0..PODS)
        .for_each_concurrent(WRITERS, async |_| drop(cluster.pod().deployment(1).await))
        .await;
    let running = ListParams::default().fields("status.phase=Running");
    until_there_are(&cluster, &running, PODS).await;
    let pods = cluster.pods().list_metadata(&running).await.expect("list pods").items;
    // It is open, so pods are handed over, and it has no room, so they stay so.
    cluster.node().pod_capacity(0).create().await;
    cluster.wait_until_protecting().await;
    let observer = Observer::start(&cluster).await;
    stream::iter(&nodes).for_each_concurrent(WRITERS, |node| cluster.cordon(node)).await;

    let (api, began) = (cluster.pods(), Instant::now());
    let evict_all = || {
        stream::iter(&pods).for_each_concurrent(at_once, async |pod| {
            drop(api.evict(pod.name(), &EvictParams::default()).await);
        })
    };
    let labelled = ListParams::default().labels(HANDED_OVER);
    loop {
        evict_all().await;
        if count(&cluster, &labelled).await + observer.figures().pods_evicted as usize >= PODS {
            break;
        }
        sleep(BETWEEN_TRIES).await;
    }
    let handing_over = began.elapsed();
    until_there_are(&cluster, &ListParams::default().labels(&format!("!{HANDED_OVER}")), PODS)
        .await;
    let before = work_calls(&cluster).len();
    for _ in 0..RETRIES {
        evict_all().await;
    }
    // Each Deployment is looked at by the clock, whatever its drainer does.
    let calls = work_calls(&cluster).split_off(before);
    let reads = calls
        .iter()
        .filter(|it| it.verb == "get" && ["pods", "nodes"].contains(&&*it.resource))
        .count();
    let began = Instant::now();
    cluster.add_busy_nodes(NODES, 0, WRITERS).await;
    until_there_are(&cluster, &labelled, 0).await;

    let figures = observer.figures();
    report.begin_column(nodes.len());
    let label = format!("1,000 hand-overs, {at_once} at once: outages");
    report.judge(&label, figures.outages.into(), Target::AtMost(0.0));
    report.note("s until all were handed over", figure(handing_over.as_secs_f64()));
    report.note("s from new nodes until all were evicted", figure(began.elapsed().as_secs_f64()));
    report.note("s from a replacement to its eviction, at most", figure(figures.longest_overlap));
    report.judge("reads of pods and nodes for 4,000 retries", float(reads), Target::AtMost(0.0));
    report.note("other API calls meanwhile", (calls.len() - reads).to_string());
    report.judge("peak memory, MiB", peak_memory(&cluster), Target::AtMost(CHART_LIMIT_MIB));
}

async fn count(cluster: &Cluster, which: &ListParams) -> usize {
    cluster.pods().list_metadata(which).await.expect("list pods").items.len()
}

async fn until_there_are(cluster: &Cluster, which: &ListParams, pods: usize) {
    let what = format!("there are {pods} such pods");
    eventually_within(Duration::from_mins(10), &what, || async {
        sleep(Duration::from_secs(1)).await;
        (count(cluster, which).await == pods).then_some(())
    })
    .await;
}

//! 500 nodes with 30 pods each are deleted at once, and every pod must be counted once.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use lastcall_tests::{Cluster, Route, eventually_within};

use crate::report::{Report, Target};
use crate::samples::float;

const NODES: usize = 500;
const PODS: usize = 30;
const WRITERS: usize = 16;
/// After the count is reached, for a second report of any pod to show.
const SETTLE: Duration = Duration::from_secs(15);

pub async fn measure(cluster: &Cluster, report: &mut Report) {
    let nodes: Vec<_> =
        stream::iter(0..NODES).map(|_| cluster.add_node()).buffered(WRITERS).collect().await;
    let places = nodes.iter().flat_map(|node| std::iter::repeat_n(node, PODS));
    let place = |node| async move {
        drop(cluster.pod().place(node, Route::NodeName).await.expect("place a pod"));
    };
    stream::iter(places).for_each_concurrent(WRITERS, place).await;
    let counted = async || cluster.metrics().await.value("lastcall_pods_lost_total");
    let (before, began, wanted) = (counted().await, Instant::now(), float(NODES * PODS));

    stream::iter(&nodes).for_each_concurrent(WRITERS, |node| cluster.delete_node(node)).await;

    let all = || async { (counted().await - before >= wanted).then_some(()) };
    eventually_within(Duration::from_secs(300), "every lost pod is counted", all).await;
    report.note(
        "15,000 lost pods: s until all are counted",
        format!("{:.0}", began.elapsed().as_secs_f64()),
    );
    tokio::time::sleep(SETTLE).await;
    report.judge(
        "15,000 lost pods: counted twice",
        counted().await - before - wanted,
        Target::AtMost(0.0),
    );
    let audit = cluster.lastcall(&["audit", "-n", cluster.namespace(), "-ojson"]).await.json();
    let recorded = audit["summary"]["podsLost"].as_f64().unwrap_or_default();
    report.judge("15,000 lost pods: on record", recorded, Target::AtLeast(wanted));
}

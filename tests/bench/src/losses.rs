//! 500 nodes with 30 pods each are deleted at once, and every pod must be counted once.

use std::time::{Duration, Instant};

use lastcall_tests::{Cluster, eventually_within};

use crate::report::{Report, Target};
use crate::samples::float;

const NODES: usize = 500;
const PODS: usize = 30;
const WRITERS: usize = 16;
/// After the count is reached, for a second report of any pod to show.
const SETTLE: Duration = Duration::from_secs(15);

pub async fn measure(cluster: &Cluster, report: &mut Report) {
    let nodes = cluster.add_busy_nodes(NODES as u64, PODS as u64, WRITERS).await;
    let counted = async || cluster.metrics().await.value("lastcall_pods_lost_total");
    // The losses of a smaller cluster size are still on record.
    let recorded_before = recorded(cluster).await;
    let (before, began, wanted) = (counted().await, Instant::now(), float(NODES * PODS));

    cluster.delete_nodes(&nodes, WRITERS).await;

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
    let newly_recorded = recorded(cluster).await - recorded_before;
    report.judge("15,000 lost pods: on record", newly_recorded, Target::AtLeast(wanted));
}

async fn recorded(cluster: &Cluster) -> f64 {
    let audit = cluster.lastcall(&["audit", "-n", cluster.namespace(), "-ojson"]).await.json();
    audit["summary"]["podsLost"].as_f64().unwrap_or_default()
}

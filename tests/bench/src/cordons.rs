//! What a cordon costs: its own time, and a replica's memory with very many of them.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use lastcall_tests::{Cluster, eventually_within};
use tokio::time::sleep;

use crate::population::{WRITERS, ten_kilobytes};
use crate::report::{Report, Target};
use crate::samples::{Samples, figure};
use crate::{peak_memory, production};

const TIMED: usize = 100;
const CORDONED: usize = 2000;

async fn add_nodes(cluster: &Cluster, count: usize) -> Vec<Node> {
    // While no node is open, every cordon is parked.
    cluster.add_node().await;
    let create = |_| cluster.node().with(ten_kilobytes(false)).create();
    stream::iter(0..count).map(create).buffered(WRITERS).collect().await
}

/// Two clusters take turns, and only one has lastcall.
pub async fn added_time(report: &mut Report) {
    let clusters = tokio::join!(production().unguarded().start(), production().start());
    let clusters = <[Cluster; 2]>::from(clusters);
    let nodes = [add_nodes(&clusters[0], TIMED).await, add_nodes(&clusters[1], TIMED).await];
    let mut times = <[Samples; 2]>::default();
    for pair in nodes[0].iter().zip(&nodes[1]) {
        for ((cluster, times), node) in clusters.iter().zip(&mut times).zip([pair.0, pair.1]) {
            times.time(cluster.cordon(node)).await;
        }
        sleep(Duration::from_millis(100)).await;
    }
    wait_until_closed(&clusters[1], TIMED).await;

    report.begin_column(TIMED);
    let [without, with] = times;
    report.note("a cordon without lastcall, ms", without.with_range());
    report.note("a cordon with lastcall, ms", with.with_range());
    for (label, percent) in [("median", 50), ("95th percentile", 95)] {
        let added = with.percentile(percent) - without.percentile(percent);
        report.judge(&format!("ms added to a cordon, {label}"), added, Target::AtMost(150.0));
    }
}

pub async fn memory(report: &mut Report) {
    let cluster = production().cold().start().await;
    let nodes = add_nodes(&cluster, CORDONED).await;
    cluster.wait_until_protecting().await;

    let began = Instant::now();
    stream::iter(&nodes).for_each_concurrent(WRITERS, |node| cluster.cordon(node)).await;
    let cordoned = began.elapsed();
    wait_until_closed(&cluster, CORDONED).await;
    let closed = began.elapsed();
    // A steered pod names every closed node.
    let mut creations = Samples::default();
    for _ in 0..50 {
        let pod = creations.time(cluster.pod().tolerating_everything().create()).await;
        assert!(pod.spec.is_some_and(|spec| spec.affinity.is_some()), "a pod was not steered");
    }

    report.begin_column(CORDONED);
    report.note("s until all are cordoned", figure(cordoned.as_secs_f64()));
    report.note("s until all have steering's label", figure(closed.as_secs_f64()));
    report.note("creating a steered pod, ms", creations.with_range());
    let label = "peak memory with all of them cordoned, MiB";
    report.judge(label, peak_memory(&cluster), Target::AtMost(30.0));
}

async fn wait_until_closed(cluster: &Cluster, count: usize) {
    let unlabelled = ListParams::default().labels("!lastcall.internal/closed");
    eventually_within(Duration::from_secs(300), &format!("{count} nodes are closed"), || async {
        sleep(Duration::from_secs(1)).await;
        (cluster.nodes().list_metadata(&unlabelled).await.ok()?.items.len() == 1).then_some(())
    })
    .await;
}

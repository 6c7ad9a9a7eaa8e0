//! `remove` while the API server or lastcall is away. The cases share one private cluster.

use lastcall_tests::{Cluster, Named};

use super::assert_exit;
use super::pool::{Pool, names};

#[tokio::test]
async fn remove_rides_out_the_api_server_and_does_not_drain_without_lastcall() {
    let cluster = Cluster::start().await;

    commands_that_succeed_during_a_restart_are_recorded(&cluster).await;
}

async fn commands_that_succeed_during_a_restart_are_recorded(cluster: &Cluster) {
    let pool = Pool::on(cluster.another_tenant().await, 4).await;
    let hold = |on| (0..3).for_each(|n| pool.set(&format!("hold-{}", pool.nodes[n].name()), on));
    hold(true);
    let run = pool.start(&["--drain", "--parallel=3"]);
    pool.until_terminated(3).await;

    cluster.kill_api_server(0).await;
    hold(false);
    // The length of the outage is the case.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    cluster.restart_api_server(0).await;

    let output = run.finish().await;
    assert_exit(&output, 0, &["Removed 4 of 4"]);
    assert!(!output.stderr.contains("unfinished"), "{output:?}");
    assert_exit(&pool.remove(&["--retry"]).await, 0, &["4 removed by another run"]);
    assert_eq!(pool.terminated(), names(&pool.nodes));
}

//! An operator who replaces a pool with `kubectl drain`.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use lastcall_tests::{Cluster, Named};
use tokio::time::sleep;

use crate::cell::{Size, Way};

/// A drain that takes longer counts as hung, and its node stays.
const TIMEOUT: &str = "--timeout=45s";
/// By then the last pod that was evicted has been replaced.
const AFTERMATH: Duration = Duration::from_secs(12);

pub async fn set_up(cluster: &Cluster, size: Size) -> Result<()> {
    join_all((0..size.nodes()).map(|_| cluster.add_node())).await;
    Ok(())
}

/// Gives the number of drains that hung.
pub async fn replace_pool(cluster: &Cluster, way: Way) -> Result<u32> {
    let pool = cluster.nodes().list(&ListParams::default()).await?.items;
    let drain = async |node: &Node| {
        let is_drained = cluster.kubectl(&["drain", node.name(), TIMEOUT]).await.code == Some(0);
        if is_drained {
            cluster.delete_node(node).await;
        }
        u32::from(!is_drained)
    };
    let mut hung = 0;
    if way == Way::AllAtOnce {
        join_all(pool.iter().map(|_| cluster.add_node())).await;
        hung = join_all(pool.iter().map(&drain)).await.into_iter().sum();
    } else {
        join_all(
            pool.iter().filter(|_| way == Way::CordonedFirst).map(|node| cluster.cordon(node)),
        )
        .await;
        for node in &pool {
            cluster.add_node().await;
            hung += drain(node).await;
        }
    }
    sleep(AFTERMATH).await;
    Ok(hung)
}

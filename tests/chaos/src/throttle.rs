//! Fits the load to the machine. An overloaded one misses every deadline and gives nothing but
//! `Unknown`, which would test nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::api::get;
use crate::world::{API_SERVERS, World};

pub const FEWEST_ACTIVE: usize = 3;
const PROBE_INTERVAL: Duration = Duration::from_millis(300);
/// A verdict takes about ten calls in a row, and the taint gate has 2 s for it.
const SLOW: Duration = Duration::from_millis(100);

/// Puts one more remover to work after each quick read, and rests a third after a slow one.
pub async fn govern(world: Arc<World>) {
    let clients: Vec<_> = (0..API_SERVERS).map(|index| world.cluster.client_of(index)).collect();
    loop {
        let began = Instant::now();
        let reads =
            join_all(clients.iter().map(|client| get(client, "/api/v1/namespaces/default")));
        let _ = timeout(10 * SLOW, reads).await;
        let active = world.active_removers.load(Relaxed);
        let active = if began.elapsed() < SLOW { active + 1 } else { active * 2 / 3 };
        world.active_removers.store(active.min(world.nodes).max(FEWEST_ACTIVE), Relaxed);
        sleep(PROBE_INTERVAL).await;
    }
}

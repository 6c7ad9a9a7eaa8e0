//! Waiting on conditions.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long a wait lasts. Only a failing test pays for it, so it suits a heavily loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// Many tests wait at once, and their polling would otherwise take the CPU that they wait for.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Polls until `probe` gives a value. Panics after [`PATIENCE`], saying what was awaited.
pub async fn eventually<T, F: Future<Output = Option<T>>>(
    what: &str,
    probe: impl FnMut() -> F,
) -> T {
    eventually_within(PATIENCE, what, probe).await
}

/// [`eventually`], with another limit.
pub async fn eventually_within<T, F: Future<Output = Option<T>>>(
    limit: Duration,
    what: &str,
    mut probe: impl FnMut() -> F,
) -> T {
    let polling = async {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    };
    timeout(limit, polling).await.unwrap_or_else(|_| panic!("waited {limit:?} until {what}"))
}

/// [`eventually`], for a condition without a value.
pub async fn until<F: Future<Output = bool>>(what: &str, mut holds: impl FnMut() -> F) {
    eventually(what, || {
        let holds = holds();
        async { holds.await.then_some(()) }
    })
    .await;
}

//! Turns Ctrl-C and its kin into something to wait for, so that a run can clean up.

use std::io::{IsTerminal, stderr};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, select, select_all};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Clone)]
pub struct Interrupt(Shared<BoxFuture<'static, ()>>);

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl Interrupt {
    /// From here on, these signals no longer end the process.
    pub fn catch() -> std::io::Result<Self> {
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
        // `nohup` redirects a terminal, and its users want the run to go on after a hang-up.
        kinds.extend(stderr().is_terminal().then(SignalKind::hangup));
        let mut signals = kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>()?;
        let any = async move {
            select_all(signals.iter_mut().map(|signal| signal.recv().boxed())).await;
        };
        Ok(Self(any.boxed().shared()))
    }

    /// One that also arrives when `other` does.
    pub fn or_when(&self, other: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(select(self.0.clone(), other.boxed()).map(drop).boxed().shared())
    }

    pub async fn arrived(&self) {
        self.0.clone().await;
    }

    pub async fn check(&self) -> Result<(), Interrupted> {
        // Lets the runtime take in a signal that has only just arrived.
        tokio::task::yield_now().await;
        self.or(async {}).await
    }

    /// Runs `work`, which must be safe to drop, unless a signal comes first.
    pub async fn or<T>(&self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        tokio::select! {
            biased;
            () = self.arrived() => Err(Interrupted),
            done = work => Ok(done),
        }
    }
}

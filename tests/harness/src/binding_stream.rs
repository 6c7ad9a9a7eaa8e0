//! A steady stream of bindings, to show that an operation disturbs none.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{CLUSTER_AUTOSCALER_TAINT, Cluster};

const PAUSE: Duration = Duration::from_millis(25);

/// Offers one pod after another to a closed node and then to an open one, until it is stopped.
pub struct BindingStream {
    task: JoinHandle<BindingTally>,
    running: DropGuard,
}

#[derive(Clone, Debug, Default)]
pub struct BindingTally {
    /// Bindings to the open node that were stored.
    pub bound: usize,
    /// Bindings to the closed node that lastcall denied.
    pub denied: usize,
    /// Pods that the API server holds on the closed node.
    pub slipped: usize,
    /// Every other answer.
    pub failures: Vec<String>,
}

impl Cluster {
    pub async fn stream_bindings(&self) -> BindingStream {
        let open = self.add_node().await;
        let closed = self.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
        let (cluster, stopped) = (self.clone(), CancellationToken::new());
        let running = stopped.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut tally = BindingTally::default();
            while !stopped.is_cancelled() {
                let pod = match cluster.pod().try_create().await {
                    Ok(pod) => pod,
                    Err(error) => {
                        tally.failures.push(error.to_string());
                        continue;
                    }
                };
                match cluster.bind(&pod, &closed).await {
                    Ok(()) => continue,
                    Err(kube::Error::Api(status))
                        if status.code == 403 && status.message.contains("is being removed") =>
                    {
                        tally.denied += 1;
                    }
                    Err(error) => tally.failures.push(error.to_string()),
                }
                match cluster.bind(&pod, &open).await {
                    Ok(()) => tally.bound += 1,
                    Err(error) => tally.failures.push(error.to_string()),
                }
                tokio::time::sleep(PAUSE).await;
            }
            BindingTally { slipped: cluster.pods_on(&closed).await.len(), ..tally }
        });
        BindingStream { task, running }
    }
}

impl BindingStream {
    pub async fn stop(self) -> BindingTally {
        drop(self.running);
        self.task.await.expect("the stream of bindings does not panic")
    }
}

impl BindingTally {
    /// Panics if a binding failed or slipped through, or if hardly any were tried.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        assert!(self.failures.is_empty() && self.slipped == 0, "{self:#?}");
        assert!(self.bound >= 10 && self.denied == self.bound, "too few bindings: {self:#?}");
    }
}

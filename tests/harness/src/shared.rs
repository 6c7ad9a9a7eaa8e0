//! The clusters that several tests use at once.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::ClusterBuilder;
use crate::cluster::{Cluster, Running};
use crate::machine::RUNTIME;

/// An idle cluster takes as much CPU in a minute or so as it takes to start another.
const KEPT_UNUSED_FOR: Duration = Duration::from_secs(30);

impl Cluster {
    /// A cluster in the default mode that other tests use too. Do not break or reconfigure it.
    pub async fn shared() -> Self {
        static SHARED: Shared = Shared::new();
        Self::builder().audit_log().share("shared", &SHARED).await
    }

    /// Like [`Cluster::shared`], with `strict: true`, for an autoscaler that does not look again.
    pub async fn shared_strict() -> Self {
        static SHARED: Shared = Shared::new();
        let values = json!({"strict": true, "taintGate": {"autoscalerLooksAgain": false}});
        Self::builder().values(values).share("shared-strict", &SHARED).await
    }

    /// Like [`Cluster::shared`], with `mode: audit`.
    pub async fn shared_audit() -> Self {
        static SHARED: Shared = Shared::new();
        Self::builder().values(json!({"mode": "audit"})).share("shared-audit", &SHARED).await
    }

    /// Like [`Cluster::shared`], with `letFinish` for annotated pods, and for every job in the
    /// namespaces labelled `jobs=finish`. Nodes labelled `audited` are in audit mode.
    pub async fn shared_letting_jobs_finish() -> Self {
        static SHARED: Shared = Shared::new();
        let selector =
            json!({"matchExpressions": [{"key": "jobs", "operator": "In", "values": ["finish"]}]});
        let let_finish = json!({"enabled": true, "jobs": true, "namespaceSelector": selector});
        let values = json!({"letFinish": let_finish, "enforceOn": "!audited"});
        Self::builder().values(values).share("shared-let-finish", &SHARED).await
    }

    /// Like [`Cluster::shared`], without lastcall.
    pub async fn shared_unguarded() -> Self {
        static SHARED: Shared = Shared::new();
        Self::builder().unguarded().share("shared-unguarded", &SHARED).await
    }

    /// Like [`Cluster::shared`], with [`ClusterBuilder::controller_manager`] and
    /// [`ClusterBuilder::kubelets`].
    pub async fn shared_with_controllers() -> Self {
        static SHARED: Shared = Shared::new();
        Self::builder().controller_manager().kubelets().share("shared-controllers", &SHARED).await
    }

    /// Like [`Cluster::shared_with_controllers`], with `replaceFirst` and `letFinish`. Nodes
    /// labelled `audited` are in audit mode, and namespaces labelled `unreplaced` are left out.
    pub async fn shared_replacing_first() -> Self {
        static SHARED: Shared = Shared::new();
        let selector =
            json!({"matchExpressions": [{"key": "unreplaced", "operator": "DoesNotExist"}]});
        let replace_first = json!({"enabled": true, "namespaceSelector": selector});
        let values = json!({"replaceFirst": replace_first, "letFinish": {"enabled": true}, "enforceOn": "!audited"});
        let builder = Self::builder().controller_manager().kubelets().audit_log();
        builder.values(values).share("shared-replace-first", &SHARED).await
    }
}

impl ClusterBuilder {
    /// Joins the cluster that `shared` keeps, and starts it first if none runs.
    pub async fn share(self, name: &'static str, shared: &'static Shared) -> Cluster {
        let running = shared.get(Box::pin(async { self.start_to_share(name).await.running() }));
        Cluster::join(running.await).await
    }
}

/// Something that the first test to need it sets up, and that ends once no test has held it for a
/// while. A failure is kept for good, so that every test reports it and none pays for it again.
pub struct Shared<T = Running> {
    current: Mutex<Result<Weak<T>, String>>,
    kept_unused_for: Duration,
}

impl<T: Send + Sync + 'static> Shared<T> {
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self::kept_for(KEPT_UNUSED_FOR)
    }

    const fn kept_for(kept_unused_for: Duration) -> Self {
        Self { current: Mutex::const_new(Ok(Weak::new())), kept_unused_for }
    }

    pub async fn get(
        &'static self,
        set_up: impl Future<Output = Arc<T>> + Send + 'static,
    ) -> Arc<T> {
        let shared = RUNTIME.spawn(async {
            let mut current = self.current.lock().await;
            if let Some(it) = current.clone()?.upgrade() {
                return Ok(it);
            }
            let made = RUNTIME.spawn(set_up).await.map_err(|error| error.to_string());
            *current = made.as_ref().map(Arc::downgrade).map_err(String::clone);
            made.inspect(|it| drop(RUNTIME.spawn(self.keep(Arc::clone(it)))))
        });
        let shared = shared.await.expect("share a set-up");
        shared.unwrap_or_else(|error| panic!("a shared set-up failed: {error}"))
    }

    async fn keep(&self, it: Arc<T>) {
        let mut used = Instant::now();
        while used.elapsed() < self.kept_unused_for {
            sleep(self.kept_unused_for / 100).await;
            if Arc::strong_count(&it) > 1 {
                used = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::until;

    #[tokio::test]
    async fn it_is_set_up_once_while_it_is_held_and_again_after_it_has_ended() {
        static SHARED: Shared<u8> = Shared::kept_for(Duration::from_millis(100));
        let get = |value| SHARED.get(async move { Arc::new(value) });
        let first = get(1).await;
        assert_eq!(*get(2).await, 1);

        let unheld = Arc::downgrade(&first);
        drop(first);

        until("it has ended", || async { unheld.strong_count() == 0 }).await;
        assert_eq!(*get(3).await, 3);
    }
}

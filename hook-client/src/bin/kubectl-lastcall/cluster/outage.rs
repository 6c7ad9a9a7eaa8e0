//! Rides out a restart of the API server.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::api::{Cluster, code};
use crate::terminal::interrupt::Interrupted;

/// How long the API server may be out of reach.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);

impl Cluster {
    /// Repeats a call, which must be safe to repeat, until the API server answers it. All calls
    /// share the 30 s, so a clean-up does not wait again for a server that was given up on.
    pub async fn through_outage<T, F>(&self, mut call: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut failing_since, mut was_refused) = (None, false);
        loop {
            let began = Instant::now();
            let error = match call().await {
                Err(error) if !is_final(&error) => error,
                answer => {
                    *self.unreachable_since.lock().await = None;
                    return answer;
                }
            };
            // A starting API server refuses everyone until it has loaded its RBAC rules.
            let is_refused = matches!(code(&error), Some(401 | 403)) && self.is_ready().await;
            if is_refused && was_refused {
                return Err(error);
            }
            was_refused = is_refused;
            // A call that lasted, as a watch does, has met a new outage.
            failing_since = failing_since.filter(|_| began.elapsed() < GIVE_UP_AFTER);
            let own = *failing_since.get_or_insert_with(Instant::now);
            let shared = *self.unreachable_since.lock().await.get_or_insert(own);
            if own.min(shared).elapsed() >= GIVE_UP_AFTER {
                return Err(error.context("lost the connection"));
            }
            sleep(PAUSE).await;
        }
    }

    async fn is_ready(&self) -> bool {
        let Ok(request) = http::Request::get("/readyz").body(Vec::new()) else { return true };
        let answer = self.call(self.kube.request_text(request)).await;
        !answer.is_err_and(|error| matches!(code(&error), None | Some(403 | 500..)))
    }
}

fn is_final(error: &anyhow::Error) -> bool {
    use lastcall_client::Error::{Invalid, NotInstalled};
    error.is::<Interrupted>()
        || matches!(error.downcast_ref(), Some(Invalid(_) | NotInstalled))
        || code(error).is_some_and(|code| !matches!(code, 401 | 403 | 429 | 500..))
}

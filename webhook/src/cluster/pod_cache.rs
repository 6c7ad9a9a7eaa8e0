//! Lists pods from the API server's watch cache, once that has caught up with etcd.

use std::sync::Arc;

use k8s_openapi::api::core::v1;
use kube::api::{ListParams, VersionMatch};
use lastcall_api::CANARY_POD;
use lastcall_api::list::Page;
use lastcall_rules::Pod;
use serde::de::IgnoredAny;
use tokio::sync::{Mutex, oneshot};

use super::api::{ApiError, Lane, resource};
use super::batch::SharedRead;
use crate::supervisor::Supervisor;

/// A node with more pods than fit in this is left to small pages. The watch cache has none.
pub const ONE_ANSWER_BYTES: usize = 4 << 20;

/// A list that is ahead of the cache waits in the API server for up to 3 s, even if its caller has
/// left. All that time it has seats that every service account in the cluster shares, and a burst
/// would take them all. So only one such list is sent at a time, and the others wait here.
pub struct PodCache {
    lane: Lane,
    supervisor: Supervisor,
    revision: SharedRead<String>,
    /// The revision of the cache's last answer to such a list. Locked while one is under way.
    reached: Arc<Mutex<u64>>,
}

impl PodCache {
    pub fn new(lane: Lane, supervisor: Supervisor) -> Self {
        Self { lane, supervisor, revision: SharedRead::default(), reached: Arc::default() }
    }

    /// The pods as of some time after the call.
    pub async fn list(&self, params: ListParams) -> Result<Vec<Pod>, ApiError> {
        let revision = self.revision.get(self.current_revision()).await?;
        let params = params.at(&revision).matching(VersionMatch::NotOlderThan);
        let lane = self.lane.clone();
        let list = async move {
            let (all, mut pods) = (resource::<v1::Pod>(None), Vec::new());
            let listed = lane.list_within(&all, params, ONE_ANSWER_BYTES, |pod| pods.push(pod));
            listed.await.map(|version| (version, pods))
        };

        // Comparing revisions only decides who waits. The API server sees to freshness either way.
        let mut reached = Arc::clone(&self.reached).lock_owned().await;
        if revision.parse().is_ok_and(|revision: u64| revision <= *reached) {
            drop(reached);
            return Ok(list.await?.1);
        }
        let (answer, answered) = oneshot::channel();
        self.supervisor.spawn("a list that waits for the watch cache", async move {
            drop(answer.send(list.await.map(|(version, pods)| {
                *reached = version.parse().unwrap_or_default();
                pods
            })));
        });
        answered.await.map_err(ApiError::broken)?
    }

    /// Any consistent list of pods carries it. One for a single name is cheapest.
    async fn current_revision(&self) -> Result<String, ApiError> {
        let one_name = ListParams::default().fields(&format!("metadata.name={CANARY_POD}"));
        let list = resource::<v1::Pod>(Some("default")).list(&one_name);
        let revision = self.lane.call::<Page<IgnoredAny>>(list).await?.metadata.resource_version;
        if matches!(revision.as_str(), "" | "0") {
            return Err(ApiError::Broken("a list came without a resource version".to_owned()));
        }
        Ok(revision)
    }
}

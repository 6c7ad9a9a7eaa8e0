//! Reading pods. The server never watches them, so every answer here is fresh.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use k8s_openapi::api::core::v1;
use kube::api::{ListParams, VersionMatch};
use lastcall_client::internal::CANARY_POD;
use lastcall_rules::text::is_object_name;
use lastcall_rules::{Pod, PodId};
use serde::de::IgnoredAny;
use tokio::time::sleep;

use super::api::{ApiError, Lane, Page, resource};

const PAGE_SIZE: u32 = 500;
/// The watch cache cannot page. A node with more than this is left to the paged list.
const MAX_CACHED_BYTES: usize = 4 << 20;
/// A consistent list that is done by then needs no help, and the API server is spared the rest.
const SCAN_HEAD_START: Duration = Duration::from_millis(25);
const CACHE_HEAD_START: Duration = Duration::from_millis(500);

pub async fn read(lane: &Lane, pod: &PodId) -> Result<Option<Pod>, ApiError> {
    if !is_object_name(&pod.namespace) {
        return Ok(None);
    }
    lane.get(&resource::<v1::Pod>(Some(&pod.namespace)), &pod.name).await
}

#[derive(Clone, Copy)]
pub enum Phases {
    All,
    Unfinished,
}

/// Lists one node's pods as of some time after the call.
///
/// Two lists are that fresh. A consistent list always works, but on an older etcd it scans every
/// pod in the cluster. The watch cache has an index by node, and can be told to catch up with
/// etcd's current revision first, but there it only does so when some pod changes. So they race,
/// and the last winner gets a head start.
pub struct PodLister {
    scans: Lane,
    cached: Lane,
    cache_won: AtomicBool,
}

impl PodLister {
    pub fn new(scans: Lane, cached: Lane) -> Self {
        Self { scans, cached, cache_won: AtomicBool::new(false) }
    }

    pub async fn fold<T: Default>(
        &self,
        node: &str,
        phases: Phases,
        each: impl Fn(&mut T, &Pod),
    ) -> Result<T, ApiError> {
        if !is_object_name(node) {
            return Ok(T::default());
        }
        let params = ListParams::default().fields(&match phases {
            Phases::All => format!("spec.nodeName={node}"),
            Phases::Unfinished => {
                format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed")
            }
        });
        let cache_first = self.cache_won.load(Relaxed);
        let scan = async {
            if cache_first {
                sleep(CACHE_HEAD_START).await;
            }
            let (mut folded, all) = (T::default(), resource::<v1::Pod>(None));
            let params = params.clone().limit(PAGE_SIZE);
            self.scans.list(&all, params, |pod| each(&mut folded, &pod)).await.map(|_| folded)
        };
        let cached = async {
            if !cache_first {
                sleep(SCAN_HEAD_START).await;
            }
            self.list_from_cache(params.clone()).await
        };
        tokio::select! {
            folded = scan => {
                self.cache_won.store(false, Relaxed);
                folded
            }
            Ok(pods) = cached => {
                self.cache_won.store(true, Relaxed);
                let mut folded = T::default();
                for pod in &pods {
                    each(&mut folded, pod);
                }
                Ok(folded)
            }
        }
    }

    async fn list_from_cache(&self, params: ListParams) -> Result<Vec<Pod>, ApiError> {
        // Any consistent list of pods carries the current revision. One for a single name is cheapest.
        let one_name = ListParams::default().fields(&format!("metadata.name={CANARY_POD}"));
        let current = resource::<v1::Pod>(Some("default")).list(&one_name);
        let current: Page<IgnoredAny> = self.cached.call(current).await?;
        let revision = current.metadata.resource_version;
        if matches!(revision.as_str(), "" | "0") {
            return Err(ApiError::Broken("a list came without a resource version".to_owned()));
        }
        let params = params.at(&revision).matching(VersionMatch::NotOlderThan);
        let all = resource::<v1::Pod>(None).list(&params);
        let page: Page<Pod> = self.cached.call_within(all, MAX_CACHED_BYTES).await?;
        Ok(page.items.unwrap_or_default())
    }
}

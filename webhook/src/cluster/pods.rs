//! Reading pods. The server never watches them, so every answer here is fresh.

use std::sync::Mutex;
use std::time::Duration;

use k8s_openapi::api::core::v1;
use kube::api::{ListParams, VersionMatch};
use lastcall_api::CANARY_POD;
use lastcall_api::list::Page;
use lastcall_rules::text::is_object_name;
use lastcall_rules::{Pod, PodId};
use serde::de::IgnoredAny;
use tokio::sync::{AcquireError, Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, sleep_until};

use super::api::{ApiError, Lane, MAX_ANSWER_BYTES, resource, within};
use crate::sync::lock;

const LARGE_PAGE: u32 = 10_000;
const SMALL_PAGE: u32 = 250;
/// A node with more pods than fit in this is left to the small pages. The watch cache has none.
const ONE_ANSWER_BYTES: usize = 4 << 20;
/// A consistent list that is done by then needs no help, and the API server is spared the rest.
const SCAN_HEAD_START: Duration = Duration::from_millis(25);
const CACHE_HEAD_START: Duration = Duration::from_millis(500);
const SCANS_AT_ONCE: usize = 2;
const SCAN_DEADLINE: Duration = Duration::from_secs(60);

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
    lane: Lane,
    cache_lane: Lane,
    scans: Semaphore,
    /// When the cache last answered, unless a scan has won since.
    cache_answered: Mutex<Option<Instant>>,
}

impl PodLister {
    pub fn new(lane: Lane, cache_lane: Lane) -> Self {
        Self {
            lane,
            cache_lane,
            scans: Semaphore::new(SCANS_AT_ONCE),
            cache_answered: Mutex::default(),
        }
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
        let (began, cache_failed) = (Instant::now(), Notify::new());
        let cached = async {
            if lock(&self.cache_answered).is_none() {
                sleep(SCAN_HEAD_START).await;
            }
            self.list_from_cache(params.clone()).await.inspect_err(|_| cache_failed.notify_one())
        };
        let scan = within(SCAN_DEADLINE, async {
            let _turn = tokio::select! {
                turn = self.turn_to_scan(began) => turn,
                () = cache_failed.notified() => self.scans.acquire().await,
            };
            self.scan(params.clone(), &each).await
        });
        tokio::select! {
            folded = scan => {
                lock(&self.cache_answered).take_if(|answered| *answered < began);
                folded
            }
            Ok(pods) = cached => {
                *lock(&self.cache_answered) = Some(Instant::now());
                let mut folded = T::default();
                for pod in &pods {
                    each(&mut folded, pod);
                }
                Ok(folded)
            }
        }
    }

    /// While the cache answers anyone, pods are changing and it is only busy. A scan would make
    /// that worse.
    async fn turn_to_scan(&self, began: Instant) -> Result<SemaphorePermit<'_>, AcquireError> {
        loop {
            let turn = self.scans.acquire().await?;
            let due = lock(&self.cache_answered).map(|at| at.max(began) + CACHE_HEAD_START);
            let Some(due) = due.filter(|due| *due > Instant::now()) else { return Ok(turn) };
            drop(turn);
            sleep_until(due).await;
        }
    }

    /// The page size is also how many pods the API server scans at a time, and small steps are
    /// slow. So small pages are only for a node whose pods do not fit in one answer.
    async fn scan<T: Default>(
        &self,
        params: ListParams,
        each: impl Fn(&mut T, &Pod),
    ) -> Result<T, ApiError> {
        let all = resource::<v1::Pod>(None);
        let list = async |page_size: u32, max_bytes: usize| {
            let (mut folded, params) = (T::default(), params.clone().limit(page_size));
            let listed =
                self.lane.list_within(&all, params, max_bytes, |pod| each(&mut folded, &pod));
            listed.await.map(|_| folded)
        };
        match list(LARGE_PAGE, ONE_ANSWER_BYTES).await {
            Err(ApiError::TooLarge(_)) => {}
            listed => return listed,
        }
        list(SMALL_PAGE, MAX_ANSWER_BYTES).await
    }

    async fn list_from_cache(&self, params: ListParams) -> Result<Vec<Pod>, ApiError> {
        // Any consistent list of pods carries the current revision. One for a single name is cheapest.
        let one_name = ListParams::default().fields(&format!("metadata.name={CANARY_POD}"));
        let current = resource::<v1::Pod>(Some("default")).list(&one_name);
        let current: Page<IgnoredAny> = self.cache_lane.call(current).await?;
        let revision = current.metadata.resource_version;
        if matches!(revision.as_str(), "" | "0") {
            return Err(ApiError::Broken("a list came without a resource version".to_owned()));
        }
        let params = params.at(&revision).matching(VersionMatch::NotOlderThan);
        let (all, mut pods) = (resource::<v1::Pod>(None), Vec::new());
        self.cache_lane.list_within(&all, params, ONE_ANSWER_BYTES, |pod| pods.push(pod)).await?;
        Ok(pods)
    }
}

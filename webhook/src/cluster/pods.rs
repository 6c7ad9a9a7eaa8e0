//! Reading and evicting pods. Nothing here is kept, so every answer is fresh.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use lastcall_rules::departures::tracker::MAX_PODS;
use lastcall_rules::pods::kinds::Duty;
use lastcall_rules::text::is_object_name;
use lastcall_rules::{Config, Pod, PodId};
use moka::sync::Cache;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::{AcquireError, Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};

use super::api::{self, ApiError, Lane, MAX_ANSWER_BYTES, resource, within};
use super::pod_cache::{ONE_ANSWER_BYTES, PodCache};
use super::sweep::{Queue, sweep};
use crate::supervisor::Supervisor;
use crate::sync::lock;

const LARGE_PAGE: u32 = 10_000;
const SMALL_PAGE: u32 = 250;
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
const OVERSIZED_NODES: u64 = 1000;
const OVERSIZED_FOR: Duration = Duration::from_secs(30 * 60);
/// A consistent list that is done by then needs no help, and the API server is spared the rest.
const SCAN_HEAD_START: Duration = Duration::from_millis(25);
const CACHE_HEAD_START: Duration = Duration::from_millis(500);
/// Leaves an eviction's review the time to answer.
const OWNER_DEADLINE: Duration = Duration::from_secs(1);
const SCANS_AT_ONCE: usize = 2;
const SCAN_DEADLINE: Duration = Duration::from_secs(60);

pub async fn read(lane: &Lane, pod: &PodId) -> Result<Option<Pod>, ApiError> {
    if !is_object_name(&pod.namespace) {
        return Ok(None);
    }
    lane.get(&resource::<v1::Pod>(Some(&pod.namespace)), &pod.name).await
}

/// What the pod's owner says of it. Only `letFinish` brings the right to ask.
pub async fn duty(lane: &Lane, config: &Config, pod: &Pod) -> Duty {
    let Some(owner) = pod.supervisor().filter(|_| config.gates.let_finish) else {
        return Duty::Unknown;
    };
    let collection = Request::new(&owner.collection);
    let read = within(OWNER_DEADLINE, lane.get(&collection, owner.name)).await;
    read.ok().flatten().map_or(Duty::Unknown, |read| owner.duty(&read))
}

/// A strategic merge patch.
pub async fn patch(lane: &Lane, pod: &Pod, patch: Value) -> Result<Pod, ApiError> {
    let pods = resource::<v1::Pod>(Some(&pod.metadata.namespace));
    lane.call(pods.patch(&pod.metadata.name, &PatchParams::default(), &Patch::Strategic(patch)))
        .await
}

/// Never a namesake of the pod, and with a version, only that one.
pub async fn evict(lane: &Lane, pod: &PodId, version: Option<&str>) -> Result<(), ApiError> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid, "resourceVersion": version}},
    });
    let (pods, body) = (resource::<v1::Pod>(Some(&pod.namespace)), api::json(&eviction)?);
    let call = pods.create_subresource("eviction", &pod.name, &PostParams::default(), body);
    lane.call::<IgnoredAny>(call).await.map(drop)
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
/// and the last winner gets a head start. When many wait to scan, one sweep serves them all.
pub struct PodLister {
    lane: Lane,
    cache: PodCache,
    supervisor: Supervisor,
    scans: Arc<Semaphore>,
    queue: Queue,
    /// When the cache last answered, unless a scan has won since.
    cache_answered: Mutex<Option<Instant>>,
    /// Nodes whose pods did not fit in one answer, so that it is not tried again.
    oversized: Cache<String, ()>,
}

impl PodLister {
    pub fn new(lane: Lane, cache_lane: Lane, supervisor: Supervisor) -> Self {
        Self {
            lane,
            cache: PodCache::new(cache_lane, supervisor.clone()),
            supervisor,
            scans: Arc::new(Semaphore::new(SCANS_AT_ONCE)),
            queue: Queue::default(),
            cache_answered: Mutex::default(),
            oversized: Cache::builder()
                .max_capacity(OVERSIZED_NODES)
                .time_to_live(OVERSIZED_FOR)
                .build(),
        }
    }

    fn is_oversized(&self, node: &str) -> bool {
        self.oversized.contains_key(node)
    }

    pub async fn unfinished(&self, node: &str) -> Result<Vec<Pod>, ApiError> {
        let collect = |pods: &mut Vec<Pod>, pod: &Pod| {
            pods.extend((pods.len() < MAX_PODS).then(|| pod.clone().slimmed()));
        };
        self.fold(node, Phases::Unfinished, collect).await
    }

    pub async fn fold<T: Default + Send + 'static>(
        &self,
        node: &str,
        phases: Phases,
        each: impl Fn(&mut T, &Pod) + Send + Sync + 'static,
    ) -> Result<T, ApiError> {
        if !is_object_name(node) {
            return Ok(T::default());
        }
        let params = ListParams::default().fields(&match phases {
            Phases::All => format!("spec.nodeName={node}"),
            Phases::Unfinished => format!("spec.nodeName={node},{UNFINISHED}"),
        });
        let (each, began, cache_failed) = (Arc::new(each), Instant::now(), Notify::new());
        let cached = async {
            if lock(&self.cache_answered).is_none() {
                sleep(SCAN_HEAD_START).await;
            }
            let listed = Box::pin(self.list_from_cache(node, params.clone())).await;
            listed.inspect_err(|_| cache_failed.notify_one())
        };
        let scan = within(SCAN_DEADLINE, async {
            let turn = async {
                tokio::select! {
                    turn = self.turn_to_scan(began) => turn,
                    () = cache_failed.notified() => Arc::clone(&self.scans).acquire_owned().await,
                }
            };
            let turn = async { turn.await.map_err(ApiError::broken) };
            let _turn = match phases {
                Phases::All => turn.await?,
                Phases::Unfinished => match self.sweep_or_turn(node, &each, turn).await? {
                    Ok(swept) => return Ok(swept),
                    Err(turn) => turn,
                },
            };
            Box::pin(self.scan(node, params.clone(), &*each)).await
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

    /// What a sweep found, or else the turn to scan for this node alone.
    async fn sweep_or_turn<T: Default + Send + 'static>(
        &self,
        node: &str,
        each: &Arc<impl Fn(&mut T, &Pod) + Send + Sync + 'static>,
        turn: impl Future<Output = Result<OwnedSemaphorePermit, ApiError>>,
    ) -> Result<Result<T, OwnedSemaphorePermit>, ApiError> {
        let folded = Arc::<Mutex<T>>::default();
        let (into, each) = (Arc::clone(&folded), Arc::clone(each));
        let mut place = self.queue.join(node, move |pod| each(&mut lock(&into), pod));
        tokio::select! {
            biased;
            _ = &mut place.taken => {}
            turn = turn => {
                let turn = turn?;
                let Some(crowd) = self.queue.take_crowd() else { return Ok(Err(turn)) };
                let params = ListParams::default().fields(&format!("spec.nodeName!=,{UNFINISHED}"));
                let sweep = within(SCAN_DEADLINE, sweep(self.lane.clone(), params, crowd).map(Ok));
                // A task of its own, as the caller that starts it may give up before the others.
                self.supervisor.spawn("a sweep of the pods", sweep.map(|_| drop(turn)));
            }
        }
        place
            .done
            .await
            .map_err(|_| ApiError::Timeout(SCAN_DEADLINE))?
            .map_err(ApiError::Broken)?;
        Ok(Ok(std::mem::take(&mut *lock(&folded))))
    }

    /// While the cache answers anyone, pods are changing and it is only busy. A scan would make
    /// that worse.
    async fn turn_to_scan(&self, began: Instant) -> Result<OwnedSemaphorePermit, AcquireError> {
        loop {
            let turn = Arc::clone(&self.scans).acquire_owned().await?;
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
        node: &str,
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
        if !self.is_oversized(node) {
            match list(LARGE_PAGE, ONE_ANSWER_BYTES).await {
                Err(ApiError::TooLarge(_)) => self.oversized.insert(node.to_owned(), ()),
                listed => return listed,
            }
        }
        list(SMALL_PAGE, MAX_ANSWER_BYTES).await
    }

    async fn list_from_cache(&self, node: &str, params: ListParams) -> Result<Vec<Pod>, ApiError> {
        if self.is_oversized(node) {
            return Err(ApiError::TooLarge(ONE_ANSWER_BYTES));
        }
        let listed = self.cache.list(params).await;
        if matches!(listed, Err(ApiError::TooLarge(_))) {
            self.oversized.insert(node.to_owned(), ());
        }
        listed
    }
}

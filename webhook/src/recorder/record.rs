//! Writes the record that outlives events, away from the request path, and prunes it.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams, Preconditions};
use kube::core::{PartialObjectMeta, Request};
use lastcall_api::{
    Happening, RECORD_HEARTBEAT, RecordEntry, RecordPage, RecordedPod, ScaleDownRecord,
};
use lastcall_rules::PodId;
use lastcall_rules::history::{Ended, Retention};
use moka::future::Cache;
use prometheus_client::metrics::counter::Counter;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};

use super::pages::Pages;
use crate::cluster::api::{ApiError, Lane, MAX_ANSWER_BYTES, Outage, resource};
use crate::cluster::pods;
use crate::sync::lock;

/// News waits this long, so that a burst of it is one write.
const PAUSE: Duration = Duration::from_secs(2);
const PRUNE_EVERY: Duration = Duration::from_mins(10);
const PODS_REMEMBERED: u64 = 5000;
const REMEMBERED_FOR: Duration = Duration::from_hours(6);
const LOOK_UPS_PER_PAGE: usize = 40;
/// With this, a list of the pages' metadata is enough to prune them.
const UNTIL_ANNOTATION: &str = lastcall_api::EVENT_UNTIL_ANNOTATION;

pub struct Record {
    pages: Mutex<Pages>,
    /// A verdict names pods without their owners.
    owners: Cache<RecordedPod, Option<String>>,
    saved: moka::sync::Cache<(String, String), ()>,
    pods_saved: Counter,
    /// Held during a write, so that an older version of a page never follows a newer one.
    writing: tokio::sync::Mutex<()>,
}

fn records() -> Request {
    resource::<ScaleDownRecord>(None)
}

impl Record {
    pub fn new(sees_evictions: bool, pods_saved: Counter) -> Self {
        let writer = format!("{:016x}", rand::random::<u64>());
        let first =
            RecordPage { writer, from: Timestamp::now(), sees_evictions, ..RecordPage::default() };
        Self {
            pages: Mutex::new(Pages::new(first)),
            owners: Cache::builder()
                .max_capacity(PODS_REMEMBERED)
                .time_to_idle(REMEMBERED_FOR)
                .build(),
            saved: moka::sync::Cache::builder()
                .max_capacity(PODS_REMEMBERED)
                .time_to_idle(REMEMBERED_FOR)
                .build(),
            pods_saved,
            writing: tokio::sync::Mutex::default(),
        }
    }

    pub fn note(&self, entry: RecordEntry) {
        if entry.kind.saves_pods() && !entry.advisory {
            let is_new = |pod: &&RecordedPod| {
                self.saved.entry((pod.namespace.clone(), pod.name.clone())).or_default().is_fresh()
            };
            self.pods_saved.inc_by(entry.pods.iter().filter(is_new).count() as u64);
        }
        lock(&self.pages).add(entry);
    }

    pub async fn keep(&self, lane: &Lane, retention: Retention) -> Infallible {
        let mut outage = Outage::of("write the record of scale-downs");
        let (mut written, mut pruned, mut pruned_at_page) = (Instant::now(), Instant::now(), 0);
        loop {
            let result = async {
                let beats = written.elapsed() + PAUSE >= RECORD_HEARTBEAT;
                let Some(page) = self.write_due(lane, beats).await? else { return Ok(()) };
                written = Instant::now();
                if page != pruned_at_page || pruned.elapsed() >= PRUNE_EVERY.min(retention.max_age)
                {
                    prune(lane, retention).await?;
                    (pruned, pruned_at_page) = (Instant::now(), page);
                }
                Ok(())
            };
            match result.await {
                Ok(()) => outage.worked(),
                Err(error) => outage.failed(&error),
            }
            sleep(PAUSE).await;
        }
    }

    /// Writes what is left, for a replica that is leaving.
    pub async fn close(&self, lane: &Lane) {
        lock(&self.pages).close();
        drop(self.write_due(lane, false).await);
    }

    /// Gives the number of the last page that it wrote, if any.
    async fn write_due(&self, lane: &Lane, anyway: bool) -> Result<Option<u32>, ApiError> {
        let _turn = self.writing.lock().await;
        let mut last = None;
        loop {
            let due = lock(&self.pages).due(Timestamp::now(), anyway && last.is_none());
            let Some(mut page) = due else { return Ok(last) };
            self.name_owners(lane, &mut page).await;
            write(lane, &page).await.inspect_err(|_| lock(&self.pages).not_written())?;
            lock(&self.pages).written(&page);
            last = Some(page.number);
            if !page.closed {
                return Ok(last);
            }
        }
    }

    async fn name_owners(&self, lane: &Lane, page: &mut RecordPage) {
        let unowned = |entry: &&mut RecordEntry| {
            use Happening::{ClearanceRevoked, DeletionHeld, ScaleDownAborted};
            matches!(entry.kind, ScaleDownAborted | DeletionHeld | ClearanceRevoked)
        };
        let mut look_ups = 0;
        for pod in page.entries.iter_mut().filter(unowned).flat_map(|entry| &mut entry.pods) {
            look_ups += usize::from(!self.owners.contains_key(pod));
            let (namespace, name) = (pod.namespace.as_str().into(), pod.name.as_str().into());
            let id = PodId { namespace, name, uid: None };
            let read = async { pods::read(lane, &id).await.ok().flatten()?.owner() };
            pod.owner = if look_ups <= LOOK_UPS_PER_PAGE {
                self.owners.get_with_by_ref(pod, read).await
            } else {
                self.owners.get(pod).await.flatten()
            };
        }
    }
}

/// Applying creates the page or replaces it, also if it was pruned meanwhile.
async fn write(lane: &Lane, page: &RecordPage) -> Result<(), ApiError> {
    let name = format!("{}-{}", page.writer, page.number);
    let mut record = ScaleDownRecord::new(&name, page.clone());
    record.metadata.annotations = Some([(UNTIL_ANNOTATION.into(), page.until.to_string())].into());
    let call =
        records().patch(&name, &PatchParams::apply("lastcall").force(), &Patch::Apply(record));
    lane.call::<IgnoredAny>(call).await.map(drop)
}

async fn prune(lane: &Lane, retention: Retention) -> Result<(), ApiError> {
    let mut pages = Vec::new();
    let fetch =
        |params: &ListParams| lane.call_within(records().list_metadata(params), MAX_ANSWER_BYTES);
    let each = |page: Result<PartialObjectMeta<ScaleDownRecord>, _>| {
        if let Ok(PartialObjectMeta { metadata, .. }) = page {
            let until =
                metadata.annotations.and_then(|all| all.get(UNTIL_ANNOTATION)?.parse().ok());
            let at = until.or(metadata.creation_timestamp.map(|time| time.0)).unwrap_or_default();
            pages.push((metadata.name.unwrap_or_default(), Ended { at, routine: true }));
        }
        Ok(())
    };
    lastcall_api::list::each(ListParams::default().limit(500), fetch, each).await?;
    for name in retention.surplus(pages.into_iter(), Timestamp::now()) {
        lane.delete(&records(), &name, Preconditions::default()).await?;
    }
    Ok(())
}

//! Writes the record that outlives events, away from the request path, and prunes it.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams, Preconditions};
use kube::core::{PartialObjectMeta, Request};
use lastcall_api::{Outline, RECORD_HEARTBEAT, RecordEntry, RecordPage, ScaleDownRecord};
use lastcall_rules::protocol::history::{Ended, Retention};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use serde::de::IgnoredAny;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::pages::Pages;
use crate::cluster::SharedMember;
use crate::cluster::api::{ApiError, Lane, MAX_ANSWER_BYTES, Outage, resource};
use crate::sync::lock;

/// News waits this long, so that a burst of it is one write.
const PAUSE: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(250);
const PRUNE_EVERY: Duration = Duration::from_mins(10);
const DENIALS_REMEMBERED: u64 = 5000;
/// A pod that is still denied after this long is noted again, so that `--since 1h` shows it.
const DENIAL_REMEMBERED_FOR: Duration = Duration::from_hours(1);

pub struct Record {
    pub writer: String,
    pages: Mutex<Pages>,
    /// The pods and nodes whose denial is on some page, by hash.
    denied: Cache<u64, ()>,
    hasher: RandomState,
    /// Readers take a running replica to have seen everything, so they must hear of a gap at once.
    has_gap: Notify,
    /// Held during a write, so that an older version of a page never follows a newer one.
    writing: tokio::sync::Mutex<()>,
}

fn records() -> Request {
    resource::<ScaleDownRecord>(None)
}

impl Record {
    pub fn new(sees_evictions: bool) -> Self {
        let (writer, now) = (format!("{:016x}", rand::random::<u64>()), Timestamp::now());
        let first = RecordPage {
            from: now,
            until: now,
            sees_evictions,
            has_durations: true,
            ..RecordPage::default()
        };
        Self {
            pages: Mutex::new(Pages::new(RecordPage { writer: writer.clone(), ..first })),
            writer,
            denied: Cache::builder()
                .max_capacity(DENIALS_REMEMBERED)
                .eviction_policy(EvictionPolicy::lru())
                .time_to_live(DENIAL_REMEMBERED_FOR)
                .build(),
            hasher: RandomState::new(),
            has_gap: Notify::new(),
            writing: tokio::sync::Mutex::default(),
        }
    }

    pub fn note(&self, entry: RecordEntry) {
        lock(&self.pages).add(entry);
    }

    /// A retry raises the entry's count while its page is open, and adds nothing afterwards.
    pub fn note_denial(&self, entry: RecordEntry) {
        let pod = entry.pods.first().map(|pod| (pod.key(), &pod.uid));
        let key = self.hasher.hash_one((&entry.node, entry.advisory, pod));
        if self.denied.entry(key).or_default().is_fresh() {
            self.note(entry);
        } else {
            drop(lock(&self.pages).repeat(entry));
        }
    }

    pub fn missed_something(&self) {
        lock(&self.pages).missed_something(Timestamp::now());
    }

    pub fn set_blind(&self, is_blind: bool) {
        lock(&self.pages).set_blind(is_blind);
    }

    pub fn set_asked(&self, is_asked: bool) {
        if lock(&self.pages).set_asked(is_asked, Timestamp::now()) {
            self.has_gap.notify_one();
        }
    }

    /// Covers the time in which this replica runs, holds its Lease, sees the nodes and is asked.
    pub async fn look(&self, member: &SharedMember) -> Infallible {
        loop {
            if member.with(|member, now| member.may_allow(now.moment))
                && lock(&self.pages).looked(Timestamp::now())
            {
                self.has_gap.notify_one();
            }
            sleep(LOOK_EVERY).await;
        }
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
            let _ = timeout(PAUSE, self.has_gap.notified()).await;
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
            let due = lock(&self.pages).due(anyway && last.is_none());
            let Some(page) = due else { return Ok(last) };
            write(lane, &page).await.inspect_err(|_| lock(&self.pages).not_written())?;
            lock(&self.pages).written(&page);
            last = Some(page.number);
            if !page.closed {
                return Ok(last);
            }
        }
    }
}

/// Applying creates the page or replaces it, also if it was pruned meanwhile.
async fn write(lane: &Lane, page: &RecordPage) -> Result<(), ApiError> {
    let name = format!("{}-{}", page.writer, page.number);
    let mut record = ScaleDownRecord::new(&name, page.clone());
    record.metadata.annotations = Some(page.annotations());
    let call =
        records().patch(&name, &PatchParams::apply("lastcall").force(), &Patch::Apply(record));
    lane.call::<IgnoredAny>(call).await.map(drop)
}

/// Pages with a loss on them are the last to make room.
async fn prune(lane: &Lane, retention: Retention) -> Result<(), ApiError> {
    let mut pages = Vec::new();
    let fetch =
        |params: &ListParams| lane.call_within(records().list_metadata(params), MAX_ANSWER_BYTES);
    let each = |page: Result<PartialObjectMeta<ScaleDownRecord>, _>| {
        if let Ok(PartialObjectMeta { metadata, .. }) = page {
            let routine = Outline::stored(&metadata).is_none_or(|outline| !outline.has_losses);
            let created = metadata.creation_timestamp.as_ref().map(|time| time.0);
            let at = RecordPage::latest(&metadata).or(created).unwrap_or_default();
            pages.push((metadata.name.unwrap_or_default(), Ended { at, routine }));
        }
        Ok(())
    };
    lastcall_api::list::each(ListParams::default().limit(500), fetch, each).await?;
    for name in retention.surplus(pages.into_iter(), Timestamp::now()) {
        lane.delete(&records(), &name, Preconditions::default()).await?;
    }
    Ok(())
}

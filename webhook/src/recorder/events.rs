//! Writes Kubernetes events at a bounded rate, away from the request path.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::Request;
use lastcall_api::{
    EVENT_ADVISORY_ANNOTATION, EVENT_CLEARANCE_ANNOTATION, EVENT_LABEL, EVENT_NODE_ANNOTATION,
    EVENT_UNTIL_ANNOTATION,
};
use lastcall_rules::text::is_object_name;
use lastcall_rules::{Moment, PodId};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use prometheus_client::metrics::counter::Counter;
use ring::digest::{SHA256, digest};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::metrics::Metrics;
use super::queue::{About, Event, Occurrences, Once, Queue};
use crate::cluster::api::{ApiError, Lane, Outage, resource};
use crate::sync::lock;

/// At most 20 writes a second.
const PAUSE_AFTER_WRITE: Duration = Duration::from_millis(50);
const PAUSE_BETWEEN_REPEATS: Duration = Duration::from_secs(5);
const WRITE_ATTEMPTS: u32 = 3;
const SERIES_REMEMBERED: u64 = 2000;
/// A repeat after longer than this starts a new event.
const SERIES_GAP: Duration = Duration::from_secs(10 * 60);

/// An event that is stored, and whose count a repeat raises.
#[derive(Clone)]
struct Series {
    name: String,
    count: u32,
    written: Moment,
}

pub struct Events {
    queue: Mutex<Queue>,
    pushed: Notify,
    writing: AtomicBool,
    series: Cache<Event, Series>,
    started: Instant,
    written: Counter,
    dropped_queue_full: Counter,
    dropped_write_failed: Counter,
}

impl Events {
    pub fn new(metrics: &Metrics) -> Self {
        let dropped = |cause| metrics.events_dropped.get_or_create_owned(&[("cause", cause)]);
        Self {
            queue: Mutex::default(),
            pushed: Notify::new(),
            writing: AtomicBool::new(false),
            series: Cache::builder()
                .max_capacity(SERIES_REMEMBERED)
                .eviction_policy(EvictionPolicy::lru())
                .time_to_live(SERIES_GAP)
                .build(),
            started: Instant::now(),
            written: metrics.events_written.clone(),
            dropped_queue_full: dropped("queue_full"),
            dropped_write_failed: dropped("write_failed"),
        }
    }

    pub fn push(&self, event: Event, clearance: Option<String>) {
        let occurrence = Occurrences { clearance, ..self.occurrence() };
        self.enqueue(event, occurrence);
    }

    pub fn push_once(&self, event: Event, once: Once) {
        let occurrence = Occurrences { once: Some(once), ..self.occurrence() };
        self.enqueue(event, occurrence);
    }

    pub async fn flushed(&self) {
        while !lock(&self.queue).is_empty() || self.writing.load(SeqCst) {
            sleep(PAUSE_AFTER_WRITE).await;
        }
    }

    fn occurrence(&self) -> Occurrences {
        let now = Timestamp::now();
        Occurrences {
            count: 1,
            first: now,
            last: now,
            not_before: self.started.elapsed(),
            failed_writes: 0,
            clearance: None,
            once: None,
        }
    }

    fn enqueue(&self, event: Event, occurrences: Occurrences) {
        let refused = lock(&self.queue).push(event, occurrences);
        match refused {
            None => self.pushed.notify_one(),
            Some(occurrences) => drop_counted(occurrences, &self.dropped_queue_full),
        }
    }

    /// The event to write now, if any, and whether nothing else waits.
    fn next_due(&self) -> (Option<(Event, Occurrences)>, bool) {
        let (mut queue, now) = (lock(&self.queue), self.started.elapsed());
        let next = loop {
            let Some((event, occurrences)) = queue.pop(now) else { break None };
            match self.series.get(&event).map(|series| series.written + PAUSE_BETWEEN_REPEATS) {
                // It has just left its place, so there is room.
                Some(not_before) if not_before > now => {
                    queue.push(event, Occurrences { not_before, ..occurrences });
                }
                _ => break Some((event, occurrences)),
            }
        };
        self.writing.store(next.is_some(), SeqCst);
        (next, queue.is_empty())
    }

    async fn write(
        &self,
        lane: &Lane,
        instance: Option<&str>,
        event: &Event,
        new: &Occurrences,
    ) -> Result<(), ApiError> {
        let events = events_beside(event)?;
        let series = if let Some(Series { name, count, .. }) = self.series.get(event) {
            let count = count.saturating_add(new.count).min(i32::MAX.unsigned_abs());
            let patch = json!({
                "metadata": {"annotations": {EVENT_CLEARANCE_ANNOTATION: new.clearance}},
                "count": count,
                "lastTimestamp": Time(new.last),
            });
            let patched = lane.merge::<IgnoredAny>(&events, &name, patch).await;
            if patched.as_ref().is_err_and(ApiError::is_not_found) {
                self.series.invalidate(event);
            }
            patched.map(|_| (name, count))
        } else {
            let name = name(new.once.as_ref());
            let created =
                lane.create::<IgnoredAny>(&events, &object(instance, event, &name, new)).await;
            created.map(|_| (name, new.count))
        };
        let (name, count) = series?;
        self.written.inc();
        if new.once.is_none() {
            self.series
                .insert(event.clone(), Series { name, count, written: self.started.elapsed() });
        }
        Ok(())
    }

    pub(super) async fn write_queued(&self, lane: &Lane, instance: Option<&str>) -> Infallible {
        let mut outage = Outage::of("write events");
        loop {
            let (next, idle) = self.next_due();
            match next {
                None if idle => self.pushed.notified().await,
                None => {}
                Some((event, mut occurrences)) => {
                    let written = match self.write(lane, instance, &event, &occurrences).await {
                        Err(error) if error.is_conflict() && occurrences.once.is_some() => {
                            was_first(lane, instance, &event, &occurrences).await
                        }
                        written => written.map(|()| true),
                    };
                    match written {
                        Ok(is_ours) => {
                            outage.worked();
                            if is_ours {
                                report(occurrences);
                            }
                        }
                        Err(error) => {
                            if !error.is_not_found() {
                                outage.failed(&error);
                            }
                            occurrences.failed_writes += 1;
                            occurrences.not_before =
                                self.started.elapsed() + Duration::from_secs(1);
                            if occurrences.failed_writes < WRITE_ATTEMPTS {
                                self.enqueue(event, occurrences);
                            } else {
                                drop_counted(occurrences, &self.dropped_write_failed);
                            }
                        }
                    }
                }
            }
            sleep(PAUSE_AFTER_WRITE).await;
        }
    }
}

fn events_beside(event: &Event) -> Result<Request, ApiError> {
    let namespace = match &event.about {
        // Where kubectl looks for the events of an object that has no namespace.
        About::Node => "default",
        About::Pod(it) | About::Deployment(it) if is_object_name(&it.namespace) => &it.namespace,
        _ => return Err(ApiError::Broken("no namespace has that name".to_owned())),
    };
    Ok(resource::<v1::Event>(Some(namespace)))
}

/// Whether an event that is there already is an earlier try of ours, which was stored after all.
async fn was_first(
    lane: &Lane,
    instance: Option<&str>,
    event: &Event,
    occurrences: &Occurrences,
) -> Result<bool, ApiError> {
    if occurrences.failed_writes == 0 {
        return Ok(false);
    }
    // An empty patch answers with the event, so lastcall needs no right to read everyone's events.
    let stored: v1::Event =
        lane.merge(&events_beside(event)?, &name(occurrences.once.as_ref()), json!({})).await?;
    Ok(stored.reporting_instance.unwrap_or_default() == instance.unwrap_or_default())
}

fn report(occurrences: Occurrences) {
    if let Some(once) = occurrences.once {
        (once.report)();
    }
}

/// With no event to say who was first, every member reports: twice is better than never.
fn drop_counted(occurrences: Occurrences, dropped: &Counter) {
    dropped.inc_by(occurrences.count.into());
    report(occurrences);
}

fn name(once: Option<&Once>) -> String {
    let Some(once) = once else { return format!("lastcall.{:032x}", rand::random::<u128>()) };
    let hash = digest(&SHA256, once.identity.as_bytes());
    hash.as_ref().iter().take(16).fold("lastcall.".to_owned(), |mut name, byte| {
        let _ = write!(name, "{byte:02x}");
        name
    })
}

fn object(instance: Option<&str>, event: &Event, name: &str, occurrences: &Occurrences) -> Value {
    // As the kubelet does, give the node's name as its UID: `kubectl describe node` looks for that.
    let node = json!({"apiVersion": "v1", "kind": "Node", "name": event.node, "uid": event.node});
    let named = |version: &str, kind: &str, it: &PodId| json!({"apiVersion": version, "kind": kind, "namespace": it.namespace, "name": it.name, "uid": it.uid});
    let (about, related) = match &event.about {
        About::Node => (node, None),
        About::Pod(pod) => (named("v1", "Pod", pod), Some(node)),
        About::Deployment(deployment) => (named("apps/v1", "Deployment", deployment), Some(node)),
    };
    let until = event.until.map(|until| format!("{until:.0}"));
    let annotations = [
        (EVENT_UNTIL_ANNOTATION, until.as_deref()),
        (EVENT_NODE_ANNOTATION, Some(event.node.as_str())),
        (EVENT_CLEARANCE_ANNOTATION, occurrences.clearance.as_deref()),
        (EVENT_ADVISORY_ANNOTATION, event.advisory.then_some("true")),
    ];
    let annotations: Value =
        annotations.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "labels": {EVENT_LABEL: "true"}, "annotations": annotations},
        "involvedObject": about,
        "related": related,
        "type": if event.reason.is_normal() { "Normal" } else { "Warning" },
        "reason": format!("{:?}", event.reason),
        "message": event.message,
        "count": occurrences.count,
        "firstTimestamp": Time(occurrences.first),
        "lastTimestamp": Time(occurrences.last),
        "source": {"component": "lastcall"},
        "reportingComponent": "lastcall",
        "reportingInstance": instance,
    })
}

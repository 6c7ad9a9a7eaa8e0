//! Counts what becomes of pods as `audit` does. Several replicas may see the same thing, so the
//! one whose event is stored counts it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use lastcall_api::{Fate, RecordedPod};
use lastcall_rules::departures::fate::{EndedBy, PodOutcome};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use super::events::Events;
use super::metrics::Metrics;
use super::queue::{About, Event, EventReason, Once};

const PODS_REMEMBERED: u64 = 5000;
const REMEMBERED_FOR: Duration = Duration::from_hours(6);

pub struct Outcomes {
    metrics: Arc<Metrics>,
    events: Arc<Events>,
    /// What this replica has reported, by hash. An event expires after an hour.
    reported: Cache<u64, ()>,
    hasher: RandomState,
}

impl Outcomes {
    pub fn new(metrics: Arc<Metrics>, events: Arc<Events>) -> Self {
        let reported = Cache::builder()
            .max_capacity(PODS_REMEMBERED)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(REMEMBERED_FOR);
        Self { metrics, events, reported: reported.build(), hasher: RandomState::new() }
    }

    pub fn has_counted(&self, pod: &RecordedPod, outcome: PodOutcome) -> bool {
        self.reported.contains_key(&self.hasher.hash_one(identity(pod, outcome)))
    }

    pub fn count(&self, pod: &RecordedPod, node: &str) {
        let Some(Fate {
            outcome: Some(outcome),
            prediction: None,
            ended_by,
            saved,
            work_seconds,
            ..
        }) = pod.fate
        else {
            return;
        };
        let (reason, what, counter) = match (outcome, ended_by) {
            (PodOutcome::Finished, _) => (
                EventReason::JobFinished,
                "finished while it was waited for on",
                Some(self.metrics.jobs_finished.clone()),
            ),
            (PodOutcome::Evicted, Some(EndedBy::Limit)) => (
                EventReason::JobEvictedAtLimit,
                "had not finished by its limit, and was evicted from",
                Some(self.metrics.jobs_evicted_at_limit.clone()),
            ),
            (PodOutcome::Lost, _) => (
                EventReason::PodLost,
                "died with the machine of",
                Some(self.metrics.pods_lost(false)),
            ),
            _ if saved => (EventReason::PodSaved, "was saved from the removal of", None),
            _ => return,
        };
        let identity = identity(pod, outcome);
        if !self.reported.entry(self.hasher.hash_one(&identity)).or_default().is_fresh() {
            return;
        }
        let counters = [counter, saved.then(|| self.metrics.pods_saved.clone())];
        let work = self.metrics.job_seconds_saved.clone();
        let report = Box::new(move || {
            for counter in counters.iter().flatten() {
                counter.inc();
            }
            work.inc_by(work_seconds.unwrap_or(0).into());
        });
        let message = format!("pod {pod} {what} node {node}");
        let event = Event::new(reason, About::Pod(pod.into()), node, &message);
        self.events.push_once(event, Once { identity, report });
    }
}

fn identity(pod: &RecordedPod, outcome: PodOutcome) -> String {
    format!("{outcome:?} {:?} {:?}", pod.key(), pod.uid)
}

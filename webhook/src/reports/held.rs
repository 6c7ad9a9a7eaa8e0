//! Follows the jobs that a gate waits for, to tell which finished and how long their nodes waited.

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::{Happening, RecordEntry, RecordedPod};
use lastcall_rules::{Pod, PodId};
use tokio::time::sleep;

use crate::cluster::api::Lane;
use crate::cluster::pods;
use crate::recorder::Recorder;
use crate::sync::lock;

const CAPACITY: usize = 1000;
const INTERVAL: Duration = Duration::from_secs(5);
const READS_PER_INTERVAL: usize = 20;

#[derive(Clone)]
struct Held {
    id: PodId,
    pod: RecordedPod,
    node: String,
    until: Timestamp,
}

/// In the order in which they are read.
#[derive(Default)]
pub struct HeldJobs(Mutex<VecDeque<Held>>);

impl HeldJobs {
    pub fn hold(&self, id: &PodId, node: &str, until: Timestamp) {
        let mut jobs = lock(&self.0);
        if let Some(known) = jobs.iter_mut().find(|known| known.id == *id) {
            known.until = until;
        } else if jobs.len() < CAPACITY {
            jobs.push_back(Held { id: id.clone(), pod: id.into(), node: node.to_owned(), until });
        }
    }

    pub fn evicted(&self, id: &PodId) {
        lock(&self.0).retain(|held| held.id != *id);
    }

    /// `is_draining` says whether a node still exists and is tainted or cordoned.
    pub async fn follow(
        self: Arc<Self>,
        lane: Lane,
        recorder: Arc<Recorder>,
        is_draining: impl Fn(&str) -> bool,
    ) -> Infallible {
        loop {
            sleep(INTERVAL).await;
            let due: Vec<Held> = {
                let mut jobs = lock(&self.0);
                let nodes: HashSet<&str> = jobs.iter().map(|held| &*held.node).collect();
                recorder.metrics.node_hold_seconds.inc_by(INTERVAL.as_secs() * nodes.len() as u64);
                let count = jobs.len().min(READS_PER_INTERVAL);
                jobs.rotate_left(count);
                jobs.iter().rev().take(count).cloned().collect()
            };
            for held in due {
                let Ok(pod) = pods::read(&lane, &held.id).await else { continue };
                let pod = pod.filter(|pod| held.id.is(pod));
                self.update(&held, pod.as_ref(), is_draining(&held.node), &recorder);
            }
        }
    }

    fn update(&self, held: &Held, pod: Option<&Pod>, is_draining: bool, recorder: &Recorder) {
        let (now, mut jobs) = (Timestamp::now(), lock(&self.0));
        let Some(place) = jobs.iter().position(|known| known.id == held.id) else { return };
        let named = pod.map_or_else(|| held.pod.clone(), RecordedPod::from);
        let runs = |pod: &Pod| !pod.is_finished() && pod.metadata.deletion_timestamp.is_none();
        if pod.is_some_and(runs) && is_draining && now < held.until {
            jobs.get_mut(place).into_iter().for_each(|job| job.pod = named.clone());
            return;
        }
        jobs.remove(place);
        // A drain deletes a finished pod at once, so one that has gone in time counts too.
        let has_finished = |pod: &Pod| {
            pod.status.phase == "Succeeded"
                || (pod.is_finished() && pod.metadata.deletion_timestamp.is_none())
        };
        if pod.map_or(now < held.until, has_finished) {
            recorder.metrics.jobs_finished.inc();
            let message = format!("pod {named} finished while node {} waited for it", held.node);
            let entry = RecordEntry::new(Happening::JobFinished, &held.node, &message, now);
            recorder.record.note(entry.about([named], 1));
        }
    }
}

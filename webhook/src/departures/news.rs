//! Puts what a task has seen into the record and the events.

use jiff::Timestamp;
use lastcall_api::{Fate, Happening, RecordEntry, RecordedPod};
use lastcall_rules::Departure;
use lastcall_rules::departures::fate::PodOutcome;
use lastcall_rules::departures::loss::Cause;
use lastcall_rules::departures::story::Hold;
use lastcall_rules::departures::tracker::News;
use lastcall_rules::protocol::verdict::PodList;

use super::task::Task;
use crate::clearance;
use crate::recorder::{About, Event, EventReason, Once};

pub fn report(task: &Task, departure: &Departure, news: Vec<News>) {
    let (node, recorder, enforced) = (&task.node, &task.of.recorder, departure.is_enforced());
    let (mut jobs, mut latest) = (PodList::default(), None);
    for News { pod, story, outcome, ended_by } in news {
        let waits = if enforced { "waits" } else { "would have waited" };
        // A message names no pod, so that a reader can share it among a node's entries.
        let (kind, message) = match (outcome, story.hold) {
            (None, hold) => (
                if hold == Some(Hold::Eviction) {
                    Happening::EvictionHeld
                } else {
                    Happening::DeletionHeld
                },
                format!("node {node} {waits} for the job to finish"),
            ),
            (Some(PodOutcome::Evicted), _) => {
                (Happening::PodEvicted, format!("the pod was evicted from node {node}"))
            }
            (Some(PodOutcome::Lost), _) => (
                Happening::PodLost,
                format!("the job died when the machine of node {node} went down"),
            ),
            (Some(PodOutcome::Finished), _) if story.is_held() => {
                (Happening::JobFinished, format!("the job finished on node {node}"))
            }
            _ => (Happening::WaitEnded, format!("the job is no longer waited for on node {node}")),
        };
        if kind == Happening::DeletionHeld {
            jobs.push(pod.id());
            latest = latest.max(story.until);
        }
        let (prediction, saved) = (story.prediction, story.is_saved(outcome));
        let cause = (outcome == Some(PodOutcome::Lost)).then_some(Cause::Interrupted);
        let work_seconds = story.work.filter(|_| saved);
        let fate = Fate { outcome, ended_by, cause, prediction, saved, work_seconds };
        let entry = RecordEntry {
            advisory: prediction.is_some(),
            first: story.since.filter(|_| outcome.is_some()),
            cause,
            requester: story.requester,
            taint: departure.taint().map(|taint| taint.key.clone()),
            until: story.hold.and(story.until),
            ..RecordEntry::new(kind, node, &message, Timestamp::now())
        };
        recorder.ended(entry.about([RecordedPod::from(&*pod).with(fate)], 1));
    }
    let Some(until) = latest else { return };
    let message = format!(
        "the termination of node {node} {}: {}, and the drain would not wait. The node does, until \
         {until:.0} at the latest",
        if enforced { "is held" } else { "would have been held" },
        clearance::blocked(node, &jobs, &PodList::default()).1
    );
    let event = Event::new(EventReason::DeletionHeld, About::Node, node, &message);
    let once = Once::named(message);
    recorder.events.push_once(Event { advisory: !enforced, until: Some(until), ..event }, once);
}

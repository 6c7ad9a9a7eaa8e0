//! Events waiting to be written: bounded, with repeats folded into a count.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use jiff::Timestamp;
use lastcall_api::{Happening, RecordEntry};
use lastcall_rules::text::plain;
use lastcall_rules::{Moment, PodId};

/// The API's limit for an event's note.
const MAX_MESSAGE_BYTES: usize = 1024;

/// Each has room of its own, so that a flood of one crowds no other out. They are written in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Class {
    Important,
    LostPod,
    Routine,
    /// One for each try at a pod.
    Frequent,
    /// One for each pod whose end is counted.
    Counted,
}

impl Class {
    fn room(self) -> usize {
        if self == Self::Frequent { 1000 } else { 5000 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EventReason {
    BindingRejected,
    ScaleDownAborted,
    ScaleDownCleared,
    ScaleDownUnverified,
    DeletionHeld,
    EvictionHeld,
    AnnotationNotUnderstood,
    PodSteered,
    StuckTaint,
    ClearanceRevoked,
    ClearanceUnreadable,
    WorkloadLost,
    PodLost,
    PodSaved,
    JobFinished,
    JobEvictedAtLimit,
    ReplacementStarted,
    PodReplaced,
    ReplacementFailed,
    PodHandedBack,
}

impl EventReason {
    /// lastcall doing its job, as opposed to something that needs looking into.
    pub fn is_normal(self) -> bool {
        matches!(
            self,
            Self::ScaleDownCleared
                | Self::DeletionHeld
                | Self::EvictionHeld
                | Self::PodSteered
                | Self::PodSaved
                | Self::JobFinished
                | Self::ReplacementStarted
                | Self::PodReplaced
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum About {
    Node,
    Pod(PodId),
    /// It is named as a pod is.
    Deployment(PodId),
}

/// Two that are equal are repeats of one event.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub reason: EventReason,
    pub about: About,
    pub node: String,
    pub message: String,
    pub advisory: bool,
    pub until: Option<Timestamp>,
}

impl Event {
    pub fn new(reason: EventReason, about: About, node: &str, message: &str) -> Self {
        let (node, message) = (plain(node, 253), plain(message, MAX_MESSAGE_BYTES));
        Self { reason, about, node, message, advisory: false, until: None }
    }

    /// The same for the record, as yet without its pods.
    pub fn entry(&self, now: Timestamp) -> RecordEntry {
        let kind = match self.reason {
            EventReason::BindingRejected => Happening::BindingRejected,
            EventReason::ScaleDownAborted => Happening::ScaleDownAborted,
            EventReason::ScaleDownCleared => Happening::ScaleDownCleared,
            EventReason::ScaleDownUnverified => Happening::ScaleDownUnverified,
            EventReason::PodSteered => Happening::PodSteered,
            EventReason::StuckTaint => Happening::StuckTaint,
            EventReason::ClearanceRevoked => Happening::ClearanceRevoked,
            EventReason::WorkloadLost | EventReason::PodLost => Happening::PodLost,
            _ => Happening::Other,
        };
        let entry = RecordEntry::new(kind, &self.node, &self.message, now);
        RecordEntry { advisory: self.advisory, until: self.until, ..entry }
    }

    fn class(&self) -> Class {
        use EventReason::{AnnotationNotUnderstood, BindingRejected, EvictionHeld, PodSteered};
        match self.reason {
            BindingRejected | EvictionHeld | AnnotationNotUnderstood | PodSteered => {
                Class::Frequent
            }
            EventReason::ScaleDownCleared | EventReason::ReplacementStarted => Class::Routine,
            EventReason::PodLost => Class::LostPod,
            EventReason::PodSaved
            | EventReason::JobFinished
            | EventReason::JobEvictedAtLimit
            | EventReason::PodReplaced => Class::Counted,
            _ => Class::Important,
        }
    }
}

/// For something that every member notices and only one should report.
pub struct Once {
    /// The same for every member. It becomes the event's name, so the API server picks a winner.
    pub identity: String,
    /// Runs unless another member turns out to have written the event.
    pub report: Box<dyn FnOnce() + Send + Sync>,
}

impl Once {
    /// For an event that is all there is to report.
    pub fn named(identity: String) -> Self {
        Self { identity, report: Box::new(|| {}) }
    }
}

pub struct Occurrences {
    pub count: u32,
    pub first: Timestamp,
    pub last: Timestamp,
    pub not_before: Moment,
    pub failed_writes: u32,
    pub clearance: Option<String>,
    pub once: Option<Once>,
}

#[derive(Default)]
pub struct Queue {
    waiting: HashMap<Event, Occurrences>,
    counts: HashMap<Class, usize>,
}

impl Queue {
    /// Hands the occurrences back if there is no room for them.
    pub fn push(&mut self, event: Event, new: Occurrences) -> Option<Occurrences> {
        let count = self.counts.entry(event.class()).or_default();
        let has_room = *count < event.class().room();
        match self.waiting.entry(event) {
            Entry::Occupied(mut waiting) => {
                let waiting = waiting.get_mut();
                waiting.count = waiting.count.saturating_add(new.count);
                waiting.first = waiting.first.min(new.first);
                if new.last >= waiting.last {
                    (waiting.last, waiting.clearance) = (new.last, new.clearance);
                }
            }
            Entry::Vacant(place) if has_room => {
                place.insert(new);
                *count += 1;
            }
            Entry::Vacant(_) => return Some(new),
        }
        None
    }

    /// Of the first class that has any, the event that has been due longest.
    pub fn pop(&mut self, now: Moment) -> Option<(Event, Occurrences)> {
        let due = self.waiting.iter().filter(|(_, waiting)| waiting.not_before <= now);
        let event =
            due.min_by_key(|(event, waiting)| (event.class(), waiting.not_before))?.0.clone();
        self.counts.entry(event.class()).and_modify(|count| *count -= 1);
        self.waiting.remove_entry(&event)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn push(queue: &mut Queue, reason: EventReason, node: &str, not_before: u64) -> bool {
        let occurrences = Occurrences {
            count: 1,
            first: Timestamp::UNIX_EPOCH,
            last: Timestamp::UNIX_EPOCH,
            not_before: Duration::from_secs(not_before),
            failed_writes: 0,
            clearance: None,
            once: None,
        };
        queue.push(Event::new(reason, About::Node, node, "message"), occurrences).is_none()
    }

    #[test]
    fn a_flood_of_rejections_neither_crowds_out_nor_delays_a_loss() {
        let mut queue = Queue::default();
        let kept =
            (0..5000).filter(|n| push(&mut queue, EventReason::BindingRejected, &n.to_string(), 0));
        assert_eq!(kept.count(), 1000);

        assert!(push(&mut queue, EventReason::BindingRejected, "0", 0), "a repeat needs no room");
        assert!(push(&mut queue, EventReason::PodLost, "a", 1));
        assert_eq!(queue.pop(Duration::from_secs(1)).unwrap().0.reason, EventReason::PodLost);
    }

    #[test]
    fn repeats_become_a_count_that_waits_for_its_time() {
        let mut queue = Queue::default();
        for _ in 0..10_000 {
            assert!(push(&mut queue, EventReason::BindingRejected, "a", 5));
        }
        assert!(queue.pop(Duration::from_secs(4)).is_none());
        assert_eq!(queue.pop(Duration::from_secs(5)).unwrap().1.count, 10_000);
        assert!(queue.is_empty());
    }

    #[test]
    fn other_events_are_bounded_too() {
        let mut queue = Queue::default();
        let kept = (0..6000).filter(|n| push(&mut queue, EventReason::PodLost, &n.to_string(), 0));
        assert_eq!(kept.count(), 5000);
        assert!(
            push(&mut queue, EventReason::WorkloadLost, "a", 0),
            "the count of a loss has its own room"
        );
    }
}

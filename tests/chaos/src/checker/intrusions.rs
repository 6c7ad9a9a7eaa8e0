//! In the default mode a placement can fail open. This tells such a pod from any other under a `Safe`.

use jiff::SignedDuration;

use super::{Change, Event, Object};

/// lastcall has one second to notice, and this leaves time to write that down.
const TIME_TO_REPORT: SignedDuration = SignedDuration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Intrusion {
    pub pod: String,
    /// Its UID. `None` for a node that the deletion gate has let go.
    pub clearance: Option<String>,
    /// From which both were there.
    pub revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// lastcall ended the clearance, and named a pod.
    Reported,
    /// The pod or the `Safe` went before a replica had had the time.
    Brief,
    /// Only a caller's `Safe` is watched.
    UnderGate,
}

impl Intrusion {
    /// `failed_open` has the pods for which the API server logged that. `None` is a violation.
    pub fn excuse(&self, history: &[Event], failed_open: &[String]) -> Option<Excuse> {
        if !failed_open.contains(&self.pod) {
            return None;
        }
        let Some(clearance) = &self.clearance else { return Some(Excuse::UnderGate) };
        let is_of_a_gate = |event: &Event| {
            event.uid == *clearance
                && matches!(&event.object, Object::Clearance(c) if c.gate.is_some())
        };
        if history.iter().any(is_of_a_gate) {
            return Some(Excuse::UnderGate);
        }
        // Each `Safe` that is written shows that the replicas were at work.
        let mut at_work_since = None;
        for event in history.iter().filter(|event| event.revision > self.revision) {
            let is_deleted = event.change == Change::Deleted;
            match &event.object {
                Object::Clearance(own) if event.uid == *clearance => {
                    if own.revoked_by.is_some() {
                        return Some(Excuse::Reported);
                    } else if is_deleted || own.ended.is_some() {
                        break;
                    }
                }
                Object::Pod(pod)
                    if event.name == self.pod && (is_deleted || !pod.is_workload(event.seen)) =>
                {
                    break;
                }
                Object::Clearance(other)
                    if !is_deleted
                        && other.ended.is_none()
                        && other.verdict == Some(super::Verdict::Safe)
                        && event.seen.duration_since(*at_work_since.get_or_insert(event.seen))
                            > TIME_TO_REPORT =>
                {
                    return None;
                }
                _ => {}
            }
        }
        Some(Excuse::Brief)
    }
}

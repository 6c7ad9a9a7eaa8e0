//! What the gates have said of one pod, until its end is seen.

use std::time::Duration;

use jiff::Timestamp;

use super::departure::Departure;
use super::fate::{EndedBy, Harm, PodOutcome, Prediction};
use crate::config::Config;
use crate::pods::Pod;
use crate::pods::annotations::LetFinish;
use crate::pods::pod::Condition;
use crate::time::later;

/// Before Kubernetes 1.26 an eviction leaves no trace on the pod, and only its time tells.
const EVICTION_TAKES: Duration = Duration::from_secs(5);

/// What a job keeps waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Eviction,
    Termination,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Story {
    pub harm: Harm,
    /// Only in audit mode.
    pub prediction: Option<Prediction>,
    /// The first gate that waited for it, or would have.
    pub hold: Option<Hold>,
    /// When that began.
    pub since: Option<Timestamp>,
    /// The seconds of work that the drain would have thrown away, if it is a job.
    pub work: Option<u32>,
    /// When its wait ends, or ended.
    pub until: Option<Timestamp>,
    /// When its eviction was last allowed. A disruption budget may have refused it even so.
    pub allowed: Option<Timestamp>,
    /// Who asked for that.
    pub requester: Option<String>,
    pub by_lastcall: bool,
}

impl Story {
    pub fn begin(config: &Config, departure: &Departure, pod: &Pod, now: Timestamp) -> Self {
        Self {
            harm: Harm::foreseen(config, departure, pod, None, now),
            prediction: (!departure.is_enforced()).then_some(Prediction::Evicted),
            hold: None,
            since: None,
            work: pod.work_done_at(departure.drained_since()),
            until: None,
            allowed: None,
            requester: None,
            by_lastcall: false,
        }
    }

    /// A gate waits for it. True the first time, and when the wait's end has changed.
    pub fn hold(&mut self, hold: Hold, until: Timestamp, now: Timestamp) -> bool {
        self.since.get_or_insert(now);
        // Replicas that stamp a node at once agree on its time only a moment later.
        let is_known = self.until.is_some_and(|it| it.duration_since(until).abs().as_secs() == 0);
        let is_news = self.hold.is_none() || !is_known;
        (self.hold, self.until) = (self.hold.or(Some(hold)), Some(until));
        self.prediction = self.prediction.and(Some(Prediction::WaitedFor));
        is_news
    }

    pub fn is_held(&self) -> bool {
        self.hold.is_some() && self.prediction.is_none()
    }

    /// `None` while the pod runs on. `is_gone` says that this was its last state.
    pub fn outcome(
        &self,
        config: &Config,
        pod: &Pod,
        is_gone: bool,
        now: Timestamp,
    ) -> Option<PodOutcome> {
        let (disruption, was_stopped) = (disruption(pod), is_gone || pod.is_terminating());
        let was_evicted = was_evicted(config, pod, self.allowed, now);
        Some(match (was_stopped, has_done_its_work(pod)) {
            (false, false) => return None,
            _ if self.is_held() && pod.went_down_with_its_machine() => PodOutcome::Lost,
            (false, true) if disruption.is_none() => PodOutcome::Finished,
            // A pod that is stopped ends too, so whichever came first was missed.
            (true, true) if self.allowed.is_none() => PodOutcome::Unknown,
            _ if was_evicted => PodOutcome::Evicted,
            _ => PodOutcome::Deleted,
        })
    }

    /// For a pod that was evicted or deleted, as it was last seen.
    pub fn ended_by(&self, pod: &Pod, departure: &Departure, now: Timestamp) -> Option<EndedBy> {
        let deadline = departure.last_moment(pod).min(departure.last_moment_for_upgrade(pod));
        let reasons = [
            (pod.metadata.annotations.let_finish == Some(LetFinish::No), EndedBy::Annotation),
            (departure.is_interrupted(), EndedBy::Interruption),
            (departure.is_ungated(), EndedBy::Ungated),
            (now >= deadline, EndedBy::Deadline),
            (self.until.is_some_and(|until| now >= until), EndedBy::Limit),
        ];
        let end_of_wait = reasons.into_iter().find(|(holds, _)| *holds && self.until.is_some());
        end_of_wait.map(|(_, reason)| reason).or(self.by_lastcall.then_some(EndedBy::Lastcall))
    }

    /// Whether lastcall has saved the pod or, in audit mode, would have.
    pub fn is_saved(&self, outcome: Option<PodOutcome>) -> bool {
        let outcome = self.prediction.map(Prediction::outcome).or(outcome);
        // An eviction that would have come anyway saves nothing, and nor does a drain that is given up.
        let ours = outcome.filter(|outcome| match outcome {
            PodOutcome::Evicted => self.by_lastcall,
            outcome => *outcome != PodOutcome::Stayed,
        });
        ours.is_some_and(|outcome| self.harm.is_averted_by(outcome))
    }
}

fn disruption(pod: &Pod) -> Option<&Condition> {
    pod.status.conditions.iter().find(|it| it.kind == "DisruptionTarget" && it.status == "True")
}

/// For a pod that is seen to stop now. `allowed` is when its eviction last was.
pub fn was_evicted(config: &Config, pod: &Pod, allowed: Option<Timestamp>, now: Timestamp) -> bool {
    match disruption(pod) {
        Some(condition) => condition.reason == "EvictionByEvictionAPI",
        None if config.evictions_leave_a_trace => false,
        None => allowed.is_some_and(|at| now <= later(at, EVICTION_TAKES)),
    }
}

/// It has finished, or nothing of it runs but a known sidecar.
pub fn has_done_its_work(pod: &Pod) -> bool {
    pod.is_finished()
        || (pod.status.phase == "Running" && !pod.is_terminating() && !pod.is_at_work())
}

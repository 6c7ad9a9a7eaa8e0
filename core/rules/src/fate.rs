//! How a pod came out of a scale-down, going by what was seen of it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::marks::LetFinish;
use crate::{Config, Departure, Pod, later};

/// Before Kubernetes 1.26 an eviction leaves no trace on the pod, and only its time tells.
const EVICTION_TAKES: Duration = Duration::from_secs(5);
/// A remover's deadline is given in whole seconds, and by its own clock.
const DEADLINE_SLACK: Duration = Duration::from_secs(2);

/// Where two replicas saw different things, the one that comes first here holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PodOutcome {
    Lost,
    Evicted,
    /// It was ended by anything but an eviction.
    Deleted,
    /// Its work ended by itself while it was waited for.
    Finished,
    /// The scale-down was called off, and it ran on.
    Stayed,
    KeptOff,
    #[serde(other)]
    Unknown,
}

/// Why a pod was evicted or deleted, where that was not just the drain's course.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndedBy {
    Limit,
    /// The remover's own, such as Karpenter's `terminationGracePeriod`.
    Deadline,
    /// It was annotated `let-finish=false`.
    Annotation,
    Interruption,
    Ungated,
    /// The drain would have left it behind, so the deletion gate evicted it.
    Lastcall,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// What enforcement would have made of a pod on a node in audit mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prediction {
    KeptOff,
    WaitedFor,
    Evicted,
    /// The scale-down would have been aborted.
    Stays,
    Dies,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// What the gates have said of a pod whose end is yet to be seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rulings {
    /// When its wait ends, or ended.
    pub limit: Option<Timestamp>,
    pub deadline: Option<Timestamp>,
    /// When its eviction was last allowed. A disruption budget may have refused it even so.
    pub allowed: Option<Timestamp>,
    pub by_lastcall: bool,
}

impl Rulings {
    /// `None` while the pod runs on. `is_gone` says that this was its last state.
    pub fn outcome(
        &self,
        config: &Config,
        pod: &Pod,
        is_gone: bool,
        now: Timestamp,
    ) -> Option<PodOutcome> {
        let mut conditions = pod.status.conditions.iter();
        let disruption = conditions.find(|it| it.kind == "DisruptionTarget" && it.status == "True");
        let was_stopped = is_gone || pod.is_terminating();
        let was_evicted = match disruption {
            Some(condition) => condition.reason == "EvictionByEvictionAPI",
            None if config.evictions_leave_a_trace => false,
            None => self.allowed.is_some_and(|at| now <= later(at, EVICTION_TAKES)),
        };
        Some(match (was_stopped, has_done_its_work(pod)) {
            (false, false) => return None,
            (false, true) if disruption.is_none() => PodOutcome::Finished,
            // A pod that is stopped ends too, so whichever came first was missed.
            (true, true) if self.allowed.is_none() => PodOutcome::Unknown,
            _ if was_evicted => PodOutcome::Evicted,
            _ => PodOutcome::Deleted,
        })
    }

    /// For a pod that was evicted or deleted, as it was last seen.
    pub fn ended_by(
        &self,
        pod: &Pod,
        departure: Option<&Departure>,
        now: Timestamp,
    ) -> Option<EndedBy> {
        let reasons = [
            (pod.metadata.annotations.let_finish == Some(LetFinish::No), EndedBy::Annotation),
            (departure.is_some_and(|it| it.interrupted), EndedBy::Interruption),
            (departure.is_some_and(|it| it.ungated), EndedBy::Ungated),
            (
                self.deadline.is_some_and(|end| later(now, pod.grace() + DEADLINE_SLACK) >= end),
                EndedBy::Deadline,
            ),
            (self.limit.is_some_and(|limit| now >= limit), EndedBy::Limit),
        ];
        let end_of_wait = reasons.into_iter().find(|(holds, _)| *holds && self.limit.is_some());
        end_of_wait.map(|(_, reason)| reason).or(self.by_lastcall.then_some(EndedBy::Lastcall))
    }
}

/// It has finished, or nothing of it runs but a mesh's proxy.
pub fn has_done_its_work(pod: &Pod) -> bool {
    pod.is_finished()
        || (pod.status.phase == "Running" && !pod.is_terminating() && !pod.is_at_work())
}

impl PodOutcome {
    /// Whether a pod that was [at risk](crate::loss::is_at_risk) was saved by this.
    pub fn saves(self, is_job: bool) -> bool {
        match self {
            Self::KeptOff | Self::Stayed | Self::Finished => true,
            Self::Evicted => !is_job,
            Self::Lost | Self::Deleted | Self::Unknown => false,
        }
    }
}

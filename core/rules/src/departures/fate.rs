//! How a pod came out of a scale-down, and whether that saved it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::departure::Departure;
use super::landing::Arrival;
use super::outlook::{Around, Outlook, outlook};
use crate::config::Config;
use crate::pods::Pod;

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

/// Why a pod was evicted or deleted, where that was not just the drain's course. Where two replicas
/// give different ones, the first knew more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EndedBy {
    /// It was handed over, and its replacement had become available.
    Replacement,
    /// It was handed over, and no replacement was available in time.
    NoReplacement,
    /// It was annotated `let-finish=false`.
    Annotation,
    Interruption,
    Ungated,
    /// The remover's own, such as a drain timeout or Karpenter's `terminationGracePeriod`.
    Deadline,
    Limit,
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
    /// Its replacement would have been started before its eviction.
    ReplacedFirst,
    Evicted,
    /// The scale-down would have been aborted.
    Stays,
    Dies,
    /// From a later release.
    #[serde(other)]
    Other,
}

impl Prediction {
    /// How the pod would have come out, if it was waited for until it finished.
    pub fn outcome(self) -> PodOutcome {
        match self {
            Self::KeptOff => PodOutcome::KeptOff,
            Self::WaitedFor => PodOutcome::Finished,
            Self::ReplacedFirst | Self::Evicted => PodOutcome::Evicted,
            Self::Stays => PodOutcome::Stayed,
            Self::Dies => PodOutcome::Lost,
            Self::Other => PodOutcome::Unknown,
        }
    }
}

/// What a removal does to a pod without lastcall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// At worst it is evicted, which a service is made for.
    None,
    /// It gets no eviction, and so no grace period.
    Dies,
    /// It is a job, and is evicted or dies.
    LosesWork,
}

impl Harm {
    /// For a pod that was seen to be evicted, or else to die.
    pub fn seen(pod: &Pod, was_evicted: bool) -> Self {
        match (pod.is_job(), was_evicted) {
            (true, _) => Self::LosesWork,
            (false, true) => Self::None,
            (false, false) => Self::Dies,
        }
    }

    pub fn foreseen(
        config: &Config,
        departure: &Departure,
        pod: &Pod,
        arrival: Option<Arrival>,
        now: Timestamp,
    ) -> Self {
        let around = Around { arrival, ..Around::default() };
        match outlook(config, &departure.with_enforcement(false), pod, around, now) {
            Outlook::Dies(_) => Self::seen(pod, false),
            // Nothing is draining a node that has lapsed, so it would not evict a newcomer.
            Outlook::Evicted(_) if arrival.is_none() || !departure.is_lapsed() => {
                Self::seen(pod, true)
            }
            _ => Self::None,
        }
    }

    /// Whether a pod is *saved* if it comes out like this in place of the harm.
    pub fn is_averted_by(self, outcome: PodOutcome) -> bool {
        match outcome {
            PodOutcome::KeptOff | PodOutcome::Stayed | PodOutcome::Finished => self != Self::None,
            PodOutcome::Evicted => self == Self::Dies,
            PodOutcome::Lost | PodOutcome::Deleted | PodOutcome::Unknown => false,
        }
    }
}

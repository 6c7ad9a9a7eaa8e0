//! Why pods died with their node, and what would have saved them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::departure::Departure;
use super::fate::{Harm, Prediction};
use super::index::Removed;
use super::landing::Arrival;
use super::outlook::{Around, Death, Neighbours, Outlook, outlook};
use crate::config::{Config, Namespace};
use crate::pods::Pod;

/// Where two replicas give different ones, the first knew more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    /// The machine was taken away, as a spot instance is.
    Interrupted,
    /// lastcall let it onto the closed node on purpose.
    Insisted,
    /// The remover stopped waiting for its held eviction.
    GaveUp,
    AuditMode,
    /// Nothing drained the node.
    Unasked,
    Ungated,
    /// The drain leaves it behind, and the deletion gate is off.
    LeftBehind,
    /// It came after the drain's list, by a way that no gate guards.
    Unguarded,
    /// It was still shutting down.
    CutShort,
    /// It could not be evicted before the limit.
    Overdue,
    /// The deletion gate should have held the node.
    Unchecked,
    LeftToDrain,
    FailedOpen,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// What an observer knows of a pod besides the pod.
#[derive(Clone, Copy, Debug, Default)]
pub struct Known {
    pub namespace: Namespace,
    /// The placement gate let it onto the closed node.
    pub let_in: bool,
    /// Its eviction was held.
    pub held: bool,
    /// The node had a caller's clearance.
    pub cleared: bool,
}

/// The death of one pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub cause: Cause,
    /// Only for a node in audit mode.
    pub prediction: Option<Prediction>,
    /// Enforcement would have saved it.
    pub saved: bool,
}

impl Loss {
    /// For a workload pod that was on the node when that was deleted.
    pub fn of(config: &Config, removed: &Removed, pod: &Pod, known: Known, now: Timestamp) -> Self {
        let Removed { node, departure } = removed;
        let is_audited = !node.enforced && !known.cleared;
        let dies = |cause| Self {
            cause,
            prediction: is_audited.then_some(Prediction::Dies),
            saved: false,
        };
        let Some(departure) = departure else {
            return dies(if node.lost_at().is_some_and(|lost| lost <= now) {
                Cause::Interrupted
            } else {
                Cause::Unasked
            });
        };
        let (enforcing, arrival) =
            (departure.with_enforcement(true), arrival(departure, pod, known));
        let neighbours = Neighbours { any_workload: true, waited_until: None };
        let around = Around { arrival, namespace: known.namespace, neighbours, asked: None };
        let outlook = outlook(config, &enforcing, pod, around, now);
        // A node that was not being deleted did not go by its remover's termination.
        let is_gated = node.deleting && enforcing.is_gated_at_termination(config);
        let would_be = |prediction: Prediction| Self {
            cause: if departure.is_interrupted() { Cause::Interrupted } else { Cause::AuditMode },
            prediction: Some(prediction),
            saved: Harm::seen(pod, false).is_averted_by(prediction.outcome()),
        };
        let cause = match outlook {
            Outlook::KeptOff if is_audited => return would_be(Prediction::KeptOff),
            _ if departure.is_interrupted() => Cause::Interrupted,
            Outlook::WaitedFor(_) if is_audited && is_gated => {
                return would_be(Prediction::WaitedFor);
            }
            Outlook::Evicted(eviction) if is_audited && is_gated && eviction.by_lastcall => {
                return would_be(Prediction::Evicted);
            }
            Outlook::Dies(Death::Insisted) if !known.cleared => Cause::Insisted,
            Outlook::Terminating => Cause::CutShort,
            _ if known.cleared => Cause::FailedOpen,
            Outlook::Dies(Death::LeftBehind) if departure.is_ungated() => Cause::Ungated,
            Outlook::Dies(Death::LeftBehind) => Cause::LeftBehind,
            Outlook::Dies(Death::Missed) => Cause::Unguarded,
            Outlook::Dies(_) => Cause::Unasked,
            Outlook::KeptOff => Cause::FailedOpen,
            _ if is_gated && now >= departure.limit_ends(config) => Cause::Overdue,
            _ if is_gated && !is_audited => Cause::Unchecked,
            _ if known.held => Cause::GaveUp,
            _ => Cause::LeftToDrain,
        };
        dies(cause)
    }
}

/// `None` for a pod that was there when the node closed. A pod's time is in whole seconds, so one
/// from the same second is taken to have been.
pub fn arrival(departure: &Departure, pod: &Pod, known: Known) -> Option<Arrival> {
    if known.let_in {
        return Some(Arrival::Companion);
    }
    pod.arrived_at().filter(|at| *at > departure.since())?;
    Some(match (pod.metadata.named_its_node, &pod.metadata.labels.companion_of) {
        (false, _) => Arrival::Binding,
        (true, None) => Arrival::Created,
        (true, Some(_)) => Arrival::Companion,
    })
}

impl Cause {
    pub fn is_preventable(self) -> bool {
        !matches!(self, Self::Interrupted | Self::Insisted)
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::Interrupted => {
                "The machine was interrupted or went down, which nothing can stop. Run work that cannot be \
                 restarted on machines that are not interrupted"
            }
            Self::Insisted => {
                "The pod insisted on this very node, or its namespace is exempt, so lastcall let \
                 it in on purpose after the node had closed"
            }
            Self::GaveUp => {
                "Its eviction was held, and the remover did not wait. Raise the remover's drain \
                 timeout, or set letFinish.limit or letFinish.cordonLimit below it"
            }
            Self::AuditMode => "The node was in audit mode. Set mode=enforce, or widen enforceOn",
            Self::Unasked => {
                "The node was not drained, and had no clearance. Drain it first, or remove it \
                 with `kubectl lastcall remove --drain`"
            }
            Self::Ungated => {
                "The drain left the pod behind, and the node or its NodeClaim was annotated \
                 lastcall.internal/ungated. Without that annotation, lastcall holds the node"
            }
            Self::LeftBehind => {
                "The pod tolerates the remover's taint, so the drain left it behind. Set \
                 deletionGate.enabled=true"
            }
            Self::Unguarded => {
                "The pod landed after the drain had begun, and lastcall was not guarding it. Do \
                 not exempt its namespace, and keep cordonGate.enabled=true"
            }
            Self::CutShort => {
                "The pod was still shutting down. Have the remover wait for it, or shorten its \
                 terminationGracePeriodSeconds"
            }
            Self::Overdue => {
                "The pod was still running when the wait for its node ran out. Raise letFinish.limit"
            }
            Self::Unchecked => {
                "The deletion gate did not hold the node. Raise the NodePool's \
                 terminationGracePeriod if it has one, upgrade a Karpenter that is older than 1.10, \
                 and run `kubectl lastcall doctor`"
            }
            Self::LeftToDrain => {
                "The node was removed before its drain had evicted the pod. Have the remover wait \
                 for its drain, or remove the node with `kubectl lastcall remove --drain`"
            }
            Self::FailedOpen => {
                "The node was closed, so the pod was exempt or was placed while lastcall could not \
                 answer. Run `kubectl lastcall doctor`, and consider strict=true"
            }
            Self::Other => "Upgrade kubectl-lastcall to see why",
        }
    }
}

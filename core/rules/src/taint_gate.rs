//! Which node updates the taint gate holds, what it asks about them, and when it may stall.

use std::time::Duration;

use jiff::Timestamp;

use crate::{DRAIN_TAINT, Node, Taint, TaintKeys, TaintKind};

pub const CLUSTER_AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";
/// Karpenter checks a node just before it taints it, so it can only have missed the last moments.
pub const KARPENTER_WINDOW: Duration = Duration::from_secs(5);
/// For how long one try is held while there is no verdict.
pub const HOLD: Duration = Duration::from_millis(1500);
/// Cluster Autoscaler takes a conflict for an error once its first try is 5 s old.
const ASK_AGAIN_UNTIL: Duration = Duration::from_millis(4250);
/// Refusals further apart than this are not a run.
pub const REFUSAL_MEMORY: Duration = Duration::from_mins(30);
/// After a run of refusals, a pod that is older than this has been through a whole scan.
const NARROW_WINDOW: Duration = Duration::from_secs(15);
const RUN: usize = 2;

/// What a taint's owner does once the taint is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Remover {
    /// It may terminate the node without another look.
    Terminates,
    /// It looks again, and spares or drains any pod that is stored by then.
    LooksAgain,
    /// It drains what it finds.
    Drains,
    /// It drains too, but first makes a call that the deletion gate can hold.
    AsksToDelete,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub autoscaler_looks_again: bool,
    pub deletion_gate: bool,
    pub window: Duration,
}

/// The voluntary scale-down taint that this update adds, unless the update must pass regardless.
pub fn gated_taint<'a>(old: &Node, new: &'a Node, keys: &TaintKeys) -> Option<&'a Taint> {
    let is_exempt = |node: &Node| node.deleting || node.ungated;
    if is_exempt(old) || is_exempt(new) || new.is_going_anyway(keys) {
        return None;
    }
    let is_new = |taint: &Taint| old.taints.iter().all(|had| had.key != taint.key);
    new.taints.iter().find(|taint| is_new(taint) && taint.key != DRAIN_TAINT)
}

pub fn is_karpenters(key: &str) -> bool {
    key.starts_with("karpenter.sh/")
}

impl Policy {
    pub fn remover(self, key: &str, keys: &TaintKeys) -> Remover {
        match keys.kind_of_key(key) {
            Some(TaintKind::Draining) if self.deletion_gate && is_karpenters(key) => {
                Remover::AsksToDelete
            }
            Some(TaintKind::Draining) => Remover::Drains,
            _ if self.autoscaler_looks_again && key == CLUSTER_AUTOSCALER_TAINT => {
                Remover::LooksAgain
            }
            _ => Remover::Terminates,
        }
    }

    /// For how long after its arrival a pod may have been missed, on a node whose scale-down was
    /// refused this often within [`REFUSAL_MEMORY`]. With zero, no pod was.
    pub fn window(self, remover: Remover, refusals: usize) -> Duration {
        match remover {
            // Karpenter picks a drifted node again and again, and does nothing else meanwhile.
            Remover::AsksToDelete if refusals > 0 => Duration::ZERO,
            Remover::AsksToDelete => self.window.min(KARPENTER_WINDOW),
            _ if refusals >= RUN => self.window.min(NARROW_WINDOW),
            _ => self.window,
        }
    }
}

/// Whether a conflict at the end of this try would only make the taint's owner try again.
/// `tried_for` is the time since this replica saw the first try.
pub fn may_ask_again(taint: &Taint, tried_for: Duration, now: Timestamp) -> bool {
    // The value is the second of the first try, which another replica may have got.
    let first = taint.value.parse().ok().and_then(|second| Timestamp::from_second(second).ok());
    let by_value = first.and_then(|first| Duration::try_from(now.duration_since(first)).ok());
    let by_value = by_value.unwrap_or_default().saturating_sub(Duration::from_secs(1));
    taint.key == CLUSTER_AUTOSCALER_TAINT && tried_for.max(by_value) + HOLD <= ASK_AGAIN_UNTIL
}

/// Whether to refuse a taint because its node has more pods than can be read in time. Nothing
/// else would check them, but such a node must be able to go in the end.
pub fn refuses_unread(remover: Remover, refusals: usize) -> bool {
    matches!(remover, Remover::Terminates | Remover::Drains) && refusals < RUN
}

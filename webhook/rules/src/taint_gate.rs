//! Which node updates the taint gate holds.

use crate::{DRAIN_TAINT, Node, Taint, TaintKeys, TaintKind};

/// The voluntary scale-down taint that this update adds, unless the update must pass regardless.
pub fn gated_taint<'a>(old: &Node, new: &'a Node, keys: &TaintKeys) -> Option<&'a Taint> {
    let is_exempt = |node: &Node| node.deleting || node.ungated;
    let going_anyway = new.taints.iter().any(|t| keys.kind_of(t) == Some(TaintKind::Involuntary));
    if is_exempt(old) || is_exempt(new) || going_anyway {
        return None;
    }
    let is_new = |taint: &Taint| old.taints.iter().all(|had| had.key != taint.key);
    new.taints.iter().find(|taint| is_new(taint) && taint.key != DRAIN_TAINT)
}

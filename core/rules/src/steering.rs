//! Tells the scheduler which nodes are closed, for the pods that their taints do not repel.

use crate::{Member, Moment, Node, Pod};

/// On a closed node. Its value is never used again, so a running pod never stops matching its
/// node, and a node that reopens is usable at once.
pub const CLOSED_LABEL: &str = "lastcall.internal/closed";
/// On the pods of a Job that a pod pinned to its own node. The value is that pod's UID.
pub const COMPANION_LABEL: &str = "lastcall.internal/companion-of";
const MAX_NODES: usize = 1000;
/// In all of a pod's terms together.
const MAX_VALUES: usize = 4000;

/// What a write of a node has to do with its [`CLOSED_LABEL`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relabel {
    Keep,
    Remove,
    /// The node stays closed, and the write would drop or change the value.
    Restore(Box<str>),
    NewValue,
}

/// `old` is `None` for a new node. `cordons` says whether cordoned nodes count as closed.
pub fn relabel(old: Option<&Node>, new: &Node, cordons: bool) -> Relabel {
    let is_closed =
        |node: &Node| node.enforced && (!node.taints.is_empty() || (cordons && node.cordoned));
    let standing = old.filter(|old| is_closed(old)).and_then(|old| old.closed_label.as_ref());
    match (is_closed(new), standing) {
        (false, _) if new.closed_label.is_some() => Relabel::Remove,
        (true, None) => Relabel::NewValue,
        (true, Some(value)) if new.closed_label.as_ref() != Some(value) => {
            Relabel::Restore(value.clone())
        }
        _ => Relabel::Keep,
    }
}

/// The closed nodes that the scheduler might choose for a pod.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Detour {
    /// Their labels' values. If not all fit, those of the nodes that were closed last.
    pub values: Vec<Box<str>>,
    /// The node that was closed last. With no values, it is one in audit mode.
    pub node: Option<String>,
}

impl Member {
    /// Quick to rule out, and true of few pods.
    pub fn may_need_steering(&self, pod: &Pod) -> bool {
        let closes = |key: &str| key.is_empty() || self.settings.taints.kind_of_key(key).is_some();
        pod.spec.node_name.is_empty() && pod.spec.tolerations.iter().any(|t| closes(&t.key))
    }

    /// For a workload pod that will repeat the values in this many terms.
    pub fn detour(&self, pod: &Pod, terms: usize, cordons: bool, now: Moment) -> Detour {
        // A toleration that names the cordon is meant for it.
        let ignores_cordons = cordons && pod.tolerates("", None, "NoSchedule");
        let mut closed: Vec<(bool, Moment, &str, &Node)> = (self.nodes.iter())
            .filter(|(_, node)| !node.enforced || node.closed_label.is_some())
            .filter(|(_, node)| {
                node.taints.iter().all(|t| pod.tolerates(&t.key, Some(&t.value), &t.effect))
            })
            .filter_map(|(name, node)| {
                let since = match self.nodes.closing_taint(name, node, now) {
                    Some(taint) => self.nodes.since(name, node, taint, now),
                    None if ignores_cordons && node.cordoned => Moment::ZERO,
                    None => return None,
                };
                Some((node.enforced, since, name, node))
            })
            .collect();
        closed.sort_unstable_by_key(|(enforced, since, name, _)| {
            std::cmp::Reverse((*enforced, *since, *name))
        });
        closed.truncate(MAX_NODES.min(MAX_VALUES / terms.max(1)));
        let enforced = closed.iter().filter(|(enforced, ..)| *enforced);
        Detour {
            values: enforced.filter_map(|(.., node)| node.closed_label.clone()).collect(),
            node: closed.first().map(|(_, _, name, _)| (*name).to_owned()),
        }
    }
}

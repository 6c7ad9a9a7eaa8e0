//! What a member knows about nodes, and for how long it has seen each closing taint.

use std::collections::{BTreeMap, HashMap};
use std::hash::{Hash, Hasher};
use std::time::Duration;

use crate::{Moment, Taint, TaintKeys, TaintKind};

/// The few facts about a node that decisions rest on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts, not a state machine")]
pub struct Node {
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub provider_id: Box<str>,
    /// Only the closing ones.
    pub taints: Box<[Taint]>,
    /// The value that steering gave it.
    pub closed_label: Option<Box<str>>,
    pub cordoned: bool,
    pub ready: bool,
    pub deleting: bool,
    /// Annotated to keep the gates from holding its removal.
    pub ungated: bool,
    /// False in audit mode, and outside `enforceOn`.
    pub enforced: bool,
}

impl Node {
    /// It has an involuntary taint, so no gate stands in its way.
    pub fn is_going_anyway(&self, keys: &TaintKeys) -> bool {
        self.taints.iter().any(|taint| keys.kind_of(taint) == Some(TaintKind::Involuntary))
    }

    /// Neither tainted nor cordoned, so the scheduler has no reason to avoid it.
    pub fn looks_open(&self) -> bool {
        self.taints.is_empty() && !self.cordoned
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KnownNode {
    pub node: Node,
    /// When each of `node.taints` was first seen.
    tainted_since: Box<[Moment]>,
    /// Until then its taints close it whatever their age, as it waits for a job.
    kept_closed: Moment,
    listed: bool,
}

impl KnownNode {
    fn since(&self, taint: &Taint) -> Option<Moment> {
        let position = self.node.taints.iter().position(|known| known == taint)?;
        self.tainted_since.get(position).copied()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nodes {
    /// Every placement looks here, and a tree of long, similar names is slow to search.
    by_name: HashMap<Box<str>, KnownNode>,
    max_taint_age: Duration,
}

/// For the model check, which tells states apart by their hash.
impl Hash for Nodes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.by_name.iter().collect::<BTreeMap<_, _>>(), self.max_taint_age).hash(state);
    }
}

impl Nodes {
    pub fn new(max_taint_age: Duration) -> Self {
        Self { by_name: HashMap::new(), max_taint_age }
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name).map(|known| &known.node)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.by_name.iter().map(|(name, known)| (&**name, &known.node))
    }

    /// Stores the node. Returns the one that had this name before, if that was another node.
    pub fn apply(&mut self, name: &str, node: Node, now: Moment) -> Option<Node> {
        let tainted_since = node.taints.iter().map(|t| self.since(name, &node, t, now)).collect();
        let kept_closed = self.kept_closed(name, &node);
        let known = KnownNode { node, tainted_since, kept_closed, listed: true };
        let Some(slot) = self.by_name.get_mut(name) else {
            self.by_name.insert(name.into(), known);
            return None;
        };
        let previous = std::mem::replace(slot, known).node;
        (previous.uid != slot.node.uid).then_some(previous)
    }

    pub fn remove(&mut self, name: &str) -> Option<Node> {
        self.by_name.remove(name).map(|known| known.node)
    }

    /// A relist updates the nodes in place, so that they are never held twice.
    pub fn begin_relist(&mut self) {
        self.by_name.values_mut().for_each(|known| known.listed = false);
    }

    /// Drops and returns the nodes that the relist did not contain.
    pub fn end_relist(&mut self) -> Vec<(Box<str>, Node)> {
        let gone = self.by_name.extract_if(|_, known| !known.listed);
        gone.map(|(name, known)| (name, known.node)).collect()
    }

    /// The taint that closes `node`, which may be a newer reading than the stored one. The maximum
    /// age is for forgotten taints, so it does not apply to a node that is being deleted.
    pub fn closing_taint<'a>(&self, name: &str, node: &'a Node, now: Moment) -> Option<&'a Taint> {
        let age = |taint: &Taint| now.saturating_sub(self.since(name, node, taint, now));
        node.taints.iter().find(|taint| {
            age(taint) <= self.max_taint_age || node.deleting || now < self.kept_closed(name, node)
        })
    }

    /// The nodes that are closed now and whose taints will be too old by then.
    pub fn reopening_within(&self, lead: Duration, now: Moment) -> Vec<String> {
        let reopens = |(name, node): &(&str, &Node)| {
            self.closing_taint(name, node, now).is_some()
                && self.closing_taint(name, node, now + lead).is_none()
        };
        self.iter().filter(reopens).map(|(name, _)| name.to_owned()).collect()
    }

    pub fn keep_closed(&mut self, name: &str, until: Moment) {
        if let Some(known) = self.by_name.get_mut(name) {
            known.kept_closed = until;
        }
    }

    pub fn is_stuck(&self, name: &str, now: Moment) -> bool {
        self.get(name).is_some_and(|node| {
            !node.taints.is_empty() && self.closing_taint(name, node, now).is_none()
        })
    }

    /// The nodes that only a taint past its maximum age would close, with that taint.
    pub fn stuck(&self, now: Moment) -> impl Iterator<Item = (&str, &Taint)> {
        self.iter().filter_map(move |(name, node)| {
            Some((name, node.taints.first().filter(|_| self.is_stuck(name, now))?))
        })
    }

    fn kept_closed(&self, name: &str, node: &Node) -> Moment {
        let known = self.by_name.get(name).filter(|known| known.node.uid == node.uid);
        known.map_or(Moment::ZERO, |known| known.kept_closed)
    }

    pub(crate) fn since(&self, name: &str, node: &Node, taint: &Taint, now: Moment) -> Moment {
        let known = self.by_name.get(name).filter(|known| known.node.uid == node.uid);
        known.and_then(|known| known.since(taint)).unwrap_or(now)
    }
}

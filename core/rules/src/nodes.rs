//! What a member knows about nodes, and since when each has been going.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use jiff::Timestamp;

use crate::stamp::{Sighting, Stamp};
use crate::{Config, Departure, Node, Taint};

const UNSEEN_NAMED: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct KnownNode {
    node: Node,
    /// `None` in place of the default, which nearly every node has.
    sighting: Option<Box<Sighting>>,
    listed: bool,
}

/// A node that is gone, as it was last seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removed {
    pub node: Node,
    pub departure: Option<Departure>,
}

/// A node that is going.
pub struct Departing<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub departure: Departure,
    pub stamp: Option<&'a Stamp>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nodes {
    /// Every placement looks here, and a tree of long, similar names is slow to search.
    by_name: HashMap<Box<str>, KnownNode>,
    in_service: usize,
    /// The last nodes that went without the deletion gate being asked, since one went by it.
    unseen_terminations: VecDeque<String>,
    config: Arc<Config>,
}

/// For the model check, which tells states apart by their hash.
impl Hash for Nodes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.by_name.iter().collect::<BTreeMap<_, _>>().hash(state);
    }
}

impl KnownNode {
    fn stamp(&self) -> Option<&Stamp> {
        self.sighting.as_ref()?.stamp.as_ref()
    }
}

impl Nodes {
    pub fn new(config: Arc<Config>) -> Self {
        let (by_name, unseen_terminations) = Default::default();
        Self { by_name, in_service: 0, unseen_terminations, config }
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name).map(|known| &known.node)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.by_name.iter().map(|(name, known)| (&**name, &known.node))
    }

    /// Stores the node. Returns the one that had this name before, if that was another node.
    pub fn apply(&mut self, name: &str, node: Node, now: Timestamp) -> Option<Removed> {
        let sighting = Some(self.sight(name, &node, now)).filter(|it| *it != Sighting::default());
        let replaced = self.get(name).is_some_and(|known| known.uid != node.uid);
        let replaced = replaced.then(|| self.take(name, now)).flatten();
        self.in_service += usize::from(node.is_in_service());
        let known = KnownNode { node, sighting: sighting.map(Box::new), listed: true };
        if let Some(earlier) = self.by_name.insert(name.into(), known) {
            self.in_service -= usize::from(earlier.node.is_in_service());
        }
        replaced
    }

    /// For a deletion that the watch has shown, so that the node's last state is known.
    pub fn remove(&mut self, name: &str, now: Timestamp) -> Option<Removed> {
        let was_gated = self.stamp(name).is_some_and(|stamp| stamp.gated);
        let removed = self.take(name, now)?;
        let is_due = |it: &Departure| it.is_gated_at_termination(&self.config) && !it.interrupted;
        if was_gated {
            self.unseen_terminations.clear();
        } else if removed.node.deleting
            && removed.node.ready
            && removed.departure.as_ref().is_some_and(is_due)
        {
            self.unseen_terminations.push_front(name.to_owned());
            self.unseen_terminations.truncate(UNSEEN_NAMED);
        }
        Some(removed)
    }

    pub fn unseen_terminations(&self) -> &VecDeque<String> {
        &self.unseen_terminations
    }

    /// A relist updates the nodes in place, so that they are never held twice.
    pub fn begin_relist(&mut self) {
        self.by_name.values_mut().for_each(|known| known.listed = false);
    }

    /// Drops and returns the nodes that the relist did not contain.
    pub fn end_relist(&mut self, now: Timestamp) -> Vec<(Box<str>, Removed)> {
        let gone = self.by_name.iter().filter(|(_, known)| !known.listed);
        let gone: Vec<Box<str>> = gone.map(|(name, _)| name.clone()).collect();
        gone.into_iter().filter_map(|name| Some((name.clone(), self.take(&name, now)?))).collect()
    }

    /// The departure of the node as the watch has it.
    pub fn departure(&self, name: &str, now: Timestamp) -> Option<Departure> {
        self.departure_of(self.by_name.get(name)?, now)
    }

    /// The departure of `node`, which may be a newer reading than the stored one.
    pub fn departure_as_read(&self, name: &str, node: &Node, now: Timestamp) -> Option<Departure> {
        let stamp = self.sight(name, node, now).stamp;
        Departure::stamped(&self.config, node, stamp.as_ref(), self.has_others(name), now)
    }

    pub fn departing(&self, now: Timestamp) -> impl Iterator<Item = Departing<'_>> {
        self.by_name.iter().filter_map(move |(name, known)| {
            let departure = self.departure_of(known, now)?;
            Some(Departing { name, node: &known.node, departure, stamp: known.stamp() })
        })
    }

    pub fn stamp(&self, name: &str) -> Option<&Stamp> {
        self.by_name.get(name)?.stamp()
    }

    pub fn with_unreadable_stamps(&self, now: Timestamp) -> impl Iterator<Item = &str> {
        self.iter().filter(move |(_, node)| node.stamp.is_unreadable(now)).map(|(name, _)| name)
    }

    /// Whether any other node is in service.
    pub fn has_others(&self, name: &str) -> bool {
        self.in_service > usize::from(self.get(name).is_some_and(Node::is_in_service))
    }

    /// The node's removal goes on: an eviction was seen there, or a job is waited for.
    pub fn renew(&mut self, name: &str, now: Timestamp) {
        let max_age = self.config.max_taint_age;
        self.note(name, |node, sighting| {
            if !node.looks_open() {
                sighting.stamp = Some(Stamp::renewed(sighting.stamp.take(), node, max_age, now));
            }
        });
    }

    /// Its machine is being taken away, though the node may not show that it is going yet.
    pub fn interrupt(&mut self, name: &str, now: Timestamp) {
        self.note(name, |_, sighting| sighting.interrupt(now));
    }

    /// The deletion gate was asked about it.
    pub fn gate(&mut self, name: &str) {
        self.note(name, |_, sighting| sighting.stamp.iter_mut().for_each(|it| it.gated = true));
    }

    /// The deletion gate has let it go because its `NodeClaim` says so.
    pub fn ungate(&mut self, name: &str) {
        self.note(name, |_, sighting| sighting.stamp.iter_mut().for_each(|it| it.ungated = true));
    }

    /// Changes the stamp of a node that the deletion gate is holding. Karpenter has backed off for
    /// up to 10 s by then, and any write to the node makes it ask again at once.
    pub fn wake_remover(&mut self, name: &str, now: Timestamp) {
        self.note(name, |_, sighting| {
            let gated = sighting.stamp.iter_mut().filter(|stamp| stamp.gated);
            gated.for_each(|stamp| stamp.renewed = now.max(stamp.renewed));
        });
    }

    /// The taint that no longer closes the node, because it is past its maximum age.
    pub fn stuck_taint(&self, name: &str, now: Timestamp) -> Option<&Taint> {
        let known = self.by_name.get(name)?;
        let taint = known.node.taints.first()?;
        (!known.stamp()?.is_current(self.config.max_taint_age, now)).then_some(taint)
    }

    fn note(&mut self, name: &str, change: impl FnOnce(&Node, &mut Sighting)) {
        if let Some(known) = self.by_name.get_mut(name) {
            change(&known.node, known.sighting.get_or_insert_default());
        }
    }

    fn departure_of(&self, known: &KnownNode, now: Timestamp) -> Option<Departure> {
        Departure::stamped(&self.config, &known.node, known.stamp(), self.in_service > 0, now)
    }

    fn sight(&self, name: &str, node: &Node, now: Timestamp) -> Sighting {
        let (known, nothing) = (self.by_name.get(name), Sighting::default());
        let earlier = known.filter(|known| known.node.uid == node.uid);
        let earlier = earlier.map(|it| (&it.node, it.sighting.as_deref().unwrap_or(&nothing)));
        Sighting::of(node, earlier, self.config.max_taint_age, now)
    }

    fn take(&mut self, name: &str, now: Timestamp) -> Option<Removed> {
        let departure = self.departure(name, now);
        let node = self.by_name.remove(name)?.node;
        self.in_service -= usize::from(node.is_in_service());
        Some(Removed { node, departure })
    }
}

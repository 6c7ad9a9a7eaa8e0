//! What a member knows about nodes, and since when each has been going.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use jiff::Timestamp;

use super::departure::{Began, Departure, Sources};
use super::tracker::Step;
use crate::config::Config;
use crate::nodes::Node;
use crate::nodes::sighting::{Notice, Sighting};
use crate::nodes::stamp::{Draining, Stamp};
use crate::removers::node_claim::NodeClaim;
use crate::removers::node_pool::NodePool;
use crate::removers::{Deadline, Remover, Taint, Way};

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
}

/// What a review or a live read knows that the watches may not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Newer<'a> {
    pub node: Option<&'a Node>,
    pub claim: Option<&'a NodeClaim>,
    pub drainer: Option<&'static Remover>,
    /// A caller's clearance stands.
    pub cleared: bool,
}

impl<'a> Newer<'a> {
    pub fn node(node: &'a Node) -> Self {
        Self { node: Some(node), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nodes {
    /// Every placement looks here, and a tree of long, similar names is slow to search.
    by_name: HashMap<Box<str>, KnownNode>,
    in_service: usize,
    /// Those that are being deleted, by their node's name.
    claims: HashMap<Box<str>, Box<NodeClaim>>,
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
        let (by_name, claims, unseen_terminations) = Default::default();
        Self { by_name, in_service: 0, claims, unseen_terminations, config }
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
        self.conclude(name);
        replaced
    }

    pub fn claim(&self, node: &str) -> Option<&NodeClaim> {
        self.claims.get(node).map(|claim| &**claim)
    }

    /// Only one that is being deleted is kept.
    pub fn apply_claim(&mut self, claim: NodeClaim) {
        let node: Box<str> = claim.status.node_name.as_str().into();
        if claim.metadata.deletion_timestamp.is_some() {
            self.claims.insert(node.clone(), claim.into());
            self.conclude(&node);
        }
    }

    /// The watch of nodes may be behind, so the claim of a node that is still being deleted goes
    /// with that node.
    pub fn retain_claims(&mut self, keep: impl Fn(&NodeClaim) -> bool) {
        let is_going = |node: &str| self.by_name.get(node).is_some_and(|it| it.node.deleting);
        self.claims.retain(|node, claim| keep(claim) || is_going(node));
    }

    /// For a deletion that the watch has shown, so that the node's last state is known.
    pub fn remove(&mut self, name: &str, now: Timestamp) -> Option<Removed> {
        let was_gated = self.stamp(name).is_some_and(|stamp| stamp.gated);
        let removed = self.take(name, now)?;
        let is_due =
            |it: &Departure| it.is_gated_at_termination(&self.config) && !it.is_interrupted();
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

    /// The departure of the node as the watches have it.
    pub fn departure(&self, name: &str, now: Timestamp) -> Option<Departure> {
        self.departure_as(name, Newer::default(), now)
    }

    pub fn departure_as(&self, name: &str, newer: Newer<'_>, now: Timestamp) -> Option<Departure> {
        let sighted = newer.node.map(|node| (node, self.sight(name, node, now).stamp));
        let sources = match &sighted {
            Some((node, stamp)) => self.sources(name, node, stamp.as_ref()),
            None => self.by_name.get(name).and_then(|it| self.sources(name, &it.node, it.stamp())),
        }?;
        let Newer { claim, drainer, cleared, .. } = newer;
        let sources = Sources { claim: claim.or(sources.claim), drainer, cleared, ..sources };
        Some(Departure::new(&self.config, sources, now))
    }

    /// Whether the node's termination waits although nothing can be read. The watch may have missed
    /// the node's deletion, or the node itself, and then its claim has to tell.
    pub fn holds_unchecked(&self, name: &str, claim: Option<&NodeClaim>, now: Timestamp) -> bool {
        let config = &self.config;
        let unseen =
            Node { enforced: !config.audit && config.enforce_on.selects_all(), ..Node::default() };
        let since = claim.and_then(|it| it.metadata.deletion_timestamp).unwrap_or(now);
        let stamp = Stamp { since, renewed: now, ..Stamp::default() };
        let departure = self.departure_as(name, Newer { claim, ..Newer::default() }, now);
        let departure = departure.unwrap_or_else(|| {
            let sources = Sources::beginning(self.get(name).unwrap_or(&unseen), Way::Deletion);
            Departure::new(config, Sources { began: Began::Stamped(&stamp), claim, ..sources }, now)
        });
        departure.is_enforced() && departure.holds_unchecked(config, now)
    }

    pub fn departing(&self, now: Timestamp) -> impl Iterator<Item = Departing<'_>> {
        self.by_name.iter().filter_map(move |(name, known)| {
            let sources = self.sources(name, &known.node, known.stamp())?;
            let departure = Departure::new(&self.config, sources, now);
            Some(Departing { name, node: &known.node, departure })
        })
    }

    pub fn stamp(&self, name: &str) -> Option<&Stamp> {
        self.by_name.get(name)?.stamp()
    }

    /// The value of steering's label for this node, which it has or is about to get.
    pub fn label(&self, name: &str) -> Option<String> {
        let known = self.by_name.get(name)?;
        let since = known.sighting.as_ref().and_then(|it| it.unlabelled_since.as_ref());
        let new = || format!("n{}", since.unwrap_or(&known.node.resource_version));
        Some(known.stamp().and_then(|stamp| stamp.label.clone()).unwrap_or_else(new))
    }

    pub fn with_unreadable_stamps(&self, now: Timestamp) -> impl Iterator<Item = &str> {
        self.iter().filter(move |(_, node)| node.stamp.is_unreadable(now)).map(|(name, _)| name)
    }

    /// Whether any other node is in service.
    pub fn has_others(&self, name: &str) -> bool {
        self.in_service > usize::from(self.get(name).is_some_and(Node::is_in_service))
    }

    /// A drainer with this deadline has asked for an eviction from the node. `read` is a newer
    /// reading than the watch has, if there is one.
    pub fn drain(
        &mut self,
        name: &str,
        read: Option<&Node>,
        deadline: Option<Deadline>,
        now: Timestamp,
    ) {
        let Some(node) = read.or(self.get(name)).filter(|it| !it.looks_open()) else { return };
        // Otherwise nothing goes by it, and the node is spared a write.
        let matters = node.taints.is_empty() || self.config.gates.holds_evictions();
        let going_on = self.stamp(name).and_then(|it| it.drain(self.config.max_taint_age, now));
        let drain = Draining::beginning(deadline, now).joining(going_on);
        self.renew(name, now);
        self.note(name, |_, sighting| match &mut sighting.stamp {
            _ if !matters => {}
            Some(stamp) => stamp.draining = Some(drain),
            None => sighting.early_drain = Some(drain.joining(sighting.early_drain)),
        });
    }

    /// The node's removal goes on.
    fn renew(&mut self, name: &str, now: Timestamp) {
        let max_age = self.config.max_taint_age;
        self.note(name, |node, sighting| {
            if !node.looks_open() {
                sighting.stamp =
                    Some(Stamp::renewed(sighting.stamp.take(), node.signs(), max_age, now));
            }
        });
    }

    /// Its machine is being taken away, though the node may not show that it is going yet.
    pub fn interrupt(&mut self, name: &str, now: Timestamp) {
        self.note(name, |_, sighting| sighting.notice(Notice::Interruption, now));
    }

    /// `user` has asked to delete the claim. `node` and `pool` were read since.
    pub fn claim_deletion_asked(
        &mut self,
        claim: &NodeClaim,
        (node, pool): (&Node, Option<&NodePool>),
        user: &str,
        now: Timestamp,
    ) {
        let has_no_reason = pool.map_or(claim.pool().is_none(), |it| !it.deletes_unannounced);
        if has_no_reason && !node.deleting {
            let notice = Notice::ClaimDeletion(user.to_owned());
            self.note(&claim.status.node_name, |_, sighting| sighting.notice(notice, now));
        }
    }

    /// `user` has asked the deletion gate about it.
    pub fn gate(&mut self, name: &str, user: &str, now: Timestamp) {
        self.note(name, |_, sighting| sighting.gate(user, now));
    }

    /// Stamps what the node's task has decided.
    pub fn follow(&mut self, name: &str, step: &Step, now: Timestamp) {
        if !step.waits.is_empty() {
            self.renew(name, now);
        }
        let sighting = self.by_name.get_mut(name).and_then(|known| known.sighting.as_mut());
        let Some(stamp) = sighting.and_then(|sighting| sighting.stamp.as_mut()) else { return };
        if step.begins_evicting {
            stamp.evicting = stamp.evicting.or(Some(now));
        }
        // Karpenter has backed off for up to 10 s, and any write to the node makes it ask at once.
        if step.has_released && stamp.gated {
            stamp.renewed = now.max(stamp.renewed);
        }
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
        self.conclude(name);
    }

    fn conclude(&mut self, name: &str) {
        if let Some(sighting) = self.by_name.get_mut(name).and_then(|it| it.sighting.as_mut()) {
            sighting.conclude(self.claims.get(name).map(|it| &**it), self.config.commit_bound);
        }
    }

    fn sources<'a>(
        &'a self,
        name: &str,
        node: &'a Node,
        stamp: Option<&'a Stamp>,
    ) -> Option<Sources<'a>> {
        let sources = Sources::of(&self.config, node, stamp)?;
        Some(Sources { claim: self.claim(name), has_others: self.has_others(name), ..sources })
    }

    fn sight(&self, name: &str, node: &Node, now: Timestamp) -> Sighting {
        let (known, nothing) = (self.by_name.get(name), Sighting::default());
        let earlier = known.filter(|known| known.node.uid == node.uid);
        let earlier = earlier.map(|it| (&it.node, it.sighting.as_deref().unwrap_or(&nothing)));
        Sighting::of(node, earlier, self.config.max_taint_age, now)
    }

    fn take(&mut self, name: &str, now: Timestamp) -> Option<Removed> {
        let known = self.by_name.get(name)?;
        let sources = self.sources(name, &known.node, known.stamp());
        let departure =
            sources.map(|it| Departure::new(&self.config, Sources { is_gone: true, ..it }, now));
        let node = self.by_name.remove(name)?.node;
        self.claims.remove(name);
        self.in_service -= usize::from(node.is_in_service());
        Some(Removed { node, departure })
    }
}

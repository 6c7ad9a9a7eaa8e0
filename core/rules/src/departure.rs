//! Why a node is going, since when, and by whose hand.

use std::time::Duration;

use jiff::Timestamp;

use crate::removers::{DELETER, DRAIN, Remover};
use crate::stamp::{Sighting, Stamp};
use crate::{Config, Node, Taint, TaintKind, later};

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts, not a state machine")]
pub struct Departure {
    pub way: Way,
    pub remover: &'static Remover,
    /// When the node closed. A lapsed one would close anew at its next eviction, so that is now.
    pub since: Timestamp,
    /// The node is *stuck*, with a taint that is too old, or *parked*, with a cordon that is too
    /// old or that would leave pods nowhere to go.
    pub lapsed: bool,
    /// A caller may be terminating the machine, so no workload lands, whatever else holds.
    pub cleared: bool,
    /// The machine is going whatever anyone does, so nothing is held.
    pub interrupted: bool,
    /// When the remover terminates the machine regardless, if it has said so.
    pub deadline: Option<Timestamp>,
    /// With false, [`crate::outlook`] says what happens without lastcall.
    pub enforced: bool,
    pub ungated: bool,
}

/// Where a node has several, it is the first of these.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    Taint(Taint),
    Cordon,
    /// It closes nothing, since the scheduler takes no notice of it.
    Deletion,
}

impl Departure {
    /// For a node that is read once, as the command line does. `has_others` says whether any other
    /// node [is in service](Node::is_in_service). `None` if nothing says that the node is going.
    pub fn of(config: &Config, node: &Node, has_others: bool, now: Timestamp) -> Option<Self> {
        let sighting = Sighting::of(node, None, config.max_taint_age, now);
        Self::stamped(config, node, sighting.stamp.as_ref(), has_others, now)
    }

    pub(crate) fn stamped(
        config: &Config,
        node: &Node,
        stamp: Option<&Stamp>,
        has_others: bool,
        now: Timestamp,
    ) -> Option<Self> {
        // The taint of the remover that can be held comes first, and an involuntary one last.
        let rank = |taint: &&Taint| {
            let row = config.taints.remover(&taint.key)?;
            Some((row.held_at_termination.is_none(), row.kind == TaintKind::Involuntary))
        };
        let way = match node.taints.iter().min_by_key(rank) {
            Some(taint) => Way::Taint(taint.clone()),
            None if node.cordoned => Way::Cordon,
            None if node.deleting => Way::Deletion,
            None => return None,
        };
        let stamp = stamp.filter(|stamp| stamp.is_current(config.max_taint_age, now));
        let fresh = Self::beginning(config, node, way, now);
        Some(Self {
            since: stamp.map_or(now, |stamp| stamp.since),
            lapsed: stamp.is_none() || (fresh.way == Way::Cordon && !has_others),
            interrupted: fresh.interrupted || stamp.is_some_and(|stamp| stamp.interrupted),
            ungated: fresh.ungated || stamp.is_some_and(|stamp| stamp.ungated),
            ..fresh
        })
    }

    /// The departure that would begin if the node were tainted or cordoned now.
    pub fn beginning(config: &Config, node: &Node, way: Way, now: Timestamp) -> Self {
        let remover = match &way {
            Way::Taint(taint) => config.taints.remover(&taint.key).unwrap_or(&DRAIN),
            Way::Cordon => &DRAIN,
            Way::Deletion => &DELETER,
        };
        Self {
            way,
            remover,
            since: now,
            lapsed: false,
            cleared: node.removal_begun,
            interrupted: remover.kind == TaintKind::Involuntary
                || node.is_going_anyway(&config.taints)
                || node.is_lost(now),
            deadline: None,
            enforced: node.enforced,
            ungated: node.ungated,
        }
    }

    /// The same with lastcall enforcing, or without lastcall.
    pub fn with_enforcement(&self, enforced: bool) -> Self {
        Self { enforced, cleared: self.cleared && enforced, ..self.clone() }
    }

    pub fn taint(&self) -> Option<&Taint> {
        match &self.way {
            Way::Taint(taint) => Some(taint),
            Way::Cordon | Way::Deletion => None,
        }
    }

    /// Whether it keeps workload off the node where lastcall enforces.
    pub fn closes(&self, config: &Config) -> bool {
        self.cleared
            || match self.way {
                Way::Taint(_) => !self.lapsed,
                Way::Cordon => !self.lapsed && config.gates.cordon,
                Way::Deletion => false,
            }
    }

    /// For how long after the closing a job is waited for.
    pub fn limit(&self, config: &Config) -> Duration {
        let gates = &config.gates;
        if self.way == Way::Cordon { gates.cordon_limit() } else { gates.let_finish_limit }
    }

    pub fn limit_ends(&self, config: &Config) -> Timestamp {
        later(self.since, self.limit(config))
    }

    /// Whether any gate would wait for a job on this node.
    pub fn may_wait_for_jobs(&self, config: &Config) -> bool {
        (config.gates.let_finish || self.is_gated_at_termination(config))
            && self.enforced
            && !(self.ungated || self.interrupted)
    }

    /// Whether the deletion gate stands before the machine's termination.
    pub fn is_gated_at_termination(&self, config: &Config) -> bool {
        let can_be_held = self.remover.held_at_termination.is_some();
        can_be_held && config.gates.deletion && self.enforced && !self.ungated
    }
}

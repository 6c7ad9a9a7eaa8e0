//! Why a node is going, since when, and by whose hand.

use std::time::Duration;

use jiff::Timestamp;

use crate::config::Config;
use crate::nodes::Node;
use crate::nodes::node::LOST_AFTER;
use crate::nodes::stamp::{Draining, Stamp};
use crate::pods::Pod;
use crate::removers::node_claim::NodeClaim;
use crate::removers::{DELETER, DRAIN, Drain, Remover, Taint, TaintKind, Way};
use crate::time::{earlier, later};

/// An eviction is due this long before the last moment that would leave the pod its grace period.
const AHEAD_OF_DEADLINE: Duration = Duration::from_secs(10);
/// The longest run that a pod can ask for, and a day for its grace period. The chart has it too.
const LONGEST_HOLD: Duration = Duration::from_hours(8 * 24);

/// Everything that a departure is worked out from.
#[derive(Clone, Debug)]
pub struct Sources<'a> {
    pub node: &'a Node,
    pub way: Way,
    pub began: Began<'a>,
    /// Its `NodeClaim`, if that is being deleted.
    pub claim: Option<&'a NodeClaim>,
    /// A caller's clearance stands.
    pub cleared: bool,
    /// Whoever is known to be evicting its pods.
    pub drainer: Option<&'static Remover>,
    /// Whether any other node [is in service](Node::is_in_service).
    pub has_others: bool,
    /// The node has been deleted, and this was its last state.
    pub is_gone: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Began<'a> {
    /// The node does not show it yet.
    Now,
    Stamped(&'a Stamp),
    Unknown,
}

impl<'a> Sources<'a> {
    /// `None` if nothing says that the node is going.
    pub fn of(config: &Config, node: &'a Node, stamp: Option<&'a Stamp>) -> Option<Self> {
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
        let began = stamp.map_or(Began::Unknown, Began::Stamped);
        Some(Self { began, ..Self::beginning(node, way) })
    }

    /// As if the node were tainted, cordoned or deleted now.
    pub fn beginning(node: &'a Node, way: Way) -> Self {
        Self {
            node,
            way,
            began: Began::Now,
            claim: None,
            cleared: false,
            drainer: None,
            has_others: true,
            is_gone: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts, not a state machine")]
pub struct Departure {
    way: Way,
    remover: &'static Remover,
    since: Timestamp,
    lapsed: bool,
    has_others: bool,
    cleared: bool,
    interrupted: bool,
    deadline: Option<Timestamp>,
    enforced: bool,
    ungated: bool,
    draining: bool,
    drain: Option<Draining>,
    deleting: bool,
    down: bool,
    terminating: bool,
    let_go: bool,
    evicting: Option<Timestamp>,
    held_until: Option<Timestamp>,
}

impl Departure {
    pub fn new(config: &Config, sources: Sources<'_>, now: Timestamp) -> Self {
        let Sources { node, way, began, claim, cleared, drainer, has_others, is_gone } = sources;
        let remover = match &way {
            Way::Taint(taint) => config.taints.remover(&taint.key).unwrap_or(&DRAIN),
            Way::Cordon => drainer.filter(|it| it.drain == Drain::Once).unwrap_or(&DRAIN),
            Way::Deletion => &DELETER,
        };
        let (stamp, is_old) = match began {
            Began::Stamped(stamp) if stamp.is_current(config.max_taint_age, now) => {
                (Some(stamp), false)
            }
            Began::Stamped(_) | Began::Unknown => (None, true),
            Began::Now => (None, false),
        };
        let since = stamp.map_or(now, |stamp| stamp.since);
        let let_go_at = claim.and_then(NodeClaim::let_go_at);
        // A machine that is shut down on purpose stops being Ready too. Where nothing shows when
        // that was, it counts as lost only if it had stopped before the node closed.
        let shut_down = claim.and_then(NodeClaim::terminated_at).unwrap_or(match claim {
            _ if !is_gone => now,
            Some(_) => let_go_at.unwrap_or(now),
            None => later(since, LOST_AFTER),
        });
        let is_involuntary = |remover: &Remover| remover.kind == TaintKind::Involuntary;
        Self {
            lapsed: is_old || (way == Way::Cordon && !has_others),
            cleared: cleared || node.removal_begun,
            interrupted: is_involuntary(remover)
                || drainer.is_some_and(is_involuntary)
                || node.is_going_anyway(&config.taints)
                || node.lost_at().is_some_and(|lost| lost <= now.min(shut_down))
                || stamp.is_some_and(|stamp| stamp.interrupted),
            deadline: claim.and_then(NodeClaim::deadline),
            enforced: node.enforced,
            ungated: node.ungated || claim.is_some_and(NodeClaim::is_ungated),
            draining: stamp.is_some_and(|stamp| stamp.is_draining(config.max_taint_age, now)),
            drain: stamp.and_then(|stamp| stamp.draining),
            deleting: node.deleting,
            down: node.unready_since.is_some(),
            terminating: node.deleting && (claim.is_some() || stamp.is_some_and(|it| it.gated)),
            // What enforcement would do, or should have done, is asked of the time before that.
            let_go: let_go_at.is_some() && node.enforced && !is_gone,
            evicting: stamp.and_then(|stamp| stamp.evicting),
            held_until: claim
                .and_then(NodeClaim::held_until)
                .map(|it| it.min(later(since, LONGEST_HOLD))),
            way,
            remover,
            since,
            has_others,
        }
    }

    /// The same with lastcall enforcing, or without lastcall.
    pub fn with_enforcement(&self, enforced: bool) -> Self {
        Self { enforced, cleared: self.cleared && enforced, ..self.clone() }
    }

    pub fn way(&self) -> &Way {
        &self.way
    }

    pub fn taint(&self) -> Option<&Taint> {
        match &self.way {
            Way::Taint(taint) => Some(taint),
            Way::Cordon | Way::Deletion => None,
        }
    }

    pub fn remover(&self) -> &'static Remover {
        self.remover
    }

    /// When the node closed. A lapsed one would close anew at its next eviction, so that is now.
    pub fn since(&self) -> Timestamp {
        self.since
    }

    /// The node is *stuck*, with a taint that is too old, or *parked*, with a cordon that is too
    /// old or that would leave pods nowhere to go.
    pub fn is_lapsed(&self) -> bool {
        self.lapsed
    }

    /// Whether any other node is in service.
    pub fn has_others(&self) -> bool {
        self.has_others
    }

    /// Its Node is being deleted, so the remover can no longer change its mind.
    pub fn is_deleting(&self) -> bool {
        self.deleting
    }

    /// It is not Ready.
    pub fn is_down(&self) -> bool {
        self.down
    }

    /// A caller may be terminating the machine, so no workload lands, whatever else holds.
    pub fn is_cleared(&self) -> bool {
        self.cleared
    }

    /// The machine is going whatever anyone does, so nothing is held.
    pub fn is_interrupted(&self) -> bool {
        self.interrupted
    }

    /// When the remover terminates the machine regardless, if it has said so.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.deadline
    }

    /// With false, an outlook says what happens without lastcall.
    pub fn is_enforced(&self) -> bool {
        self.enforced
    }

    pub fn is_ungated(&self) -> bool {
        self.ungated
    }

    /// A pod has been evicted or waited for there in the last minute.
    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// When its last drain began, or else when it closed.
    pub fn drained_since(&self) -> Timestamp {
        self.drain.map_or(self.since, |drain| drain.since)
    }

    /// Its machine has got past the deletion gate, which can hold it no more.
    pub fn is_let_go(&self) -> bool {
        self.let_go
    }

    /// When the deletion gate began to evict the pods that lastcall would let in again.
    pub fn evicting_since(&self) -> Option<Timestamp> {
        self.evicting
    }

    /// Whether it is taken to go on.
    pub fn is_current(&self) -> bool {
        self.cleared || !self.lapsed
    }

    /// A caller's clearance is enforced in audit mode too.
    pub fn is_guarded(&self) -> bool {
        self.enforced || self.cleared
    }

    /// Whether lastcall keeps workload off the node.
    pub fn is_closed(&self, config: &Config) -> bool {
        self.is_guarded() && self.closes(config)
    }

    /// Whether it would where it enforces.
    pub(crate) fn closes(&self, config: &Config) -> bool {
        let is_gated = match self.way {
            Way::Taint(_) => true,
            Way::Cordon => config.gates.cordon,
            Way::Deletion => false,
        };
        self.cleared || (is_gated && !self.lapsed)
    }

    /// For how long a job is waited for.
    pub fn limit(&self, config: &Config) -> Duration {
        let gates = &config.gates;
        if self.way == Way::Cordon { gates.cordon_limit() } else { gates.let_finish_limit }
    }

    /// The deletion gate's limit.
    pub fn limit_ends(&self, config: &Config) -> Timestamp {
        later(self.since, self.limit(config))
    }

    /// When the pod has to be evicted, to have its grace period before it would be killed.
    pub fn last_moment(&self, pod: &Pod) -> Timestamp {
        let kills = self.drain.and_then(|drain| drain.kills);
        in_time_for(self.deadline, pod).min(in_time_for(kills, pod))
    }

    /// The same before its drainer would fail an upgrade.
    pub fn last_moment_for_upgrade(&self, pod: &Pod) -> Timestamp {
        in_time_for(self.drain.and_then(|drain| drain.fails), pod)
    }

    /// Whether any gate would wait for a job on this node.
    pub fn may_wait_for_jobs(&self, config: &Config) -> bool {
        (config.gates.let_finish || self.is_gated_at_termination(config)) && self.may_wait()
    }

    /// The same for a job or a replacement.
    pub fn may_wait_for_pods(&self, config: &Config) -> bool {
        self.may_wait_for_jobs(config) || (config.gates.replace_first && self.may_wait())
    }

    fn may_wait(&self) -> bool {
        self.enforced && !(self.ungated || self.interrupted)
    }

    /// Whether the deletion gate stands before the machine's termination.
    pub fn is_gated_at_termination(&self, config: &Config) -> bool {
        let can_be_held = self.remover.held_at_termination.is_some();
        can_be_held && config.gates.deletion && self.enforced && !self.ungated
    }

    /// Whether it does, and the remover can no longer change its mind. Only then does lastcall evict.
    pub fn is_at_the_gate(&self, config: &Config) -> bool {
        self.terminating && self.is_gated_at_termination(config)
    }

    /// Whether the termination still waits while the node's pods cannot be read.
    pub(super) fn holds_unchecked(&self, config: &Config, now: Timestamp) -> bool {
        let ends = self.limit_ends(config).max(self.held_until.unwrap_or(Timestamp::MIN));
        !(self.ungated || self.interrupted) && now < ends.min(self.deadline.unwrap_or(ends))
    }

    /// Whether the remover's drain neither evicts the pod nor waits for it.
    pub fn leaves_behind(&self, pod: &Pod) -> bool {
        let tolerates = |it: &Taint| pod.tolerates(&it.key, Some(&it.value), &it.effect);
        self.remover.drain == Drain::AllButTolerating
            && (self.taint().is_some_and(tolerates) || pod.is_owned_by("Node"))
    }

    /// Whether the node's other pods may need this one until they have gone.
    pub fn goes_last(&self, pod: &Pod) -> bool {
        pod.is_helper() || self.taint().is_some_and(|taint| pod.names_taint(&taint.key))
    }
}

fn in_time_for(deadline: Option<Timestamp>, pod: &Pod) -> Timestamp {
    let needs = pod.grace().saturating_add(AHEAD_OF_DEADLINE);
    deadline.map_or(Timestamp::MAX, |deadline| earlier(deadline, needs))
}

//! From acks and a look at the node to a verdict, and from there to the clearance's end.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::ledger::Entry;
use crate::pod::Flag;
use crate::{Node, Pod, PodId, WorkloadRule};

/// How many pods an ack or a verdict names.
pub const PODS_NAMED: usize = 20;

/// What a clearance asks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Question {
    pub node_uid: Option<String>,
    /// `None` asks about all workload.
    pub gate: Option<GateQuestion>,
}

/// The taint gate's narrower question: is there a pod that the autoscaler may have missed?
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GateQuestion {
    pub taint_key: String,
    pub taint_value: String,
    /// Whether the taint's owner drains what it finds.
    pub drains: bool,
    pub node_resource_version: String,
    pub asked_at: Timestamp,
    pub window: SignedDuration,
    pub commit_bound: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ack {
    pub member: String,
    pub rule: String,
    pub warm: bool,
    pub in_flight: PodList,
    pub in_flight_resists_drain: bool,
}

/// The placements that a member admitted and that may still be stored.
#[derive(Clone, Debug, Default)]
pub struct InFlight {
    pub pods: PodList,
    pub resists_drain: bool,
}

/// A count of pods that names only the first few.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PodList {
    pub named: Vec<PodId>,
    pub count: usize,
}

impl PodList {
    pub fn push(&mut self, pod: PodId) {
        self.count += 1;
        if self.named.len() < PODS_NAMED {
            self.named.push(pod);
        }
    }

    fn names(&self, pod: &PodId) -> bool {
        self.named.iter().any(|named| {
            (&named.namespace, &named.name) == (&pod.namespace, &pod.name)
                && (pod.uid.is_none() || named.uid == pod.uid)
        })
    }
}

/// Proof that every member has closed the node. Only [`crate::Member::quorum`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quorum(pub(crate) ());

/// What stands between an empty node and `Safe`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shortfall {
    AcksMissing(Vec<String>),
    NotWarm,
    NotAMember,
    RulesDiffer,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Finding {
    Safe,
    Blocked { bound: PodList, in_flight: PodList },
    Moot(Moot),
    Unproven(Shortfall),
}

impl Finding {
    /// Whether a later look may give something more useful.
    pub fn may_yet_change(&self) -> bool {
        matches!(self, Self::Unproven(shortfall) if *shortfall != Shortfall::RulesDiffer)
    }
}

/// Why a clearance has no business closing its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Moot {
    NodeNotFound,
    NodeReplaced,
    NodeOpen,
}

/// The pods on a node, taken in one at a time so that a list of any length fits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tally {
    blocking: PodList,
    /// For a drain: these block only if nothing older made the node look occupied.
    recent: PodList,
    has_older: bool,
}

impl Question {
    /// Whether this reading of the node ends the clearance, which a member has known for `age`.
    pub fn moot(&self, node: Option<&Node>, age: Duration) -> Option<Moot> {
        let Some(node) = node else { return Some(Moot::NodeNotFound) };
        if self.node_uid.as_ref().is_some_and(|uid| **uid != *node.uid) {
            return Some(Moot::NodeReplaced);
        }
        let taint_may_yet_be_stored = self.gate.as_ref().is_some_and(|gate| {
            *gate.node_resource_version == *node.resource_version && age < gate.commit_bound
        });
        (node.looks_open() && !taint_may_yet_be_stored).then_some(Moot::NodeOpen)
    }

    /// Adds the entry, unless this consistent read of the pod with its name settles it.
    pub fn settle(
        &self,
        in_flight: &mut InFlight,
        entry: Entry,
        pod: Option<&Pod>,
        rule: WorkloadRule,
        now: Timestamp,
    ) {
        if !entry.is_settled(pod, rule, now) {
            let resists =
                |gate: &GateQuestion| entry.resists_drain(pod, &gate.taint_key, &gate.taint_value);
            in_flight.resists_drain |= self.gate.as_ref().is_some_and(resists);
            in_flight.pods.push(entry.pod);
        }
    }

    pub fn count(&self, tally: &mut Tally, pod: &Pod, rule: WorkloadRule, now: Timestamp) {
        if !rule.is_workload(pod, now) {
            return;
        }
        let Some(gate) = &self.gate else { return tally.blocking.push(pod.id()) };
        let recent =
            pod.arrived_at().is_none_or(|at| gate.asked_at.duration_since(at) <= gate.window);
        let blocks = if gate.drains {
            recent && pod.resists_drain(&gate.taint_key, Some(&gate.taint_value))
        } else {
            recent || pod.metadata.annotations.safe_to_evict == Some(Flag::False)
        };
        if blocks {
            tally.blocking.push(pod.id());
        }
        if recent {
            tally.recent.push(pod.id());
        } else {
            tally.has_older = true;
        }
    }

    /// The finding for a node that is not moot. `quorum` must be from before the pods were read.
    pub fn conclude(
        &self,
        tally: Tally,
        acks: &[Ack],
        quorum: Result<Quorum, Shortfall>,
    ) -> Finding {
        let drains = self.gate.as_ref().is_some_and(|gate| gate.drains);
        let drain_is_certain = drains && tally.has_older;
        let bound = if drains && !drain_is_certain { tally.recent } else { tally.blocking };

        let mut in_flight = PodList::default();
        for ack in acks.iter().filter(|ack| !drain_is_certain || ack.in_flight_resists_drain) {
            for pod in &ack.in_flight.named {
                if !bound.names(pod) && !in_flight.names(pod) {
                    in_flight.push(pod.clone());
                }
            }
            in_flight.count += ack.in_flight.count.saturating_sub(ack.in_flight.named.len());
        }

        if bound.count + in_flight.count > 0 {
            return Finding::Blocked { bound, in_flight };
        }
        quorum.map_or_else(Finding::Unproven, |Quorum(())| Finding::Safe)
    }
}

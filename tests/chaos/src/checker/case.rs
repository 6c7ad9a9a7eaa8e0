//! One clearance, from its creation to its end, against what was on its node meanwhile.

use std::collections::HashSet;

use super::objects::{Clearance, Gate, Pod, Remover, Verdict};

/// A node's name at one revision.
pub struct Scene<'a> {
    /// The UID of the node with that name, and whether it is cordoned or tainted.
    pub node: Option<(&'a str, bool)>,
    pub workload: Vec<&'a Resident>,
    /// The pods for which Karpenter calls the node occupied.
    pub occupants: Vec<&'a Resident>,
}

/// A pod that has a node.
pub struct Resident {
    pub name: String,
    pub pod: Pod,
    /// The revision that put it there.
    pub landed: u64,
    /// It had its node from its creation.
    pub created_there: bool,
}

/// lastcall read the node at some revision between the clearance's creation and its verdict, and
/// the history does not say which. So a refusal needs grounds at one of them. `Safe` gets no such
/// benefit: it must be true at the verdict's own revision, and at each one until it ends.
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Case {
    pub clearance: Clearance,
    pub created_at: u64,
    pub decided_at: Option<u64>,
    had_blocking_pod: bool,
    had_older_pod: bool,
    had_intruder: bool,
    /// The names of the workload that has been on the node.
    workload: HashSet<String>,
    was_gone: bool,
    was_present: bool,
    was_open: bool,
}

impl Case {
    pub fn new(clearance: Clearance, revision: u64) -> Self {
        Self {
            clearance,
            created_at: revision,
            decided_at: None,
            had_blocking_pod: false,
            had_older_pod: false,
            had_intruder: false,
            workload: HashSet::new(),
            was_gone: false,
            was_present: false,
            was_open: false,
        }
    }

    pub fn observe(&mut self, scene: &Scene) {
        let wanted = self.clearance.node_uid.as_deref();
        let node = scene.node.filter(|(uid, _)| wanted.is_none_or(|wanted| wanted == *uid));
        self.was_gone |= node.is_none();
        self.was_present |= node.is_some();
        self.was_open |= node.is_some_and(|(_, closed)| !closed);
        self.workload.extend(scene.workload.iter().map(|pod| pod.name.clone()));
        if self.decided_at.is_none() {
            let has_older = scene.occupants.iter().any(|pod| !self.is_recent(pod));
            self.had_older_pod |= has_older;
            self.had_blocking_pod |= scene.workload.iter().any(|pod| self.blocks(pod, has_older));
        } else {
            self.had_intruder |= !scene.workload.is_empty();
        }
    }

    /// The pods that make a standing `Safe` untrue.
    pub fn intruders<'a>(&self, scene: &Scene<'a>) -> Vec<&'a Resident> {
        let intrudes =
            |pod: &&Resident| self.blocks(pod, self.had_older_pod) && !self.is_welcome(pod);
        scene.workload.iter().copied().filter(intrudes).collect()
    }

    /// Whether lastcall lets such a pod land on purpose.
    fn is_welcome(&self, resident: &Resident) -> bool {
        let Resident { pod, created_there, .. } = resident;
        let is_helper = (*created_there || pod.selects_its_node) && !pod.has_controller;
        let is_let_in = match self.clearance.gate.map(|gate| gate.remover) {
            None | Some(Remover::CallsCloud) => false,
            Some(Remover::ListsPods) => {
                *created_there || (pod.selects_its_node && pod.tolerates_cordon)
            }
            Some(Remover::DrainsUnderGate) => {
                pod.companion || (is_helper && self.workload.len() > 1)
            }
            Some(_) => pod.companion,
        };
        is_let_in && resident.landed > self.created_at
    }

    /// Whether the history bears the verdict out, apart from the pods under a `Safe`. It cannot
    /// speak for `PlacementInFlight`, since a placement that is never stored leaves no trace.
    pub fn has_grounds(&self) -> bool {
        match (self.clearance.verdict, self.clearance.reason.as_str()) {
            (Some(Verdict::Safe), _) => self.was_present,
            (Some(Verdict::Gone), _) => self.was_gone,
            (Some(Verdict::Abort), "PodsPresent") => self.had_blocking_pod,
            (Some(Verdict::Abort), "NodeOpen") => self.was_open,
            (Some(Verdict::Abort), reason) => reason == "PlacementInFlight",
            (Some(Verdict::Unknown) | None, _) => true,
        }
    }

    /// Whether lastcall took a `Safe` away from a caller who was still entitled to it.
    pub fn ended_early(&self) -> bool {
        let Clearance { verdict, created, ttl, ended, .. } = self.clearance;
        verdict == Some(Verdict::Safe)
            && ended.is_some_and(|ended| ended < created + ttl)
            && !(self.was_gone || self.was_open)
            && !(self.clearance.revoked_by.is_some() && self.had_intruder)
    }

    /// The gates' table. A full clearance is blocked by any workload.
    fn blocks(&self, resident: &Resident, beside_older: bool) -> bool {
        let (recent, pod) = (self.is_recent(resident), &resident.pod);
        let judged_empty = recent && pod.occupies && !beside_older;
        match self.clearance.gate.map(|gate| gate.remover) {
            _ if self.decided_at.is_some_and(|decided| resident.landed > decided) => {
                // A drain that is certain to come evicts an ordinary pod that was in flight.
                let drains =
                    self.clearance.gate.is_some_and(|gate| gate.remover == Remover::Drains);
                !drains || pod.resists_karpenter || !beside_older
            }
            None | Some(Remover::CallsCloud) => true,
            Some(Remover::ListsPods) => false,
            Some(Remover::Terminates) => recent || pod.unsafe_to_evict,
            Some(Remover::LooksAgain) => pod.unsafe_to_evict || (recent && pod.evictable_once_done),
            Some(Remover::Drains) => judged_empty || (recent && pod.resists_karpenter),
            Some(Remover::DrainsUnderGate) => judged_empty,
        }
    }

    fn is_recent(&self, resident: &Resident) -> bool {
        let is_recent =
            |gate: Gate| gate.window > 0 && gate.asked_at - resident.pod.arrived <= gate.window;
        self.clearance.gate.is_some_and(is_recent)
    }
}

//! Judges a history of pods, nodes, claims and clearances. It uses none of lastcall's code or logs.

mod case;
mod drains;
mod floors;
mod intrusions;
mod objects;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};

use case::{Case, Resident, Scene};
use drains::Drains;
pub use drains::Fates;
use floors::Floors;
pub use intrusions::{Excuse, Intrusion};
pub use objects::{
    Asker, BEING_REPLACED_LABEL, COMPANION_LABEL, Change, Clearance, Event, FLOOR_LABEL, Object,
    ROLE_LABEL, Verdict,
};

/// A hook told its caller to go ahead.
#[derive(Clone, Debug)]
pub struct Permission {
    pub hook: &'static str,
    pub asker: Asker,
    pub node: String,
    /// A revision from before the caller asked, and after its last answer about this node.
    pub after: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A write is missing from the history, so nothing can be concluded from it.
    Gap,
    /// A workload pod was on a node while a full `Safe` stood.
    PodUnderSafe,
    /// A gate's `Safe` stood over a pod that its table refuses.
    PodUnderGate,
    /// Workload was on a node after the deletion gate had let Karpenter go on.
    PodAtTermination,
    /// A job was evicted while it ran, long before its limit.
    JobEvictedEarly,
    /// A drain took a Deployment below its floor, long before the limit.
    BelowFloor,
    /// Nothing in the history gives the verdict a reason.
    GroundlessVerdict,
    EndedEarly,
    /// A hook said yes without a `Safe`.
    GroundlessPermission,
    NoRecovery,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub kind: Kind,
    pub revision: u64,
    pub detail: String,
    /// For a pod under a `Safe`.
    pub intrusion: Option<Intrusion>,
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub created_at: u64,
    pub decided_at: u64,
    pub verdict: Verdict,
    pub clearance: Clearance,
}

#[derive(Default)]
pub struct Findings {
    pub violations: Vec<Violation>,
    pub decisions: Vec<Decision>,
    /// Pods that got a node.
    pub landings: usize,
    /// Workload that got its node while a clearance for it was pending.
    pub close_calls: usize,
    pub fates: Fates,
    /// Pods that were evicted after a hand-over.
    pub replaced: usize,
    /// The revisions at which the deletion gate let Karpenter go on.
    pub terminations: Vec<u64>,
}

/// `history` must be in the order of its revisions.
pub fn check(history: &[Event]) -> Findings {
    let mut replay = Replay::default();
    for event in history {
        replay.apply(event);
    }
    let Drains { fates, terminations, .. } = replay.drains;
    Findings { fates, terminations, replaced: replay.floors.replaced, ..replay.findings }
}

impl Findings {
    /// Each permission needs a `Safe` of its own. Gives those that have none.
    pub fn groundless<'a>(&self, permissions: &'a [Permission]) -> Vec<&'a Permission> {
        let mut safe = HashMap::<(&str, Asker), Vec<u64>>::new();
        for decision in self.decisions.iter().filter(|d| d.verdict == Verdict::Safe) {
            let asked = (decision.clearance.node.as_str(), decision.clearance.asker());
            safe.entry(asked).or_default().push(decision.decided_at);
        }
        let mut newest_first: Vec<_> = permissions.iter().collect();
        newest_first.sort_by_key(|permission| std::cmp::Reverse(permission.after));
        let mut next = HashMap::new();
        newest_first.retain(|Permission { node, asker, after, .. }| {
            let before = next.insert(node, *after).unwrap_or(u64::MAX);
            let mut grounds = safe.get(&(node.as_str(), *asker)).into_iter().flatten();
            !grounds.any(|at| after < at && *at < before)
        });
        newest_first
    }

    /// The verdicts that no clearance created after this revision got.
    pub fn unrecovered(&self, faults_stopped: u64) -> Vec<Violation> {
        let wanted = [
            ("full Safe", Verdict::Safe, Asker::Caller),
            ("Safe from the taint gate", Verdict::Safe, Asker::TaintGate),
            ("Safe from the cordon gate", Verdict::Safe, Asker::CordonGate),
            ("Safe from the deletion gate", Verdict::Safe, Asker::DeletionGate),
            ("full Abort", Verdict::Abort, Asker::Caller),
        ];
        let missing = wanted.into_iter().filter(|(_, verdict, asker)| {
            !self.decisions.iter().any(|decision| {
                decision.created_at > faults_stopped
                    && (decision.verdict, decision.clearance.asker()) == (*verdict, *asker)
            })
        });
        let violation = |(what, ..): (&str, _, _)| Violation {
            kind: Kind::NoRecovery,
            revision: faults_stopped,
            detail: format!("no {what} came after the faults stopped"),
            intrusion: None,
        };
        missing.map(violation).collect()
    }
}

#[derive(Default)]
struct Replay {
    findings: Findings,
    drains: Drains,
    floors: Floors,
    revision: u64,
    /// The UIDs of everything that exists.
    stored: HashSet<String>,
    /// By name. Pods and clearances go by a node's name too, whichever node has it.
    nodes: HashMap<String, (String, bool)>,
    residents: BTreeMap<String, Resident>,
    cases: BTreeMap<String, Case>,
    decided: HashSet<String>,
    reported: HashSet<(String, String)>,
}

impl Replay {
    fn apply(&mut self, event: &Event) {
        self.follow_on(event);
        let deleted = event.change == Change::Deleted;
        match &event.object {
            Object::Node { .. } if deleted => drop(self.nodes.remove(&event.name)),
            Object::Node { closed, .. } => {
                self.nodes.insert(event.name.clone(), (event.uid.clone(), *closed));
            }
            Object::Claim { .. } => {}
            Object::Pod(_) if deleted => drop(self.residents.remove(&event.uid)),
            Object::Pod(pod) if pod.node.is_empty() => {}
            Object::Pod(pod) => self.settle(event, pod),
            Object::Clearance(_) if deleted => drop(self.cases.remove(&event.uid)),
            Object::Clearance(clearance) => self.update_case(event, clearance),
        }
        self.review_cases(event);
    }

    fn follow_on(&mut self, event: &Event) {
        let fits = match event.change {
            Change::Added => self.stored.insert(event.uid.clone()),
            Change::Modified => !self.stored.insert(event.uid.clone()),
            Change::Deleted => self.stored.remove(&event.uid),
        };
        if !fits || event.revision <= self.revision {
            let detail =
                format!("{:?} {} does not follow what came before", event.change, event.name);
            self.findings.violations.push(Violation {
                kind: Kind::Gap,
                revision: event.revision,
                detail,
                intrusion: None,
            });
        }
        self.revision = event.revision;
    }

    fn settle(&mut self, event: &Event, pod: &objects::Pod) {
        if let Some(resident) = self.residents.get_mut(&event.uid) {
            resident.pod = pod.clone();
            return;
        }
        let is_pending = |case: &Case| case.clearance.node == pod.node && case.decided_at.is_none();
        let close_call = pod.is_workload(event.seen) && self.cases.values().any(is_pending);
        self.findings.landings += 1;
        self.findings.close_calls += usize::from(close_call);
        let (name, created_there) = (event.name.clone(), event.change == Change::Added);
        let resident = Resident { name, pod: pod.clone(), landed: event.revision, created_there };
        self.residents.insert(event.uid.clone(), resident);
    }

    fn update_case(&mut self, event: &Event, clearance: &Clearance) {
        // A slow member may append its ack to a clearance that has ended and been judged.
        let is_forgotten = event.change == Change::Modified && !self.cases.contains_key(&event.uid);
        if is_forgotten && clearance.ended.is_some() {
            return;
        }
        let new = || Case::new(clearance.clone(), event.revision);
        self.cases.entry(event.uid.clone()).or_insert_with(new).clearance = clearance.clone();
    }

    fn review_cases(&mut self, event: &Event) {
        let (node, revision) = (event.node(), event.revision);
        let is_workload = |r: &&Resident| r.pod.node == node && r.pod.is_workload(event.seen);
        let scene = Scene {
            node: self.nodes.get(node).map(|(uid, closed)| (uid.as_str(), *closed)),
            workload: self.residents.values().filter(is_workload).collect(),
            occupants: self
                .residents
                .values()
                .filter(|r| r.pod.node == node && r.pod.occupies)
                .collect(),
        };
        let Findings { violations, decisions, .. } = &mut self.findings;
        self.drains.review(event, &scene, violations);
        self.floors.review(event, &scene, violations);
        let mut report = |kind, detail, intrusion| {
            violations.push(Violation { kind, revision, detail, intrusion });
        };

        for (uid, case) in self.cases.iter_mut().filter(|(_, case)| case.clearance.node == node) {
            case.observe(&scene);
            let Some(verdict) = case.clearance.verdict else { continue };
            let (created_at, decided_at) =
                (case.created_at, *case.decided_at.get_or_insert(revision));
            let what = || {
                format!("{verdict:?} on {node} (asked at {created_at}, decided at {decided_at})")
            };
            if self.decided.insert(uid.clone()) {
                let clearance = case.clearance.clone();
                if !case.has_grounds() {
                    report(
                        Kind::GroundlessVerdict,
                        format!("{}: {}", what(), clearance.reason),
                        None,
                    );
                }
                decisions.push(Decision { created_at, decided_at, verdict, clearance });
            }
            if case.ended_early() {
                report(Kind::EndedEarly, what(), None);
            }
            if verdict == Verdict::Safe && case.clearance.ended.is_none() {
                let kind = case.clearance.gate.map_or(Kind::PodUnderSafe, |_| Kind::PodUnderGate);
                for Resident { name, landed, .. } in case.intruders(&scene) {
                    if self.reported.insert((uid.clone(), name.clone())) {
                        let intrusion =
                            Intrusion { pod: name.clone(), clearance: Some(uid.clone()), revision };
                        report(
                            kind,
                            format!("pod {name} (landed at {landed}) under {}", what()),
                            Some(intrusion),
                        );
                    }
                }
            }
        }
        self.cases.retain(|_, case| case.clearance.ended.is_none());
    }
}

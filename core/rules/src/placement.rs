//! The placement gate's decision.

use jiff::Timestamp;

use crate::ledger::EntryKind;
use crate::pod::Marks;
use crate::{Closure, Member, Node, Now, Pod, PodId, WorkloadRule};

/// A request to put a pod on a node.
#[derive(Clone, Debug)]
pub struct Placement {
    pub node: Box<str>,
    pub pod: PodId,
    pub route: Route,
    pub dry_run: bool,
}

#[derive(Clone, Debug)]
pub enum Route {
    /// A Binding, with its annotations.
    Binding(Marks),
    /// A pod created with `spec.nodeName`, and the pod whose token asked for it, if any.
    Create { pod: Box<Pod>, creator: Option<PodId> },
}

/// The result of a live read.
#[derive(Clone, Debug)]
pub enum Read<T> {
    Found(T),
    Missing,
    Failed,
}

/// The live reads made so far for one placement.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub node: Option<Read<Node>>,
    pub pod: Option<Read<Pod>>,
    pub creator: Option<Read<Pod>>,
    pub neighbours: Option<Read<Neighbours>>,
}

/// What the pods on the node mean for a pod that is being created there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbours {
    pub any_workload: bool,
    /// The workload pod that its label names as its companion is there.
    pub parent: bool,
}

impl Neighbours {
    pub fn count(
        &mut self,
        placement: &Placement,
        neighbour: &Pod,
        rule: WorkloadRule,
        now: Timestamp,
    ) {
        let Route::Create { pod, .. } = &placement.route else { return };
        if rule.is_workload(neighbour, now) {
            self.any_workload = true;
            self.parent |= neighbour.metadata.namespace == *placement.pod.namespace
                && pod.metadata.labels.companion_of.as_deref() == Some(&neighbour.metadata.uid);
        }
    }
}

/// The read to make before asking again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    Node,
    Pod,
    Creator(PodId),
    Neighbours,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ruling {
    Allow(Allowed),
    Deny(Denial),
    /// Allowed, because the node is in audit mode.
    WouldDeny(Denial),
    /// The member cannot vouch for an answer, so the webhook's failure policy decides.
    Unavailable(Unavailable),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowed {
    NodeOpen,
    NotWorkload,
    Companion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    NotJoined,
    NodeUnreadable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Denial {
    NoSuchNode,
    Closed(ClosedBy, Objection),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClosedBy {
    Taint(String),
    Clearance(Closure),
}

/// Why this pod may not land on the closed node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objection {
    Workload,
    /// Without the pod's UID, the Binding could land on a namesake that was never judged.
    UidUnverified,
    PodMissing,
    PodUnreadable,
}

impl Member {
    /// Rules on a placement and, unless that is a denial, writes it into the ledger. An `Err`
    /// changes nothing: make that read, add it to the evidence, and ask again.
    pub fn admit(
        &mut self,
        placement: &Placement,
        evidence: &Evidence,
        now: Now,
    ) -> Result<Ruling, Need> {
        let ruling = self.rule_on(placement, evidence, now)?;
        if matches!(ruling, Ruling::Deny(_)) {
            return Ok(ruling);
        }
        let surely_not_workload = ruling == Ruling::Allow(Allowed::NotWorkload)
            && match (&placement.route, &evidence.pod) {
                (Route::Create { .. }, _) => true,
                (_, pod) => matches!(pod, Some(Read::Found(pod)) if placement.pod.is(pod)),
            };
        if !placement.dry_run && !surely_not_workload {
            let kind = self.entry_kind(&placement.route);
            self.ledger.write(&placement.node, &placement.pod, kind, now.moment);
        }
        Ok(if self.may_allow(now.moment) {
            ruling
        } else {
            Ruling::Unavailable(Unavailable::NotJoined)
        })
    }

    fn rule_on(
        &self,
        placement: &Placement,
        evidence: &Evidence,
        now: Now,
    ) -> Result<Ruling, Need> {
        let name = &*placement.node;
        let is_create = matches!(placement.route, Route::Create { .. });
        if let Route::Create { pod, .. } = &placement.route
            && !self.settings.workload.is_workload(pod, now.wall)
        {
            return Ok(Ruling::Allow(Allowed::NotWorkload));
        }
        if let Some(closure) = self.closure(name) {
            let closed_by = ClosedBy::Clearance(closure.clone());
            return self.rule_on_closed(placement, evidence, closed_by, now);
        }
        let cached = self.nodes.get(name);
        if cached.is_some_and(|node| self.nodes.closing_taint(name, node, now.moment).is_none()) {
            return Ok(Ruling::Allow(Allowed::NodeOpen));
        }

        let node = match (evidence.node.as_ref().ok_or(Need::Node)?, cached) {
            (Read::Found(node), _) | (Read::Failed, Some(node)) => node,
            (Read::Failed, None) => return Ok(Ruling::Unavailable(Unavailable::NodeUnreadable)),
            // Pods may precede their node.
            (Read::Missing, _) if is_create => return Ok(Ruling::Allow(Allowed::NodeOpen)),
            (Read::Missing, _) => {
                let enforced = self.settings.enforces_unlabelled;
                return Ok(Ruling::Deny(Denial::NoSuchNode).audited_unless(enforced));
            }
        };
        let Some(taint) = self.nodes.closing_taint(name, node, now.moment) else {
            return Ok(Ruling::Allow(Allowed::NodeOpen));
        };
        let closed_by = ClosedBy::Taint(taint.key.clone());
        Ok(self.rule_on_closed(placement, evidence, closed_by, now)?.audited_unless(node.enforced))
    }

    fn rule_on_closed(
        &self,
        placement: &Placement,
        evidence: &Evidence,
        closed_by: ClosedBy,
        now: Now,
    ) -> Result<Ruling, Need> {
        let is_workload = |pod: &Pod| self.settings.workload.is_workload(pod, now.wall);
        let closure = match &closed_by {
            ClosedBy::Clearance(closure) => Some(closure),
            ClosedBy::Taint(_) => None,
        };
        let objection = match &placement.route {
            Route::Binding(marks) => match evidence.pod.as_ref().ok_or(Need::Pod)? {
                Read::Failed => Objection::PodUnreadable,
                Read::Missing => Objection::PodMissing,
                Read::Found(pod) if is_workload(&pod.with_marks(*marks)) => Objection::Workload,
                Read::Found(pod) if closure.is_some() && !placement.pod.is(pod) => {
                    Objection::UidUnverified
                }
                Read::Found(_) => return Ok(Ruling::Allow(Allowed::NotWorkload)),
            },
            Route::Create { pod, creator } if closure.is_none_or(|c| !c.full) => {
                match self.objection_to_companion(
                    placement,
                    pod,
                    creator.as_ref(),
                    evidence,
                    now,
                )? {
                    Some(objection) => objection,
                    None => return Ok(Ruling::Allow(Allowed::Companion)),
                }
            }
            Route::Create { .. } => Objection::Workload,
        };
        Ok(Ruling::Deny(Denial::Closed(closed_by, objection)))
    }

    /// A companion is a pod that workload on the node depends on: one that such a pod creates,
    /// itself or through a Job, or that the node's own daemon creates while any workload remains.
    fn objection_to_companion(
        &self,
        placement: &Placement,
        pod: &Pod,
        creator: Option<&PodId>,
        evidence: &Evidence,
        now: Now,
    ) -> Result<Option<Objection>, Need> {
        let mut is_from_daemon = false;
        if let Some(id) = creator {
            match evidence.creator.as_ref().ok_or_else(|| Need::Creator(id.clone()))? {
                Read::Found(creator)
                    if id.is(creator) && creator.spec.node_name == *placement.node =>
                {
                    if self.settings.workload.is_workload(creator, now.wall) {
                        return Ok(None);
                    }
                    is_from_daemon = creator.is_part_of_its_node();
                }
                Read::Failed => return Ok(Some(Objection::PodUnreadable)),
                _ => {}
            }
        }
        if !is_from_daemon && pod.metadata.labels.companion_of.is_none() {
            return Ok(Some(Objection::Workload));
        }
        Ok(match evidence.neighbours.as_ref().ok_or(Need::Neighbours)? {
            Read::Found(found) if found.parent || (is_from_daemon && found.any_workload) => None,
            Read::Failed => Some(Objection::PodUnreadable),
            _ => Some(Objection::Workload),
        })
    }

    fn entry_kind(&self, route: &Route) -> EntryKind {
        match route {
            Route::Binding(marks) => EntryKind::Binding(*marks),
            Route::Create { pod, .. } => {
                let mut keys = self.settings.taints.draining.iter();
                EntryKind::Create { resists_drain: keys.any(|key| pod.resists_drain(key, None)) }
            }
        }
    }
}

impl Ruling {
    fn audited_unless(self, enforced: bool) -> Self {
        match self {
            Self::Deny(denial) if !enforced => Self::WouldDeny(denial),
            ruling => ruling,
        }
    }
}

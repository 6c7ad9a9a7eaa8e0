//! The placement gate's decision.

use crate::ledger::EntryKind;
use crate::pod::Marks;
use crate::{Closure, Member, Node, Now, Pod, PodId};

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
}

/// The read to make before asking again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    Node,
    Pod,
    Creator(PodId),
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
            Route::Create { creator: Some(creator), .. } if closure.is_none_or(|c| !c.full) => {
                match evidence.creator.as_ref().ok_or_else(|| Need::Creator(creator.clone()))? {
                    Read::Found(pod)
                        if creator.is(pod)
                            && pod.spec.node_name == *placement.node
                            && is_workload(pod) =>
                    {
                        return Ok(Ruling::Allow(Allowed::Companion));
                    }
                    Read::Failed => Objection::PodUnreadable,
                    _ => Objection::Workload,
                }
            }
            Route::Create { .. } => Objection::Workload,
        };
        Ok(Ruling::Deny(Denial::Closed(closed_by, objection)))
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

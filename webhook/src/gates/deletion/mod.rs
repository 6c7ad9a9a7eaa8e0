//! The deletion gate: holds the deletion of a Karpenter `NodeClaim`, which is Karpenter's last
//! call before it drains and terminates a node.

mod inspection;
mod subject;

use std::sync::Arc;
use std::time::Duration;

use lastcall_rules::deletion_gate::Candidate;
use lastcall_rules::taint_gate::HOLD;
use lastcall_rules::{Moment, Node};
use moka::sync::Cache;
use strum::{EnumIter, IntoStaticStr};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

pub use self::inspection::Inspections;
use self::inspection::{Inspected, Outcome};
use self::subject::NodeClaim;
use super::answer::{self, Effect};
use super::{Answer, Gate, Review};
use crate::cluster::SharedMember;
use crate::cluster::nodes::NodeReader;
use crate::supervisor::Supervisor;

/// Retries come several times a second, and are answered from memory for this long.
const FRESH_FOR: Duration = Duration::from_secs(3);
const MAX_NODES: u64 = 5000;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(120);
/// Deletions that wait for an inspection. More are told at once to try again.
static WAITING: Semaphore = Semaphore::const_new(256);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    NotGated,
    NothingLeft,
    /// The deletion passes without a verdict.
    Unknown,
    NoVerdictYet,
    PodsPresent,
    JobsRunning,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::NotGated | Self::NothingLeft | Self::Unknown => Effect::Allow,
            Self::NoVerdictYet | Self::PodsPresent | Self::JobsRunning => Effect::Hold,
        }
    }
}

/// `None` until the inspection is done.
type Inspection = watch::Receiver<Option<Inspected>>;

pub struct DeletionGate {
    member: SharedMember,
    nodes: NodeReader,
    inspections: Arc<Inspections>,
    supervisor: Supervisor,
    /// By node UID.
    latest: Cache<Box<str>, Inspection>,
    /// When a node's deletion was first held because the node could not be read, by name.
    unread_since: Cache<String, Moment>,
}

impl Gate for DeletionGate {
    const NAME: &'static str = "deletion";
    const PATH: &'static str = "/admit/nodeclaim";
    type Subject = NodeClaim;
    type Reason = Reason;

    async fn decide(&self, review: &Review<NodeClaim>) -> Answer<Reason> {
        if review.dry_run {
            return Reason::NotGated.into();
        }
        let (name, deadline) = (&review.subject.node, Instant::now() + HOLD);
        let place = WAITING.try_acquire();
        let deadline = if place.is_ok() { deadline } else { Instant::now() };
        let watched = self.member.with(|member, _| member.nodes.get(name).cloned());
        let node = match &watched {
            Some(node) if !node.taints.is_empty() => watched,
            // The taint may be only milliseconds old.
            _ => match timeout_at(deadline, self.nodes.read(name)).await {
                Ok(Ok(node)) => node,
                _ => return self.unread(name, watched.as_ref()),
            },
        };
        let candidate = node.and_then(|node| {
            let candidate =
                self.member.with(|member, now| member.deletion_candidate(name, &node, now));
            Some((node, candidate?))
        });
        let Some((node, candidate)) = candidate else { return Reason::NotGated.into() };

        let enforced = node.enforced;
        let mut inspection = self.inspection(review, node, candidate);
        let done = timeout_at(deadline, inspection.wait_for(Option::is_some)).await;
        let outcome =
            done.ok().and_then(Result::ok).and_then(|done| done.clone()).map(|done| done.outcome);
        word(name, outcome.as_ref(), enforced)
    }
}

impl DeletionGate {
    pub fn new(
        member: SharedMember,
        nodes: NodeReader,
        inspections: Inspections,
        supervisor: Supervisor,
    ) -> Self {
        Self {
            member,
            nodes,
            inspections: Arc::new(inspections),
            supervisor,
            latest: Cache::builder().max_capacity(MAX_NODES).time_to_idle(FORGOTTEN_AFTER).build(),
            unread_since: Cache::builder()
                .max_capacity(MAX_NODES)
                .time_to_idle(FORGOTTEN_AFTER)
                .build(),
        }
    }

    /// The inspection that is under way or fresh, or else a new one.
    fn inspection(
        &self,
        review: &Review<NodeClaim>,
        node: Node,
        candidate: Candidate,
    ) -> Inspection {
        let now = self.member.moment();
        let mut earlier = None;
        if let Some(inspection) = self.latest.get(&node.uid) {
            let done = inspection.borrow().clone();
            // One from before this taint knows nothing of what landed while the node was open.
            earlier = done.clone().filter(|done| done.at >= candidate.since);
            if done.is_none() || earlier.as_ref().is_some_and(|done| now < done.at + FRESH_FOR) {
                return inspection;
            }
        }
        let (done, inspection) = watch::channel(None);
        self.latest.insert(node.uid.clone(), inspection.clone());
        let inspections = Arc::clone(&self.inspections);
        let (name, user) = (review.subject.node.clone(), review.user.clone());
        self.supervisor.spawn("the deletion gate's inspection", async move {
            done.send_replace(Some(inspections.run(&name, &node, candidate, &user, earlier).await));
        });
        inspection
    }

    /// It may be a node that is never held, so only one that the taint gate has closed waits.
    fn unread(&self, name: &str, watched: Option<&Node>) -> Answer<Reason> {
        let (closed, now) =
            self.member.with(|member, now| (member.closure(name).is_some(), now.moment));
        let may_wait = closed
            && watched
                .is_some_and(|node| node.enforced && node.ready && !node.deleting && !node.ungated)
            && now
                < self.unread_since.get_with_by_ref(name, || now)
                    + self.member.settings.commit_bound;
        let unchecked = Outcome::Unchecked("the node could not be read".to_owned());
        word(name, (!may_wait).then_some(&unchecked), true)
    }
}

/// Anyone who can reach this port can make a review up, so only the node's events name its pods.
fn word(node: &str, outcome: Option<&Outcome>, enforced: bool) -> Answer<Reason> {
    let (reason, why) = match outcome {
        Some(Outcome::NothingLeft) => return Reason::NothingLeft.into(),
        Some(Outcome::Unchecked(why)) => {
            let message = format!(
                "deletion allowed, but lastcall could not check node {node} for new pods: {why}"
            );
            return Answer::new(Reason::Unknown, &message);
        }
        None if !enforced => return Reason::NotGated.into(),
        None => {
            (Reason::NoVerdictYet, format!("lastcall is still checking node {node} for new pods"))
        }
        Some(Outcome::Missed(_)) => (
            Reason::PodsPresent,
            format!(
                "a pod reached node {node} just before its taint; `kubectl describe node {node}` names it"
            ),
        ),
        Some(Outcome::Jobs(_, until)) => (
            Reason::JobsRunning,
            format!(
                "node {node} runs a job that the drain would not wait for. It may finish until {until:.0}; \
                 `kubectl describe node {node}` names it"
            ),
        ),
    };
    if enforced {
        Answer::new(reason, &format!("deletion held: {why}"))
    } else {
        Answer::audited(
            reason,
            &format!("lastcall would have held this deletion, but is in audit mode: {why}"),
        )
    }
}

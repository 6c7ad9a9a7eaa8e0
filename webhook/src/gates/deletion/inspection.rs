//! Finds out whether a tainted node can go: first that nothing more can land, then what is there.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::{NodeClearance, RecordedPod, Verdict};
use lastcall_rules::deletion_gate::{Candidate, Leftovers};
use lastcall_rules::taint_gate::Remover;
use lastcall_rules::verdict::PodList;
use lastcall_rules::{Moment, Node};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::audit::{About, Audit, Event, EventReason};
use crate::clearance::{self, Requests, Wish};
use crate::cluster::SharedMember;
use crate::cluster::pods::{Phases, PodLister};
use crate::reports::held::HeldJobs;

/// A verdict is waited for this much longer than a placement can be in flight.
const GRACE: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_secs(3);

pub struct Inspections {
    pub member: SharedMember,
    pub requests: Arc<Requests>,
    pub pods: Arc<PodLister>,
    pub audit: Arc<Audit>,
    pub held: Arc<HeldJobs>,
    /// For how long after its start a job is waited for.
    pub limit: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    NothingLeft,
    /// Nothing is known to be there, but that could not be shown.
    Unchecked(String),
    Missed(PodList),
    Jobs(PodList, Timestamp),
}

#[derive(Clone)]
pub struct Inspected {
    pub outcome: Outcome,
    pub at: Moment,
    closed: Closed,
}

/// What is known once the wait for a verdict is over. It holds for as long as the taint stays.
#[derive(Clone)]
struct Closed {
    /// Why there was no `Safe`, if there was none.
    doubt: Option<String>,
    may_have_missed: bool,
    is_empty: bool,
}

impl Inspections {
    pub async fn run(
        &self,
        name: &str,
        node: &Node,
        candidate: Candidate,
        user: &str,
        earlier: Option<Inspected>,
    ) -> Inspected {
        let mut closed = match &earlier {
            Some(earlier) => earlier.closed.clone(),
            None if node.enforced => self.close(name, node, &candidate, user).await,
            None => Closed { doubt: None, may_have_missed: true, is_empty: false },
        };
        let outcome = self.look(name, candidate, &mut closed).await;
        if earlier.is_none_or(|earlier| earlier.outcome != outcome) {
            self.report(name, &outcome, node.enforced);
        }
        Inspected { outcome, at: self.member.moment(), closed }
    }

    async fn close(&self, name: &str, node: &Node, candidate: &Candidate, user: &str) -> Closed {
        let timeout = self.member.settings.commit_bound + GRACE / 2;
        let (remover, taint) = (Remover::AsksToDelete, &candidate.taint);
        let wish =
            Wish { name, node, taint, remover, window: Duration::ZERO, timeout, requester: user };
        let deadline = Instant::now() + self.member.settings.commit_bound + GRACE;
        let mut doubt = "no verdict came in time".to_owned();
        let ask = async {
            let mut inherited = self.requests.left_to_deletion_gate(name, node);
            loop {
                let next =
                    Instant::now() + if inherited.is_some() { Duration::ZERO } else { ASK_EVERY };
                let ticket = inherited.take().unwrap_or_else(|| self.requests.ask(&wish));
                match self.requests.decided(&ticket).await {
                    Ok(clearance) if clearance.verdict() == Some(Verdict::Safe) => {
                        return Closed::by(&clearance);
                    }
                    Ok(clearance) => {
                        doubt =
                            clearance.status.clone().and_then(|s| s.message).unwrap_or_default();
                    }
                    Err(why) => doubt = why,
                }
                sleep_until(next).await;
                if !self
                    .member
                    .with(|member, _| member.nodes.get(name).is_some_and(|now| !now.looks_open()))
                {
                    return Closed { doubt: None, may_have_missed: true, is_empty: false };
                }
            }
        };
        let closed = timeout_at(deadline, ask).await;
        closed.unwrap_or(Closed { doubt: Some(doubt), may_have_missed: true, is_empty: false })
    }

    async fn look(&self, name: &str, candidate: Candidate, closed: &mut Closed) -> Outcome {
        if closed.is_empty {
            return Outcome::NothingLeft;
        }
        let (rule, limit, now) = (self.member.settings.workload, self.limit, Timestamp::now());
        let count =
            move |left: &mut Leftovers, pod: &_| left.count(&candidate, pod, rule, limit, now);
        let left = match self.pods.fold(name, Phases::Unfinished, count).await {
            Ok(left) => left,
            Err(error) => return Outcome::Unchecked(error.to_string()),
        };
        // Once older pods have finished, newer ones must not start to look missed.
        let missed = left.missed();
        closed.may_have_missed &= missed.count > 0;
        match left.until {
            Some(until) => Outcome::Jobs(left.jobs, until),
            None if closed.may_have_missed => Outcome::Missed(missed),
            None => closed.doubt.clone().map_or(Outcome::NothingLeft, Outcome::Unchecked),
        }
    }

    fn report(&self, node: &str, outcome: &Outcome, enforced: bool) {
        let checked = !matches!(outcome, Outcome::Unchecked(_));
        self.member.with(|member, now| member.checks.note(checked, now.moment));
        let facts = |pods| clearance::blocked(node, pods, &PodList::default()).1;
        let (pods, until, why) = match outcome {
            Outcome::NothingLeft => return,
            Outcome::Unchecked(why) => {
                let message = format!("the deletion of node {node} was allowed unchecked: {why}");
                return self.audit.unanswered(node, &message, !enforced);
            }
            Outcome::Missed(pods) => (
                pods,
                None,
                format!(
                    "{}, and Karpenter may not have known. The node waits until that ends or Karpenter gives up",
                    facts(pods)
                ),
            ),
            Outcome::Jobs(pods, until) => {
                for pod in pods.named.iter().filter(|_| enforced) {
                    self.held.hold(pod, node, *until);
                }
                (
                    pods,
                    Some(*until),
                    format!(
                        "{}, and the drain would not wait. The node does, until {until:.0} at the latest",
                        facts(pods)
                    ),
                )
            }
        };
        let held = if enforced { "is held" } else { "would have been held" };
        let message = format!("the deletion of node {node} {held}: {why}");
        let event = Event::new(EventReason::DeletionHeld, About::Node, node, &message);
        let named = pods.named.iter().map(RecordedPod::from);
        self.audit.report(Event { advisory: !enforced, until, ..event }, named, pods.count);
    }
}

impl Closed {
    fn by(safe: &NodeClearance) -> Self {
        let looked_for_missed =
            safe.spec.taint_gate.as_ref().is_some_and(|gate| gate.window_seconds > 0);
        let is_empty = safe.status.as_ref().is_some_and(|status| status.workload_count == Some(0));
        Self { doubt: None, may_have_missed: !looked_for_missed, is_empty }
    }
}

//! The deletion gate: holds Karpenter's last write before it terminates a machine, until the node
//! has no workload. Karpenter's drain goes on meanwhile.

mod leftovers;
mod subject;
mod words;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::core::Request;
use lastcall_api::Verdict;
use lastcall_rules::deletion_gate::State;
use lastcall_rules::node_claim::{GROUP, NodeClaim, PLURAL};
use lastcall_rules::taint_gate::{HOLD, NextStep};
use lastcall_rules::{Departure, Node};
use moka::sync::Cache;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub use self::leftovers::{Leftovers, PodMemory};
use self::subject::{ClaimWrite, FirstStep};
use self::words::Reason;
use super::{Answer, Gate, Review, Subject};
use crate::clearance::{GateRequest, Requests};
use crate::cluster::SharedMember;
use crate::cluster::api::{ApiError, Lane};
use crate::cluster::node_pods::NodePods;
use crate::cluster::nodes::NodeReader;
use crate::cluster::programs::Programs;
use crate::recorder::Recorder;

/// For everything that one review waits for. The webhook's timeout is 3 s.
const DEADLINE: Duration = Duration::from_millis(2300);
/// A verdict is waited for this much longer than a placement can be in flight.
const GRACE: Duration = Duration::from_secs(10);
const MAX_NODES: u64 = 5000;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
/// Reviews that wait for a read or a verdict. More are told at once to try again.
static WAITING: Semaphore = Semaphore::const_new(512);

pub struct DeletionGate {
    pub member: SharedMember,
    pub lane: Lane,
    pub nodes: NodeReader,
    pub pods: Arc<NodePods>,
    pub programs: Programs,
    pub requests: Arc<Requests>,
    pub leftovers: Leftovers,
    pub recorder: Arc<Recorder>,
    pub memory: Memory,
}

/// Each by the node's UID.
pub struct Memory {
    empty_since: Cache<Box<str>, Instant>,
    /// The end of the node's `terminationGracePeriod`, as it is stored.
    deadlines: Cache<Box<str>, Timestamp>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            empty_since: Cache::builder()
                .max_capacity(MAX_NODES)
                .time_to_idle(FORGOTTEN_AFTER)
                .build(),
            deadlines: Cache::builder()
                .max_capacity(MAX_NODES)
                .time_to_idle(FORGOTTEN_AFTER)
                .build(),
        }
    }
}

impl Gate for Arc<DeletionGate> {
    const NAME: &'static str = "deletion";
    const PATH: &'static str = "/admit/nodeclaim";
    type Subject = ClaimWrite;
    type Reason = Reason;

    async fn decide(&self, review: &Review<ClaimWrite>) -> Answer<Reason> {
        let deadline = Instant::now() + DEADLINE;
        match &review.subject {
            _ if review.dry_run => Reason::NotGated.into(),
            ClaimWrite::Deletion(claim) => {
                let _ = timeout_at(deadline, Box::pin(self.note_interruption(claim))).await;
                Reason::NotGated.into()
            }
            ClaimWrite::Drained(claim) => {
                let checked = Box::pin(self.check(review, claim));
                let why = match timeout_at(deadline, checked).await {
                    Ok(Ok(answer)) => return answer,
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => "they could not be read in time".to_owned(),
                };
                self.unread(claim, &why)
            }
        }
    }
}

/// The gate for a Karpenter that calls the cloud before that write. Its drain has not begun, so
/// only jobs are waited for.
pub struct BeforeTheDrain(pub Arc<DeletionGate>);

impl Gate for BeforeTheDrain {
    const NAME: &'static str = "deletion";
    const PATH: &'static str = "/admit/termination";
    const UNREADABLE: Option<Reason> = Some(Reason::NotGated);
    type Subject = FirstStep;
    type Reason = Reason;

    async fn decide(&self, review: &Review<FirstStep>) -> Answer<Reason> {
        let (gate, name, deadline) = (&self.0, review.subject.node(), Instant::now() + DEADLINE);
        if review.dry_run || !gate.terminates_unasked(review).await {
            return Reason::NotGated.into();
        }
        let check = async {
            let Some((_, departure)) = gate.departing(name).await? else { return Ok(None) };
            let state = gate.leftovers.tend(name, &departure, &gate.pods.on(name).await?);
            Ok::<_, ApiError>(Some((state, departure.enforced)))
        };
        match timeout_at(deadline, Box::pin(check)).await {
            Ok(Ok(Some((State::JobsRunning(until), enforced)))) => {
                words::jobs(name, until, enforced)
            }
            Ok(Ok(_)) => Reason::NotGated.into(),
            _ if gate.may_hold(name, None) => words::checking(name),
            _ => words::unchecked(name, "they could not be read in time"),
        }
    }
}

impl DeletionGate {
    async fn terminates_unasked<S>(&self, review: &Review<S>) -> bool {
        self.programs.of(review.sender.as_ref()).await.is_some_and(|it| it.terminates_unasked())
    }

    /// Anyone who can reach this port can make a review up, so what leads to an eviction is read.
    async fn stored(&self, claim: &NodeClaim) -> Result<Option<NodeClaim>, ApiError> {
        let claims = Request::new(format!("/apis/{GROUP}/v1/{PLURAL}"));
        let stored: Option<NodeClaim> = self.lane.get(&claims, &claim.metadata.name).await?;
        Ok(stored.filter(|stored| stored.status.node_name == claim.status.node_name))
    }

    async fn note_interruption(&self, claim: &NodeClaim) -> Result<(), ApiError> {
        let (name, now) = (&claim.status.node_name, Timestamp::now());
        if claim.looks_interrupted(now)
            && self.stored(claim).await?.is_some_and(|stored| stored.looks_interrupted(now))
            && self.nodes.read(name).await?.is_some_and(|node| !node.deleting)
        {
            self.member.with(|member, _| member.nodes.interrupt(name, now));
        }
        Ok(())
    }

    /// The node, if Karpenter is really draining it. Its pods are followed from then on.
    async fn departing(&self, name: &str) -> Result<Option<(Node, Departure)>, ApiError> {
        let gated = |node: Node| {
            let departure = self.member.with(|member, now| {
                member.nodes.gate(name);
                member.nodes.departure_as_read(name, &node, now.wall)
            })?;
            let is_gated =
                departure.with_enforcement(true).is_gated_at_termination(&self.member.config);
            (is_gated && node.deleting).then_some((node, departure))
        };
        let watched = self.member.with(|member, _| member.nodes.get(name).cloned());
        let departing = match watched.and_then(gated) {
            // The taint may be only milliseconds old.
            None => self.nodes.read(name).await?.and_then(gated),
            watched => watched,
        };
        Ok(departing.inspect(|_| self.pods.follow(name)))
    }

    async fn check(
        &self,
        review: &Review<ClaimWrite>,
        claim: &NodeClaim,
    ) -> Result<Answer<Reason>, ApiError> {
        let name = &claim.status.node_name;
        let Ok(_place) = WAITING.try_acquire() else {
            return Err(ApiError::Broken("too many are being checked at once".to_owned()));
        };
        let Some((node, mut departure)) = self.departing(name).await? else {
            return Ok(Reason::NotGated.into());
        };
        // Or else the evictions of a job's daemons would still be held, and the drain with them.
        if claim.is_ungated() && self.stored(claim).await?.is_some_and(|it| it.is_ungated()) {
            self.member.with(|member, _| member.nodes.ungate(name));
        }
        if claim.is_ungated() || self.terminates_unasked(review).await {
            return Ok(Reason::NotGated.into());
        }
        departure.deadline = self.deadline(&node, claim).await?;
        Ok(match self.leftovers.tend(name, &departure, &self.pods.on(name).await?) {
            State::JobsRunning(until) => words::jobs(name, until, departure.enforced),
            _ if !departure.enforced => Reason::NotGated.into(),
            State::Draining => words::draining(name),
            State::Overdue => words::overdue(name),
            State::Interrupted => Reason::Interrupted.into(),
            State::Empty => self.confirm(review, &node, &departure).await?,
        })
    }

    async fn deadline(
        &self,
        node: &Node,
        claim: &NodeClaim,
    ) -> Result<Option<Timestamp>, ApiError> {
        let stated = claim.metadata.annotations.deadline;
        if stated.is_none() || self.memory.deadlines.get(&node.uid) == stated {
            return Ok(stated);
        }
        let stored = self.stored(claim).await?.and_then(|it| it.metadata.annotations.deadline);
        Ok(stored.inspect(|stored| self.memory.deadlines.insert(node.uid.clone(), *stored)))
    }

    /// A clearance shows that the node is still empty, and that nothing is in flight or can land.
    async fn confirm(
        &self,
        review: &Review<ClaimWrite>,
        node: &Node,
        departure: &Departure,
    ) -> Result<Answer<Reason>, ApiError> {
        let (name, config) = (review.subject.node(), &self.member.config);
        let empty_since = self.memory.empty_since.get_with_by_ref(&node.uid, Instant::now);
        let ticket = self.requests.ask(&GateRequest {
            name,
            node,
            way: &departure.way,
            next: NextStep::CallsCloud,
            window: Duration::ZERO,
            tried_for: Duration::ZERO,
            timeout: config.commit_bound + GRACE / 2,
            requester: &review.user,
        });
        let decided = timeout_at(Instant::now() + HOLD, self.requests.decided(&ticket)).await;
        let status = decided.ok().and_then(Result::ok).and_then(|it| it.status.clone());
        if status
            .is_some_and(|it| it.verdict == Some(Verdict::Safe) && it.workload_count == Some(0))
        {
            self.member.with(|member, now| member.checks.note(true, now.moment));
            return Ok(Reason::NothingLeft.into());
        }
        // By then whatever was in flight is stored or lost, so a list has to do.
        if empty_since.elapsed() < config.commit_bound + GRACE {
            return Ok(words::checking(name));
        }
        let (pods, now) = (self.pods.list(name).await?, Timestamp::now());
        if pods.iter().any(|pod| config.workload.is_workload(pod, now)) {
            return Ok(words::draining(name));
        }
        Ok(self.let_go_unchecked(name, "no verdict came in time"))
    }

    /// A hold outlasts failed reads, but not the limit.
    fn unread(&self, claim: &NodeClaim, why: &str) -> Answer<Reason> {
        let name = &claim.status.node_name;
        if !claim.is_ungated() && self.may_hold(name, claim.metadata.annotations.deadline) {
            return words::checking(name);
        }
        self.let_go_unchecked(name, why)
    }

    fn may_hold(&self, name: &str, deadline: Option<Timestamp>) -> bool {
        self.member.with(|member, now| {
            let Some(node) = member.nodes.get(name) else { return false };
            let departure = member.nodes.departure(name, now.wall);
            let is_in_time =
                |it: Departure| !it.interrupted && now.wall < it.limit_ends(&self.member.config);
            node.enforced
                && !node.ungated
                && deadline.is_none_or(|deadline| now.wall < deadline)
                && departure.is_none_or(is_in_time)
        })
    }

    fn let_go_unchecked(&self, name: &str, why: &str) -> Answer<Reason> {
        let answer = words::unchecked(name, why);
        let enforced = self.member.with(|member, now| {
            let enforced = member.nodes.get(name)?.enforced;
            member.checks.note(false, now.moment);
            Some(enforced)
        });
        enforced.inspect(|enforced| self.recorder.unanswered(name, &answer.message, !enforced));
        answer
    }
}

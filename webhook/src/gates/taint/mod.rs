//! The taint gate: holds an autoscaler's scale-down taint until a clearance has a verdict.

mod tries;
mod words;

use std::sync::Arc;
use std::time::Duration;

use lastcall_api::{NodeClearance, Verdict};
use lastcall_rules::taint_gate::{
    CLUSTER_AUTOSCALER_TAINT, HOLD, Policy, Remover, gated_taint, may_ask_again, refuses_unread,
};
use lastcall_rules::verdict::{Finding, PodList};
use lastcall_rules::{Node, Taint};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use self::tries::Tries;
use self::words::{Reason, Wording};
use super::node_update::NodeUpdate;
use super::{Answer, Gate, Review};
use crate::audit::Audit;
use crate::audit::metrics::Decision;
use crate::clearance::{self, Clearances, Inspector, Requests, Ticket, Wish};
use crate::cluster::SharedMember;
use crate::cluster::api::ApiError;
use crate::cluster::nodes::NodeReader;

/// For the hold and the reads after it together. The webhook's timeout is 3 s.
const DEADLINE: Duration = Duration::from_millis(2600);
/// For a taint whose owner tries once. Its last look is over when the hold is.
const ONE_TRY: Duration = Duration::from_millis(2000);
const ALL_TRIES: Duration = Duration::from_secs(6);
const MAX_HELD: usize = 256;
/// With more taints held than this, Karpenter's get no extra reads: the deletion gate follows.
const BURST: usize = 16;

pub struct TaintGate {
    pub member: SharedMember,
    pub nodes: NodeReader,
    pub requests: Arc<Requests>,
    pub clearances: Arc<Clearances>,
    pub inspector: Inspector,
    pub audit: Arc<Audit>,
    pub policy: Policy,
    pub strict: bool,
    pub memory: Memory,
}

pub struct Memory {
    held: Semaphore,
    tries: Tries,
}

impl Default for Memory {
    fn default() -> Self {
        Self { held: Semaphore::new(MAX_HELD), tries: Tries::default() }
    }
}

/// One try to add a taint.
struct Try<'a> {
    words: Wording<'a>,
    remover: Remover,
    refusals: usize,
    may_ask_again: bool,
    began: Instant,
}

impl Gate for TaintGate {
    const NAME: &'static str = "taint";
    const PATH: &'static str = "/admit/node";
    type Subject = NodeUpdate;
    type Reason = Reason;

    async fn decide(&self, review: &Review<NodeUpdate>) -> Answer<Reason> {
        let NodeUpdate { old, new, .. } = &review.subject;
        let taint = gated_taint(old, new, &self.member.settings.taints);
        let Some(taint) = taint.filter(|_| !review.dry_run) else { return Reason::NotGated.into() };

        let answer = Box::pin(self.check(review, taint)).await;
        match answer.reason {
            Reason::Unknown | Reason::UnknownAndRefused => self.note_checked(review, false),
            Reason::NoMissedPods | Reason::PodsPresent | Reason::PlacementInFlight => {
                self.note_checked(review, true);
            }
            _ => {}
        }
        if answer.decision() == Decision::Denied {
            self.memory.tries.refused(old, self.member.moment());
        }
        answer
    }
}

impl TaintGate {
    async fn check(&self, review: &Review<NodeUpdate>, taint: &Taint) -> Answer<Reason> {
        let NodeUpdate { name, old, .. } = &review.subject;
        let mut attempt = self.begin(name, old, taint);
        let held_until = attempt.began + HOLD;
        let node = match timeout_at(held_until, self.stored(name, old)).await {
            Ok(Ok(Some(node))) => node,
            Ok(Ok(None)) => return Reason::Stale.into(),
            _ if attempt.may_ask_again => return attempt.words.ask_again(),
            _ => return self.unchecked(&attempt, "the node could not be read", false),
        };
        attempt.words.enforced = node.enforced;
        let timeout = match attempt.remover {
            Remover::AsksToDelete => self.member.settings.commit_bound + ALL_TRIES,
            _ if taint.key == CLUSTER_AUTOSCALER_TAINT => ALL_TRIES,
            _ => ONE_TRY,
        };
        let ticket = self.requests.ask(&Wish {
            name,
            node: &node,
            taint,
            remover: attempt.remover,
            window: self.policy.window(attempt.remover, attempt.refusals),
            timeout,
            requester: &review.user,
        });

        let place = self.memory.held.try_acquire();
        let why =
            match place.is_ok().then(|| timeout_at(held_until, self.requests.decided(&ticket))) {
                None => format!("more than {MAX_HELD} taints are being checked at once"),
                Some(decided) => match decided.await {
                    Ok(Ok(clearance)) => match by_verdict(&attempt.words, &clearance) {
                        Ok(answer) => return answer,
                        Err(why) => why,
                    },
                    Ok(Err(why)) => why,
                    Err(_) => "no verdict came in time".to_owned(),
                },
            };
        let is_open = self.requests.latest(&ticket).verdict().is_none();
        if attempt.may_ask_again && is_open {
            return attempt.words.ask_again();
        }
        let is_burst = MAX_HELD - self.memory.held.available_permits() > BURST;
        if place.is_err() || (is_burst && attempt.remover == Remover::AsksToDelete) {
            return self.unchecked(&attempt, &why, !is_open);
        }
        self.by_glance(&attempt, &ticket, &why).await
    }

    fn begin<'a>(&self, name: &'a str, node: &Node, taint: &'a Taint) -> Try<'a> {
        let (tries, now) = (&self.memory.tries, self.member.with(|_, now| now));
        let tried_for = tries.tried_for(node, taint, now.moment);
        let refusals = self.clearances.earlier_refusals(name, now.moment);
        Try {
            words: Wording { node: name, key: &taint.key, enforced: node.enforced },
            remover: self.policy.remover(&taint.key, &self.member.settings.taints),
            refusals: refusals.max(tries.earlier_refusals(node, now.moment)),
            may_ask_again: node.enforced && may_ask_again(taint, tried_for, now.wall),
            began: Instant::now(),
        }
    }

    /// Anyone who can reach this port can make a review up. Only one that matches a stored version
    /// of the node, the watched or the newest, may close it or learn its pods' names.
    async fn stored(&self, name: &str, old: &Node) -> Result<Option<Node>, ApiError> {
        let same =
            |node: &Node| node.uid == old.uid && node.resource_version == old.resource_version;
        match self.member.with(|member, _| member.nodes.get(name).cloned()).filter(same) {
            Some(watched) => Ok(Some(watched)),
            None => Ok(self.nodes.read(name).await?.filter(same)),
        }
    }

    /// With no verdict to be had, goes by what can be read.
    async fn by_glance(&self, attempt: &Try<'_>, ticket: &Ticket, why: &str) -> Answer<Reason> {
        let Try { words, remover, refusals, began, .. } = attempt;
        let (clearance, deadline) = (self.requests.latest(ticket), *began + DEADLINE);
        // If even the node cannot be read, the trouble is lastcall's, and must not stop anything.
        let api_answers = async {
            refuses_unread(*remover, *refusals)
                && matches!(timeout_at(deadline, self.nodes.read(words.node)).await, Ok(Ok(_)))
        };
        let (glance, may_refuse) =
            tokio::join!(self.inspector.glance(&clearance, deadline), api_answers);
        let clearance = self.requests.latest(ticket);
        if let Ok(answer) = by_verdict(words, &clearance) {
            return answer;
        }
        let refuse = |bound: &PodList, in_flight: &PodList| {
            let (reason, facts) = clearance::blocked(words.node, bound, in_flight);
            let answer = words
                .blocked(Some(reason), &format!("{facts}, and the autoscaler may not have known"));
            self.audit.refused_without_verdict(
                words.node,
                [bound, in_flight],
                &answer.message,
                !words.enforced,
            );
            answer
        };
        match glance.finding {
            Finding::Blocked { bound, in_flight } => refuse(&bound, &in_flight),
            Finding::Awaiting(_) if *remover == Remover::AsksToDelete => {
                Reason::LeftToDeletionGate.into()
            }
            // Where lastcall enforces, this one would have been waited for.
            Finding::Awaiting(_) if !words.enforced => Reason::NoMissedPods.into(),
            Finding::Awaiting(in_flight) => refuse(&PodList::default(), &in_flight),
            _ if glance.pods_are_slow && may_refuse => {
                let answer = words.unknown(true, "its pods could not be listed in time");
                self.audit.unanswered(words.node, &answer.message, !words.enforced);
                answer
            }
            _ => self.unchecked(attempt, why, clearance.verdict().is_some()),
        }
    }

    /// `reported` says whether a member wrote that as a verdict, and so has made an event.
    fn unchecked(&self, attempt: &Try<'_>, why: &str, reported: bool) -> Answer<Reason> {
        let Try { words, remover, .. } = attempt;
        if *remover == Remover::AsksToDelete && !self.strict {
            return Reason::LeftToDeletionGate.into();
        }
        let answer = words.unknown(self.strict, why);
        if !reported && self.is_known(words.node) {
            let message =
                format!("{}. If this lasts, run `kubectl lastcall doctor`", answer.message);
            self.audit.unanswered(words.node, &message, !words.enforced);
        }
        answer
    }

    fn note_checked(&self, review: &Review<NodeUpdate>, checked: bool) {
        if self.is_known(&review.subject.name) {
            self.member.with(|member, now| member.checks.note(checked, now.moment));
        }
    }

    fn is_known(&self, node: &str) -> bool {
        self.member.with(|member, _| member.nodes.get(node).is_some())
    }
}

/// The answer that the clearance gives, or else why it gives none.
fn by_verdict(words: &Wording<'_>, clearance: &NodeClearance) -> Result<Answer<Reason>, String> {
    let status = clearance.status.clone().unwrap_or_default();
    let message = status.message.unwrap_or_default();
    match (status.verdict, status.reason) {
        (Some(Verdict::Safe), _) => Ok(Reason::NoMissedPods.into()),
        (Some(Verdict::Gone), _) | (_, Some(lastcall_api::Reason::NodeOpen)) => {
            Ok(Reason::Stale.into())
        }
        (Some(Verdict::Abort), reason) => Ok(words.blocked(reason, &message)),
        _ => Err(message),
    }
}

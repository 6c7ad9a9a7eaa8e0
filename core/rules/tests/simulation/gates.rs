//! The webhooks, and what the API server does when no replica answers.

use std::sync::Arc;

use lastcall_rules::departures::Newer;
use lastcall_rules::departures::landing::{Arrival, Landing, landing};
use lastcall_rules::departures::outlook::Wait;
use lastcall_rules::departures::plan::Termination;
use lastcall_rules::removers::node_claim::NodeClaim;

use crate::replica::{Replica, context};
use crate::scenario::{Blindfold, Kind, LIMIT};
use crate::world::{NODE, Placed, World, second, time};

impl World<'_> {
    /// The Service may also pick a replica that is down.
    fn next_replica(&mut self) -> usize {
        self.reviews += 1;
        self.scenario.balancing[self.reviews % self.scenario.balancing.len()]
    }

    pub fn admits(&mut self, new: &Placed) -> bool {
        let Some(replica) = self.replicas.iter().flatten().next().filter(|_| !new.of.exempt) else {
            return new.of.exempt;
        };
        let Some(departure) = replica.member.nodes.departure(NODE, time(self.now)) else {
            return true;
        };
        let arrival = if new.of.kind == Kind::Helper { Arrival::Created } else { Arrival::Binding };
        match landing(&self.config, &departure, &new.pod, arrival) {
            Landing::Open | Landing::LetIn => true,
            Landing::BesideWorkload => {
                self.live().iter().any(|it| self.pods[*it].of.kind != Kind::Daemon)
            }
            Landing::KeptOff => false,
        }
    }

    /// For lastcall's own evictions, which any replica allows.
    pub fn reaches_a_replica(&mut self, index: usize) -> bool {
        let number = self.next_replica();
        let is_down = self.scenario.replicas[number].1.iter().any(|it| it.contains(&self.now));
        self.pods[index].of.exempt || !self.scenario.let_finish || !is_down
    }

    /// What this replica's eviction gate would say.
    pub fn hold_of(&self, replica: &Replica, index: usize) -> Option<Wait> {
        let blank = NodeClaim::default();
        let claim =
            (self.blindfold == Some(Blindfold::DeadlineAtTheEvictionGate)).then_some(&blank);
        let newer = Newer { claim, ..Newer::node(&self.node) };
        let departure = replica.member.nodes.departure_as(NODE, newer, time(self.now))?;
        let context = context(&self.config, &departure, self.blindfold, self.now);
        replica.tracker.outlook(context, &self.pods[index].pod).holds_eviction()
    }

    pub fn allows_eviction(&mut self, index: usize) -> bool {
        if self.pods[index].of.exempt {
            return true;
        }
        let number = self.next_replica();
        let Some(mut replica) = self.replicas[number].take() else {
            return !self.scenario.let_finish;
        };
        let deadline =
            self.deadline().filter(|_| self.blindfold != Some(Blindfold::DrainersDeadline));
        replica.member.nodes.drain(NODE, Some(&self.node), deadline, time(self.now));
        self.note_ask();
        let hold = self.hold_of(&replica, index).or_else(|| {
            self.hands_over(&replica.member, index).then(|| self.hold_of(&replica, index))?
        });
        let newer = Newer::node(&self.node);
        if let Some(departure) = replica.member.nodes.departure_as(NODE, newer, time(self.now)) {
            let context = context(&self.config, &departure, self.blindfold, self.now);
            replica.tracker.asked(
                context,
                &Arc::new(self.pods[index].pod.clone()),
                hold,
                "drainer",
            );
        }
        self.replicas[number] = Some(replica);
        hold.inspect(|wait| self.check_hold(Some(index), second(wait.until))).is_none()
    }

    pub fn allows_termination(&mut self) -> bool {
        let (number, claim, now) = (self.next_replica(), self.claim.unwrap(), time(self.now));
        let stored = self.stored_claim();
        let Some(Replica { member, tracker, .. }) = &mut self.replicas[number] else {
            let is_in_time = self.now < claim.deleted + LIMIT || Some(now) < claim.held_until;
            let waits = is_in_time && claim.deadline.is_none_or(|deadline| self.now < deadline);
            self.seen.extend(
                (waits && self.now >= claim.deleted + LIMIT)
                    .then_some("the claim's annotation holds"),
            );
            return !waits;
        };
        member.nodes.gate(NODE, "karpenter", now);
        let newer = Newer { claim: stored.as_ref(), ..Newer::node(&self.node) };
        let departure = member.nodes.departure_as(NODE, newer, now).unwrap();
        let context = context(&self.config, &departure, self.blindfold, self.now);
        let (planned, ends) = (tracker.plan(context).termination, tracker.plan(context).hold_ends);
        let live = self.pods.iter().filter(|it| !it.is_over).map(|it| &it.pod);
        let is_confirmed = tracker.plan_for(context, live).termination == planned;
        if planned.is_held() {
            self.check_hold(None, second(ends));
        } else if is_confirmed {
            self.say(&format!("replica {number} lets go: {planned:?}"));
            self.seen.extend(match planned {
                Termination::Insisting => Some("only insisting pods are left"),
                Termination::Overdue => Some("the limit ends a hold"),
                Termination::Forced => Some("a deadline ends a hold"),
                Termination::Interrupted => Some("an interruption ends a hold"),
                _ => None,
            });
            self.check_release();
        }
        !planned.is_held() && is_confirmed
    }
}

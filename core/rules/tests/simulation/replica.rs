//! A replica: its watches, the node's task, and its writes.

use std::sync::Arc;

use lastcall_rules::config::Namespace;
use lastcall_rules::departures::tracker::{Context, Tracker};
use lastcall_rules::pods::annotations::{Annotations, WAIT_ENDS_ANNOTATION};
use lastcall_rules::{Config, Departure, Member, Node, Pod};
use serde_json::{from_value, json};

use crate::scenario::Blindfold;
use crate::world::{Change, NODE, World, time};

pub struct Replica {
    pub member: Member,
    pub tracker: Tracker,
    /// How many of the world's changes it has seen.
    pub delivered: usize,
}

pub fn context<'a>(
    config: &'a Config,
    departure: &'a Departure,
    blindfold: Option<Blindfold>,
    now: i64,
) -> Context<'a> {
    let namespace: &dyn Fn(&Pod) -> Namespace = match blindfold {
        Some(Blindfold::Exemptions) => &|_| Namespace::default(),
        _ => {
            &|pod| Namespace { exempt: pod.metadata.namespace == "exempt", ..Namespace::default() }
        }
    };
    Context { config, departure, namespace, now: time(now) }
}

impl World<'_> {
    pub fn run_replica(&mut self, number: usize) {
        let (lag, outages) = &self.scenario.replicas[number];
        let running = self.replicas[number].take();
        if outages.iter().any(|outage| outage.contains(&self.now)) {
            running.inspect(|_| self.say(&format!("replica {number} is down")));
            return self.note_outage();
        }
        let mut replica = running.unwrap_or_else(|| self.start_replica());
        let (Replica { member, tracker, delivered }, now) = (&mut replica, time(self.now));
        for (_, change) in
            self.changes[*delivered..].iter().take_while(|(at, _)| at + lag <= self.now)
        {
            match change.clone() {
                Change::Node(node) => drop(member.nodes.apply(NODE, node, now)),
                Change::Claim(claim) => member.nodes.apply_claim(claim),
                Change::Pod(pod, is_gone) => tracker.observe(&self.config, *pod, is_gone, now),
            }
            *delivered += 1;
        }
        let is_first = number == 0 || self.replicas[0].is_none();
        self.run_task(&mut replica, is_first);
        self.finish_hand_overs(&replica.member);
        self.stamp(&replica);
        self.replicas[number] = Some(replica);
    }

    fn start_replica(&mut self) -> Replica {
        let (mut member, mut tracker) = (Member::new(Arc::clone(&self.config)), Tracker::default());
        let now = time(self.now);
        member.nodes.apply("spare", Node { ready: true, ..Node::default() }, now);
        member.nodes.apply(NODE, self.node.clone(), now);
        self.stored_claim().into_iter().for_each(|claim| member.nodes.apply_claim(claim));
        for index in self.live() {
            tracker.observe(&self.config, self.pods[index].pod.clone(), false, now);
        }
        tracker.end_list();
        self.note_start();
        Replica { member, tracker, delivered: self.changes.len() }
    }

    fn run_task(&mut self, Replica { member, tracker, .. }: &mut Replica, is_first: bool) {
        let (config, now) = (Arc::clone(&self.config), time(self.now));
        let Some(departure) = member.nodes.departure(NODE, now) else { return };
        let context = context(&config, &departure, self.blindfold, self.now);
        let step = tracker.step(context, is_first);
        member.nodes.follow(NODE, &step, now);
        for planned in step.evict {
            let index: usize = planned.metadata.name.parse().unwrap();
            let read = Some(self.pods[index].pod.clone()).filter(|_| !self.pods[index].is_over);
            if !tracker.confirm(&config, &planned, read, now) {
                continue;
            }
            if self.hands_over(member, index) {
                tracker.put_off(&planned, now);
            } else {
                self.note_try(index);
                if self.reaches_a_replica(index) {
                    self.evict(index);
                }
                tracker.tried(&planned, now);
            }
        }
        let is_refused = self.scenario.stamps_refused.contains(&self.now);
        for (pod, end) in tracker.ends_due(context) {
            let index: usize = pod.metadata.name.parse().unwrap();
            if is_refused {
                self.note_refused_stamp();
            } else if pod.metadata.resource_version
                == self.pods[index].pod.metadata.resource_version
            {
                self.seen.insert("a wait's end is stored");
                let stored: Annotations = from_value(json!({WAIT_ENDS_ANNOTATION: end})).unwrap();
                self.change_pod(index, false, |pod| *pod = pod.with_annotations(stored));
            }
        }
        let due = member.nodes.claim(NODE).and_then(|claim| tracker.annotation_due(context, claim));
        if let Some(due) = due.filter(|_| self.blindfold != Some(Blindfold::HeldUntil)) {
            self.change_claim(|claim| claim.held_until = due.0);
        }
    }

    fn stamp(&mut self, Replica { member, .. }: &Replica) {
        let due = member.due_marks(time(self.now)).find(|marks| marks.name == NODE);
        let Some(marks) = due.filter(|it| it.resource_version == self.node.resource_version) else {
            return;
        };
        if self.scenario.stamps_refused.contains(&self.now) {
            self.seen.insert("a stamp is refused");
            return self.note_refused_stamp();
        }
        self.change_node(|node| {
            (node.closed_label, node.stamp) = (marks.stamp.label().map(Into::into), marks.stamp);
        });
    }
}

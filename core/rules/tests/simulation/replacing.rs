//! A replica's hand-overs on the one node. Each pod is the only one of its Deployment.

use lastcall_rules::departures::Newer;
use lastcall_rules::departures::replacement::by_departure;
use lastcall_rules::departures::succession::{Census, Next, Requests, next};
use lastcall_rules::{Member, Pod};

use crate::apps;
use crate::replica::context;
use crate::world::{NODE, World, second, time};

impl World<'_> {
    /// For a pod whose eviction nothing holds.
    pub fn hands_over(&mut self, member: &Member, index: usize) -> bool {
        let (pod, now) = (&self.pods[index].pod, time(self.now));
        let Some(departure) = member.nodes.departure_as(NODE, Newer::node(&self.node), now) else {
            return false;
        };
        let namespace = (context(&self.config, &departure, None, self.now).namespace)(pod);
        let Ok(until) = by_departure(&self.config, &departure, pod, namespace, now) else {
            return false;
        };
        let heeded: Vec<_> =
            departure.remover().opt_outs.iter().map(|it| it.annotation()).collect();
        let patch = pod.handing_over(&apps::deployment(1, 0, 0), (now, until), &heeded);
        self.say(&format!("pod {index} is handed over"));
        self.change_pod(index, false, |pod| apps::apply(pod, &patch));
        self.note_hand_over(index, second(until));
        true
    }

    pub fn finish_hand_overs(&mut self, member: &Member) {
        let (now, deployment) = (time(self.now), apps::deployment(1, 0, 0));
        for index in self.live() {
            let placed = &self.pods[index];
            let Some(mark) = placed.pod.metadata.annotations.hand_over else { continue };
            if !placed.pod.is_being_replaced() || placed.stopped.is_some() {
                continue;
            }
            let (mut census, mut replacement) = (Census::default(), Pod::default());
            apps::adopt(&mut replacement);
            if self.now >= second(mark.since()) + placed.of.runs_for / 4 {
                apps::make_ready(&mut replacement, self.now);
            }
            census.add(&deployment, &replacement, true, now);
            let requests = Requests { asked: Some(now), refused: placed.refused.map(time) };
            let departure = member.nodes.departure(NODE, now);
            match next(
                &self.config,
                departure.as_ref(),
                &placed.pod,
                Some((&deployment, &census)),
                requests,
                now,
            ) {
                Next::Wait(_) => {}
                step @ (Next::Retire | Next::Evict) => {
                    self.seen.insert(if step == Next::Retire {
                        "a pod is replaced"
                    } else {
                        "a replacement is late"
                    });
                    self.pods[index].tried.get_or_insert(self.now);
                    if !(self.reaches_a_replica(index) && self.evict(index)) {
                        self.pods[index].refused = Some(self.now);
                    }
                }
                Next::HandBack(why) => {
                    self.seen.insert("a pod is handed back");
                    let patch = placed.pod.handing_back(why, now);
                    self.change_pod(index, false, |pod| apps::apply(pod, &patch));
                }
            }
        }
    }
}

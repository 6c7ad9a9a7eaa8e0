//! One Deployment on several nodes that are drained at once. Writes take a while to be stored,
//! watches lag, and replicas die. Two rules hold:
//!
//! 5. An eviction that lastcall allows before the limit never takes the Deployment below its floor.
//! 6. In the end the Deployment has exactly its own pods.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use lastcall_rules::config::Namespace;
use lastcall_rules::departures::replacement::{LeftAlone, by_departure, hold_ends};
use lastcall_rules::departures::succession::{Census, Next, Requests, next};
use lastcall_rules::pods::deployment::Deployment;
use lastcall_rules::{Config, Departure, Node, Pod, Sources, Way};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use serde_json::Value;

use crate::apps;
use crate::world::time;

const LIMIT: u64 = 50;
const DRAINED: usize = 4;
/// One more is never drained.
const NODES: usize = DRAINED + 1;
/// Everything that is drawn has happened by then, and each limit has passed.
const END: i64 = 300;

/// A precaution that the replicas do without, to show that the rules can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slip {
    /// They take every node to be staying.
    Cordons,
    /// They do not wait for their watch to show the pod's own node.
    WatchLag,
    /// They go by their watch for the node of a pod that has just become Ready.
    NewPods,
    /// They count a pod that is being replaced.
    Marks,
    /// They do not allow for an eviction that has yet to be stored.
    EvictionsInFlight,
    HandingBack,
}

#[derive(Clone, Debug)]
pub struct Draw {
    replicas: usize,
    max_unavailable: usize,
    min_ready: i64,
    /// For each node: when it is cordoned, how much later drained, and after how long that stops.
    drains: Vec<(i64, i64, Option<i64>)>,
    /// When it is scaled, and to what.
    scaled: Option<(i64, usize)>,
    /// For each replica of lastcall, by how much its watch lags and when it is down.
    lastcall: [(i64, Range<i64>); 2],
    /// Every other choice.
    dice: Vec<u8>,
}

impl Draw {
    pub fn any() -> impl Strategy<Value = Self> {
        let down = || {
            weighted(0.3, (0..40_i64, 1..90_i64))
                .prop_map(|it| it.map_or(0..0, |(from, length)| from..from + length))
        };
        let drain = (5..14_i64, prop_oneof![Just(0), 0..20_i64], weighted(0.3, 1..30_i64));
        (
            (1..6_usize, 0..3_usize, prop_oneof![Just(0), Just(3)]),
            vec(drain, DRAINED),
            weighted(0.2, (5..60_i64, 0..6_usize)),
            [(0..4_i64, down()), (0..4_i64, down())],
            vec(any::<u8>(), 101),
        )
            .prop_map(
                |((replicas, max_unavailable, min_ready), drains, scaled, lastcall, dice)| Self {
                    replicas,
                    max_unavailable,
                    min_ready,
                    drains,
                    scaled,
                    lastcall,
                    dice,
                },
            )
    }
}

struct Placed {
    pod: Pod,
    node: usize,
    ready_at: i64,
    /// What each replica knows.
    requests: [Requests; 2],
}

/// A write that is on its way to etcd.
struct Write {
    due: i64,
    pod: usize,
    /// It applies only to this version of the pod.
    version: Option<String>,
    /// `None` for an eviction.
    patch: Option<Value>,
}

pub struct Run<'a> {
    draw: &'a Draw,
    slip: Option<Slip>,
    config: Config,
    now: i64,
    throws: usize,
    pods: Vec<Placed>,
    writes: Vec<Write>,
    /// Until then, something that lastcall cannot answer for may leave the Deployment short.
    excused_until: i64,
    pub broken: BTreeSet<u8>,
    pub seen: BTreeSet<&'static str>,
    pub log: Vec<String>,
}

pub const SITUATIONS: [&str; 5] = [
    "it passes at once",
    "it is replaced",
    "it is evicted at the limit",
    "it is handed back",
    "it is finished after its node reopened",
];

impl<'a> Run<'a> {
    pub fn play(draw: &'a Draw, slip: Option<Slip>) -> Self {
        let mut config = Config::of_default_values();
        (config.gates.replace_first, config.gates.replace_first_limit) =
            (true, Duration::from_secs(LIMIT));
        config.commit_bound =
            Duration::from_secs(if slip == Some(Slip::EvictionsInFlight) { 0 } else { 4 });
        let (pods, writes, broken, seen, log) = Default::default();
        let mut run = Self {
            draw,
            slip,
            config,
            now: 0,
            throws: 0,
            pods,
            writes,
            excused_until: 0,
            broken,
            seen,
            log,
        };
        while run.now < END {
            run.store_writes();
            run.run_controllers();
            for node in 0..DRAINED {
                run.drain(node);
            }
            (0..2).for_each(|replica| run.finish(replica));
            run.now += 1;
        }
        let live: Vec<_> = run.live().map(|index| &run.pods[index].pod).collect();
        if live.len() != run.replicas()
            || live
                .iter()
                .any(|pod| !apps::is_with_its_replica_set(pod) || pod.has_hand_over_marks())
        {
            run.broken.insert(6);
        }
        run
    }

    fn throw(&mut self, sides: usize) -> usize {
        self.throws += 1;
        usize::from(self.draw.dice[self.throws % self.draw.dice.len()]) % sides
    }

    fn replicas(&self) -> usize {
        self.draw.scaled.filter(|(at, _)| *at <= self.now).map_or(self.draw.replicas, |it| it.1)
    }

    fn deployment(&self) -> Deployment {
        apps::deployment(self.replicas(), self.draw.max_unavailable, self.draw.min_ready)
    }

    fn live(&self) -> impl Iterator<Item = usize> + use<> {
        let live = (0..self.pods.len()).filter(|index| !self.pods[*index].pod.is_terminating());
        live.collect::<Vec<_>>().into_iter()
    }

    /// A drain that is stopped uncordons its node.
    fn is_cordoned(&self, node: usize, at: i64) -> bool {
        let is_in = |(from, wait, lasts): &(i64, i64, Option<i64>)| {
            at >= *from && lasts.is_none_or(|it| at < from + wait + it)
        };
        self.draw.drains.get(node).is_some_and(is_in)
    }

    fn departure(&self, node: usize, at: i64) -> Option<Departure> {
        let facts = Node { enforced: true, ready: true, ..Node::default() };
        self.is_cordoned(node, at).then(|| {
            Departure::new(&self.config, Sources::beginning(&facts, Way::Cordon), time(self.now))
        })
    }

    fn run_controllers(&mut self) {
        let mut own: Vec<_> =
            self.live().filter(|it| apps::is_with_its_replica_set(&self.pods[*it].pod)).collect();
        own.sort_by_key(|index| self.pods[*index].ready_at);
        for surplus in own.iter().skip(self.replicas()) {
            self.pods[*surplus].pod.metadata.deletion_timestamp = Some(time(self.now));
        }
        for _ in own.len()..self.replicas() {
            let open: Vec<_> =
                (0..NODES).filter(|node| !self.is_cordoned(*node, self.now)).collect();
            let (node, mut pod) = (open[self.throw(open.len())], Pod::default());
            apps::adopt(&mut pod);
            let takes = if self.now == 0 { 0 } else { [1, 1, 2, 4, 8, 8, 9, 70][self.throw(8)] };
            self.pods.push(Placed {
                pod,
                node,
                ready_at: self.now + takes,
                requests: Default::default(),
            });
        }
        for placed in self.pods.iter_mut().filter(|it| it.ready_at == self.now) {
            apps::make_ready(&mut placed.pod, self.now);
        }
    }

    fn send(&mut self, pod: usize, is_conditional: bool, patch: Option<Value>) {
        let version = is_conditional.then(|| self.pods[pod].pod.metadata.resource_version.clone());
        let due = self.now + [1, 1, 2, 4][self.throw(4)];
        let (Placed { node, ready_at, .. }, now) = (&self.pods[pod], self.now);
        let what = patch.as_ref().map_or(
            if is_conditional { "lastcall's eviction" } else { "an eviction" },
            |_| "a patch",
        );
        self.log.push(format!("{now:>4} {what} of pod {pod}, on node {node} and Ready at {ready_at}, is stored at {due}"));
        self.writes.push(Write { due, pod, version, patch });
    }

    fn store_writes(&mut self) {
        if self.draw.scaled.is_some_and(|(at, _)| at == self.now) {
            self.excused_until = self.now + 8;
        }
        let now = self.now;
        for Write { pod, version, patch, .. } in
            self.writes.extract_if(.., |it| it.due <= now).collect::<Vec<_>>()
        {
            let Placed { pod, ready_at, .. } = &mut self.pods[pod];
            if pod.is_terminating() || version.is_some_and(|it| it != pod.metadata.resource_version)
            {
                continue;
            }
            pod.metadata.resource_version.push('+');
            if let Some(patch) = patch {
                apps::apply(pod, &patch);
                continue;
            }
            pod.metadata.deletion_timestamp = Some(time(now));
            let is_available = |ready_at: i64| ready_at + self.draw.min_ready <= now;
            let was_counted = is_available(*ready_at) && now > *ready_at + 4;
            let left = self.live().filter(|it| is_available(self.pods[*it].ready_at)).count();
            let floor = self
                .replicas()
                .saturating_sub(self.draw.max_unavailable)
                .max(1)
                .min(self.replicas());
            if was_counted && left < floor && now >= self.excused_until {
                self.broken.insert(5);
            }
        }
    }

    /// `watched` is the second that the replica's watch of nodes has reached.
    fn census(&self, watched: i64) -> Census {
        let (mut census, deployment) = (Census::default(), self.deployment());
        for Placed { pod, node, .. } in &self.pods {
            let is_read = Census::needs_its_node_read(pod, time(self.now))
                && self.slip != Some(Slip::NewPods);
            let watched = if is_read { self.now } else { watched };
            let (mut pod, is_staying) = (
                pod.clone(),
                !self.is_cordoned(*node, watched) || self.slip == Some(Slip::Cordons),
            );
            if self.slip == Some(Slip::Marks) {
                apps::adopt(&mut pod);
            }
            census.add(&deployment, &pod, is_staying, time(self.now));
        }
        census
    }

    fn drain(&mut self, node: usize) {
        let (from, wait, _) = self.draw.drains[node];
        if !self.is_cordoned(node, self.now)
            || self.now < from + wait
            || (self.now - from - wait) % 5 != 0
        {
            return;
        }
        for pod in self.live().filter(|it| self.pods[*it].node == node).collect::<Vec<_>>() {
            let replica = self.throw(2);
            if self.review(replica, pod) {
                self.send(pod, false, None);
            }
        }
    }

    /// Whether the eviction passes.
    fn review(&mut self, replica: usize, index: usize) -> bool {
        let ((lag, down), Placed { pod, node, .. }) =
            (&self.draw.lastcall[replica], &self.pods[index]);
        let (now, departure) = (time(self.now), self.departure(*node, self.now).unwrap());
        let is_held =
            hold_ends(&self.config, Some(&departure), pod, now).is_some_and(|end| now < end);
        let has_seen = self.is_cordoned(*node, self.now - lag) || self.slip == Some(Slip::WatchLag);
        match by_departure(&self.config, &departure, pod, Namespace::default(), now) {
            Err(LeftAlone::NotReady) if !is_held => return true,
            _ if down.contains(&self.now) => {}
            _ if is_held => {
                self.pods[index].requests[replica].asked = Some(now);
                return false;
            }
            Err(_) => {}
            Ok(_) if has_seen && self.census(self.now - lag).can_spare_one(&self.deployment()) => {
                self.seen.insert("it passes at once");
                return true;
            }
            Ok(until) => {
                let patch = pod.handing_over(&self.deployment(), (now, until), &[]);
                self.pods[index].requests[replica].asked = Some(now);
                self.send(index, true, Some(patch));
                return false;
            }
        }
        self.excused_until = self.now + 9;
        true
    }

    fn finish(&mut self, replica: usize) {
        let ((lag, down), now) = (&self.draw.lastcall[replica], time(self.now));
        if down.contains(&self.now) {
            return self.pods.iter_mut().for_each(|it| it.requests[replica] = Requests::default());
        }
        for index in
            self.live().filter(|it| self.pods[*it].pod.has_hand_over_marks()).collect::<Vec<_>>()
        {
            let Placed { pod, node, requests, .. } = &self.pods[index];
            let (departure, census) =
                (self.departure(*node, self.now - lag), self.census(self.now - lag));
            let patch = match next(
                &self.config,
                departure.as_ref(),
                pod,
                Some((&self.deployment(), &census)),
                requests[replica],
                now,
            ) {
                Next::Wait(_) => continue,
                Next::Retire => {
                    self.seen.insert(if departure.is_some() {
                        "it is replaced"
                    } else {
                        "it is finished after its node reopened"
                    });
                    None
                }
                Next::Evict => {
                    self.seen.insert("it is evicted at the limit");
                    self.excused_until = self.now + 9;
                    None
                }
                Next::HandBack(_) if self.slip == Some(Slip::HandingBack) => continue,
                Next::HandBack(why) => {
                    self.seen.insert("it is handed back");
                    Some(pod.handing_back(why, now))
                }
            };
            self.send(index, true, patch);
        }
    }
}

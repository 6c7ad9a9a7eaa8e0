//! The four rules, judged by what the API server saw.

use std::collections::BTreeMap;

use lastcall_rules::TaintKind;
use lastcall_rules::removers::{Drain, GivingUp};

use crate::scenario::{Asks, CLOSES, Kind, LIMIT, Workload};
use crate::world::{Placed, World};

pub const SITUATIONS: [&str; 15] = [
    "a pod is replaced",
    "a replacement is late",
    "a pod is handed back",
    "a stamp is refused",
    "a replica restarts",
    "a budget refuses lastcall",
    "an eviction is held",
    "a wait's end is stored",
    "a drainer's deadline shortens a hold",
    "only insisting pods are left",
    "the limit ends a hold",
    "a deadline ends a hold",
    "an interruption ends a hold",
    "the claim's annotation holds",
    "a job outlasts the limit",
];

/// What a watch's lag, the stamp's notice and a stand-in's pause can add up to.
const REACTION: i64 = 6;
const AHEAD_OF_DEADLINE: i64 = 10;

#[derive(Default)]
pub struct Observer {
    /// The end that was first given for the hold of a pod's eviction, or of the termination.
    promises: BTreeMap<Option<usize>, i64>,
    /// When a replica was first asked about any eviction.
    first_asked: Option<i64>,
    /// The seconds in which a replica was down.
    outages: Vec<i64>,
    /// How often a replica has started or could not stamp, and so had a view of its own.
    fresh_views: usize,
    has_refused_stamps: bool,
    last_hand_over: i64,
    /// When lastcall first tried to evict a pod that could come back.
    began_evicting: Option<i64>,
    /// By workload, of the pods that had landed after that.
    repeats: BTreeMap<usize, usize>,
}

impl Observer {
    /// A pod that lands brings times of its own, and a new replica tries each pod once more.
    pub fn forget_promises(&mut self) {
        self.promises.clear();
    }
}

impl Placed {
    fn could_come_back(&self) -> bool {
        self.of.exempt || self.of.kind == Kind::Helper
    }
}

impl World<'_> {
    pub fn breaks(&mut self, rule: u8, how: &str) {
        self.broken.entry(rule).or_insert(format!("at {}, {how}", self.now));
    }

    pub fn note_outage(&mut self) {
        self.observer.outages.push(self.now);
    }

    pub fn note_start(&mut self) {
        self.seen.extend((self.now > CLOSES).then_some("a replica restarts"));
        self.observer.fresh_views += 1;
        self.observer.forget_promises();
    }

    pub fn note_refused_stamp(&mut self) {
        self.observer.has_refused_stamps = true;
    }

    /// It is a new hold for the pod and its daemons, but the termination keeps its promise.
    pub fn note_hand_over(&mut self, index: usize, ends: i64) {
        self.observer.promises.retain(|pod, _| pod.is_none());
        self.check_hold(Some(index), ends);
        self.observer.last_hand_over = self.now;
    }

    pub fn note_ask(&mut self) {
        self.observer.first_asked.get_or_insert(self.now);
    }

    /// When the pod's hold has to end, if its drainer does harm at a deadline.
    fn in_time_for_the_drainer(&self, of: &Workload) -> Option<i64> {
        let yields = |then| match then {
            GivingUp::Reopens => false,
            GivingUp::FailsUpgrade => !matches!(of.asks, Asks::ForSeconds(_)),
            GivingUp::KillsPod => true,
        };
        let after = self.deadline().filter(|it| yields(it.then))?.after.as_secs();
        Some(
            self.observer.first_asked?.saturating_add_unsigned(after)
                - of.grace
                - AHEAD_OF_DEADLINE,
        )
    }

    fn was_down(&self, from: i64, until: i64, replicas: usize) -> bool {
        let down_at = |second| self.observer.outages.iter().filter(|it| **it == second).count();
        (from..=until).any(|second| down_at(second) >= replicas)
    }

    fn is_interrupted(&self) -> bool {
        self.remover.kind == TaintKind::Involuntary
            || self.scenario.interrupted_at.is_some_and(|at| at <= self.now)
    }

    /// It may have come after the stamp that goes just ahead of the first such eviction.
    fn may_insist(&self, placed: &Placed) -> bool {
        let stamped =
            self.replicas.iter().flatten().filter_map(|it| it.member.nodes.stamp("n")?.evicting);
        placed.could_come_back()
            && stamped.min().is_some_and(|it| crate::world::time(placed.created) > it)
    }

    /// Rule 3, and the second half of rule 2.
    pub fn note_try(&mut self, index: usize) {
        self.say(&format!("lastcall tries pod {index}"));
        let Placed { owner, created, of, .. } = self.pods[index];
        self.seen.extend((self.now < of.blocked_until).then_some("a budget refuses lastcall"));
        let up_to_date =
            self.replicas.iter().flatten().filter(|it| it.delivered == self.changes.len());
        let is_held = !of.exempt
            && up_to_date.clone().any(|it| {
                self.hold_of(it, index)
                    .is_some_and(|it| crate::world::second(it.until) > self.now + REACTION)
            });
        if is_held && !self.observer.has_refused_stamps {
            self.breaks(2, &format!("a gate holds pod {index}, which the plan evicts"));
        }
        if self.pods[index].tried.is_some() {
            return;
        }
        self.pods[index].tried = Some(self.now);
        if self.pods[index].could_come_back() {
            let is_repeat = self.observer.began_evicting.is_some_and(|began| created >= began);
            self.observer.began_evicting.get_or_insert(self.now);
            let repeats = self.observer.repeats.entry(owner).or_default();
            *repeats += usize::from(is_repeat);
            // Where the stamp cannot be stored, each replica has to find out for itself.
            let allowed =
                if self.observer.has_refused_stamps { self.observer.fresh_views - 1 } else { 0 };
            if *repeats > allowed {
                self.breaks(3, &format!("pod {index} is evicted although it came back"));
            }
        }
    }

    /// Rule 2.
    pub fn check_hold(&mut self, pod: Option<usize>, ends: i64) {
        self.seen.extend(pod.map(|_| "an eviction is held"));
        let job = pod
            .map(|index| self.pods[index].of)
            .filter(|of| !matches!(of.kind, Kind::Daemon | Kind::Helper));
        if let Some(last) = job.and_then(|of| self.in_time_for_the_drainer(&of)) {
            self.seen.extend((ends == last).then_some("a drainer's deadline shortens a hold"));
            let is_stamped = !self.observer.has_refused_stamps && self.observer.outages.is_empty();
            if self.now > last + 1 && is_stamped {
                self.breaks(
                    2,
                    &format!("pod {pod:?} is held past {last}, and its drainer gives up"),
                );
            }
        }
        // A watch that lags has yet to show a pod that has just landed, or been handed over.
        if self.pods.last().is_some_and(|newest| self.now <= newest.created + 1)
            || (pod.is_some() && self.now <= self.observer.last_hand_over + 1)
        {
            return;
        }
        let promised = *self.observer.promises.entry(pod).or_insert(ends);
        // Each replica counts from its own start then.
        if self.now > promised + 1 && !self.observer.has_refused_stamps {
            self.breaks(2, &format!("the hold of {pod:?} goes on, and was to end at {promised}"));
        }
    }

    /// Rule 1, when a replica lets the machine go.
    pub fn check_release(&mut self) {
        let claim = self.claim.unwrap();
        for index in (0..self.pods.len()).filter(|_| !self.is_interrupted()).collect::<Vec<_>>() {
            let placed = &self.pods[index];
            let Placed { of, created, tried, stopped, is_over, .. } = *placed;
            if !self.leaves_behind(&of) || of.kind == Kind::Daemon || self.may_insist(placed) {
                continue;
            }
            let last_moment = claim.deadline.map_or(i64::MAX, |deadline| deadline - of.grace);
            let had_time = created.max(claim.deleted) + AHEAD_OF_DEADLINE <= last_moment
                && !self.was_down(
                    last_moment.saturating_sub(AHEAD_OF_DEADLINE).min(self.now),
                    self.now,
                    2,
                );
            let fault = match (tried, stopped) {
                (None, _) if !is_over && had_time => "was never tried",
                (Some(tried), _) if tried > last_moment && had_time => "was tried too late",
                (Some(tried), Some(stopped))
                    if !is_over && stopped <= tried + REACTION && had_time =>
                {
                    "is cut short"
                }
                _ => continue,
            };
            self.breaks(1, &format!("pod {index} {fault}"));
        }
    }

    /// Until when a job has to be left alone.
    fn own_end(&self, placed: &Placed) -> Option<i64> {
        let Placed { of, created, .. } = *placed;
        let is_covered = self.leaves_behind(&of) || (self.scenario.let_finish && !of.exempt);
        // These hold nothing past the limit if they came back, and a late one may have missed the gate.
        let is_covered = is_covered && self.remover.drain != Drain::None;
        if !is_covered || self.is_interrupted() || created > CLOSES {
            return None;
        }
        let end = match of.asks {
            Asks::ForSeconds(run) => created + run,
            Asks::ToFinish => CLOSES + LIMIT,
            _ if of.kind == Kind::Job => CLOSES + LIMIT,
            _ => return None,
        };
        let end = end.min(self.in_time_for_the_drainer(&of).unwrap_or(end));
        let Some(claim) = self.claim else { return Some(end) };
        // No replica had the time to put that end on the claim.
        let is_unannotated = self.was_down(claim.deleted, claim.deleted + 2, 2);
        let end = if is_unannotated { end.min(CLOSES + LIMIT) } else { end };
        Some(claim.deadline.map_or(end, |it| end.min(it - of.grace - AHEAD_OF_DEADLINE)))
    }

    /// Rule 4.
    pub fn check_eviction(&mut self, index: usize) {
        let end = self.own_end(&self.pods[index]);
        self.seen.extend((end > Some(CLOSES + LIMIT)).then_some("a job outlasts the limit"));
        if let Some(end) = end.filter(|end| self.now < *end) {
            self.breaks(4, &format!("pod {index} is evicted, and had until {end}"));
        }
    }

    /// Rule 4 again.
    pub fn check_termination(&mut self) {
        for index in self.live() {
            if let Some(end) = self.own_end(&self.pods[index]).filter(|end| self.now < *end) {
                self.breaks(4, &format!("pod {index} dies, and had until {end}"));
            }
        }
    }
}

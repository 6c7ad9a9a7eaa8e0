//! Plays every remover against random pods and faults, a second at a time, and checks the plan's
//! four rules. The replicas' decisions are the server's own code. Everything else is written anew
//! here, so that it cannot share a mistake with them.

mod apps;
mod floors;
mod gates;
mod remover;
mod replacing;
mod replica;
mod rules;
mod scenario;
mod world;

use std::collections::BTreeSet;

use lastcall_rules::removers::REMOVERS;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use crate::floors::{Draw, Run, Slip};
use crate::scenario::{Blindfold, Scenario};
use crate::world::World;

const RUNS: usize = 4000;

/// The same ones every time.
fn drawn<S: Strategy>(any: S) -> impl Iterator<Item = S::Value> {
    let mut runner = TestRunner::deterministic();
    (0..RUNS).map(move |_| any.new_tree(&mut runner).unwrap().current())
}

#[test]
fn the_four_rules_hold_for_every_remover() {
    let (mut removers, mut seen) = (BTreeSet::new(), BTreeSet::new());
    for (run, scenario) in drawn(Scenario::any()).enumerate() {
        let world = World::play(&scenario, None);
        assert!(
            world.broken.is_empty(),
            "run {run}: {:?}\n{scenario:?}\n{}",
            world.broken,
            world.log.join("\n")
        );
        removers.insert(scenario.remover);
        seen.extend(world.seen);
    }
    assert_eq!(removers.len(), REMOVERS.len());
    assert_eq!(seen, rules::SITUATIONS.into(), "the runs must bring each of these about");
}

#[test]
fn a_replica_that_overlooks_something_breaks_a_rule() {
    for (blindfold, rule) in [
        (Blindfold::NodeOwners, 1),
        (Blindfold::DeadlineAtTheEvictionGate, 2),
        (Blindfold::DrainersDeadline, 2),
        (Blindfold::Exemptions, 3),
        (Blindfold::HeldUntil, 4),
    ] {
        let breaks_it = |it: Scenario| World::play(&it, Some(blindfold)).broken.contains_key(&rule);
        assert!(drawn(Scenario::any()).any(breaks_it), "{blindfold:?} goes unnoticed");
    }
}

#[test]
fn no_drains_take_a_deployment_below_its_floor_or_leave_it_a_pod() {
    let mut seen = BTreeSet::new();
    for draw in drawn(Draw::any()) {
        let run = Run::play(&draw, None);
        assert!(run.broken.is_empty(), "{:?} in {draw:?}\n{}", run.broken, run.log.join("\n"));
        seen.extend(run.seen);
    }
    assert_eq!(seen, floors::SITUATIONS.into(), "the runs must bring each of these about");
}

#[test]
fn each_precaution_for_a_deployment_is_needed() {
    use Slip::{Cordons, EvictionsInFlight, HandingBack, Marks, NewPods, WatchLag};
    for (slip, rule) in [
        (Cordons, 5),
        (WatchLag, 5),
        (NewPods, 5),
        (Marks, 5),
        (EvictionsInFlight, 5),
        (HandingBack, 6),
    ] {
        let breaks_it = |it: Draw| Run::play(&it, Some(slip)).broken.contains(&rule);
        assert!(drawn(Draw::any()).any(breaks_it), "{slip:?} goes unnoticed");
    }
}

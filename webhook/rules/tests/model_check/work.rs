//! A member's work on one clearance, an API call at a time.

use lastcall_rules::WorkloadRule;
use lastcall_rules::schedule::{Look, Schedule, Situation};
use lastcall_rules::verdict::{Ack, Finding, Question, Quorum, Shortfall, Tally};

use crate::steps::only_if;
use crate::world::{NODE, Safeguard, Scenario, Stage, Work, World, seconds};

/// Whether the member has seen the clearance pending, and has nothing under way for it.
pub fn is_free_for(world: &World, member: usize, clearance: usize) -> bool {
    let process = &world.processes[member];
    let seen = process.seen[clearance].checked_sub(1);
    process.reaches_the_api()
        && process.work[clearance] == Work::Idle
        && seen
            .is_some_and(|seen| world.clearances[clearance].versions[seen].stage == Stage::Pending)
}

pub fn begin_ack(world: &mut World, member: usize, clearance: usize) -> Option<()> {
    let now = world.now().moment;
    let process = world.process(member);
    let (name, entries) = process.member.begin_ack(NODE, now)?;
    process.acked_as[clearance] = Some(name.clone());
    process.work[clearance] = Work::Settling { name, entries };
    Some(())
}

/// A member may look at any time here, which covers every schedule that the server could follow.
pub fn begin_look(
    scenario: &Scenario,
    world: &mut World,
    member: usize,
    clearance: usize,
) -> Option<()> {
    let process = &world.processes[member];
    let version = process.seen[clearance] - 1;
    let leases: Vec<String> = if scenario.without == Some(Safeguard::WaitingForEveryMember) {
        process.lease.iter().cloned().collect()
    } else {
        world.leases.keys().cloned().collect()
    };
    let acks = &world.clearances[clearance].versions[version].acks;
    match process.member.quorum(acks, &leases, world.now().moment) {
        Ok(quorum) => world.process(member).work[clearance] = Work::Looking { version, quorum },
        // A delay in such a look could only put off a refusal, so it is one step.
        Err(shortfall) => {
            let stage = look(scenario, world, clearance, version, Err(shortfall))?;
            world.clearances[clearance].set_stage_over(version, stage)?;
        }
    }
    Some(())
}

pub fn go_on(
    scenario: &Scenario,
    world: &mut World,
    member: usize,
    clearance: usize,
) -> Option<()> {
    let connected = only_if(world.processes[member].reaches_the_api());
    let next = match world.processes[member].work[clearance].clone() {
        Work::Idle => return None,
        Work::Settling { name, entries } => {
            connected?;
            let rule = WorkloadRule::default();
            let mut ack = Ack { member: name, rule: rule.fingerprint(), ..Ack::default() };
            for entry in entries {
                let pod = world.read_pod(scenario, entry.pod.name.parse().unwrap());
                if !entry.is_settled(pod.as_ref(), rule, world.now().wall) {
                    ack.in_flight.push(entry.pod);
                }
            }
            Work::WritingAck(ack)
        }
        Work::Looking { version, quorum } => {
            connected?;
            Work::WritingVerdict {
                version,
                stage: look(scenario, world, clearance, version, Ok(quorum))?,
            }
        }
        // A write that was sent may arrive after its sender has crashed.
        Work::WritingAck(ack) => {
            world.clearances[clearance].add_ack(ack);
            Work::Idle
        }
        Work::WritingVerdict { version, stage } => {
            world.clearances[clearance].set_stage_over(version, stage);
            Work::Idle
        }
    };
    world.process(member).work[clearance] = next;
    Some(())
}

/// What the member would write, if anything. Every clearance times out at the last tick.
fn look(
    scenario: &Scenario,
    world: &World,
    clearance: usize,
    version: usize,
    quorum: Result<Quorum, Shortfall>,
) -> Option<Stage> {
    let (question, mut tally) = (Question::default(), Tally::default());
    let pods = (0..world.pods.len()).filter_map(|pod| world.read_pod(scenario, pod));
    for pod in pods.filter(|pod| pod.spec.node_name == NODE) {
        question.count(&mut tally, &pod, WorkloadRule::default(), world.now().wall);
    }
    let acks = &world.clearances[clearance].versions[version].acks;
    let due = Schedule::default().next(&Situation {
        age: seconds(world.tick),
        timeout: seconds(scenario.ticks),
        me: None,
        acks,
        quorum_likely: quorum.is_ok(),
        looks_moot: false,
    });
    match question.conclude(tally, acks, quorum) {
        Finding::Safe => Some(Stage::Safe),
        Finding::Blocked { .. } => Some(Stage::Aborted),
        Finding::Moot(_) | Finding::Unproven(_) => (due == Some(Look::Last)).then_some(Stage::Over),
    }
}

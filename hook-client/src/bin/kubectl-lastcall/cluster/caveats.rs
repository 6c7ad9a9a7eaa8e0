//! Where the settings of a cluster's removers defeat lastcall's. No I/O.

use std::time::Duration;

use humantime::format_duration;
use jiff::Timestamp;
use lastcall_rules::Way;
use lastcall_rules::protocol::verdict::NextStep;
use lastcall_rules::removers::{Deadline, GivingUp, Remover, node_pool};
use lastcall_rules::{Config, Departure, Node, Sources};
use serde::Serialize;

use super::removers::{Removers, Seen};
use crate::terminal::output::counted;

#[derive(Debug, Serialize)]
pub struct Caveat {
    pub problem: String,
    pub fix: String,
    /// The Helm value that mends it, where that is the better way.
    #[serde(skip)]
    pub value: Option<Mend>,
}

#[derive(Clone, Copy, Debug)]
pub enum Mend {
    CordonLimit(Duration),
    PriorityCutoff(i32),
    NoSecondLook,
    NoOwnBudget,
    FailOpen,
}

/// The removal of an ordinary node that this remover would begin now, where lastcall enforces.
pub fn departure_by(remover: &Remover, config: &Config, now: Timestamp) -> Departure {
    let node = Node { enforced: true, ..Node::default() };
    Departure::new(config, Sources::beginning(&node, remover.way()), now)
}

impl Removers {
    /// Those that give up on a job before its wait ends.
    pub fn deadlines(&self, config: &Config) -> Vec<Caveat> {
        let programs = self
            .seen
            .iter()
            .filter(|it| !it.is_heeded())
            .map(|it| (it.to_string(), it.remover, it.deadline()));
        let owner = node_pool::OWNER;
        let pools = self
            .pools
            .iter()
            .map(|pool| (format!("{}'s NodePool {}", owner.name, pool.name), owner, pool.deadline));
        let is_outdated = |(name, grace): &(String, Duration)| {
            !self
                .pools
                .iter()
                .any(|it| it.name == *name && it.deadline.is_some_and(|it| it.after == *grace))
        };
        let claims =
            self.graces.iter().filter(|it| is_outdated(it.0)).map(|((pool, after), count)| {
                let who = format!(
                    "For {} from before NodePool {pool} was changed, {}",
                    counted(*count, "NodeClaim"),
                    owner.name
                );
                (
                    who,
                    owner,
                    Some(Deadline { after: *after, then: GivingUp::KillsPod, setting: None }),
                )
            });
        let early = |(who, remover, deadline): (String, _, Option<_>)| {
            too_early(&who, &departure_by(remover, config, Timestamp::MIN), deadline?, config)
        };
        programs.chain(pools).chain(claims).filter_map(early).collect()
    }

    /// Those that let a pod die.
    pub fn holes(&self, config: &Config) -> Vec<Caveat> {
        self.seen.iter().flat_map(|seen| holes(seen, config)).collect()
    }
}

fn too_early(
    who: &str,
    departure: &Departure,
    deadline: Deadline,
    config: &Config,
) -> Option<Caveat> {
    let (limit, is_cordon) = (departure.limit(config), *departure.way() == Way::Cordon);
    if deadline.after >= limit || !departure.may_wait_for_jobs(config) {
        return None;
    }
    let then = match deadline.then {
        GivingUp::Reopens => "reopens the node, whose other pods are evicted by then",
        GivingUp::FailsUpgrade => "fails the upgrade",
        GivingUp::KillsPod => "kills the job",
    };
    // The rest of the time is for the evictions that follow.
    let fitting = Duration::from_secs(deadline.after.as_secs() / 5 * 4);
    let value = if is_cordon { "letFinish.cordonLimit" } else { "letFinish.limit" };
    let (after, limit) = (format_duration(deadline.after), format_duration(limit));
    let theirs = deadline.setting.map(|setting| format!("raise {setting} above {limit}, or "));
    Some(Caveat {
        problem: format!(
            "{who} stops waiting for a job after {after} and {then}, but lastcall waits for up to {limit}"
        ),
        fix: format!("{}set {value}={}", theirs.unwrap_or_default(), as_value(fitting)),
        // A remover that only tries again later is no reason to shorten every drain's waits.
        value: (is_cordon && deadline.then != GivingUp::Reopens)
            .then_some(Mend::CordonLimit(fitting)),
    })
}

/// A duration as the chart takes it, in one unit.
pub fn as_value(duration: Duration) -> String {
    match duration.as_secs().max(1) {
        seconds if seconds % 60 == 0 => format!("{}m", seconds / 60),
        seconds => format!("{seconds}s"),
    }
}

fn holes(seen: &Seen, config: &Config) -> Vec<Caveat> {
    let (Some(program), mut holes) = (&seen.program, Vec::new()) else { return Vec::new() };
    let mut add = |problem, fix, value| holes.push(Caveat { problem, fix, value });
    let expected = NextStep::after_taint(config, seen.remover, Some(program));
    if seen.is_hasty() && expected == NextStep::LooksAgain {
        add(
            format!(
                "{seen} does not look at a node again after its taint, and lastcall counts on that"
            ),
            "set taintGate.autoscalerLooksAgain=false".into(),
            Some(Mend::NoSecondLook),
        );
    }
    if let Some((major, minor)) =
        seen.remover.held_at_termination.filter(|_| program.terminates_unasked())
    {
        add(
            format!(
                "{seen} can be held only before its drain, and only for jobs. Other pods that \
                 tolerate its taint, and all that do so when a node expires or is deleted, die with the machine"
            ),
            format!("upgrade it to {major}.{minor} or later"),
            None,
        );
    }
    let ours = config.workload.priority_cutoff;
    if let Some(theirs) = program.priority_cutoff().filter(|theirs| *theirs > ours) {
        add(
            format!(
                "{seen} lets pods with a priority below {theirs} die, but lastcall counts those from {ours} as workload"
            ),
            format!("set priorityCutoff={theirs}, or lower the autoscaler's cutoff"),
            Some(Mend::PriorityCutoff(theirs)),
        );
    }
    holes
}

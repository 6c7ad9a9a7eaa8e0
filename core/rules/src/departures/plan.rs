//! The one plan for a node that is going. It keeps four rules:
//!
//! 1. Before the machine may go, each workload pod that the drain leaves behind has finished, or
//!    has had its eviction tried in time for its grace period.
//! 2. Every hold ends by a time that is known when it begins, and no gate holds what is to be evicted.
//! 3. A pod that [insists] is not evicted, and holds nothing unless it is a job within the limit.
//! 4. A hold for a job outlasts the failure of a replica, also past the limit.

use std::time::Duration;

use jiff::Timestamp;

use super::departure::Departure;
use super::landing::{could_come_back, insists};
use super::outlook::{Around, Eviction, Neighbours, Outlook, Wait, outlook};
use super::replacement::hold_ends as replaced_by;
use super::wait::{limit_ends, own_time};
use crate::config::{Config, Namespace};
use crate::pods::{Pod, WorkloadRule};
use crate::time::later;

/// Between stamping [`Departure::evicting_since`] and the first such eviction. The other replicas
/// learn of it meanwhile, and no replacement is created in the same second.
const NOTICE: Duration = Duration::from_secs(2);
/// From a pod's turn until its eviction has been tried.
const TIME_TO_TRY: Duration = Duration::from_secs(5);
/// Past the limit, an eviction that is refused is still tried for this long.
const TRIED_FOR: Duration = Duration::from_secs(10);
/// A terminating pod gets this long beyond its grace period.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

/// A pod on the node.
#[derive(Clone, Copy, Debug)]
pub struct Resident<'a> {
    pub pod: &'a Pod,
    pub namespace: Namespace,
    /// When anyone else first asked for its eviction.
    pub asked: Option<Timestamp>,
    /// When lastcall first tried to evict it.
    pub tried: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug)]
pub struct Planned<'a> {
    pub pod: &'a Pod,
    pub outlook: Outlook,
    /// It is to be evicted, and no other pod has to go first.
    pub has_turn: bool,
    /// lastcall is to evict it now.
    pub evict: bool,
}

/// Whether the machine may go, where the deletion gate stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// Jobs that the drain would leave behind are running, until then at the latest.
    JobsRunning(Timestamp),
    /// Workload is still being evicted, or waited for by the drain.
    Draining,
    /// No workload is there. It remains to be shown that none is on its way.
    Empty,
    /// Likewise, but for pods that insist.
    Insisting,
    /// Workload is there, and the time for it has run out.
    Overdue,
    /// The remover's deadline has passed.
    Forced,
    Interrupted,
}

#[derive(Clone, Debug)]
pub struct Plan<'a> {
    /// In the order in which they were given.
    pub pods: Vec<Planned<'a>>,
    pub termination: Termination,
    /// The machine may go by then at the latest.
    pub hold_ends: Timestamp,
    /// Until when the machine must stay for pods' own durations, even if no replica answers.
    pub held_until: Option<Timestamp>,
    /// The time has come to stamp [`Departure::evicting_since`].
    pub begins_evicting: bool,
    /// When the clock alone may change the plan.
    pub look_again: Option<Timestamp>,
}

impl Termination {
    pub fn is_held(self) -> bool {
        matches!(self, Self::JobsRunning(_) | Self::Draining)
    }
}

impl<'a> Resident<'a> {
    pub fn new(pod: &'a Pod, namespace: Namespace) -> Self {
        Self { pod, namespace, asked: None, tried: None }
    }

    pub(super) fn around(&self) -> Around {
        Around { namespace: self.namespace, asked: self.asked, ..Around::default() }
    }
}

impl Planned<'_> {
    /// Its wait, if it is waited for until it finishes.
    pub fn job_wait(&self) -> Option<Wait> {
        match self.outlook {
            Outlook::WaitedFor(wait) if wait.is_for_a_job() => Some(wait),
            _ => None,
        }
    }

    /// The same, if only the deletion gate keeps its machine for it.
    pub fn gate_wait(&self, departure: &Departure) -> Option<Wait> {
        self.job_wait().filter(|_| departure.leaves_behind(self.pod))
    }
}

pub fn plan<'a>(
    config: &Config,
    departure: &Departure,
    residents: &[Resident<'a>],
    now: Timestamp,
) -> Plan<'a> {
    let each = residents.iter().map(|it| (it.pod, it.around()));
    let neighbours = Neighbours::of(config, departure, each, now);
    let mut pods: Vec<Planned<'a>> = (residents.iter())
        .map(|resident| {
            let (pod, around) = (resident.pod, Around { neighbours, ..resident.around() });
            let outlook = outlook(config, departure, pod, around, now);
            Planned { pod, outlook, has_turn: false, evict: false }
        })
        .collect();
    let clock = Clock { config, departure, now };
    let counts = |(resident, planned): &(&Resident<'_>, &Planned<'_>)| {
        config.workload.is_workload(resident.pod, now)
            && (!insists(departure, resident.pod, resident.namespace)
                || planned.job_wait().is_some())
    };
    let stays: Vec<Stay<'_>> = (residents.iter().zip(&pods).filter(counts))
        .map(|(resident, planned)| clock.stay(resident, planned.outlook))
        .collect();
    let others_go_first = stays.iter().any(|stay| !stay.goes_last && now < stay.holds_until);

    let (is_at_the_gate, mut begins_evicting) = (departure.is_at_the_gate(config), false);
    let noticed = departure.evicting_since().map(|since| later(since, NOTICE));
    for (Resident { pod, namespace, .. }, planned) in residents.iter().zip(&mut pods) {
        let Outlook::Evicted(Eviction { by_lastcall, .. }) = planned.outlook else { continue };
        planned.has_turn = !(departure.goes_last(pod) && others_go_first)
            || departure.is_interrupted()
            || now >= departure.last_moment(pod);
        let is_due = planned.has_turn && by_lastcall && is_at_the_gate;
        let needs_notice = could_come_back(pod, *namespace);
        planned.evict = is_due && (!needs_notice || noticed.is_some_and(|at| now >= at));
        begins_evicting |= is_due && needs_notice && noticed.is_none();
    }

    let jobs = pods.iter().filter_map(|it| it.gate_wait(departure)).map(|wait| wait.until);
    let termination = match jobs.max() {
        _ if departure.is_interrupted() => Termination::Interrupted,
        _ if departure.deadline().is_some_and(|deadline| now >= deadline) => Termination::Forced,
        Some(until) => Termination::JobsRunning(until),
        None if !neighbours.any_workload => Termination::Empty,
        None if stays.is_empty() => Termination::Insisting,
        None if stays.iter().any(|stay| now < stay.holds_until) => Termination::Draining,
        None => Termination::Overdue,
    };
    let changes = pods.iter().flat_map(|Planned { pod, outlook, .. }| {
        let ends = match outlook {
            Outlook::WaitedFor(wait) => Some(wait.until),
            Outlook::Spared(_, until) => *until,
            _ => None,
        };
        [ends, Some(departure.last_moment(pod)), WorkloadRule::stuck_from(pod)]
    });
    let changes = changes.chain([noticed, departure.deadline()]).flatten();
    let changes = changes.chain(stays.iter().map(|stay| stay.holds_until));
    let own_times = stays.iter().filter_map(|stay| {
        Some(gone_by(stay.pod, later(own_time(departure, stay.pod)?, TIME_TO_TRY)))
    });
    Plan {
        termination,
        hold_ends: hold_ends(&stays).min(departure.deadline().unwrap_or(Timestamp::MAX)),
        held_until: own_times.max(),
        begins_evicting,
        look_again: changes.filter(|time| now < *time && *time < Timestamp::MAX).min(),
        pods,
    }
}

/// For how long a workload pod keeps its machine.
struct Stay<'a> {
    pod: &'a Pod,
    goes_last: bool,
    /// As things are now.
    holds_until: Timestamp,
    /// Its eviction has been tried by then, unless others have to go first.
    tried_by: Timestamp,
    /// How much later than that, if it is yet to be replaced first.
    replacing: Duration,
}

#[derive(Clone, Copy)]
struct Clock<'a> {
    config: &'a Config,
    departure: &'a Departure,
    now: Timestamp,
}

impl Clock<'_> {
    fn stay<'a>(&self, resident: &Resident<'a>, outlook: Outlook) -> Stay<'a> {
        let (Self { config, departure, now }, Resident { pod, asked, tried, .. }) =
            (*self, *resident);
        let limit = departure.limit_ends(config);
        let turn = own_time(departure, pod)
            .unwrap_or_else(|| limit_ends(config, departure, pod, asked, now))
            .max(limit);
        let may_be_replaced =
            config.gates.replace_first && pod.deployment().is_some() && !pod.is_terminating();
        let (turn, replacing) = match replaced_by(config, Some(departure), pod, now) {
            Some(until) => (turn.max(until), Duration::ZERO),
            None if may_be_replaced => {
                (turn.max(tried.unwrap_or(now)), config.gates.replace_first_limit + TIME_TO_TRY)
            }
            None => (turn, Duration::ZERO),
        };
        let tried_by = later(turn, TIME_TO_TRY).max(tried.unwrap_or(Timestamp::MIN));
        let holds_until = match (outlook, pod.metadata.deletion_timestamp) {
            (Outlook::WaitedFor(wait), _) => wait.until,
            (Outlook::Evicted(Eviction { by_lastcall: true, .. }), _) => {
                later(tried.unwrap_or(now), TRIED_FOR)
            }
            (Outlook::Evicted(Eviction { after: Some(wait), .. }), _) => {
                later(wait.until, TIME_TO_TRY + TRIED_FOR)
            }
            // Another replica may have evicted it late, after an outage.
            (_, Some(end)) if tried.is_none() && departure.leaves_behind(pod) => {
                later(end, TIME_TO_STOP)
            }
            (_, Some(end)) => later(end, TIME_TO_STOP).min(gone_by(pod, tried_by)),
            // Past the limit, a pod that the drain waits for is the remover's own affair.
            _ => limit,
        };
        let (goes_last, holds_until) = (departure.goes_last(pod), holds_until.max(limit));
        Stay { pod, goes_last, holds_until, tried_by, replacing }
    }
}

fn gone_by(pod: &Pod, tried: Timestamp) -> Timestamp {
    later(tried, pod.grace().saturating_add(TRIED_FOR + TIME_TO_STOP))
}

/// The worst case: each pod stays until its turn and takes its whole grace period, and then so do
/// those that go last.
fn hold_ends(stays: &[Stay<'_>]) -> Timestamp {
    let end_of = |goes_last: bool, after: Timestamp| {
        let group = stays.iter().filter(|stay| stay.goes_last == goes_last);
        let ends = group.map(|stay| {
            let tried_by = stay.tried_by.max(later(after, TIME_TO_TRY));
            gone_by(stay.pod, later(tried_by, stay.replacing)).max(stay.holds_until)
        });
        ends.fold(after, Timestamp::max)
    };
    end_of(true, end_of(false, Timestamp::MIN))
}

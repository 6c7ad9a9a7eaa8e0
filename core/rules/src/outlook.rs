//! What becomes of a pod on a node that is going. The gates, the reports and the command line all
//! ask here.

use std::time::Duration;

use jiff::Timestamp;

use crate::config::Namespace;
use crate::departure::Way;
use crate::marks::{DoNotDisrupt, Flag, LetFinish};
use crate::removers::{Drain, Mark};
use crate::{CORDON_TAINT, Config, Departure, Pod, later};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    NotWorkload,
    KeptOff,
    /// It is being deleted already.
    Terminating,
    Evicted(Eviction),
    /// lastcall waits for it.
    WaitedFor(Wait),
    /// The remover leaves the node alone for it, because of the remover's own annotation. With no
    /// time, that is for as long as the pod runs.
    Spared(Option<Timestamp>),
    Dies(Death),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eviction {
    /// The drain would leave it behind, so the deletion gate evicts it.
    pub by_lastcall: bool,
    /// The wait that has run out, if it had one.
    pub after: Option<Wait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    pub until: Timestamp,
    pub rule: WaitRule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitRule {
    /// `letFinish.enabled`, and the pod's annotation.
    Annotation,
    /// `letFinish.jobs`.
    Jobs,
    /// The drain would leave it behind. The deletion gate waits, and its eviction is not held.
    LeftBehind,
    /// It is a daemon or a helper beside a job that is waited for.
    Dependency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    Interrupted,
    /// The remover does not drain.
    NotDrained,
    /// It tolerates the taint, so the drain leaves it behind.
    LeftBehind,
    /// It lands after the drain has listed the node's pods.
    Missed,
    /// The same, but it asked for this very node, and lastcall let it in on purpose.
    Insisted,
}

/// What an outlook rests on besides the pod. The default is a pod that is on the node already, in
/// an ordinary namespace, beside no other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Around {
    /// For a pod that comes to the node after it has closed.
    pub arrival: Option<Arrival>,
    pub namespace: Namespace,
    pub neighbours: Neighbours,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Binding,
    /// It is created with `spec.nodeName`.
    Created,
    /// Likewise, and workload on the node depends on it.
    Companion,
}

/// The pods on the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Neighbours {
    pub any_workload: bool,
    /// When the last wait for one of them ends.
    pub waited_until: Option<Timestamp>,
}

impl Neighbours {
    pub fn of<'a>(
        config: &Config,
        departure: &Departure,
        pods: impl IntoIterator<Item = (&'a Pod, Namespace)>,
        now: Timestamp,
    ) -> Self {
        pods.into_iter().fold(Self::default(), |all, (pod, namespace)| {
            let wait = wait(config, departure, pod, Around { namespace, ..Around::default() }, now);
            let until = wait.map(|wait| wait.until).filter(|until| now < *until);
            Self {
                any_workload: all.any_workload || config.workload.is_workload(pod, now),
                waited_until: all.waited_until.max(until),
            }
        })
    }
}

impl Outlook {
    /// The wait for which the eviction gate holds the pod's eviction.
    pub fn holds_eviction(self) -> Option<Wait> {
        match self {
            Self::WaitedFor(wait) if wait.rule != WaitRule::LeftBehind => Some(wait),
            _ => None,
        }
    }
}

pub fn outlook(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    around: Around,
    now: Timestamp,
) -> Outlook {
    let is_workload = config.workload.is_workload(pod, now);
    if let Some(arrival) = around.arrival.filter(|_| is_workload) {
        let is_guarded = (departure.enforced || departure.cleared) && !around.namespace.exempt;
        let landing = landing(config, departure, pod, arrival, now);
        let is_let_in = match landing {
            Landing::Open | Landing::KeptOff => false,
            Landing::LetIn => true,
            Landing::BesideWorkload => around.neighbours.any_workload,
        };
        if is_guarded && landing != Landing::Open && !is_let_in {
            return Outlook::KeptOff;
        }
        // A lapsed node's drain has yet to begin.
        if !departure.lapsed && departure.remover.drain != Drain::AllButTolerating {
            return Outlook::Dies(match (departure.interrupted, is_let_in) {
                (true, _) => Death::Interrupted,
                (false, true) => Death::Insisted,
                (false, false) => Death::Missed,
            });
        }
    }
    let wait = wait(config, departure, pod, around, now);
    match wait {
        Some(wait) if now < wait.until => return Outlook::WaitedFor(wait),
        _ if !is_workload => return Outlook::NotWorkload,
        _ if pod.is_terminating() => return Outlook::Terminating,
        _ => {}
    }
    let by_lastcall = is_left_behind(departure, pod);
    let death = match departure.remover.drain {
        Drain::None => Death::NotDrained,
        _ if by_lastcall && !departure.is_gated_at_termination(config) => Death::LeftBehind,
        _ => {
            let spared = spared(departure, pod, now).filter(|_| !by_lastcall);
            return spared.unwrap_or(Outlook::Evicted(Eviction { by_lastcall, after: wait }));
        }
    };
    Outlook::Dies(if departure.interrupted { Death::Interrupted } else { death })
}

/// Whether a workload pod may land on the node, where lastcall enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// The node is not closed to it.
    Open,
    /// The node is closed, but the pod is meant for it.
    LetIn,
    /// Likewise, but only while other workload keeps the node from going.
    BesideWorkload,
    KeptOff,
}

pub fn landing(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    arrival: Arrival,
    now: Timestamp,
) -> Landing {
    let is_cordon = departure.way == Way::Cordon && config.gates.cordon;
    // The scheduler chose the node before the cordon, and would not choose it now.
    let is_stale =
        arrival == Arrival::Binding && !pod.tolerates(CORDON_TAINT, Some(""), "NoSchedule");
    if departure.cleared || (is_cordon && is_stale) {
        Landing::KeptOff
    } else if !departure.closes(config) {
        Landing::Open
    } else if arrival == Arrival::Companion
        || (is_cordon && (pod.is_pinned() || pod.names_taint(CORDON_TAINT)))
    {
        Landing::LetIn
    } else if pod.is_helper()
        && departure.remover.held_at_termination.is_some()
        && now < departure.limit_ends(config)
    {
        Landing::BesideWorkload
    } else {
        Landing::KeptOff
    }
}

/// Whether the remover's drain neither evicts the pod nor waits for it.
pub fn is_left_behind(departure: &Departure, pod: &Pod) -> bool {
    departure.remover.drain == Drain::AllButTolerating
        && departure.taint().is_some_and(|it| pod.tolerates(&it.key, Some(&it.value), &it.effect))
}

/// The pod's own wait, which may have run out, or else that of the jobs that depend on it.
fn wait(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    around: Around,
    now: Timestamp,
) -> Option<Wait> {
    if !departure.may_wait_for_jobs(config) {
        return None;
    }
    let own = own_wait(config, departure, pod, around.namespace, now);
    let marks = pod.metadata.annotations;
    let is_needed = pod.serves_its_neighbours()
        && marks.let_finish != Some(LetFinish::No)
        && !(pod.is_finished() || pod.is_terminating() || around.namespace.exempt);
    match around.neighbours.waited_until {
        Some(until) if is_needed && own.is_none_or(|own| own.until <= now) => {
            Some(Wait { until, rule: WaitRule::Dependency })
        }
        _ => own,
    }
}

fn own_wait(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    namespace: Namespace,
    now: Timestamp,
) -> Option<Wait> {
    let (gates, marks) = (&config.gates, pod.metadata.annotations);
    if marks.let_finish == Some(LetFinish::No)
        || !pod.is_at_work()
        || !config.workload.is_workload(pod, now)
    {
        return None;
    }
    let undisrupted = undisrupted_until(pod).filter(|until| *until > departure.since);
    let is_annotated = marks.let_finish.is_some();
    let is_job = pod.runs_to_completion() && (!pod.is_helper() || undisrupted.is_some());
    let sees_eviction = gates.let_finish && !namespace.exempt && departure.way != Way::Deletion;
    let rule = if sees_eviction && is_annotated {
        WaitRule::Annotation
    } else if sees_eviction && is_job && gates.let_finish_jobs && !namespace.unselected {
        WaitRule::Jobs
    } else if (is_annotated || is_job || undisrupted.is_some())
        && is_left_behind(departure, pod)
        && departure.is_gated_at_termination(config)
    {
        WaitRule::LeftBehind
    } else {
        return None;
    };
    let limit = departure.limit_ends(config);
    let until = match (marks.let_finish, undisrupted) {
        // Not from a later start, so that no stream of new pods prolongs a hold.
        (Some(LetFinish::ForSeconds(run)), _) => {
            after(started(pod).map_or(departure.since, |start| start.min(departure.since)), run)
        }
        (None, Some(until)) if !is_job => limit.min(until),
        _ => limit,
    };
    let last_moment = departure.deadline.map(|end| end.checked_sub(pod.grace()).unwrap_or(now));
    Some(Wait { until: last_moment.map_or(until, |last| last.min(until)), rule })
}

fn spared(departure: &Departure, pod: &Pod, now: Timestamp) -> Option<Outlook> {
    let until = match departure.remover.mark.filter(|_| !departure.interrupted)? {
        Mark::DoNotDisrupt => undisrupted_until(pod)?,
        Mark::SafeToEvict => {
            let mark = pod.metadata.annotations.safe_to_evict?;
            matches!(mark, Flag::False | Flag::OnCompletion).then_some(Timestamp::MAX)?
        }
    };
    let until = until.min(departure.deadline.unwrap_or(Timestamp::MAX));
    (now < until).then_some(Outlook::Spared((until < Timestamp::MAX).then_some(until)))
}

/// When the pod's `do-not-disrupt` annotation stops protecting it.
fn undisrupted_until(pod: &Pod) -> Option<Timestamp> {
    match pod.metadata.annotations.do_not_disrupt? {
        DoNotDisrupt::No => None,
        DoNotDisrupt::Yes => Some(Timestamp::MAX),
        DoNotDisrupt::ForSeconds(seconds) => Some(after(started(pod)?, seconds)),
    }
}

fn started(pod: &Pod) -> Option<Timestamp> {
    pod.status.start_time.or_else(|| pod.arrived_at())
}

fn after(start: Timestamp, seconds: u32) -> Timestamp {
    later(start, Duration::from_secs(seconds.into()))
}

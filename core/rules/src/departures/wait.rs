//! For how long a pod on a node that is going is waited for.

use std::time::Duration;

use jiff::Timestamp;

use super::around::Around;
use super::departure::Departure;
use super::landing::insists;
use super::replacement::hold_ends;
use crate::config::Config;
use crate::pods::Pod;
use crate::pods::annotations::LetFinish;
use crate::removers::{CORDON_TAINT, Drain, Way};
use crate::time::{CLOCK_SKEW, later, whole_second};

/// For how long after it has passed a pod's stored end still counts.
const REMEMBERED_FOR: Duration = Duration::from_hours(24);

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
    /// It is handed over to its Deployment, and its replacement is not available yet.
    Replacement,
    /// It is a daemon or a helper beside a pod that is waited for.
    Dependency,
}

impl Wait {
    pub fn is_for_a_job(self) -> bool {
        !matches!(self.rule, WaitRule::Replacement | WaitRule::Dependency)
    }
}

/// The pod's own wait, which may have run out, or else that of the pods that depend on it.
pub(super) fn wait(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    around: Around,
    now: Timestamp,
) -> Option<Wait> {
    if !departure.may_wait_for_pods(config) {
        return None;
    }
    if let Some(until) = hold_ends(config, Some(departure), pod, now) {
        return Some(Wait { until, rule: WaitRule::Replacement }).filter(|_| now < until);
    }
    let own = own_wait(config, departure, pod, around, now);
    let is_needed = pod.serves_its_neighbours()
        && pod.metadata.annotations.let_finish != Some(LetFinish::No)
        && !(pod.is_finished() || pod.is_terminating() || around.namespace.exempt);
    let wait = match around.neighbours.waited_until {
        Some(until) if is_needed => match own.filter(|own| now < own.until) {
            Some(own) => Wait { until: until.max(own.until), ..own },
            None => Wait { until, rule: WaitRule::Dependency },
        },
        _ => own?,
    };
    Some(Wait { until: wait.until.min(departure.last_moment(pod)), ..wait })
}

/// The end to store on a pod whose eviction is held, unless it has that already.
pub(super) fn end_to_store(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    around: Around,
    now: Timestamp,
) -> Option<Timestamp> {
    around.asked.filter(|_| !pod.is_being_replaced())?;
    let until = own_wait(config, departure, pod, around, now)?.until;
    let is_due = now < until && !is_the_deletion_gates(config, departure, pod);
    Some(whole_second(until)).filter(|end| is_due && pod.wait_ends() != Some(*end))
}

fn is_the_deletion_gates(config: &Config, departure: &Departure, pod: &Pod) -> bool {
    departure.leaves_behind(pod) && departure.is_gated_at_termination(config)
}

fn own_wait(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    Around { namespace, asked, .. }: Around,
    now: Timestamp,
) -> Option<Wait> {
    let (gates, annotation) = (&config.gates, pod.metadata.annotations.let_finish);
    let insists = insists(departure, pod, namespace);
    if annotation == Some(LetFinish::No)
        || !departure.may_wait_for_jobs(config)
        || !pod.is_at_work()
        || !config.workload.is_workload(pod, now)
        // Nothing would keep its machine any more.
        || (departure.leaves_behind(pod) && departure.is_let_go())
        || (insists && !pod.is_job())
    {
        return None;
    }
    let undisrupted = pod.undisrupted_until().filter(|until| *until > departure.since());
    // Someone else may drain a node whose remover does not.
    let is_drained = departure.remover().drain != Drain::None
        || (departure.is_draining() && *departure.way() != Way::Deletion);
    let sees_eviction = gates.let_finish && !namespace.exempt && is_drained;
    let rule = if sees_eviction && annotation.is_some() {
        WaitRule::Annotation
    } else if sees_eviction && pod.is_job() && gates.let_finish_jobs && !namespace.unselected {
        WaitRule::Jobs
    } else if (pod.is_job() || undisrupted.is_some())
        && is_the_deletion_gates(config, departure, pod)
    {
        WaitRule::LeftBehind
    } else {
        return None;
    };
    let limit = limit_ends(config, departure, pod, asked, now);
    let until = match (own_time(departure, pod), undisrupted) {
        (Some(until), _) if insists => limit.min(until),
        (Some(until), _) => until,
        (None, Some(until)) if !pod.is_job() => limit.min(until),
        _ => limit.min(departure.last_moment_for_upgrade(pod)),
    };
    Some(Wait { until: until.min(departure.last_moment(pod)), rule })
}

/// The limit counts from the first attempt to evict the pod. Until there is one, it counts from
/// the drain's start. So it does for a pod that landed on the closed node, so that no stream of
/// new pods prolongs a hold, and under the deletion gate, which has told when it will let go.
pub(super) fn limit_ends(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    asked: Option<Timestamp>,
    now: Timestamp,
) -> Timestamp {
    if !config.gates.let_finish || is_the_deletion_gates(config, departure, pod) {
        return departure.limit_ends(config);
    }
    let limit = departure.limit(config);
    let from = |start| whole_second(later(start, limit + Duration::from_nanos(999_999_999)));
    let asked =
        asked.filter(|_| !(departure.is_at_the_gate(config) || landed_closed(departure, pod)));
    let stored = (pod.wait_ends())
        .filter(|end| now < later(*end, REMEMBERED_FOR) && *end <= later(from(now), CLOCK_SKEW));
    asked.map(from).into_iter().chain(stored).min().unwrap_or(from(departure.drained_since()))
}

/// Any other pod that is newer than the stamp came while the node was open, unseen by lastcall.
fn landed_closed(departure: &Departure, pod: &Pod) -> bool {
    let key = departure.taint().map_or(CORDON_TAINT, |taint| &taint.key);
    pod.arrived_at().is_some_and(|at| at > departure.since())
        && (pod.metadata.named_its_node || pod.tolerates(key, None, "NoSchedule"))
}

/// When a pod has run for the duration in its `let-finish` annotation. That is not counted from a
/// start after the closing, so that no stream of new pods prolongs a hold.
pub(super) fn own_time(departure: &Departure, pod: &Pod) -> Option<Timestamp> {
    let Some(LetFinish::ForSeconds(run)) = pod.metadata.annotations.let_finish else { return None };
    let latest = later(departure.since(), Duration::from_secs(run.into()));
    Some(pod.has_run_for(run).map_or(latest, |end| end.min(latest)))
}

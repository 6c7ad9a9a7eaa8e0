//! What stands between a node that is being drained and the termination of its machine.

use std::time::Duration;

use jiff::Timestamp;

use crate::config::Namespace;
use crate::outlook::{Around, Neighbours, Wait, WaitRule, is_left_behind};
use crate::{Config, Departure, Outlook, Pod, later, outlook};

/// Past the limit, a terminating pod gets this long beyond its grace period.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// No workload is there. It remains to be shown that none is on its way.
    Empty,
    /// Jobs that the drain would leave behind are running, until then at the latest.
    JobsRunning(Timestamp),
    /// Workload is still being evicted, or waited for by the drain.
    Draining,
    /// Workload is there, and the time for it has run out.
    Overdue,
    Interrupted,
}

#[derive(Debug)]
pub struct Survey<'a> {
    pub state: State,
    /// The jobs that only this gate waits for.
    pub jobs: Vec<(&'a Pod, Wait)>,
    /// The pods that the drain leaves behind, and whose turn has come.
    pub evict: Vec<&'a Pod>,
}

/// `was_refused` says whether the last try to evict a pod failed, as under a disruption budget.
pub fn survey<'a>(
    config: &Config,
    departure: &Departure,
    pods: &[(&'a Pod, Namespace)],
    was_refused: impl Fn(&Pod) -> bool,
    now: Timestamp,
) -> Survey<'a> {
    let neighbours = Neighbours::of(config, departure, pods.iter().copied(), now);
    let is_overdue = now >= departure.limit_ends(config);
    let goes_last = |pod: &Pod| {
        pod.is_helper() || departure.taint().is_some_and(|taint| pod.names_taint(&taint.key))
    };
    let (mut jobs, mut first, mut last) = (Vec::new(), Vec::new(), Vec::new());
    let (mut is_held, mut others_are_first) = (false, false);
    for &(pod, namespace) in pods.iter().filter(|(pod, _)| config.workload.is_workload(pod, now)) {
        let around = Around { arrival: None, namespace, neighbours };
        let holds = match outlook(config, departure, pod, around, now) {
            Outlook::WaitedFor(wait) => {
                let is_ours = wait.rule != WaitRule::Dependency && is_left_behind(departure, pod);
                jobs.extend(is_ours.then_some((pod, wait)));
                true
            }
            Outlook::Evicted(eviction) if eviction.by_lastcall => {
                if goes_last(pod) { &mut last } else { &mut first }.push(pod);
                !is_overdue
            }
            Outlook::Terminating if is_overdue => {
                pod.metadata.deletion_timestamp.is_some_and(|end| now < later(end, TIME_TO_STOP))
            }
            // Past the limit, a pod that the drain waits for is the remover's own affair.
            _ => !is_overdue,
        };
        is_held |= holds;
        let is_given_up = !holds && (was_refused(pod) || pod.is_terminating());
        others_are_first |= !goes_last(pod) && !is_given_up;
    }
    if departure.interrupted || !others_are_first {
        first.append(&mut last);
    }
    // Even past the limit, each pod whose turn it is gets one try.
    is_held |= first.iter().any(|pod| !was_refused(pod));
    let state = match jobs.iter().map(|(_, wait)| wait.until).max() {
        _ if departure.interrupted => State::Interrupted,
        _ if departure.deadline.is_some_and(|deadline| now >= deadline) => State::Overdue,
        Some(until) => State::JobsRunning(until),
        None if !neighbours.any_workload => State::Empty,
        None if is_held => State::Draining,
        None => State::Overdue,
    };
    Survey { state, jobs, evict: first }
}

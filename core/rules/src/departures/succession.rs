//! Whether a Deployment can do without a pod, and what becomes of one that is being replaced.
//!
//! Two evictions never count on each other. One passes at once only for pods on nodes that show no
//! sign of going, and its own node shows one. Any other waits for a list in which its pod is
//! already marked as being replaced, and such a pod counts for nobody.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::departure::Departure;
use super::replacement::hold_ends;
use crate::config::Config;
use crate::pods::Pod;
use crate::pods::deployment::Deployment;
use crate::pods::hand_over::Undone;
use crate::time::later;

/// A drainer that has not asked for this long has stopped.
const STOPPED_AFTER: Duration = Duration::from_secs(60);
/// Only the replica that a drainer asks knows that, so the others leave it this long to evict.
const HANDED_BACK_AFTER: Duration = Duration::from_secs(5);
/// A quota's count may lag, and an API server that is starting refuses everyone.
const FAILING_FOR: Duration = Duration::from_secs(3);
/// A pod that was not Ready a moment ago may have had its eviction allowed for that.
const SETTLED_AFTER: Duration = Duration::from_secs(5);

/// A Deployment's pods, from one consistent list.
#[derive(Clone, Debug, Default)]
pub struct Census {
    /// Those that count towards its floor.
    pub available: u32,
    /// Of those, the ones whose nodes show no sign of going.
    pub staying: u32,
    /// When one more will count, if nothing changes.
    pub next: Option<Timestamp>,
    /// What keeps the newest of the others from counting.
    newest: Option<(Option<Timestamp>, String)>,
    templates: BTreeSet<Box<str>>,
}

/// What one replica knows of the evictions of a pod.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requests {
    /// When someone else last asked for one.
    pub asked: Option<Timestamp>,
    /// When lastcall's own was last refused.
    pub refused: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Until something changes, or until then.
    Wait(Timestamp),
    /// Its Deployment can do without it.
    Retire,
    /// The hold has ended with no replacement.
    Evict,
    HandBack(Undone),
}

impl Census {
    /// Whether only a reading of the pod's node that is newer than the list can show it staying.
    pub fn needs_its_node_read(pod: &Pod, now: Timestamp) -> bool {
        pod.ready_since().is_some_and(|since| now < later(since, SETTLED_AFTER))
    }

    pub fn add(&mut self, deployment: &Deployment, pod: &Pod, is_staying: bool, now: Timestamp) {
        let is_gone = pod.is_terminating() || pod.is_finished() || pod.is_being_replaced();
        if is_gone || !deployment.has(pod) {
            return;
        }
        self.templates.extend(pod.metadata.labels.template_hash.clone());
        let settling = if is_staying { Duration::ZERO } else { SETTLED_AFTER };
        let counts_from =
            pod.ready_since().map(|since| match deployment.min_ready().max(settling) {
                // Its kubelet's clock may be ahead.
                Duration::ZERO => Timestamp::MIN,
                wait => later(since, wait),
            });
        if counts_from.is_some_and(|from| from <= now) {
            self.available += 1;
            self.staying += u32::from(is_staying);
            return;
        }
        self.next = self.next.into_iter().chain(counts_from).min();
        let status = &pod.status;
        let mut containers =
            status.init_container_statuses.iter().chain(&status.container_statuses);
        let state = match counts_from {
            Some(_) => "has not been Ready for long enough",
            None if pod.spec.node_name.is_empty() => "cannot be scheduled",
            None if containers.any(|it| it.restart_count > 0) => "keeps crashing",
            None if status.phase == "Running" => "runs, but is not Ready",
            None => "has not started",
        };
        let this = (pod.metadata.creation_timestamp, format!("pod {} {state}", pod.metadata.name));
        self.newest = self.newest.take().max(Some(this));
    }

    /// Whether a pod on a node that is going may be evicted with no replacement.
    pub fn can_spare_one(&self, deployment: &Deployment) -> bool {
        self.staying >= deployment.floor()
    }

    /// Why the floor is not met, to follow "because".
    pub fn shortfall(&self) -> &str {
        self.newest.as_ref().map_or("no new pod was created", |(_, state)| state)
    }
}

/// For a pod that [has the marks of a hand-over](Pod::has_hand_over_marks) in the list that the
/// census was taken from. `deployment` is `None` if it is gone, or no longer selects the pod.
pub fn next(
    config: &Config,
    departure: Option<&Departure>,
    pod: &Pod,
    deployment: Option<(&Deployment, &Census)>,
    requests: Requests,
    now: Timestamp,
) -> Next {
    let Some((deployment, census)) = deployment.filter(|(it, _)| it.has(pod)) else {
        return Next::HandBack(Undone::Unwanted);
    };
    let is_outdated = deployment.is_rolled_out()
        && census.available >= deployment.replicas()
        && pod.metadata.labels.template_hash.iter().all(|it| !census.templates.contains(it));
    if is_outdated || deployment.replicas() == 0 {
        return Next::HandBack(Undone::Spent);
    }
    let Some(ends) = hold_ends(config, departure, pod, now).filter(|_| deployment.surges()) else {
        return Next::HandBack(Undone::Unwanted);
    };
    // An eviction that was allowed at once, for this pod's sake, may not be stored yet. It takes
    // no more than the Deployment can spare from its full strength. The hand-over, and then that,
    // each take a commit bound at most.
    let stored = pod
        .metadata
        .annotations
        .hand_over
        .map(|it| later(it.since(), config.commit_bound.saturating_mul(2)));
    let stored = stored.filter(|stored| now < *stored);
    let needed = if stored.is_some() { deployment.replicas() } else { deployment.floor() };
    // A watch that does not show this node going may not show the others going either.
    let is_met =
        census.available >= needed || (departure.is_some() && census.can_spare_one(deployment));
    let failed = deployment.cannot_create_since().map(|since| later(since, FAILING_FOR));
    let is_asked_for = requests.asked.is_some_and(|at| now <= later(at, STOPPED_AFTER))
        || departure.is_some_and(|it| it.is_deleting() || it.is_interrupted());
    let given_up = later(ends, HANDED_BACK_AFTER);
    match () {
        () if requests.refused.is_some_and(|at| at >= ends) => Next::HandBack(Undone::Refused),
        () if is_met => Next::Retire,
        // The ReplicaSet tries again at once only when a pod of its own goes.
        () if failed.is_some_and(|at| at <= now) => Next::HandBack(Undone::CannotCreate),
        () if now >= ends && is_asked_for => Next::Evict,
        () if now >= given_up => Next::HandBack(Undone::Unasked),
        () => {
            let changes = [census.next, stored, failed, Some(ends)].into_iter().flatten();
            Next::Wait(changes.filter(|at| now < *at).fold(given_up, Timestamp::min))
        }
    }
}

/// Until when the pod waits, if no list of the Deployment's pods could change that. Its status shows
/// too few Ready pods then, and changes when there are more.
pub fn waits_with_no_census(
    config: &Config,
    departure: Option<&Departure>,
    pod: &Pod,
    deployment: &Deployment,
    requests: Requests,
    now: Timestamp,
) -> Option<Timestamp> {
    match next(config, departure, pod, Some((deployment, &Census::default())), requests, now) {
        Next::Wait(until) if deployment.is_short() => Some(until),
        _ => None,
    }
}

//! Which pods are replaced before they are evicted, and for how long that may take.

use std::time::Duration;

use jiff::Timestamp;

use super::departure::Departure;
use crate::config::{Config, Namespace};
use crate::pods::Pod;
use crate::pods::annotations::{HandOver, ReplaceFirst};
use crate::pods::deployment::Deployment;
use crate::removers::Way;
use crate::time::{CLOCK_SKEW, later, whole_second};

/// For how long a pod that was handed back is not handed over again.
const GIVEN_UP_FOR: Duration = Duration::from_hours(24);
const LEFT_OVER_AFTER: Duration = Duration::from_secs(60);

/// Why a pod is evicted with no replacement started first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeftAlone {
    Off,
    NoDeployment,
    OptedOut,
    NotUnderstood,
    Namespace,
    NotReady,
    Pinned,
    GivenUp,
    NoTime,
    NoPlace,
    Paused,
    NoSurge,
    CannotCreate,
    Zones,
    Claim,
    Budget,
}

/// What takes further reads to know about a pod.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ties {
    /// It has a claim that only one node can mount.
    pub claim: bool,
    /// A budget with `maxUnavailable: 0` covers it.
    pub budget: bool,
}

impl LeftAlone {
    /// To follow "because".
    pub fn why(self) -> &'static str {
        match self {
            Self::Off => "replaceFirst is off",
            Self::NoDeployment => "it belongs to no Deployment",
            Self::OptedOut => "it is annotated lastcall.internal/replace-first=false",
            Self::NotUnderstood => {
                "its annotation lastcall.internal/replace-first is neither true nor false"
            }
            Self::Namespace => "its namespace is exempt, or outside replaceFirst.namespaceSelector",
            Self::NotReady => "it is not Ready",
            Self::Pinned => "it can run on only one node",
            Self::GivenUp => "an attempt to replace it failed in the last 24 hours",
            Self::NoTime => "its node cannot wait",
            Self::NoPlace => "no other node is open",
            Self::Paused => "its Deployment is paused",
            Self::NoSurge => "its Deployment never runs an extra pod (Recreate, or maxSurge 0)",
            Self::CannotCreate => "its Deployment cannot create pods",
            Self::Zones => "it would keep its replacement out of its own zone",
            Self::Claim => "it has a volume that only one node can mount",
            Self::Budget => "a disruption budget with maxUnavailable 0 covers it",
        }
    }
}

/// What the pod alone says, on whichever node. Gives the name of its Deployment.
pub fn by_pod(pod: &Pod, namespace: Namespace, now: Timestamp) -> Result<&str, LeftAlone> {
    let deployment = pod.deployment().ok_or(LeftAlone::NoDeployment)?;
    let annotations = pod.metadata.annotations;
    let is_given_up = annotations.hand_over.is_some_and(|it| {
        now < later(it.until(), GIVEN_UP_FOR) && it.since() <= later(now, CLOCK_SKEW)
    });
    first_of([
        (annotations.replace_first == Some(ReplaceFirst::No), LeftAlone::OptedOut),
        (annotations.replace_first == Some(ReplaceFirst::NotUnderstood), LeftAlone::NotUnderstood),
        (namespace.exempt || namespace.unreplaced, LeftAlone::Namespace),
        (pod.ready_since().is_none(), LeftAlone::NotReady),
        (pod.is_pinned(), LeftAlone::Pinned),
        (
            is_given_up || pod.controller().is_some_and(|it| it.kind != "ReplicaSet"),
            LeftAlone::GivenUp,
        ),
    ])?;
    Ok(deployment)
}

/// The same with what its node says. Gives the end of a hold that began now.
pub fn by_departure(
    config: &Config,
    departure: &Departure,
    pod: &Pod,
    namespace: Namespace,
    now: Timestamp,
) -> Result<Timestamp, LeftAlone> {
    first_of([(!config.gates.replace_first, LeftAlone::Off)])?;
    by_pod(pod, namespace, now)?;
    let until =
        whole_second(later(now, config.gates.replace_first_limit).min(last_moment(departure, pod)));
    first_of([
        (until <= now || !config.workload.is_workload(pod, now), LeftAlone::NoTime),
        // Without a taint or a cordon, the replacement could land on this very node.
        (!departure.has_others() || *departure.way() == Way::Deletion, LeftAlone::NoPlace),
    ])?;
    Ok(until)
}

/// What its Deployment and its ties say. The pod must not be [slimmed](Pod::slimmed).
pub fn by_deployment(pod: &Pod, deployment: &Deployment, ties: Ties) -> Result<(), LeftAlone> {
    let is_asked_for = pod.metadata.annotations.replace_first == Some(ReplaceFirst::Yes);
    let is_spread = deployment.replicas() > 1 && pod.is_spread_over_zones();
    first_of([
        (!deployment.has(pod) || deployment.replicas() == 0, LeftAlone::NoDeployment),
        (deployment.is_paused(), LeftAlone::Paused),
        (!deployment.surges(), LeftAlone::NoSurge),
        (deployment.cannot_create_since().is_some(), LeftAlone::CannotCreate),
        (is_spread && !is_asked_for, LeftAlone::Zones),
        (ties.claim && !is_asked_for, LeftAlone::Claim),
        (ties.budget && !is_asked_for, LeftAlone::Budget),
    ])
}

/// When the hold of a pod that is being replaced ends, or ended. `departure` is `None` once its
/// node has reopened.
pub fn hold_ends(
    config: &Config,
    departure: Option<&Departure>,
    pod: &Pod,
    now: Timestamp,
) -> Option<Timestamp> {
    if !pod.is_being_replaced() || pod.is_terminating() || pod.is_finished() {
        return None;
    }
    let (gates, annotations) = (&config.gates, pod.metadata.annotations);
    let latest = later(now, gates.replace_first_limit.saturating_add(CLOCK_SKEW));
    let is_wanted =
        gates.replace_first && annotations.replace_first.is_none_or(|it| it == ReplaceFirst::Yes);
    let stored = annotations.hand_over.map(HandOver::until).filter(|it| is_wanted && *it <= latest);
    let last_moment = departure.map_or(Timestamp::MAX, |it| last_moment(it, pod));
    Some(stored.unwrap_or(Timestamp::MIN).min(last_moment))
}

/// Whether no replica is bringing the pod's hand-over to an end.
pub fn is_left_over(config: &Config, pod: &Pod, now: Timestamp) -> bool {
    let until = pod.metadata.annotations.hand_over.map(HandOver::until);
    !config.replaces_first() || until.is_none_or(|until| now > later(until, LEFT_OVER_AFTER))
}

fn last_moment(departure: &Departure, pod: &Pod) -> Timestamp {
    if departure.is_interrupted()
        || departure.is_ungated()
        || departure.is_let_go() && departure.leaves_behind(pod)
    {
        return Timestamp::MIN;
    }
    departure.last_moment(pod).min(departure.last_moment_for_upgrade(pod))
}

fn first_of<const N: usize>(reasons: [(bool, LeftAlone); N]) -> Result<(), LeftAlone> {
    reasons.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, why)| Err(why))
}

//! Puts a hand-over's beginning and end into the events, the metrics and the record. Every replica
//! sees both, and only the one that brought an end about knows why.

use jiff::Timestamp;
use lastcall_api::{Fate, Happening, RecordEntry, RecordedPod};
use lastcall_rules::departures::fate::{EndedBy, PodOutcome, Prediction};
use lastcall_rules::departures::story::was_evicted;
use lastcall_rules::pods::annotations::HandOver;
use lastcall_rules::pods::deployment::Deployment;
use lastcall_rules::pods::hand_over::Undone;
use lastcall_rules::{Config, Pod, PodId};
use tracing::info;

use super::Followed;
use crate::recorder::metrics::HandOverEnd;
use crate::recorder::{About, Event, EventReason, Once, Recorder};

/// What a replica does with a pod. The texts say why its Deployment is short of pods.
#[derive(Clone)]
pub enum Ending {
    Replaced,
    Evicted(String),
    HandedBack(Undone, String),
}

pub struct End {
    outcome: PodOutcome,
    own: Option<Ending>,
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        Self { outcome: ending.outcome(), own: Some(ending) }
    }
}

impl Ending {
    fn outcome(&self) -> PodOutcome {
        match self {
            Self::Replaced | Self::Evicted(_) => PodOutcome::Evicted,
            Self::HandedBack(..) => PodOutcome::Stayed,
        }
    }
}

/// For a pod that is terminating, or else has lost its marks.
pub fn seen(config: &Config, pod: &Pod) -> impl FnOnce(&Followed) -> End {
    move |Followed { attempt, .. }| {
        let (own, at) = attempt.clone().unzip();
        let outcome = match pod.is_terminating() {
            true if was_evicted(config, pod, at, Timestamp::now()) => PodOutcome::Evicted,
            true => PodOutcome::Deleted,
            false => PodOutcome::Stayed,
        };
        End { outcome, own: own.filter(|it| it.outcome() == outcome) }
    }
}

/// For a pod that went while no watch looked.
pub fn unseen(followed: &Followed) -> End {
    let own = followed.attempt.clone().map(|(ending, _)| ending.into());
    own.unwrap_or(End { outcome: PodOutcome::Unknown, own: None })
}

pub fn started(recorder: &Recorder, pod: &Pod) {
    let Some(mark) = pod.metadata.annotations.hand_over.filter(|_| pod.is_being_replaced()) else {
        return;
    };
    let (node, until) = (&pod.spec.node_name, mark.until());
    let message = format!(
        "pod {} has to leave node {node}, and keeps serving until its replacement is available, or until {until:.0}",
        pod.id()
    );
    let event = Event::new(EventReason::ReplacementStarted, About::Node, node, &message);
    tell(recorder, pod, own_deployment(pod), &Event { until: Some(until), ..event }, || {});
    recorder.record.note(entry(pod, Fate::default()));
}

pub fn would_start(recorder: &Recorder, pod: &Pod, deployment: &Deployment) {
    let node = &pod.spec.node_name;
    let message = format!(
        "the Deployment is short of pods without pod {}, which has to leave node {node}. lastcall would have started its replacement first, but is in audit mode",
        pod.id()
    );
    let event = Event::new(EventReason::ReplacementStarted, About::Node, node, &message);
    let (name, uid) =
        (deployment.metadata.name.as_str().into(), Some(deployment.metadata.uid.as_str().into()));
    tell(
        recorder,
        pod,
        Some(PodId { name, uid, ..pod.id() }),
        &Event { advisory: true, ..event },
        || {},
    );
    let fate = Fate { prediction: Some(Prediction::ReplacedFirst), ..Fate::default() };
    recorder.record.note(RecordEntry { advisory: true, ..entry(pod, fate) });
}

pub fn ended(
    recorder: &Recorder,
    Followed { pod, requester, since, .. }: &Followed,
    End { outcome, own }: End,
) {
    let ended_by = match own {
        Some(Ending::Replaced) => Some(EndedBy::Replacement),
        Some(Ending::Evicted(_)) => Some(EndedBy::NoReplacement),
        _ => None,
    };
    let entry = entry(pod, Fate { outcome: Some(outcome), ended_by, ..Fate::default() });
    recorder.record.note(RecordEntry {
        first: Some(*since),
        requester: requester.clone(),
        ..entry
    });

    let (Some(own), id, node) = (own, pod.id(), &pod.spec.node_name) else { return };
    let (reason, end, message) = match own {
        Ending::Replaced => (
            EventReason::PodReplaced,
            HandOverEnd::Replaced,
            format!("pod {id} was evicted from node {node}, now that its replacement is available"),
        ),
        Ending::Evicted(why) => (
            EventReason::ReplacementFailed,
            HandOverEnd::Evicted,
            format!(
                "pod {id} was evicted from node {node} with no replacement available: the time ran out, and {why}"
            ),
        ),
        Ending::HandedBack(undone, why) => {
            let why = match undone {
                Undone::Spent => "its Deployment no longer needs it".to_owned(),
                Undone::Unwanted => {
                    "its Deployment has changed, and no longer needs it replaced".to_owned()
                }
                Undone::CannotCreate => {
                    "its replacement cannot be created, as under a quota".to_owned()
                }
                Undone::Refused => {
                    "the time ran out, and its eviction was refused, as by a disruption budget"
                        .to_owned()
                }
                Undone::Unasked => format!(
                    "the time ran out, nobody is asking for its eviction any more, and {why}"
                ),
            };
            let fate = if undone == Undone::Spent {
                "will be deleted"
            } else {
                "is back with its ReplicaSet"
            };
            (EventReason::PodHandedBack, HandOverEnd::HandedBack, format!("pod {id} {fate}: {why}"))
        }
    };
    let (counter, line) = (recorder.metrics.hand_overs(end), message.clone());
    tell(
        recorder,
        pod,
        own_deployment(pod),
        &Event::new(reason, About::Node, node, &message),
        move || {
            counter.inc();
            info!("{line}");
        },
    );
}

fn own_deployment(pod: &Pod) -> Option<PodId> {
    let owner = pod.controller().filter(|_| pod.is_being_replaced())?;
    Some(PodId { name: owner.name.as_str().into(), uid: Some(owner.uid.clone()), ..pod.id() })
}

/// Writes the event about the pod and about its Deployment. One replica runs `report`.
fn tell(
    recorder: &Recorder,
    pod: &Pod,
    deployment: Option<PodId>,
    event: &Event,
    report: impl FnOnce() + Send + Sync + 'static,
) {
    let since = pod.metadata.annotations.hand_over.map(HandOver::since);
    let push = |about: About, report| {
        let identity = format!("{:?} {about:?} {} {since:?}", event.reason, pod.metadata.uid);
        recorder.events.push_once(Event { about, ..event.clone() }, Once { identity, report });
    };
    push(About::Pod(pod.id()), Box::new(report));
    if let Some(deployment) = deployment {
        push(About::Deployment(deployment), Box::new(|| {}));
    }
}

/// Its message names no pod, so that a reader can share it among a node's entries.
fn entry(pod: &Pod, fate: Fate) -> RecordEntry {
    let node = &pod.spec.node_name;
    let message = format!("the pod's replacement was to start before it left node {node}");
    let until = pod.metadata.annotations.hand_over.map(HandOver::until);
    let entry = RecordEntry::new(Happening::ReplacementStarted, node, &message, Timestamp::now());
    RecordEntry { until, ..entry }.about([RecordedPod::from(pod).with(fate)], 1)
}

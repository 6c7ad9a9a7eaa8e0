//! The eviction gate's rulings as reasons and messages.

use lastcall_rules::departures::outlook::{Wait, WaitRule};
use lastcall_rules::pods::annotations::{
    LET_FINISH_ANNOTATION, LetFinish, REPLACE_FIRST_ANNOTATION, ReplaceFirst,
};
use lastcall_rules::text::plain;
use lastcall_rules::{Pod, PodId};
use strum::{EnumIter, IntoStaticStr};

use crate::gates::answer::{self, Answer, Effect};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    NotWaitedFor,
    NodeNotDraining,
    /// The eviction passes unchecked.
    Unknown,
    #[strum(serialize = "Unknown")]
    UnknownAndHeld,
    JobRunning,
    NeededByJob,
    BeingReplaced,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::NotWaitedFor | Self::NodeNotDraining | Self::Unknown => Effect::Allow,
            Self::UnknownAndHeld | Self::JobRunning | Self::NeededByJob | Self::BeingReplaced => {
                Effect::Hold
            }
        }
    }
}

/// `unless` says why the hold is only reported, if it is.
pub fn held(pod: &Pod, Wait { until, rule }: Wait, unless: Option<&str>) -> Answer<Reason> {
    let (id, node) = (pod.id(), &pod.spec.node_name);
    let owner =
        pod.controller().map(|owner| plain(&format!(" of {} {}", owner.kind, owner.name), 320));
    let who = format!("pod {id}{}", owner.unwrap_or_default());
    let (reason, why, annotation) = match rule {
        WaitRule::Replacement => (
            Reason::BeingReplaced,
            format!(
                "pod {id} keeps serving while Deployment {} starts its replacement",
                pod.deployment().unwrap_or_default()
            ),
            REPLACE_FIRST_ANNOTATION,
        ),
        WaitRule::Dependency => (
            Reason::NeededByJob,
            format!("node {node} waits for another pod, which may need {who}"),
            LET_FINISH_ANNOTATION,
        ),
        _ => (
            Reason::JobRunning,
            format!("node {node} waits for {who} to finish"),
            LET_FINISH_ANNOTATION,
        ),
    };
    let why = format!("{why}, until {until:.0} at the latest");
    match unless {
        None => Answer::new(
            reason,
            &format!("eviction held: {why}. To evict it now, annotate it {annotation}=false"),
        ),
        Some(unless) => Answer::audited(
            reason,
            &format!("lastcall would have held this eviction, but {unless}: {why}"),
        ),
    }
}

pub fn unchecked(pod: &PodId, why: &str, is_held: bool) -> Answer<Reason> {
    let why = format!("lastcall could not check pod {pod}: {why}");
    if is_held {
        Answer::new(Reason::UnknownAndHeld, &format!("eviction held: {why}. Try again"))
    } else {
        Answer::new(Reason::Unknown, &format!("eviction allowed, but {why}"))
    }
}

pub fn not_understood(pod: &Pod) -> Option<String> {
    let annotations = pod.metadata.annotations;
    let what = if annotations.let_finish == Some(LetFinish::NotUnderstood) {
        format!(
            "{LET_FINISH_ANNOTATION} is not understood, so the default limit applies. Write true, false, or a duration such as 2h"
        )
    } else if annotations.replace_first == Some(ReplaceFirst::NotUnderstood) {
        format!(
            "{REPLACE_FIRST_ANNOTATION} is not understood, so the pod is not replaced first. Write true or false"
        )
    } else {
        return None;
    };
    Some(format!("pod {}: {what}", pod.id()))
}

//! For how long a pod that should finish its work is waited for. It is counted from the pod's
//! start, so it needs no state, and it bounds every drain.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use crate::{Node, Pod, TaintKeys, WorkloadRule};

pub const LET_FINISH_ANNOTATION: &str = "lastcall.internal/let-finish";
/// No annotation holds a node for longer.
pub const LONGEST_RUN: Duration = Duration::from_hours(7 * 24);

/// What a pod's [`LET_FINISH_ANNOTATION`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LetFinish {
    No,
    Yes,
    /// Its longest run.
    ForSeconds(u32),
    /// Taken as `Yes`, with a warning.
    NotUnderstood,
}

impl LetFinish {
    pub fn parse(text: &str) -> Self {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" => Self::Yes,
            "false" => Self::No,
            text => humantime::parse_duration(text)
                .ok()
                .and_then(|run| run.min(LONGEST_RUN).as_secs().try_into().ok())
                .map_or(Self::NotUnderstood, Self::ForSeconds),
        }
    }
}

impl<'de> Deserialize<'de> for LetFinish {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self::parse(&text))
    }
}

/// Until when the pod is waited for, or `None` if it is not, or no longer. `by_default` says whether
/// it is waited for without the annotation.
pub fn waits_until(
    pod: &Pod,
    by_default: bool,
    default_limit: Duration,
    now: Timestamp,
) -> Option<Timestamp> {
    let limit = match pod.metadata.annotations.let_finish {
        Some(LetFinish::ForSeconds(seconds)) => Duration::from_secs(seconds.into()),
        Some(LetFinish::Yes | LetFinish::NotUnderstood) => default_limit,
        None if by_default => default_limit,
        Some(LetFinish::No) | None => return None,
    };
    if pod.is_finished() || pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    // A start that lies ahead by more than clocks differ would make the wait endless.
    let latest_start = now.checked_add(Duration::from_secs(60)).ok()?;
    let mut starts = [pod.status.start_time, pod.arrived_at()].into_iter().flatten();
    let until = starts.find(|start| *start <= latest_start)?.checked_add(limit).ok()?;
    (now < until).then_some(until)
}

/// The eviction gate's settings.
#[derive(Clone, Copy, Debug)]
pub struct LetFinishPolicy {
    /// Whether pods that run to completion are waited for without the annotation.
    pub jobs: bool,
    pub limit: Duration,
}

impl LetFinishPolicy {
    /// Until when this pod's eviction from a draining node is held.
    pub fn holds_until(self, pod: &Pod, rule: WorkloadRule, now: Timestamp) -> Option<Timestamp> {
        waits_until(pod, self.jobs && pod.runs_to_completion(), self.limit, now)
            .filter(|_| pod.status.phase == "Running" && rule.is_workload(pod, now))
    }
}

/// Whether the node is being emptied by choice, and will last for as long as that takes.
pub fn may_wait_for_jobs(node: &Node, keys: &TaintKeys) -> bool {
    node.ready && !node.looks_open() && !node.is_going_anyway(keys) && !node.ungated
}

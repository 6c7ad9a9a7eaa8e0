//! The one rule for which pods matter. Every gate and every verdict asks it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::pod::{Flag, Pod};

const DEFAULT_GRACE_SECONDS: i64 = 30;
/// Cluster Autoscaler gives a terminating pod this long past its grace period.
const STUCK_AFTER_SECONDS: i64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadRule {
    /// Pods with a priority below this are expendable.
    pub priority_cutoff: i32,
}

impl Default for WorkloadRule {
    fn default() -> Self {
        Self { priority_cutoff: -10 }
    }
}

impl WorkloadRule {
    pub fn is_workload(self, pod: &Pod, now: Timestamp) -> bool {
        let marks = pod.metadata.annotations;
        let expendable = marks.expendable == Some(Flag::True)
            || pod.spec.priority.is_some_and(|priority| priority < self.priority_cutoff);
        !(pod.is_finished()
            || pod.is_part_of_its_node()
            || expendable
            || is_stuck_terminating(pod, now))
    }

    /// Equal for two members only if they judge every pod alike. Raise the number in it with any
    /// change to [`Self::is_workload`].
    pub fn fingerprint(self) -> String {
        format!("1;cutoff={}", self.priority_cutoff)
    }
}

fn is_stuck_terminating(pod: &Pod, now: Timestamp) -> bool {
    pod.metadata.deletion_timestamp.is_some_and(|deleted| {
        let grace = pod.spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
        now.as_second() - deleted.as_second() > grace.max(0).saturating_add(STUCK_AFTER_SECONDS)
    })
}

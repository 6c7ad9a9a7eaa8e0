//! When the deletion of a Karpenter `NodeClaim` has to wait.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::patience::waits_until;
use crate::taint_gate::{KARPENTER_TAINT, KARPENTER_WINDOW, Remover, is_karpenters};
use crate::verdict::{GateQuestion, PodList, Question, Tally};
use crate::{Member, Moment, Node, Now, Pod, Taint, WorkloadRule};

/// A taint that the taint gate left unchecked was held there, and maybe queued, before it was seen.
const TAINT_DELAY: Duration = Duration::from_secs(5);

/// A node whose deletion may be held.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub taint: Taint,
    /// When this member first saw the taint.
    pub since: Moment,
    pub tainted_at: Timestamp,
}

impl Member {
    /// `None` for a node that is never held. A taint that is past its maximum age closes nothing,
    /// so it holds nothing either.
    pub fn deletion_candidate(&self, name: &str, node: &Node, now: Now) -> Option<Candidate> {
        if !node.ready
            || node.deleting
            || node.ungated
            || node.is_going_anyway(&self.settings.taints)
        {
            return None;
        }
        let taint = self.nodes.closing_taint(name, node, now.moment)?;
        let since = self.nodes.since(name, node, taint, now.moment);
        let tainted_at = now.wall.checked_sub(now.moment.saturating_sub(since)).ok()?;
        Some(Candidate { taint: taint.clone(), since, tainted_at })
    }
}

/// The pods that keep a node from going, taken in one at a time.
#[derive(Clone, Debug, Default)]
pub struct Leftovers {
    /// Karpenter's drain would neither evict these nor wait for them.
    pub jobs: PodList,
    /// When the last of those is no longer waited for.
    pub until: Option<Timestamp>,
    tally: Tally,
}

impl Leftovers {
    pub fn count(
        &mut self,
        candidate: &Candidate,
        pod: &Pod,
        rule: WorkloadRule,
        limit: Duration,
        now: Timestamp,
    ) {
        candidate.question().count(&mut self.tally, pod, rule, now);
        let Taint { key, value, .. } = &candidate.taint;
        let (key, value) =
            if is_karpenters(key) { (&**key, &**value) } else { (KARPENTER_TAINT, "") };
        if rule.is_workload(pod, now)
            && pod.tolerates(key, Some(value), "NoSchedule")
            && let Some(until) = waits_until(
                pod,
                pod.runs_to_completion() || pod.must_not_be_disrupted(),
                limit,
                now,
            )
        {
            self.jobs.push(pod.id());
            self.until = self.until.max(Some(until));
        }
    }

    /// The pods for which the taint gate would have refused the taint, had it had time.
    pub fn missed(&self) -> PodList {
        self.tally.bound(Remover::AsksToDelete)
    }
}

impl Candidate {
    fn question(&self) -> Question {
        let gate = GateQuestion {
            taint_key: String::new(),
            taint_value: String::new(),
            remover: Remover::AsksToDelete,
            node_resource_version: String::new(),
            asked_at: self.tainted_at,
            window: SignedDuration::try_from(KARPENTER_WINDOW + TAINT_DELAY).unwrap_or_default(),
            commit_bound: Duration::ZERO,
        };
        Question { node_uid: None, gate: Some(gate) }
    }
}

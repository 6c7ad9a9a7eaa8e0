//! What a pod does to the removal of its node, and by which rule. No I/O.

use jiff::Timestamp;
use lastcall_rules::marks::{LET_FINISH_ANNOTATION, LetFinish};
use lastcall_rules::pod::Flag;
use lastcall_rules::{Config, Pod};

/// `held_until` is from a gate that is known to be waiting for the pod. `None` if it holds nothing.
pub fn hold(
    pod: &Pod,
    settings: &Config,
    held_until: Option<Timestamp>,
    now: Timestamp,
) -> Option<String> {
    if !settings.workload.is_workload(pod, now) {
        return None;
    }
    let (marks, gates) = (pod.metadata.annotations, &settings.gates);
    let is_annotated = marks.let_finish.is_some_and(|value| value != LetFinish::No);
    if let Some(until) = held_until.filter(|_| marks.let_finish != Some(LetFinish::No)) {
        let rule = if is_annotated {
            format!("it is annotated {LET_FINISH_ANNOTATION}")
        } else if !gates.let_finish_jobs {
            "it is a job that Karpenter's drain would not wait for (deletionGate)".into()
        } else {
            "it runs to completion (letFinish.jobs)".into()
        };
        return Some(format!(
            "lastcall waits for it until {until:.0} at the latest, because {rule}. To stop that, \
             annotate it {LET_FINISH_ANNOTATION}=false"
        ));
    }
    Some(match marks.safe_to_evict {
        _ if pod.metadata.deletion_timestamp.is_some() => "it is terminating",
        _ if pod.must_not_be_disrupted() => "it is annotated karpenter.sh/do-not-disrupt, so Karpenter waits for it",
        Some(Flag::False | Flag::OnCompletion) => {
            "it is annotated cluster-autoscaler.kubernetes.io/safe-to-evict, so Cluster Autoscaler does not evict it"
        }
        _ => "it is workload, so it must finish or be evicted before the node is Safe",
    }.into())
}

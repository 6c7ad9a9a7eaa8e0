//! What a pod does to the removal of its node, and by which rule. No I/O.

use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::MemberInfo;
use lastcall_rules::Pod;
use lastcall_rules::patience::{LET_FINISH_ANNOTATION, LetFinish, waits_until};
use lastcall_rules::pod::Flag;
use lastcall_rules::taint_gate::KARPENTER_TAINT;

/// `held_until` is from a gate that is known to be waiting for the pod. `None` if it holds nothing.
pub fn hold(
    pod: &Pod,
    settings: &MemberInfo,
    held_until: Option<Timestamp>,
    now: Timestamp,
) -> Option<String> {
    if !settings.workload.is_workload(pod, now) {
        return None;
    }
    let (marks, gates) = (pod.metadata.annotations, &settings.gates);
    let limit = Duration::from_secs(gates.let_finish_limit_seconds);
    let is_annotated = marks.let_finish.is_some_and(|value| value != LetFinish::No);
    let annotated_until = waits_until(pod, false, limit, now).filter(|_| gates.let_finish);
    if let Some(until) =
        held_until.filter(|_| marks.let_finish != Some(LetFinish::No)).or(annotated_until)
    {
        let rule = if is_annotated {
            format!("it is annotated {LET_FINISH_ANNOTATION}")
        } else if pod.tolerates(KARPENTER_TAINT, None, "NoSchedule") && !gates.let_finish_jobs {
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

#[cfg(test)]
mod tests {
    use lastcall_api::Gates;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_pod_is_told_with_the_annotation_or_rule_that_is_responsible() {
        let now = Timestamp::UNIX_EPOCH;
        let gates = Gates { let_finish: true, let_finish_limit_seconds: 3600, ..Gates::default() };
        let settings = MemberInfo { gates, ..MemberInfo::default() };
        for (annotation, value, held, expected) in [
            ("lastcall.internal/expendable", "true", false, None),
            (
                LET_FINISH_ANNOTATION,
                "2h",
                false,
                Some("02:00:00Z at the latest, because it is annotated"),
            ),
            (LET_FINISH_ANNOTATION, "false", true, Some("it is workload")),
            ("other", "", true, Some("letFinish.jobs")),
            ("karpenter.sh/do-not-disrupt", "true", false, Some("so Karpenter waits")),
            (
                "cluster-autoscaler.kubernetes.io/safe-to-evict",
                "false",
                false,
                Some("safe-to-evict"),
            ),
        ] {
            let metadata = json!({"annotations": {annotation: value}, "creationTimestamp": now});
            let pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();

            let found = hold(&pod, &settings, held.then_some(now), now);

            assert_eq!(found.is_some(), expected.is_some(), "{annotation}");
            assert!(
                found.unwrap_or_default().contains(expected.unwrap_or_default()),
                "{annotation}"
            );
        }
    }
}

use lastcall_rules::fate::{EndedBy, PodOutcome, Rulings};
use lastcall_rules::pod::Condition;
use lastcall_rules::{Config, Pod};

use crate::outlook::departure;
use crate::{SPOT, described, in_seconds, noon};

fn seen(words: &str, phase: &str, disruption: &str) -> Pod {
    let mut pod = described(words);
    pod.status.phase = phase.into();
    let condition = Condition {
        kind: "DisruptionTarget".into(),
        status: "True".into(),
        reason: disruption.into(),
        ..Condition::default()
    };
    pod.status.conditions.extend((!disruption.is_empty()).then_some(condition));
    pod
}

#[test]
fn a_job_has_finished_only_if_it_ended_before_anything_stopped_it() {
    use PodOutcome::{Deleted, Evicted, Finished, Unknown};
    let by_api = "EvictionByEvictionAPI";
    for (pod, is_gone, allowed, expected) in [
        (seen("job", "Running", ""), false, Some(-1), None),
        (seen("job", "Succeeded", ""), false, None, Some(Finished)),
        (seen("job", "Failed", ""), false, None, Some(Finished)),
        (seen("job only-proxy", "Running", ""), false, None, Some(Finished)),
        (seen("job", "Failed", "TerminationByKubelet"), false, None, Some(Deleted)),
        (seen("job", "Running", ""), true, None, Some(Deleted)),
        (seen("job terminating", "Running", ""), false, None, Some(Deleted)),
        (seen("job terminating", "Running", ""), false, Some(-60), Some(Deleted)),
        (seen("job terminating", "Running", ""), false, Some(-1), Some(Evicted)),
        (seen("job terminating", "Running", by_api), false, None, Some(Evicted)),
        (seen("job terminating", "Succeeded", by_api), false, Some(-1), Some(Evicted)),
        (seen("job terminating", "Succeeded", ""), false, None, Some(Unknown)),
    ] {
        let rulings = Rulings { allowed: allowed.map(in_seconds), ..Rulings::default() };
        assert_eq!(rulings.outcome(&Config::default(), &pod, is_gone, noon()), expected, "{pod:?}");
    }
}

#[test]
fn where_evictions_leave_a_trace_a_pod_without_one_was_deleted_though_its_eviction_was_allowed() {
    let rulings = Rulings { allowed: Some(in_seconds(-1)), ..Rulings::default() };
    let outcome = |disruption| {
        let pod = seen("job terminating", "Running", disruption);
        rulings.outcome(&Config::of_default_values(), &pod, false, noon())
    };

    assert_eq!(outcome(""), Some(PodOutcome::Deleted));
    assert_eq!(outcome("EvictionByEvictionAPI"), Some(PodOutcome::Evicted));
}

#[test]
fn what_ended_a_wait_is_named() {
    let config = Config::of_default_values();
    for (way, pod, limit, deadline, expected) in [
        ("cordon", "job", Some(60), None, None),
        ("cordon", "job", Some(0), None, Some(EndedBy::Limit)),
        ("cordon", "job", Some(0), Some(30), Some(EndedBy::Deadline)),
        ("cordon", "job", Some(0), Some(600), Some(EndedBy::Limit)),
        ("cordon", "job let-finish=false", Some(60), None, Some(EndedBy::Annotation)),
        ("cordon", "job let-finish=false", None, None, None),
        (SPOT, "job", Some(60), None, Some(EndedBy::Interruption)),
    ] {
        let (limit, deadline) = (limit.map(in_seconds), deadline.map(in_seconds));
        let rulings = Rulings { limit, deadline, ..Rulings::default() };
        let found = rulings.ended_by(&described(pod), Some(&departure(&config, way)), noon());
        assert_eq!(found, expected, "{way} {pod}");
    }
}

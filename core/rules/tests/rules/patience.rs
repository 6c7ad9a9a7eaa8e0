use jiff::SignedDuration;
use lastcall_rules::patience::{LET_FINISH_ANNOTATION, LetFinish, waits_until};
use serde_json::{Value, json};

use crate::{noon, pod, secs};

#[test]
fn the_annotation_is_read_as_people_type_it() {
    for (text, expected) in [
        ("true", LetFinish::Yes),
        (" True\n", LetFinish::Yes),
        ("FALSE", LetFinish::No),
        ("2h", LetFinish::ForSeconds(7200)),
        ("1h30m", LetFinish::ForSeconds(5400)),
        ("90 minutes", LetFinish::ForSeconds(5400)),
        ("30M", LetFinish::ForSeconds(1800)),
        ("100y", LetFinish::ForSeconds(7 * 86_400)),
        ("3600", LetFinish::NotUnderstood),
        ("-1h", LetFinish::NotUnderstood),
        ("", LetFinish::NotUnderstood),
    ] {
        assert_eq!(LetFinish::parse(text), expected, "{text:?}");
    }
}

#[test]
fn a_pod_is_waited_for_until_its_limit_counted_from_its_start() {
    let ago = |seconds| noon() - SignedDuration::from_secs(seconds);
    let left = |mark: Option<&str>, policy: &str, status: Value, unmarked_jobs| {
        let annotations = mark.map_or(json!({}), |mark| json!({LET_FINISH_ANNOTATION: mark}));
        let metadata = json!({"annotations": annotations, "creationTimestamp": ago(900)});
        let spec = json!({"restartPolicy": policy});
        let pod = pod(json!({"metadata": metadata, "spec": spec, "status": status}));
        let until =
            waits_until(&pod, unmarked_jobs && pod.runs_to_completion(), secs(3600), noon());
        until.map(|until| until.duration_since(noon()).as_secs())
    };
    let started = |seconds| json!({"phase": "Running", "startTime": ago(seconds)});
    for (mark, policy, status, unmarked_jobs, expected) in [
        (None, "Never", started(600), true, Some(3000)),
        (None, "OnFailure", started(3599), true, Some(1)),
        (None, "Never", started(3600), true, None),
        (None, "Never", started(600), false, None),
        (None, "Always", started(600), true, None),
        (Some("false"), "Never", started(600), true, None),
        (Some("true"), "Always", started(600), false, Some(3000)),
        (Some("soon"), "Always", started(600), false, Some(3000)),
        (Some("2h"), "Always", started(3600), false, Some(3600)),
        (Some("5m"), "Never", started(600), true, None),
        (Some("true"), "Never", json!({"phase": "Succeeded"}), true, None),
        (Some("true"), "Never", started(-86_400), true, Some(2700)),
    ] {
        let case = format!("{mark:?} {policy} {status} {unmarked_jobs}");
        assert_eq!(left(mark, policy, status, unmarked_jobs), expected, "{case}");
    }
}

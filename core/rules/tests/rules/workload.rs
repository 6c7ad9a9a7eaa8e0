use std::cell::Cell;
use std::mem::discriminant;

use lastcall_rules::{Pod, WorkloadRule};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::{annotated, noon, pod, seeded};

fn is_workload(fields: Value) -> bool {
    WorkloadRule::default().is_workload(&pod(fields), noon())
}

fn owner(api_version: &str, kind: &str, controller: bool) -> Value {
    let owner =
        json!({"apiVersion": api_version, "kind": kind, "name": "o", "controller": controller});
    json!({"metadata": {"ownerReferences": [owner]}})
}

fn deleted(at: &str, grace: Option<i64>) -> Value {
    json!({"metadata": {"deletionTimestamp": at}, "spec": {"terminationGracePeriodSeconds": grace}})
}

fn exemptions() -> Vec<Value> {
    vec![
        json!({"status": {"phase": "Succeeded"}}),
        json!({"status": {"phase": "Failed"}}),
        deleted("2026-01-01T11:58:59Z", None),
        deleted("2026-01-01T11:59:29Z", Some(0)),
        annotated("kubernetes.io/config.mirror", ""),
        annotated("cluster-autoscaler.kubernetes.io/daemonset-pod", "true"),
        annotated("lastcall.internal/expendable", "true"),
        owner("apps/v1", "DaemonSet", true),
        owner("apps.kruise.io/v1alpha1", "DaemonSet", true),
        json!({"spec": {"priority": -11}}),
    ]
}

#[test]
fn these_pods_are_not_workload() {
    for fields in exemptions() {
        assert!(!is_workload(fields.clone()), "{fields}");
    }
}

#[test]
fn these_pods_only_look_exempt() {
    for fields in [
        json!({}),
        json!({"status": {"phase": "Unknown"}}),
        json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
        json!({"spec": {"priority": -10}}),
        deleted("2026-01-01T11:59:00Z", None),
        deleted("2026-01-01T11:00:00Z", Some(3600)),
        deleted("2026-01-01T11:00:00Z", Some(i64::MAX)),
        deleted("292277026596-12-04T15:30:07Z", None),
        annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "true"),
        annotated("cluster-autoscaler.kubernetes.io/daemonset-pod", "false"),
        annotated("lastcall.internal/expendable", "True"),
        annotated("lastcall.internal/expendable", ""),
        owner("apps/v1", "DaemonSet", false),
        owner("apps/v1", "ReplicaSet", true),
    ] {
        assert!(is_workload(fields.clone()), "{fields}");
    }
}

#[test]
fn members_with_different_cutoffs_have_different_fingerprints() {
    assert_ne!(
        WorkloadRule::default().fingerprint(),
        WorkloadRule { priority_cutoff: 0 }.fingerprint()
    );
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        ".{0,8}".prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 16, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("[a-z]{1,6}", inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    /// The guarantee judges a pod once, so time alone must never turn one into workload.
    #[test]
    fn a_pod_never_becomes_workload_with_time(
        deleted_ago in -100_i64..200, grace in prop::option::of(any::<i64>()), later in 0_i64..1_000_000,
    ) {
        let pod = pod(deleted(&(noon() - jiff::SignedDuration::from_secs(deleted_ago)).to_string(), grace));
        let rule = WorkloadRule::default();
        let then = noon() + jiff::SignedDuration::from_secs(later);
        prop_assert!(rule.is_workload(&pod, noon()) || !rule.is_workload(&pod, then));
    }

    #[test]
    fn the_cutoff_splits_priorities_in_two(priority: i32, priority_cutoff: i32) {
        let pod = pod(json!({"spec": {"priority": priority}}));
        prop_assert_eq!(WorkloadRule { priority_cutoff }.is_workload(&pod, noon()), priority >= priority_cutoff);
    }

    #[test]
    fn fields_of_a_newer_kubernetes_change_nothing(
        known in prop::sample::select(exemptions()),
        section in prop::sample::select(vec!["metadata", "spec", "status"]),
        value in any_json(),
    ) {
        let mut newer = known.clone();
        newer[section]["aFieldFromTheFuture"] = value;
        prop_assert_eq!(pod(newer), pod(known));
    }
}

/// Fields that can exempt a pod, each with a value of its own type.
fn exempting_fields() -> Vec<(&'static str, Value)> {
    vec![
        ("/metadata/annotations/kubernetes.io~1config.mirror", json!("")),
        ("/metadata/annotations/lastcall.internal~1expendable", json!("true")),
        ("/metadata/deletionTimestamp", json!("2026-01-01T11:00:00Z")),
        ("/metadata/ownerReferences/0/kind", json!("DaemonSet")),
        ("/metadata/ownerReferences/1/controller", json!(true)),
        ("/spec/priority", json!(-11)),
        ("/status/phase", json!("Succeeded")),
    ]
}

/// Whether a workload pod is still one with this field changed, unless it cannot be read then.
fn is_workload_with(field: &str, value: Value) -> Option<bool> {
    let mut pod = json!({
        "metadata": {
            "annotations": {"kubernetes.io/config.mirror": null, "lastcall.internal/expendable": ""},
            "deletionTimestamp": null,
            "ownerReferences": [{"kind": "ReplicaSet", "controller": true}, {"kind": "DaemonSet", "controller": false}],
        },
        "spec": {"priority": 0},
        "status": {"phase": "Running"},
    });
    // Only the first controller counts.
    pod["metadata"]["ownerReferences"][0]["controller"] = json!(!field.ends_with("controller"));
    *pod.pointer_mut(field).unwrap() = value;
    let pod: Pod = serde_json::from_str(&pod.to_string()).ok()?;
    Some(WorkloadRule::default().is_workload(&pod, noon()))
}

#[test]
fn a_field_of_the_wrong_type_is_an_error_or_harmless() {
    let (errors, harmless) = (Cell::new(0), Cell::new(0));
    for (field, exempting) in exempting_fields() {
        assert_eq!(is_workload_with(field, exempting.clone()), Some(false), "{field} matters");
        let its_type = discriminant(&exempting);
        let wrong = any_json().prop_filter("its type", |value| discriminant(value) != its_type);

        let result = TestRunner::new(seeded()).run(&wrong, |value| {
            let judged = is_workload_with(field, value);
            prop_assert_ne!(judged, Some(false));
            judged.map_or(&errors, |_| &harmless).update(|count| count + 1);
            Ok(())
        });

        assert_eq!(result, Ok(()), "{field}");
    }
    assert!(errors.get() > 0 && harmless.get() > 0, "{errors:?} errors, {harmless:?} harmless");
}

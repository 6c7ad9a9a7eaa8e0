use lastcall_rules::departures::loss::{Cause, Known, Loss};
use lastcall_rules::{Node, Pod, Removed};
use serde_json::json;

use crate::{
    AUTOSCALER, KARPENTER, SPOT, departing, described, in_seconds, letting_jobs_finish, node, noon,
};

/// The loss at noon of a pod that [`described`] takes, in the circumstances that the words name.
fn loss(way: &str, circumstances: &str, pod: &str) -> Loss {
    let has = |word| circumstances.split(' ').any(|it| it == word);
    let (mut config, mut pod) = (letting_jobs_finish(), described(pod));
    config.gates.deletion = !has("no-gate");
    let (enforced, ungated) = (!has("audit"), has("ungated"));
    let words = [
        ("audit", "audit"),
        ("ungated", "ungated"),
        ("overdue", "since=-4000"),
        ("evicting", "evicting=-60"),
    ];
    let words: Vec<_> = words.into_iter().filter(|it| has(it.0)).map(|it| it.1).collect();
    pod.metadata.creation_timestamp = Some(if has("late") { noon() } else { in_seconds(-5000) });
    let departure = (way != "open").then(|| departing(&config, way, &words.join(" ")));
    let node = Node { enforced, ungated, deleting: way == KARPENTER, ..node(&[]) };
    let mut known = Known {
        let_in: has("let-in"),
        held: has("held"),
        cleared: has("cleared"),
        ..Known::default()
    };
    known.namespace.exempt = has("exempt");
    Loss::of(&config, &Removed { node, departure }, &pod, known, noon())
}

#[test]
fn every_loss_has_the_cause_whose_advice_would_have_worked() {
    for (way, circumstances, pod, cause) in [
        ("open", "", "", Cause::Unasked),
        ("deletion", "", "", Cause::Unasked),
        (SPOT, "", "job", Cause::Interrupted),
        (SPOT, "cleared", "", Cause::Interrupted),
        ("cordon", "", "", Cause::LeftToDrain),
        ("cordon", "held", "job", Cause::GaveUp),
        ("cordon", "", "terminating", Cause::CutShort),
        ("cordon", "late", "helper", Cause::Insisted),
        ("cordon", "late", "tolerating", Cause::FailedOpen),
        ("cordon", "late exempt", "", Cause::Unguarded),
        ("cordon", "cleared", "", Cause::FailedOpen),
        (AUTOSCALER, "late", "helper", Cause::FailedOpen),
        (AUTOSCALER, "let-in", "helper", Cause::Insisted),
        (KARPENTER, "", "tolerating", Cause::Unchecked),
        (KARPENTER, "overdue", "tolerating", Cause::Overdue),
        (KARPENTER, "late exempt evicting", "tolerating", Cause::Insisted),
        (KARPENTER, "no-gate", "tolerating", Cause::LeftBehind),
        (KARPENTER, "ungated", "tolerating", Cause::Ungated),
    ] {
        let expected = Loss { cause, prediction: None, saved: false };
        assert_eq!(loss(way, circumstances, pod), expected, "{way} {circumstances} {pod}");
        assert_eq!(cause.is_preventable(), ![Cause::Interrupted, Cause::Insisted].contains(&cause));
    }
}

#[test]
fn audit_mode_is_blamed_only_where_enforcement_would_have_helped() {
    for (way, circumstances, pod, expected) in [
        (AUTOSCALER, "late", "", "AuditMode KeptOff true"),
        (SPOT, "late", "", "Interrupted KeptOff true"),
        (KARPENTER, "", "job tolerating", "AuditMode WaitedFor true"),
        (KARPENTER, "", "tolerating", "AuditMode Evicted true"),
        (KARPENTER, "overdue", "job tolerating", "AuditMode Evicted false"),
        (KARPENTER, "no-gate", "tolerating", "LeftBehind Dies false"),
        ("open", "", "job", "Unasked Dies false"),
        (SPOT, "", "job", "Interrupted Dies false"),
        ("cordon", "", "job", "LeftToDrain Dies false"),
        ("cordon", "late", "helper", "Insisted Dies false"),
        (AUTOSCALER, "late exempt", "", "Unguarded Dies false"),
    ] {
        let Loss { cause, prediction, saved } = loss(way, &format!("audit {circumstances}"), pod);
        let found = format!("{cause:?} {:?} {saved}", prediction.unwrap());
        assert_eq!(found, expected, "{way} {circumstances} {pod}");
    }
}

#[test]
fn a_deployments_pods_have_one_owner_across_rollouts() {
    for (kind, name, hash, owner) in [
        ("ReplicaSet", "web-5d9f", "5d9f", "Deployment/web"),
        ("ReplicaSet", "web-5d9f", "other", "ReplicaSet/web-5d9f"),
        ("Job", "train-5d9f", "5d9f", "Job/train-5d9f"),
    ] {
        let owners = json!([{"kind": kind, "name": name, "controller": true}]);
        let metadata = json!({"ownerReferences": owners, "labels": {"pod-template-hash": hash}});
        let pod: Pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();

        assert_eq!(pod.owner().as_deref(), Some(owner));
    }
}

#[test]
fn no_advice_names_a_disruption_budget_since_no_replica_reads_one() {
    use lastcall_rules::departures::loss::Cause::{
        CutShort, GaveUp, LeftToDrain, Overdue, Unchecked,
    };
    assert!(
        [Overdue, Unchecked, LeftToDrain, GaveUp, CutShort]
            .iter()
            .all(|it| !it.advice().contains("budget"))
    );
}

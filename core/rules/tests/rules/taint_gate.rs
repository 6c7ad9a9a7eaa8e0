use std::time::Duration;

use lastcall_rules::taint_gate::{Policy, Remover, gated_taint, may_ask_again};
use lastcall_rules::{DRAIN_TAINT, Node, Taint, TaintKeys};

use crate::{AUTOSCALER, KARPENTER, node, noon, secs, taint};

const SPOT: &str = "aws-node-termination-handler/spot-itn";

#[test]
fn only_a_new_voluntary_taint_is_held() {
    for (old, new, held) in [
        (node(&[]), node(&[AUTOSCALER]), Some(AUTOSCALER)),
        (node(&[AUTOSCALER]), node(&[AUTOSCALER, KARPENTER]), Some(KARPENTER)),
        (node(&[AUTOSCALER]), node(&[AUTOSCALER]), None),
        (node(&[AUTOSCALER]), node(&[]), None),
        (node(&[]), node(&[SPOT]), None),
        (node(&[]), node(&[DRAIN_TAINT]), None),
        (node(&[]), node(&[KARPENTER, SPOT]), None),
        (node(&[SPOT]), node(&[SPOT, KARPENTER]), None),
        (Node { deleting: true, ..node(&[]) }, node(&[KARPENTER]), None),
        (Node { ungated: true, ..node(&[]) }, node(&[AUTOSCALER]), None),
        (node(&[]), Node { ungated: true, ..node(&[AUTOSCALER]) }, None),
    ] {
        let gated = gated_taint(&old, &new, &TaintKeys::default());
        assert_eq!(gated.map(|taint| taint.key.as_str()), held, "{old:?} to {new:?}");
    }
}

#[test]
fn hints_do_not_close_a_node() {
    let soft = Taint { effect: "PreferNoSchedule".to_owned(), ..taint(AUTOSCALER) };
    for hint in [
        soft,
        taint("DeletionCandidateOfClusterAutoscaler"),
        taint("kops.k8s.io/scheduled-for-update"),
    ] {
        assert_eq!(TaintKeys::default().kind_of(&hint), None, "{hint:?}");
    }
}

const POLICY: Policy =
    Policy { autoscaler_looks_again: true, deletion_gate: true, window: Duration::from_secs(60) };

#[test]
fn only_the_autoscalers_own_keys_get_the_narrower_questions() {
    let mut keys = TaintKeys::default();
    keys.terminating.push("mine/terminate".into());
    keys.draining.push("mine/drain".into());
    let off = Policy { autoscaler_looks_again: false, deletion_gate: false, ..POLICY };
    for (policy, key, remover) in [
        (POLICY, AUTOSCALER, Remover::LooksAgain),
        (POLICY, KARPENTER, Remover::AsksToDelete),
        (POLICY, "mine/terminate", Remover::Terminates),
        (POLICY, "mine/drain", Remover::Drains),
        (off, AUTOSCALER, Remover::Terminates),
        (off, KARPENTER, Remover::Drains),
    ] {
        assert_eq!(policy.remover(key, &keys), remover, "{key}");
    }
}

#[test]
fn the_window_narrows_for_a_node_that_was_refused_before() {
    let windows = |remover| [0, 1, 2].map(|refusals| POLICY.window(remover, refusals).as_secs());
    assert_eq!(windows(Remover::AsksToDelete), [5, 0, 0]);
    assert_eq!(windows(Remover::Terminates), [60, 60, 15]);
}

#[test]
fn cluster_autoscaler_is_asked_again_only_while_it_would_try_again() {
    let begun = |seconds_ago: i64| Taint {
        value: (noon().as_second() - seconds_ago).to_string(),
        ..taint(AUTOSCALER)
    };
    for (taint, tried_for, expected) in [
        (begun(0), Duration::ZERO, true),
        (begun(3), Duration::from_millis(2250), true),
        (begun(0), secs(3), false),
        // Another replica got the first tries.
        (begun(4), Duration::ZERO, false),
        (begun(-3600), secs(3), false),
        (taint(AUTOSCALER), Duration::ZERO, true),
        (taint(KARPENTER), Duration::ZERO, false),
    ] {
        assert_eq!(may_ask_again(&taint, tried_for, noon()), expected, "{taint:?} {tried_for:?}");
    }
}

use lastcall_rules::taint_gate::gated_taint;
use lastcall_rules::{DRAIN_TAINT, Node, Taint, TaintKeys};

use crate::{AUTOSCALER, KARPENTER, node, taint};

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

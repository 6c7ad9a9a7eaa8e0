use lastcall_rules::loss::{Cause, Cleared};
use lastcall_rules::{Node, Pod, Taint, TaintKeys};
use serde_json::json;

#[test]
fn only_an_interruption_cannot_be_prevented() {
    let (spot, scale_down) = ("aws-node-termination-handler/spot-itn", "karpenter.sh/disrupted");
    for (keys, enforced, cleared, cause) in [
        (&[spot][..], true, Cleared::Not, Cause::Interrupted),
        (&[scale_down, spot], true, Cleared::ByGate, Cause::Interrupted),
        (&[spot], true, Cleared::Fully, Cause::FailedOpen),
        (&[scale_down], true, Cleared::ByGate, Cause::LeftToDrain),
        (&[scale_down], true, Cleared::Not, Cause::Unchecked),
        (&[scale_down], false, Cleared::Not, Cause::AuditMode),
        (&[], false, Cleared::Not, Cause::Unasked),
    ] {
        let taint = |key: &&str| Taint { key: (*key).into(), ..Taint::default() };
        let node = Node { taints: keys.iter().map(taint).collect(), enforced, ..Node::default() };

        assert_eq!(Cause::of(&node, &TaintKeys::default(), cleared), cause, "{keys:?}");
        assert_eq!(cause.is_preventable(), cause != Cause::Interrupted);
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

use jiff::SignedDuration;
use lastcall_rules::deletion_gate::Leftovers;
use lastcall_rules::{Checks, Node, WorkloadRule};
use serde_json::{Value, json};

use crate::{KARPENTER, at, member, node, noon, pod, secs};

fn ready(taints: &[&str]) -> Node {
    Node { ready: true, ..node(taints) }
}

#[test]
fn only_a_ready_node_that_is_going_by_choice_is_held() {
    for (node, second, held) in [
        (ready(&[KARPENTER]), 900, true),
        (ready(&[KARPENTER]), 901, false),
        (ready(&[]), 0, false),
        (node(&[KARPENTER]), 0, false),
        (ready(&[KARPENTER, "aws-node-termination-handler/spot-itn"]), 0, false),
        (Node { deleting: true, ..ready(&[KARPENTER]) }, 0, false),
        (Node { ungated: true, ..ready(&[KARPENTER]) }, 0, false),
    ] {
        let mut member = member();
        member.nodes.apply("n", node.clone(), secs(0));
        assert_eq!(member.deletion_candidate("n", &node, at(second)).is_some(), held, "{node:?}");
    }
}

#[test]
fn a_node_waits_for_what_the_drain_would_kill() {
    let candidate = member().deletion_candidate("n", &ready(&[KARPENTER]), at(0)).unwrap();
    let aged = |seconds, policy: &str, tolerates: bool, annotations: Value| {
        let tolerations = if tolerates { json!([{"operator": "Exists"}]) } else { json!([]) };
        let created = noon() - SignedDuration::from_secs(seconds);
        pod(json!({
            "metadata": {"creationTimestamp": created, "annotations": annotations},
            "spec": {"restartPolicy": policy, "tolerations": tolerations},
        }))
    };
    let plain = |seconds, policy, tolerates| aged(seconds, policy, tolerates, json!({}));
    for (pods, jobs, missed) in [
        (vec![plain(300, "Never", true)], 1, 0),
        (vec![plain(3600, "Never", true)], 0, 0),
        (vec![plain(300, "Never", false)], 0, 0),
        (vec![plain(300, "Always", true)], 0, 0),
        (vec![aged(300, "Always", true, json!({"karpenter.sh/do-not-disrupt": "true"}))], 1, 0),
        (vec![aged(300, "Never", true, json!({"lastcall.internal/let-finish": "false"}))], 0, 0),
        (vec![aged(0, "Never", true, json!({"lastcall.internal/expendable": "true"}))], 0, 0),
        (vec![plain(10, "Always", false)], 0, 1),
        (vec![plain(10, "Always", false), plain(11, "Always", false)], 0, 0),
    ] {
        let mut left = Leftovers::default();
        for pod in &pods {
            left.count(&candidate, pod, WorkloadRule::default(), secs(3600), noon());
        }
        assert_eq!((left.jobs.count, left.missed().count), (jobs, missed), "{pods:?}");
    }
}

#[test]
fn checks_are_failing_while_most_recent_scale_downs_got_no_verdict() {
    for (history, second, failing) in [
        ("xx", 0, false),
        ("xxx", 599, true),
        ("xxx", 600, false),
        ("....xxx", 0, false),
        ("xxxx.", 0, true),
        ("xxxx..", 0, false),
    ] {
        let mut checks = Checks::default();
        history.chars().for_each(|outcome| checks.note(outcome == '.', secs(0)));
        assert_eq!(checks.are_failing(secs(second)), failing, "{history} at {second}");
    }
}

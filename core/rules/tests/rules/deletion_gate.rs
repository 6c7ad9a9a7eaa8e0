use lastcall_rules::config::Namespace;
use lastcall_rules::deletion_gate::{State, survey};
use lastcall_rules::node_claim::NodeClaim;
use lastcall_rules::{Checks, Config, Departure, Pod};
use serde_json::json;

use crate::outlook::departure;
use crate::{KARPENTER, described, in_seconds, noon, secs};

const JOB: &str = "job tolerating";
const WEB: &str = "tolerating";
const MOUNT: &str = "job tolerating helper";

#[test]
fn the_gate_waits_for_jobs_and_evicts_the_rest_with_helpers_last() {
    let config = Config::of_default_values();
    let going = departure(&config, KARPENTER);
    let overdue = Departure { since: in_seconds(-3600), ..going.clone() };
    let interrupted = Departure { interrupted: true, ..going.clone() };
    let expired = Departure { deadline: Some(noon()), ..going.clone() };
    let waiting = State::JobsRunning(in_seconds(3000));
    let leaving = "tolerating terminating";
    for (departure, pods, refused, state, evicted) in [
        (&going, vec!["daemon"], vec![], State::Empty, vec![]),
        (&going, vec![JOB, WEB, MOUNT], vec![], waiting, vec![WEB]),
        (&going, vec!["job", MOUNT, "names-karpenter"], vec![], State::Draining, vec![]),
        (&going, vec![leaving, MOUNT], vec![], State::Draining, vec![]),
        (&going, vec![WEB, MOUNT], vec![WEB], State::Draining, vec![WEB]),
        (
            &going,
            vec![MOUNT, "names-karpenter"],
            vec![],
            State::Draining,
            vec![MOUNT, "names-karpenter"],
        ),
        (&overdue, vec![JOB, MOUNT], vec![], State::Draining, vec![JOB]),
        (&overdue, vec![leaving, MOUNT], vec![], State::Draining, vec![]),
        (&overdue, vec![WEB, MOUNT], vec![WEB], State::Draining, vec![WEB, MOUNT]),
        (&overdue, vec![WEB], vec![WEB], State::Overdue, vec![WEB]),
        (&overdue, vec!["do-not-disrupt=true", MOUNT], vec![], State::Overdue, vec![]),
        (
            &overdue,
            vec!["tolerating let-finish=2h"],
            vec![],
            State::JobsRunning(in_seconds(3600)),
            vec![],
        ),
        (&interrupted, vec![JOB, MOUNT], vec![], State::Interrupted, vec![JOB, MOUNT]),
        (&expired, vec![JOB], vec![], State::Overdue, vec![JOB]),
    ] {
        let stored: Vec<Pod> = pods.iter().copied().map(described).collect();
        let stored: Vec<_> = stored.iter().map(|pod| (pod, Namespace::default())).collect();
        let was_refused = |pod: &Pod| refused.contains(&&*pod.metadata.name);
        let found = survey(&config, departure, &stored, was_refused, noon());
        let names: Vec<&str> = found.evict.iter().map(|pod| &*pod.metadata.name).collect();
        assert_eq!((found.state, names), (state, evicted), "{pods:?} {departure:?}");
    }
}

#[test]
fn only_a_spot_claim_that_was_neither_disrupted_nor_expired_looks_interrupted() {
    for (capacity, condition, expire_after, expected) in [
        ("spot", "Ready", "720h", true),
        ("spot", "Ready", "Never", true),
        ("spot", "Ready", "1h", false),
        ("spot", "DisruptionReason", "720h", false),
        ("on-demand", "Ready", "720h", false),
    ] {
        let claim: NodeClaim = serde_json::from_value(json!({
            "metadata": {"creationTimestamp": in_seconds(-3600), "labels": {"karpenter.sh/capacity-type": capacity}},
            "spec": {"expireAfter": expire_after},
            "status": {"conditions": [{"type": condition}]},
        }))
        .unwrap();
        assert_eq!(claim.looks_interrupted(noon()), expected, "{claim:?}");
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

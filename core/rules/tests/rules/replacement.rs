use lastcall_rules::config::Namespace;
use lastcall_rules::departures::replacement::{
    LeftAlone, Ties, by_departure, by_deployment, hold_ends, is_left_over,
};
use lastcall_rules::departures::succession::{Census, Next, Requests, next, waits_with_no_census};
use lastcall_rules::pods::budget::Budget;
use lastcall_rules::pods::deployment::Deployment;
use lastcall_rules::pods::hand_over::Undone;
use lastcall_rules::{Config, Pod};
use serde_json::{Value, from_value, json};

use crate::{AUTOSCALER, KARPENTER, SPOT, departing, described, in_seconds, noon};

fn replacing() -> Config {
    let mut config = Config::of_default_values();
    config.gates.replace_first = true;
    config
}

fn deployment(spec: &Value, status: &Value) -> Deployment {
    let mut all = json!({"replicas": 1, "strategy": {"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}}});
    all.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    from_value(json!({"metadata": {"name": "web", "uid": "d"}, "spec": all, "status": status}))
        .unwrap()
}

/// A pod of that Deployment, which became Ready at this second, if it has.
fn of_web(words: &str, ready: Option<i64>) -> Pod {
    let (mut pod, owner) = (
        described(words),
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "uid": "r", "controller": true}),
    );
    (pod.metadata.owner_references, pod.spec.node_name) =
        (vec![from_value(owner).unwrap()], "n".into());
    pod.metadata.labels = from_value(json!({"pod-template-hash": "1"})).unwrap();
    let ready = ready
        .map(|at| json!({"type": "Ready", "status": "True", "lastTransitionTime": in_seconds(at)}));
    pod.status.conditions.extend(ready.map(|it| from_value(it).unwrap()));
    pod
}

fn mark(since: i64, until: i64) -> String {
    format!("hand-over={}", json!({"since": in_seconds(since), "until": in_seconds(until)}))
}

fn handed_over(words: &str) -> Pod {
    let mut pod = of_web(words, Some(-900));
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "d", "controller": true});
    pod.metadata.owner_references = vec![from_value(owner).unwrap()];
    pod.metadata.labels =
        from_value(json!({"pod-template-hash": "1", "lastcall.internal/being-replaced": "true"}))
            .unwrap();
    pod
}

#[test]
fn the_floor_is_rounded_as_the_deployment_rounds_it_and_is_at_least_one() {
    for (replicas, unavailable, floor) in [
        (1, json!("25%"), 1),
        (3, json!("25%"), 3),
        (4, json!("25%"), 3),
        (20, json!("25%"), 15),
        (1, json!(1), 1),
        (5, json!("100%"), 1),
        (5, json!(0), 5),
        (5, json!(9), 1),
    ] {
        let strategy = json!({"rollingUpdate": {"maxSurge": "1%", "maxUnavailable": unavailable}});
        let deployment =
            deployment(&json!({"replicas": replicas, "strategy": strategy}), &json!({}));
        assert_eq!(
            (deployment.floor(), deployment.surges()),
            (floor, true),
            "{replicas} less {unavailable}"
        );
    }
}

#[test]
fn a_hand_over_begins_only_where_there_is_time_and_a_place() {
    let (recent, old) = (mark(-4000, -3600), mark(-90_000, -86_400));
    for (way, node, pod, expected) in [
        ("cordon", "", "", Ok(300)),
        (AUTOSCALER, "", "replace-first=TRUE", Ok(300)),
        ("cordon", "draining kills=120", "", Ok(80)),
        ("cordon", "draining fails=120", "", Ok(80)),
        (KARPENTER, "deleting gated deadline=100", "tolerating", Ok(60)),
        ("cordon", "", &*old, Ok(300)),
        ("cordon", "", &*recent, Err(LeftAlone::GivenUp)),
        ("cordon", "draining kills=40", "", Err(LeftAlone::NoTime)),
        ("cordon", "ungated", "", Err(LeftAlone::NoTime)),
        (SPOT, "", "", Err(LeftAlone::NoTime)),
        ("deletion", "", "", Err(LeftAlone::NoPlace)),
        ("cordon", "last", "", Err(LeftAlone::NoPlace)),
        ("cordon", "", "pinned replace-first=true", Err(LeftAlone::Pinned)),
        ("cordon", "", "terminating", Err(LeftAlone::NotReady)),
        ("cordon", "", "replace-first=false", Err(LeftAlone::OptedOut)),
        ("cordon", "", "replace-first=5m", Err(LeftAlone::NotUnderstood)),
    ] {
        let (config, pod) = (replacing(), of_web(pod, Some(-60)));
        let found = by_departure(
            &config,
            &departing(&config, way, node),
            &pod,
            Namespace::default(),
            noon(),
        );
        assert_eq!(found, expected.map(in_seconds), "{} under {way} {node}", pod.metadata.name);
    }
}

#[test]
fn the_annotation_overrides_budgets_claims_and_zones_and_nothing_else() {
    let zones = json!([{"topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]);
    let (free, claim, budget) =
        (Ties::default(), Ties { claim: true, budget: false }, Ties { claim: false, budget: true });
    for (spec, ties, plain, insisting) in [
        (json!({}), free, Ok(()), Ok(())),
        (json!({"replicas": 2}), free, Err(LeftAlone::Zones), Ok(())),
        (json!({}), claim, Err(LeftAlone::Claim), Ok(())),
        (json!({}), budget, Err(LeftAlone::Budget), Ok(())),
        (json!({"paused": true}), free, Err(LeftAlone::Paused), Err(LeftAlone::Paused)),
        (
            json!({"strategy": {"type": "Recreate"}}),
            free,
            Err(LeftAlone::NoSurge),
            Err(LeftAlone::NoSurge),
        ),
    ] {
        let found = ["", "replace-first=true"].map(|words| {
            let mut pod = of_web(words, Some(0));
            pod.spec.topology_spread_constraints = from_value(zones.clone()).unwrap();
            by_deployment(&pod, &deployment(&spec, &json!({})), ties)
        });
        assert_eq!(found, [plain, insisting], "{spec}");
    }
    let selector = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["a", "b"]}, {"key": "canary", "operator": "DoesNotExist"}]});
    let budget: Budget =
        from_value(json!({"spec": {"maxUnavailable": "0%", "selector": selector}})).unwrap();
    let covers = |labels: Value| budget.covers("", &from_value(labels).unwrap());
    assert!(
        budget.asks_first()
            && covers(json!({"app": "b"}))
            && !covers(json!({"app": "b", "canary": ""}))
    );
}

#[test]
fn a_hand_over_ends_by_an_eviction_or_is_undone() {
    let failed = |message: &str| json!({"conditions": [{"reason": "FailedCreate", "message": message, "lastTransitionTime": in_seconds(-4)}]});
    let (quota, outage, well) =
        (failed("pods \"web\" is forbidden: exceeded quota"), failed("Timeout"), json!({}));
    let requests = |asked: Option<i64>, refused: Option<i64>| Requests {
        asked: asked.map(in_seconds),
        refused: refused.map(in_seconds),
    };
    let (asked, unasked, wait) =
        (requests(Some(-5), None), requests(Some(-61), None), |at| Next::Wait(in_seconds(at)));
    let (one, slow, four) = (json!({}), json!({"minReadySeconds": 30}), json!({"replicas": 4}));
    let (staying, going) = ((Some(-10), true), (Some(-10), false));
    for (spec, status, others, (since, until), requests, expected) in [
        (&one, &well, &[(None, true)][..], (-100, 200), asked, wait(200)),
        (&one, &well, &[staying], (-100, 200), unasked, Next::Retire),
        (&one, &well, &[(Some(2), true)], (-100, 200), asked, Next::Retire),
        (&one, &well, &[going], (-100, 200), asked, Next::Retire),
        (&one, &well, &[(Some(-1), false)], (-100, 200), asked, wait(4)),
        (&slow, &well, &[staying], (-100, 200), asked, wait(20)),
        (&four, &well, &[staying; 3], (-1, 299), asked, Next::Retire),
        (&four, &well, &[going; 3], (-1, 299), asked, wait(79)),
        (&four, &well, &[going; 3], (-80, 220), asked, Next::Retire),
        (&four, &well, &[going; 4], (-1, 299), asked, Next::Retire),
        (&one, &well, &[], (-300, 0), asked, Next::Evict),
        (&one, &well, &[], (-300, 0), unasked, wait(5)),
        (&one, &well, &[], (-305, -5), unasked, Next::HandBack(Undone::Unasked)),
        (&one, &well, &[staying], (-100, 200), requests(None, Some(-1)), Next::Retire),
        (
            &one,
            &well,
            &[staying],
            (-302, -2),
            requests(None, Some(-1)),
            Next::HandBack(Undone::Refused),
        ),
        (&one, &quota, &[], (-4, 296), asked, Next::HandBack(Undone::CannotCreate)),
        (&one, &outage, &[], (-100, 200), asked, wait(200)),
        (&json!({"replicas": 0}), &well, &[], (-100, 200), asked, Next::HandBack(Undone::Spent)),
        (
            &json!({"strategy": {}}),
            &well,
            &[],
            (-100, 200),
            asked,
            Next::HandBack(Undone::Unwanted),
        ),
    ] {
        let (config, deployment, mut census) =
            (replacing(), deployment(spec, status), Census::default());
        let (pod, departure) = (handed_over(&mark(since, until)), departing(&config, "cordon", ""));
        census.add(&deployment, &pod, true, noon());
        for (ready, is_staying) in others {
            census.add(&deployment, &of_web("", *ready), *is_staying, noon());
        }
        let found =
            next(&config, Some(&departure), &pod, Some((&deployment, &census)), requests, noon());
        assert_eq!(found, expected, "{spec} {status} with {others:?}, from {since} to {until}");
    }
}

#[test]
fn the_pods_are_listed_only_when_enough_are_ready_or_the_wait_is_over() {
    let failed = json!([{"reason": "FailedCreate", "message": "is forbidden", "lastTransitionTime": in_seconds(-1)}]);
    for (replicas, status, until, expected) in [
        (1, json!({}), 200, Some(200)),
        (1, json!({"readyReplicas": 1}), 200, None),
        (4, json!({"readyReplicas": 2}), 200, Some(200)),
        (4, json!({"readyReplicas": 3}), 200, None),
        (1, json!({"conditions": failed}), 200, Some(2)),
        (0, json!({}), 200, None),
        // The status may be old, so an eviction at the limit goes by a list.
        (1, json!({}), 0, None),
    ] {
        let (config, deployment) =
            (replacing(), deployment(&json!({"replicas": replicas}), &status));
        let (pod, departure) = (handed_over(&mark(-100, until)), departing(&config, "cordon", ""));
        let asked = Requests { asked: Some(noon()), refused: None };
        let found =
            waits_with_no_census(&config, Some(&departure), &pod, &deployment, asked, noon());
        assert_eq!(found, expected.map(in_seconds), "{replicas} with {status}, until {until}");
    }
}

#[test]
fn a_mark_that_makes_no_sense_holds_nothing_and_a_copied_label_means_nothing() {
    let ends = |pod: &Pod| hold_ends(&replacing(), None, pod, noon()).filter(|end| *end > noon());
    assert_eq!(ends(&handed_over(&mark(0, 300))), Some(in_seconds(300)));
    for words in
        ["", "hand-over=soon", &mark(0, 86_400), &format!("{} replace-first=false", mark(0, 300))]
    {
        assert_eq!(ends(&handed_over(words)), None, "{words}");
    }
    let mut copy = of_web("", Some(0));
    copy.metadata.labels = handed_over("").metadata.labels;
    assert!(!copy.has_hand_over_marks());
    let left_over =
        |config: &Config, until| is_left_over(config, &handed_over(&mark(-300, until)), noon());
    assert_eq!(
        [
            left_over(&replacing(), -60),
            left_over(&replacing(), -61),
            left_over(&Config::default(), 9)
        ],
        [false, true, true]
    );
}

#[test]
fn an_autoscalers_annotation_is_set_and_taken_away_only_if_it_is_not_the_authors() {
    const KEY: &str = "karpenter.sh/do-not-disrupt";
    let web = deployment(&json!({}), &json!({}));
    let patch = |words| {
        of_web(words, Some(0)).handing_over(&web, (noon(), in_seconds(300)), &[KEY])["metadata"]["annotations"].take()
    };
    assert_eq!(patch("do-not-disrupt=false").get(KEY), None);
    let mut added = patch("");
    assert_eq!(added[KEY], "1205s", "from the pod's start until just after the hold");

    let mut pod = handed_over("");
    pod.metadata.annotations = from_value(added.clone()).unwrap();
    assert_eq!((pod.undisrupted_until(), pod.must_not_be_disrupted()), (None, false));
    assert_eq!(
        pod.handing_back(Undone::Unasked, noon())["metadata"]["annotations"].get(KEY),
        Some(&Value::Null)
    );
    added[KEY] = "true".into();
    pod.metadata.annotations = from_value(added).unwrap();
    assert!(
        pod.must_not_be_disrupted()
            && pod.handing_back(Undone::Unasked, noon())["metadata"]["annotations"]
                .get(KEY)
                .is_none()
    );
}

#[test]
fn a_spent_pod_gets_an_owner_that_the_garbage_collector_is_not_taking_away() {
    let mut pod = handed_over("");
    let name = format!("web-{}", pod.metadata.labels.template_hash.as_deref().unwrap());
    let replica_set =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": "deleted"});
    pod.metadata.owner_references.insert(0, from_value(replica_set).unwrap());
    let owners = |why| pod.handing_back(why, noon())["metadata"]["ownerReferences"].take();

    assert_eq!(owners(Undone::Unwanted)[0]["uid"], "deleted");
    assert_eq!(owners(Undone::Spent)[0]["uid"], *pod.metadata.uid);
    assert_eq!(owners(Undone::Spent)[2], json!({"uid": "deleted", "$patch": "delete"}));
}

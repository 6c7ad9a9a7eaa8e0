//! Tables and seeded property tests for the rules.

mod deletion_gate;
mod history;
mod identity;
mod ledger;
mod life;
mod loss;
mod membership;
mod patience;
mod placement;
mod schedule;
mod steering;
mod taint_gate;
mod text;
mod verdict;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::{Member, Node, Now, Pod, Settings, Taint, TaintKeys, WorkloadRule};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

const AUTOSCALER: &str = "ToBeDeletedByClusterAutoscaler";
const KARPENTER: &str = "karpenter.sh/disrupted";

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn noon() -> Timestamp {
    "2026-01-01T12:00:00Z".parse().unwrap()
}

fn at(seconds: u64) -> Now {
    Now { moment: secs(seconds), wall: noon() }
}

/// A workload pod `shop/web` with UID `u1`, with these sections' fields added.
fn pod(fields: Value) -> Pod {
    let mut pod = json!({"metadata": {"namespace": "shop", "name": "web", "uid": "u1"}, "spec": {}, "status": {}});
    let Value::Object(sections) = fields else { panic!("not an object") };
    for (section, fields) in sections {
        pod[section].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    serde_json::from_str(&pod.to_string()).unwrap()
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn taint(key: &str) -> Taint {
    Taint { key: key.to_owned(), value: String::new(), effect: "NoSchedule".to_owned() }
}

fn node(taints: &[&str]) -> Node {
    let taints = taints.iter().copied().map(taint).collect();
    Node {
        uid: "n1".into(),
        resource_version: "5".into(),
        taints,
        enforced: true,
        ..Node::default()
    }
}

/// Joined as `me` at second 0, with the default timings.
fn member() -> Member {
    let mut member = Member::new(Arc::new(Settings {
        workload: WorkloadRule::default(),
        taints: TaintKeys::default(),
        commit_bound: secs(40),
        lease_duration: secs(10),
        max_taint_age: secs(900),
        ledger_capacity: 3,
        enforces_unlabelled: true,
    }));
    member.lease_created("me".to_owned(), secs(0));
    member.clearances_loaded("me");
    member.nodes_loaded();
    member
}

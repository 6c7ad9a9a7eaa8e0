//! Tables and seeded property tests for the rules.

mod annotations;
mod fate;
mod history;
mod identity;
mod interruption;
mod ledger;
mod life;
mod loss;
mod membership;
mod outlook;
mod placement;
mod plan;
mod removers;
mod replacement;
mod schedule;
mod selector;
mod stamp;
mod steering;
mod taint_gate;
mod text;
mod verdict;
mod waits;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::departures::Began;
use lastcall_rules::nodes::stamp::{Draining, Stamp};
use lastcall_rules::{
    CORDON_TAINT, Config, Departure, Member, Node, Now, Pod, Sources, Taint, Way,
};
use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const AUTOSCALER: &str = "ToBeDeletedByClusterAutoscaler";
const KARPENTER: &str = "karpenter.sh/disrupted";

const SPOT: &str = "aws-node-termination-handler/spot-itn";

fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(7);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn noon() -> Timestamp {
    "2026-01-01T12:00:00Z".parse().unwrap()
}

fn in_seconds(seconds: i64) -> Timestamp {
    noon() + jiff::SignedDuration::from_secs(seconds)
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

/// A service's pod that started 900 s before noon, and differs from that as each word says.
fn described(words: &str) -> Pod {
    let mut pod = json!({
        "metadata": {"name": words, "uid": words, "ownerReferences": [{"kind": "Job", "controller": true}]},
        "spec": {"restartPolicy": "Always", "tolerations": []},
        "status": {"phase": "Running", "startTime": in_seconds(-900)},
    });
    let container = |name, state: &str| json!({"name": name, "state": {state: {}}});
    for word in words.split_whitespace() {
        let mut tolerate = |it| pod["spec"]["tolerations"].as_array_mut().unwrap().push(it);
        match word {
            "tolerating" => tolerate(json!({"operator": "Exists"})),
            "names-cordon" => tolerate(json!({"key": CORDON_TAINT, "operator": "Exists"})),
            "names-karpenter" => tolerate(json!({"key": KARPENTER, "operator": "Exists"})),
            "job" => pod["spec"]["restartPolicy"] = "Never".into(),
            "pinned" => pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "n"}),
            "helper" => {
                pod["metadata"]["ownerReferences"] = json!([]);
                pod["metadata"]["managedFields"] =
                    json!([{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]);
            }
            "daemon" => pod["metadata"]["ownerReferences"][0]["kind"] = "DaemonSet".into(),
            "node-owned" => pod["metadata"]["ownerReferences"][0]["kind"] = "Node".into(),
            "new" => pod["metadata"]["creationTimestamp"] = json!(in_seconds(-30)),
            "old" => pod["status"]["startTime"] = json!(in_seconds(-7 * 86_400)),
            "late" => pod["status"]["startTime"] = json!(noon()),
            "terminating" => pod["metadata"]["deletionTimestamp"] = json!(in_seconds(30)),
            "pending" => pod["status"]["phase"] = "Pending".into(),
            "initialising" => {
                pod["status"]["phase"] = "Pending".into();
                pod["status"]["initContainerStatuses"] = json!([container("clone", "running")]);
            }
            "only-proxy" | "second-step" => {
                let running = if word == "only-proxy" { "istio-proxy" } else { "test" };
                pod["status"]["containerStatuses"] =
                    json!([container("build", "terminated"), container(running, "running")]);
            }
            annotation => {
                let (name, value) = annotation.split_once('=').unwrap();
                let owner = match name {
                    "do-not-disrupt" => "karpenter.sh",
                    "safe-to-evict" => "cluster-autoscaler.kubernetes.io",
                    _ => "lastcall.internal",
                };
                pod["metadata"]["annotations"][format!("{owner}/{name}")] = value.into();
            }
        }
    }
    serde_json::from_value(pod).unwrap()
}

/// A departure that began 600 s before noon, and differs from that as each word says.
fn departing(config: &Config, way: &str, words: &str) -> Departure {
    let way = match way {
        "cordon" => Way::Cordon,
        "deletion" => Way::Deletion,
        key => Way::Taint(taint(key)),
    };
    let mut node = node(&[]);
    let mut stamp = Stamp { since: in_seconds(-600), renewed: noon(), ..Stamp::default() };
    let (mut claim, mut has_others) = (json!({}), true);
    for word in words.split_whitespace() {
        let (word, seconds) = word.split_once('=').unwrap_or((word, "0"));
        let time = in_seconds(seconds.parse().unwrap());
        match word {
            "audit" => node.enforced = false,
            "ungated" => node.ungated = true,
            "cleared" => node.removal_begun = true,
            "deleting" => node.deleting = true,
            "interrupted" => stamp.interrupted = true,
            "parked" => stamp.renewed = in_seconds(-86_400),
            "since" => stamp.since = time,
            "evicting" => stamp.evicting = Some(time),
            "draining" => stamp.draining = Some(Draining::beginning(None, time)),
            "fails" => stamp.draining.as_mut().unwrap().fails = Some(time),
            "kills" => stamp.draining.as_mut().unwrap().kills = Some(time),
            "last" => has_others = false,
            "gated" => stamp.gated = true,
            "let-go" => claim["status"] = json!({"conditions": [{"type": "Drained"}]}),
            "deadline" => {
                claim["metadata"] =
                    json!({"annotations": {"karpenter.sh/nodeclaim-termination-timestamp": time}});
            }
            other => panic!("{other}"),
        }
    }
    let (claim, began) = (serde_json::from_value(claim).unwrap(), Began::Stamped(&stamp));
    let sources =
        Sources { began, claim: Some(&claim), has_others, ..Sources::beginning(&node, way) };
    Departure::new(config, sources, noon())
}

fn departure(config: &Config, way: &str) -> Departure {
    departing(config, way, "")
}

fn letting_jobs_finish() -> Config {
    let mut config = Config::of_default_values();
    (config.gates.let_finish, config.gates.let_finish_jobs) = (true, true);
    config
}

fn cordoned() -> Node {
    Node { cordoned: true, ..node(&[]) }
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn taint(key: &str) -> Taint {
    Taint::no_schedule(key, "")
}

fn node(taints: &[&str]) -> Node {
    let taints = taints.iter().copied().map(taint).collect();
    Node {
        uid: "n1".into(),
        resource_version: "5".into(),
        taints,
        enforced: true,
        ready: true,
        ..Node::default()
    }
}

/// Joined as `me` at second 0, with default values, and knowing a spare node.
fn member() -> Member {
    let config = Config { ledger_capacity: 3, ..Config::of_default_values() };
    let mut member = Member::new(Arc::new(config));
    member.nodes.apply("spare", node(&[]), noon());
    member.lease_created("me".to_owned(), secs(0));
    member.clearances_loaded("me");
    member.nodes_loaded();
    member
}

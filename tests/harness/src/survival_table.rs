//! The README's table of what becomes of each kind of pod, made by asking `outlook`.

use std::fs;

use jiff::Timestamp;
use lastcall_rules::Way;
use lastcall_rules::departures::landing::Arrival;
use lastcall_rules::departures::outlook::Around;
use lastcall_rules::departures::replacement::by_departure;
use lastcall_rules::{Config, Departure, Node, Outlook, Pod, Sources, Taint, outlook};
use serde_json::json;

use crate::{CLUSTER_AUTOSCALER_TAINT, KARPENTER_TAINT, from_json, repository};

const START: &str = "<!-- `make settings` writes this table. -->\n";
/// The heading, the restart policy, whether it tolerates every taint, and whether it comes late.
const PODS: [(&str, &str, bool, bool); 5] = [
    ("Service", "Always", false, false),
    ("Job", "Never", false, false),
    ("Tolerating service", "Always", true, false),
    ("Tolerating job", "Never", true, false),
    ("Pod on its way", "Never", true, true),
];

/// README.md as it should be.
pub fn readme() -> String {
    let page = fs::read_to_string(repository().join("README.md")).expect("read the README");
    let (before, rest) = page.split_once(START).expect("the README has the table");
    let after = rest.split_once("\n\n").expect("something follows the table").1;
    format!("{before}{START}{}\n{after}", table())
}

fn table() -> String {
    let taint = |key| Way::Taint(Taint::no_schedule(key, ""));
    let ways = [
        ("Cluster Autoscaler", taint(CLUSTER_AUTOSCALER_TAINT)),
        ("Karpenter 1.10 and later", taint(KARPENTER_TAINT)),
        ("Cordon and drain", Way::Cordon),
        ("Spot notice, drained", taint("aws-node-termination-handler/spot-itn")),
        ("Deletion without a drain", Way::Deletion),
    ];
    let (defaults, mut waiting) = (Config::of_default_values(), Config::of_default_values());
    (waiting.gates.let_finish, waiting.gates.let_finish_jobs) = (true, true);
    waiting.gates.replace_first = true;
    let rows = ways.map(|(name, way)| {
        let cells = PODS.map(|(_, policy, tolerates, is_late)| {
            let tolerations = if tolerates { json!([{"operator": "Exists"}]) } else { json!([]) };
            let spec = json!({"restartPolicy": policy, "tolerations": tolerations});
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "controller": true});
            let metadata = json!({"labels": {"pod-template-hash": "1"}, "ownerReferences": Vec::from_iter((policy == "Always").then_some(owner))});
            let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            let pod = from_json(json!({"metadata": metadata, "spec": spec, "status": status}));
            match [&defaults, &waiting].map(|config| fate(config, &way, &pod, is_late)) {
                [usual, waited] if usual == waited => usual.to_owned(),
                [usual, waited] => format!("{usual} ({waited})"),
            }
        });
        format!("| {name} | {} |\n", cells.join(" | "))
    });
    let headings = PODS.map(|(heading, ..)| heading).join(" | ");
    format!("| Removal | {headings} |\n|{}\n{}", " --- |".repeat(PODS.len() + 1), rows.concat())
}

fn fate(config: &Config, way: &Way, pod: &Pod, is_late: bool) -> &'static str {
    let (node, now) = (Node { enforced: true, ..Node::default() }, Timestamp::UNIX_EPOCH);
    let departure = Departure::new(config, Sources::beginning(&node, way.clone()), now);
    let around = Around { arrival: is_late.then_some(Arrival::Binding), ..Around::default() };
    match outlook(config, &departure, pod, around, now) {
        Outlook::KeptOff => "kept off",
        Outlook::Evicted(_)
            if by_departure(config, &departure, pod, around.namespace, now).is_ok() =>
        {
            "replaced first"
        }
        Outlook::Evicted(_) => "evicted",
        Outlook::WaitedFor(_) => "finishes",
        Outlook::Dies(_) => "**dies**",
        other => panic!("the table has no word for {other:?}"),
    }
}

#[test]
fn the_readme_says_what_outlook_does() {
    let stored = fs::read_to_string(repository().join("README.md")).unwrap();
    assert!(stored == readme(), "run `make settings`");
}

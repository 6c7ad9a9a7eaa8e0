//! What scripts read from the command line: exit codes, JSON fields, and `remove`'s variables.

use std::collections::BTreeSet;

use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, Named, Output, Route, chart, refusal, unique,
};
use serde_json::Value;

use super::{assert_kept, builder, cluster, leaves, shape};
use crate::clearances::cordoned_node;
use crate::go_client::add_crd;

/// Fields whose values are words that a script compares.
const WORDS: [&str; 5] = [".verdict", ".result", ".state", ".check", ".kind"];

struct Script {
    cluster: Cluster,
    facts: BTreeSet<String>,
}

impl Script {
    async fn run(&mut self, case: &str, line: &str) -> Output {
        let arguments: Vec<_> = ["-o", "json"].into_iter().chain(line.split(' ')).collect();
        let output = self.cluster.lastcall(&arguments).await;
        let case = format!("{}, {case}", arguments[2]);
        let json: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
        self.facts.insert(format!("{case}: exit code {}", output.code.unwrap()));
        self.facts.extend(shape(&case, &json));
        for (path, word) in leaves("", &json) {
            if WORDS.iter().any(|field| path.ends_with(field)) {
                self.facts.insert(format!("{case}: {path} can be {word}"));
            }
        }
        output
    }
}

#[tokio::test]
async fn every_command_keeps_its_exit_codes_and_json_fields() {
    let cluster = cluster().await;
    let mut script = Script { cluster: cluster.clone(), facts: BTreeSet::new() };
    let (node, occupied) = (cordoned_node(&cluster).await, cordoned_node(&cluster).await);
    cluster.bind_new_pod(&occupied).await;
    let (empty, busy) = (node.name(), occupied.name());

    let safe = script.run("Safe", &format!("clear {empty}")).await.json();
    script.run("Abort", &format!("clear {busy}")).await;
    script.run("Gone", "clear no-such-node").await;
    script.run("wrong usage", "clear").await;
    script.run("error", &format!("clear {empty} --context=no-such-context")).await;
    for case in ["standing", "missing"] {
        script.run(case, &format!("release {}", safe["name"].as_str().unwrap())).await;
    }

    script.run("dry run", &format!("remove {empty} {busy} --count=1 --dry-run -- true")).await;
    script.run("busy", &format!("remove {busy} -- true")).await;
    script.run("gone", "remove no-such-node -- true").await;
    let spare = cluster.add_node().await;
    script.run("failed", &format!("remove {} -- false", spare.name())).await;
    let environment = script.run("done", &format!("remove {empty} -- env")).await.stderr;
    let (uid, id) = (node.metadata.uid.as_deref().unwrap(), format!("local:///{empty}"));
    for (variable, value) in environment.lines().filter_map(|line| line.split_once('=')) {
        let meanings = [(empty, "name"), (uid, "UID"), (&id, "provider ID")];
        let meaning = meanings.into_iter().find(|(known, _)| *known == value);
        script.facts.extend(meaning.map(|(_, what)| format!("remove: ${variable} is the {what}")));
    }

    let closed = cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
    let late = cluster.pod().named(&unique("late"));
    refusal(late.clone().place(&closed, Route::NodeName).await);
    crate::client::record::wait_for_entry(&cluster, &closed, "BindingRejected").await;
    // Events and clearances are read only for a time that the record does not cover.
    for since in ["", " --since=7d"] {
        script.run("done", &format!("audit --namespace={}{since}", cluster.namespace())).await;
    }
    script.run("done", &format!("why node/{}", closed.name())).await;
    script.run("no such node", "why node/no-such-node").await;
    script.run("healthy", "doctor --wait=1m").await;

    assert_kept("outputs.txt", script.facts);
}

#[tokio::test]
async fn with_no_replica_every_command_keeps_its_exit_codes_and_json_fields() {
    let cluster = builder().unguarded().start().await;
    add_crd(&cluster, &chart().join("files/crd.json")).await;
    let node = cordoned_node(&cluster).await;
    let mut script = Script { cluster, facts: BTreeSet::new() };

    // The API server holds up every create for 2 s while a CRD is new.
    script.run("Unknown", &format!("clear {} --timeout=5s", node.name())).await;
    script.run("unknown", &format!("remove {} --timeout=5s -- true", node.name())).await;
    script.run("failing", "doctor").await;

    assert_kept("outputs-with-no-replica.txt", script.facts);
}

//! Audit mode says of each pod what then happens to it under enforcement.

use std::collections::BTreeMap;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, Pass, Route, eventually, until};
use serde_json::json;

use super::record::wait_for_entry;
use crate::let_finish::{LET_FINISH, hold_of, is_there, quick, running};
use crate::reviews::{binding_review, post_placement};

const REMOVERS: [&str; 5] = ["drain", "autoscaler", "karpenter", "interruption", "deleter"];
const EARLY: [&str; 5] = ["web", "job", "annotated-job", "tolerating-web", "tolerating-job"];
const LATE: [&str; 4] = ["late-web", "late-tolerating-web", "late-tolerating-job", "late-helper"];

/// By the kind of pod.
type Fates = BTreeMap<String, String>;

async fn wait_until_closed(cluster: &Cluster, node: &Node) {
    let mut review = binding_review(&cluster.pod().create().await, node.name());
    review["request"]["dryRun"] = true.into();
    for replica in &cluster.replicas() {
        let https = cluster.https_of(replica).await;
        until("the replica objects to a placement", || async {
            post_placement(&https, &review).await.json()["response"]["auditAnnotations"].is_object()
        })
        .await;
    }
}

/// Removes a node with every kind of pod, and gives what the script saw become of each.
async fn remove(cluster: &Cluster, remover: &str, node: &Node) -> Fates {
    let pod = |kind: &str| {
        let pod = quick(cluster.pod()).named(&format!("{kind}.{}", node.name()));
        let pod = if kind.contains("job") { pod.of_job().owned_by("Job", kind) } else { pod };
        let pod = if kind.contains("tolerating") { pod.tolerating_everything() } else { pod };
        if kind.contains("annotated") { pod.annotated(LET_FINISH, "true") } else { pod }
    };
    let kind_of = |pod: &Pod| pod.name().split('.').next().unwrap().to_owned();
    let listed = join_all(EARLY.map(|kind| running(cluster, pod(kind), node))).await;
    let karpenter = cluster.karpenter().await;
    let mut machine = None;
    match remover {
        "drain" => cluster.cordon(node).await,
        "autoscaler" => cluster.taint(node, CLUSTER_AUTOSCALER_TAINT).await,
        "interruption" => cluster.taint(node, "aws-node-termination-handler/spot-itn").await,
        "karpenter" => {
            let machine = machine.insert(karpenter.adopt(node).await);
            karpenter.delete_claim(machine).await;
            karpenter.taint(machine).await.unwrap();
        }
        _ => {}
    }
    if remover != "deleter" {
        wait_until_closed(cluster, node).await;
    }
    let (mut fates, mut pods) = (Fates::new(), listed.clone());
    for kind in LATE {
        let route = if kind.contains("helper") { Route::NodeName } else { Route::Binding };
        match pod(kind).place(node, route).await {
            Ok(pod) => pods.push(pod),
            Err(_) => drop(fates.insert(kind.into(), "KeptOff".into())),
        }
    }

    let mut waited_for = Vec::new();
    if let Some(machine) = &machine {
        let is_held = eventually("the machine goes, or is held for a job", || async {
            match karpenter.pass(machine).await {
                Pass::Held(why) => why.contains("runs a job").then_some(true),
                Pass::Going => None,
                Pass::Terminated(_) => Some(false),
            }
        });
        if is_held.await {
            for job in listed.iter().filter(|pod| pod.name().contains("job")) {
                waited_for.extend(is_there(cluster, job).await.then_some(job));
            }
            join_all(waited_for.iter().map(|job| cluster.set_phase(job, "Succeeded"))).await;
            karpenter.terminate(machine).await;
        }
    } else {
        for pod in listed.iter().filter(|_| matches!(remover, "drain" | "autoscaler")) {
            waited_for.extend(hold_of(cluster, pod).await.map(|_| pod));
        }
        join_all(waited_for.iter().map(|job| cluster.set_phase(job, "Succeeded"))).await;
        cluster.delete_node(node).await;
    }
    for pod in &pods {
        let fate = match is_there(cluster, pod).await {
            true if waited_for.contains(&pod) => "WaitedFor",
            true => "Dies",
            false => "Evicted",
        };
        fates.insert(kind_of(pod), fate.into());
    }
    fates
}

/// One field of each pod's entry, once every pod's end is on record.
async fn recorded(cluster: &Cluster, node: &Node, field: &str) -> Fates {
    wait_for_entry(cluster, node, "NodeRemoved").await;
    eventually(&format!("every pod of {} has ended", node.name()), || async {
        let audit = cluster.lastcall(&["audit", "--node", node.name(), "-ojson"]).await.json();
        let entries = audit["entries"].as_array().unwrap().iter();
        let ended = entries.filter(|it| it["outcome"].is_string() && it["outcome"] != "Unknown");
        let fate = |entry: &serde_json::Value| {
            let kind = entry["pods"][0].as_str()?.split(['/', '.']).nth(1)?;
            Some((kind.to_owned(), entry[field].as_str()?.to_owned()))
        };
        Some(ended.filter_map(fate).collect())
            .filter(|all: &Fates| all.len() == EARLY.len() + LATE.len())
    })
    .await
}

#[tokio::test]
async fn audit_mode_says_of_each_pod_what_then_happens_under_enforcement() {
    let cluster = &Cluster::shared_letting_jobs_finish().await;
    let _spare = cluster.add_node().await;
    let check = async |remover: &str| {
        let audited = cluster.node().with(json!({"metadata": {"labels": {"audited": "yes"}}}));
        let (audited, enforced) = (audited.create().await, cluster.add_node().await);

        let unguarded = Box::pin(remove(cluster, remover, &audited)).await;
        let guarded = Box::pin(remove(cluster, remover, &enforced)).await;

        assert_eq!(recorded(cluster, &audited, "prediction").await, guarded, "{remover}");
        assert_eq!(unguarded == guarded, remover == "deleter", "{remover}");
        for (node, mut seen) in [(&audited, unguarded), (&enforced, guarded)] {
            for fate in seen.values_mut() {
                *fate = fate.replace("Dies", "Lost").replace("WaitedFor", "Finished");
            }
            assert_eq!(recorded(cluster, node, "outcome").await, seen, "{remover}");
        }
        enforced
    };

    let nodes = join_all(REMOVERS.map(|remover| Box::pin(check(remover)))).await;

    for (node, pod, cause) in
        [(&nodes[0], "late-helper", "Insisted"), (&nodes[3], "job", "Interrupted")]
    {
        let pod = format!("{pod}.{}", node.name());
        let audit = cluster.lastcall(&["audit", "--pod", &pod, "-ojson"]).await.json();
        assert_eq!(audit["entries"][0]["cause"], cause);
        assert_eq!(audit["summary"]["podsLostPreventably"].as_u64().unwrap_or(0), 0);
    }
}

//! `scan --watch` says of each pod what then happens to it under enforcement.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::EvictParams;
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Machine, Named, Pass, Route, eventually};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::Background;
use crate::placements::wait_until_closed;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Remover {
    Autoscaler,
    Karpenter,
    Drain,
    Spot,
    /// It only deletes the node.
    Abrupt,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Service,
    TolerantService,
    Job,
    TolerantJob,
    Helper,
}

/// One node, with one pod that is there long before the node closes, or comes after that.
struct Scene {
    name: String,
    remover: Remover,
    kind: Kind,
    node: Node,
    old: Option<Pod>,
}

async fn place(cluster: &Cluster, kind: Kind, name: &str, node: &Node) -> kube::Result<Pod> {
    let pod = cluster.pod().named(name);
    let (service, job) =
        (pod.clone().owned_by("ReplicaSet", "web"), pod.clone().owned_by("Job", "train").of_job());
    let (pod, route) = match kind {
        Kind::Service => (service, Route::Binding),
        Kind::TolerantService => (service.tolerating_everything(), Route::Binding),
        Kind::Job => (job, Route::Binding),
        Kind::TolerantJob => (job.tolerating_everything(), Route::Binding),
        Kind::Helper => (pod.of_job().tolerating_everything(), Route::NodeName),
    };
    let pod = pod.place(node, route).await?;
    cluster.set_phase(&pod, "Running").await;
    Ok(pod)
}

async fn set_up(cluster: &Cluster) -> Vec<Scene> {
    use {Kind::*, Remover::*};
    let mut scenes = Vec::new();
    // A cordon closes nothing unless another node is open.
    cluster.add_node().await;
    for remover in [Autoscaler, Karpenter, Drain, Spot, Abrupt] {
        for kind in [Service, TolerantService, Job, TolerantJob, Helper] {
            for age in ["old", "late"] {
                let (name, node) = (
                    format!("{remover:?}-{kind:?}-{age}").to_lowercase(),
                    cluster.add_node().await,
                );
                let mut old = None;
                if age == "old" {
                    let pod = old.insert(place(cluster, kind, &name, &node).await.unwrap());
                    cluster.backdate(pod, Duration::from_mins(10)).await;
                }
                scenes.push(Scene { name, remover, kind, node, old });
            }
        }
    }
    scenes
}

/// Removes the node, and gives what became of its pod.
async fn play(cluster: &Cluster, is_guarded: bool, scene: Scene) -> (String, String) {
    let Scene { name, remover, kind, node, old } = scene;
    let mut machine = None;
    match remover {
        Remover::Autoscaler => cluster.taint(&node, CLUSTER_AUTOSCALER_TAINT).await,
        Remover::Drain => cluster.cordon(&node).await,
        Remover::Spot => cluster.taint(&node, "aws-node-termination-handler/spot-itn").await,
        Remover::Abrupt => {}
        Remover::Karpenter => {
            let karpenter = cluster.karpenter().await;
            karpenter.disrupt(machine.insert(karpenter.adopt(&node).await)).await.unwrap();
        }
    }
    if is_guarded && remover != Remover::Abrupt {
        wait_until_closed(cluster, &node).await;
    }
    // The scan's watches on nodes and on pods are not in step, and nothing shows how far each is.
    tokio::time::sleep(Duration::from_secs(1)).await;

    let is_listed = old.is_some() && matches!(remover, Remover::Autoscaler | Remover::Drain);
    let pod = match old {
        Some(pod) => Ok(pod),
        None => place(cluster, kind, &name, &node).await,
    };
    let fate = match (pod, &machine) {
        (Err(denial), _) => {
            assert!(denial.to_string().contains("is being removed"), "{denial}");
            return (name, "KeptOff".into());
        }
        (Ok(pod), Some(machine)) => return (name, terminate(cluster, machine, &pod).await.into()),
        (Ok(pod), None) if is_listed => {
            cluster.pods().evict(pod.name(), &EvictParams::default()).await.unwrap();
            cluster.delete_pod(&pod).await;
            "Evicted"
        }
        (Ok(_), None) => "Dies",
    };
    cluster.delete_node(&node).await;
    (name, fate.into())
}

/// Plays Karpenter and the pod's kubelet. A job that is waited for finishes.
async fn terminate(cluster: &Cluster, machine: &Machine, pod: &Pod) -> &'static str {
    let (karpenter, fate) = (cluster.karpenter().await, std::cell::Cell::new("Dies"));
    eventually("the machine is terminated", || async {
        let pass = karpenter.pass(machine).await;
        if cluster.current_pod(pod).await.is_some_and(|it| it.metadata.deletion_timestamp.is_some())
        {
            fate.set("Evicted");
            cluster.delete_pod(pod).await;
        } else if matches!(&pass, Pass::Held(why) if why.contains("runs a job")) {
            fate.set("WaitedFor");
            cluster.set_phase(pod, "Succeeded").await;
        }
        let Pass::Terminated(lost) = pass else { return None };
        Some(if lost.is_empty() { fate.get() } else { "Dies" })
    })
    .await
}

/// Gives each pod's fate, and what the scan says of those that went with their nodes.
async fn watch(
    cluster: &Cluster,
    is_guarded: bool,
) -> (BTreeMap<String, String>, BTreeMap<String, Value>) {
    let scenes = set_up(cluster).await;
    let scan =
        Background::lastcall(cluster, &["scan", "--watch=1h", "-ojson", "-n", cluster.namespace()]);
    scan.says("watching:").await;
    let plays = stream::iter(scenes).map(|scene| Box::pin(play(cluster, is_guarded, scene)));
    let fates: BTreeMap<_, _> = plays.buffer_unordered(6).collect().await;
    for (pod, _) in fates.iter().filter(|(_, fate)| ["Dies", "Evicted"].contains(&fate.as_str())) {
        scan.says(&format!("/{pod} ")).await;
    }
    scan.signal(Signal::SIGINT);
    let report = scan.finish().await.json();
    let by_name = |it: &Value| {
        (it["pod"].as_str().unwrap().split_once('/').unwrap().1.to_owned(), it.clone())
    };
    (fates, report["watched"]["pods"].as_array().unwrap().iter().map(by_name).collect())
}

#[tokio::test]
async fn for_every_remover_and_kind_of_pod_the_prediction_comes_true() {
    let (unguarded, guarded) = tokio::join!(Cluster::shared_unguarded(), Cluster::shared());

    let (without, predicted) = watch(&unguarded, false).await;
    let (enforced, said_under_enforcement) = watch(&guarded, true).await;

    let predictions = predicted
        .iter()
        .map(|(pod, it)| (pod.clone(), it["prediction"].as_str().unwrap().to_owned()));
    assert_eq!(predictions.collect::<BTreeMap<_, _>>(), enforced);
    for fate in ["KeptOff", "WaitedFor", "Evicted", "Dies"] {
        assert!(enforced.values().any(|it| it == fate), "no pod was {fate}");
    }
    for (pod, said) in &predicted {
        assert_eq!(said["evicted"], without[pod] == "Evicted", "{said}");
        assert!(enforced[pod] != "Dies" || said["savedBy"] != "Installing", "{said}");
        let is_spared = ["KeptOff", "WaitedFor"].contains(&enforced[pod].as_str());
        assert!(without[pod] != "Dies" || !is_spared || said["savedBy"] == "Installing", "{said}");
    }
    for said in said_under_enforcement.values() {
        assert_ne!(said["savedBy"], "Installing", "{said}");
    }
}

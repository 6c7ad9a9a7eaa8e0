//! Plays each race on the local cluster, first without lastcall and then with it.

mod drains;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Parser;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::Api;
use kube::api::ListParams;
use lastcall_api::EVENT_LABEL;
use lastcall_tests::races::{Autoscaler, Race, Story};
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Tool, binary, unique};
use serde_json::json;

#[derive(Parser)]
struct Arguments {
    /// Leave the cluster up until Ctrl-C, and print commands to try.
    #[arg(long)]
    keep: bool,
}

const UNAWARE_SCRIPT: &str = "script that never asks";

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    for tool in [Tool::Etcd, Tool::KubeApiserver, Tool::KubeScheduler, Tool::Kubectl, Tool::Helm] {
        tool.find()?;
    }
    println!("Starting a real etcd, kube-apiserver and kube-scheduler on loopback.");
    // The script terminates right after its taint, as Cluster Autoscaler did before 1.26.
    let values =
        json!({"taintGate": {"autoscalerLooksAgain": false}, "letFinish": {"enabled": true}});
    let cluster = Cluster::builder().values(values).unguarded().start().await;
    println!("Kubernetes 1.{} is up. The autoscaler is a script.", cluster.minor_version());

    println!("\n=== Without lastcall ===");
    let unguarded = Box::pin(play_all(&cluster, false)).await;

    println!("\n=== With lastcall ===");
    println!("\nRunning helm install, and waiting until both replicas are warm.");
    cluster.install().await;
    cluster.wait_until_protecting().await;
    println!("In the three races the script asks for a clearance, and the taint gate is off.");
    let guarded = Box::pin(play_all(&cluster, true)).await;

    println!("\n=== Pods lost ===\n");
    println!("{:<24}{:>18}{:>16}", "", "without lastcall", "with lastcall");
    for ((name, without), (_, with)) in unguarded.iter().zip(&guarded) {
        println!("{name:<24}{without:>18}{with:>16}");
    }
    print_events(&cluster).await?;

    ensure!(unguarded.iter().all(|(_, lost)| *lost > 0), "a race lost no pod without lastcall");
    ensure!(guarded.iter().all(|(_, lost)| *lost == 0), "a pod was lost with lastcall");
    if arguments.keep {
        keep(&cluster).await?;
    }
    Ok(())
}

/// Gives each story's name and how many pods it lost.
async fn play_all(cluster: &Cluster, guarded: bool) -> Vec<(&'static str, usize)> {
    let mut losses = Vec::new();
    for race in Race::ALL {
        let (name, summary, reason) = match race {
            Race::Late => ("late race", "a pod is bound after the taint", "BindingRejected"),
            Race::Early => ("early race", "a pod is bound just before it", "ScaleDownAborted"),
            Race::InFlight => ("in-flight race", "a binding is on its way", "ScaleDownAborted"),
        };
        println!("\nThe {name}: {summary}");
        let story = if guarded {
            race.play_guarded(cluster).await
        } else {
            race.play_unguarded(cluster).await
        };
        print_story(&story);
        if story.denial.is_some() {
            cluster.event(&story.pod, reason).await;
        } else if !story.terminated {
            cluster.event(&story.node, reason).await;
        }
        losses.push((name, story.lost.len()));
    }

    println!("\nA {UNAWARE_SCRIPT}: it only taints and terminates, while short pods arrive");
    let run = Autoscaler::ClusterAutoscaler.run_under_short_pods(cluster).await;
    let (pods, terminated, refused) = (run.pods, run.terminated, run.refusals.len());
    println!("  {pods} pods bound, {terminated} nodes terminated, {refused} taints refused");
    println!("  => pods lost: {}", run.lost.len());
    losses.push((UNAWARE_SCRIPT, run.lost.len()));

    println!("\nA plain kubectl drain");
    losses.push(("kubectl drain", drains::a_plain_drain(cluster).await));
    println!("\nA job on a draining node");
    losses.push(("job on a draining node", drains::a_job_on_a_draining_node(cluster).await));
    println!("\nA job on a node that Karpenter lets expire");
    losses.push(("job on an expired node", drains::a_node_that_expires(cluster).await));
    println!("\nA pod that tolerates every taint");
    losses.push(("tolerating pod", drains::a_pod_that_tolerates_everything(cluster).await));
    losses
}

fn print_story(story: &Story) {
    for step in &story.timeline {
        println!("  {:>5.2} s  {:<11}{}", step.at.as_secs_f64(), step.actor, step.text);
    }
    let lost = if story.lost.is_empty() { "none".into() } else { story.lost.join(", ") };
    println!("  => pods lost: {lost}");
}

async fn print_events(cluster: &Cluster) -> Result<()> {
    let ours = ListParams::default().labels(EVENT_LABEL);
    let mut events = Api::<Event>::all(cluster.client()).list(&ours).await?.items;
    events.sort_by_key(|event| event.first_timestamp.clone());
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for event in events {
        by_reason.entry(event.reason.clone().unwrap_or_default()).or_default().push(event);
    }
    println!("\n=== lastcall's events, and the first of each kind ===\n");
    for (reason, events) in by_reason {
        let count: i32 = events.iter().map(|event| event.count.unwrap_or(1)).sum();
        println!("{reason} x{count}\n  {}", events[0].message.as_deref().unwrap_or_default());
    }
    Ok(())
}

async fn keep(cluster: &Cluster) -> Result<()> {
    for pod in Api::<Pod>::all(cluster.client()).list(&ListParams::default()).await? {
        cluster.delete_pod(&pod).await;
    }
    for node in cluster.nodes().list(&ListParams::default()).await? {
        cluster.delete_node(&node).await;
    }
    let busy = cluster.node().named("busy").create().await;
    cluster.pod().named(&unique("web")).in_namespace("default").bind(&busy).await;
    cluster.node().named("empty").create().await;

    let directory = |program: std::path::PathBuf| program.with_file_name("").display().to_string();
    let (plugin, kubectl) =
        (directory(binary("kubectl-lastcall")), directory(Tool::Kubectl.path()));
    println!(
        r#"
The cluster stays up until you press Ctrl-C. In another terminal:

  export KUBECONFIG="{}"
  export PATH="{plugin}:{kubectl}:$PATH"

  kubectl lastcall doctor
  kubectl cordon busy empty
  kubectl lastcall clear busy     # Abort, naming the pod
  kubectl lastcall clear empty    # Safe, and now nothing can land there:
  kubectl run late --image=app --overrides='{{"spec":{{"nodeName":"empty"}}}}'

  kubectl run new --image=app --overrides='{{"spec":{{"nodeName":"busy"}}}}'
  kubectl taint node busy {CLUSTER_AUTOSCALER_TAINT}=1:NoSchedule    # refused

  kubectl get nodeclearances
  kubectl lastcall audit"#,
        cluster.kubeconfig().display()
    );
    Ok(tokio::signal::ctrl_c().await?)
}

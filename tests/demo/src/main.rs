//! Plays a few removals on the local cluster, first without lastcall and then with it.

mod drains;

use anyhow::{Result, ensure};
use clap::Parser;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use lastcall_tests::races::Race;
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Tool, binary, unique};
use serde_json::json;

#[derive(Parser)]
struct Arguments {
    /// Leave the cluster up until Ctrl-C, and print commands to try.
    #[arg(long)]
    keep: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    for tool in [Tool::Etcd, Tool::KubeApiserver, Tool::KubeScheduler, Tool::Kubectl, Tool::Helm] {
        tool.find()?;
    }
    println!(
        "Starting a real control plane on loopback. The autoscaler and the kubelets are scripts."
    );
    // The script terminates right after its taint, as Cluster Autoscaler did before 1.26.
    let values = json!({
        "taintGate": {"autoscalerLooksAgain": false},
        "letFinish": {"enabled": true},
        "replaceFirst": {"enabled": true},
    });
    let builder = Cluster::builder().controllers("deployment,replicaset").kubelets();
    let cluster = builder.values(values).unguarded().start().await;

    println!("\n=== Without lastcall ===");
    let unguarded = Box::pin(play_all(&cluster, false)).await;

    println!("\n=== With lastcall ===");
    cluster.install().await;
    cluster.wait_until_protecting().await;
    let guarded = Box::pin(play_all(&cluster, true)).await;

    println!("\n{:<16}{:>18}{:>16}", "", "without lastcall", "with lastcall");
    let harms = ["pods lost", "outages", "jobs killed"];
    for ((name, without), with) in harms.iter().zip(unguarded).zip(guarded) {
        println!("{name:<16}{without:>18}{with:>16}");
    }
    ensure!(!unguarded.contains(&0), "a story did no harm without lastcall");
    ensure!(guarded == [0; 3], "a story did harm with lastcall");
    if arguments.keep {
        keep(&cluster).await?;
    }
    Ok(())
}

/// Gives the pods lost, the outages and the jobs killed.
async fn play_all(cluster: &Cluster, guarded: bool) -> [usize; 3] {
    let mut lost = 0;
    for (race, when) in [(Race::Early, "just before"), (Race::Late, "just after")] {
        println!("\nA pod is bound {when} the autoscaler taints its node");
        let story = if guarded {
            race.play_guarded(cluster).await
        } else {
            race.play_unguarded(cluster).await
        };
        story.timeline.iter().for_each(|step| drains::say(step.actor, &step.text));
        lost += story.lost.len();
    }
    println!("\nA service has one replica");
    let outages = drains::a_service_of_one_pod(cluster).await;
    println!("\nA job is running");
    [lost, outages, drains::a_job_on_a_draining_node(cluster).await]
}

async fn keep(cluster: &Cluster) -> Result<()> {
    cluster
        .kubectl(&["delete", "deployments", "-A", "-l", "!app.kubernetes.io/name"])
        .await
        .success();
    cluster.kubectl(&["delete", "replicasets", "-A", "--all"]).await.success();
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

//! Runs the commands in docs/recipes.md, taken from the page itself.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::Node;
use lastcall_tests::{Cluster, Named, run, unique, until};
use tokio::process::Command;

use super::{Background, assert_exit};

const PAGE: &str = include_str!("../../../docs/recipes.md");

/// A shell where `aws` and `kops` only record how they were called.
struct Shell {
    cluster: Cluster,
    directory: PathBuf,
}

impl Shell {
    async fn new() -> Self {
        Self::on(Cluster::shared().await)
    }

    fn on(cluster: Cluster) -> Self {
        let directory = cluster.temp_dir();
        for program in ["aws", "kops"] {
            let path = directory.join(program);
            std::fs::write(&path, format!("#!/bin/sh\necho {program} \"$@\" >> calls\n")).unwrap();
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        }
        Self { cluster, directory }
    }

    fn recipe(&self, name: &str, variables: &[(&str, &str)]) -> Command {
        let (_, rest) = PAGE.split_once(&format!("<!-- test: {name} -->\n```sh\n")).expect(name);
        let (script, _) = rest.split_once("```").unwrap();
        let mut command = self.cluster.command("sh");
        command.args(["-uc", &format!("PATH=$PWD:$PATH\n{script}")]).current_dir(&self.directory);
        command.envs(variables.iter().copied()).env("CURL_HOME", &self.directory);
        command
    }

    fn calls(&self) -> String {
        std::fs::read_to_string(self.directory.join("calls")).unwrap_or_default()
    }

    /// A node whose name is also its instance ID.
    async fn instance(&self, label: &str) -> Node {
        let name = unique("i");
        let node = self.cluster.node().named(&name).provider_id(&format!("aws:///zone-a/{name}"));
        node.labelled(label, self.cluster.namespace()).create().await
    }
}

#[test]
fn every_command_block_on_the_page_has_a_test() {
    for before in PAGE.split("```sh\n").take(PAGE.matches("```sh\n").count()) {
        let marker = before.lines().last().unwrap();
        let name = marker.strip_prefix("<!-- test: ").and_then(|rest| rest.strip_suffix(" -->"));
        let name = name.unwrap_or_else(|| panic!("the block after {marker:?} is not marked"));
        assert!(include_str!("recipes.rs").contains(&format!("\"{name}\"")), "{name} is not run");
    }
}

#[tokio::test]
async fn an_autoscalers_taint_is_refused_and_audit_names_the_pod() {
    let shell = Shell::new().await;
    for recipe in ["cluster-autoscaler", "karpenter"] {
        let node = shell.cluster.add_node().await;
        let pod = shell
            .cluster
            .pod()
            .annotated(crate::taint_gate::SAFE_TO_EVICT, "false")
            .bind(&node)
            .await;

        let output = run(&mut shell.recipe(recipe, &[("NODE", node.name())])).await;

        assert_exit(&output, 0, &["denied the request", "scale-down aborted"]);
        assert!(output.stderr.contains(pod.name()) && output.stdout.contains(pod.name()));
    }
}

#[tokio::test]
async fn each_one_command_recipe_moves_the_pods_and_tells_the_cloud_once() {
    for (recipe, label, call) in [
        ("rolling-update", "pool", "terminate-instance-in-auto-scaling-group --instance-id NODE "),
        ("kops", "kops.k8s.io/instancegroup", "kops delete instance NODE "),
        ("lifecycle-drain", "pool", "--instance-id NODE --lifecycle-action-result CONTINUE"),
    ] {
        let shell = Shell::on(Cluster::shared_with_controllers().await);
        let cluster = &shell.cluster;
        let drainer = cluster.user_with_role("lastcall-drainer").await;
        let node = shell.instance(label).await;
        let web = cluster.pod().deployment(1).await;
        cluster.wait_until_running(&web, 1).await;
        // It does not match the selector, so it stays.
        let spare = cluster.add_node().await;
        let pool = format!("pool={}", cluster.namespace());
        let variables = [("POOL", &*pool), ("GROUP", cluster.namespace()), ("KEEP", "0")];
        let mut command = shell.recipe(recipe, &variables);
        command.env("HOOK", "h").env("INSTANCE", node.name()).env("KUBECONFIG", drainer.kubeconfig);

        assert_exit(&run(&mut command).await, 0, &["Removed 1 of 1 node; evicted 1 pod"]);

        assert_eq!(shell.calls().lines().count(), 1);
        assert!(shell.calls().contains(&call.replace("NODE", node.name())), "{}", shell.calls());
        let moved = cluster.wait_until_running(&web, 1).await.remove(0);
        assert_eq!(cluster.node_of(&moved).await.unwrap(), spare.name());
    }
}

#[tokio::test]
async fn the_lifecycle_hook_sends_heartbeats_until_the_node_is_clear() {
    let shell = Shell::new().await;
    let remover = shell.cluster.user_with_role("lastcall-remover").await;
    let node = shell.instance("pool").await;
    let pod = shell.cluster.bind_new_pod(&node).await;
    let handler = |instance| {
        let mut handler = shell.recipe(
            "lifecycle-hook",
            &[("GROUP", "g"), ("HOOK", "h"), ("ZONE", "zone-a"), ("HEARTBEAT", "1s")],
        );
        handler.env("INSTANCE", instance).env("KUBECONFIG", &remover.kubeconfig);
        handler
    };

    let running = Background::start(&shell.cluster, &mut handler(node.name()));
    until("a heartbeat is sent", || async { shell.calls().contains("heartbeat") }).await;
    assert!(!shell.calls().contains("complete-lifecycle-action"));
    shell.cluster.set_phase(&pod, "Succeeded").await;

    assert_exit(&running.finish().await, 0, &["Safe"]);
    assert_eq!(shell.calls().matches("complete-lifecycle-action").count(), 1);
    assert_exit(&run(&mut handler("i-never-joined")).await, 0, &[]);
    assert_eq!(shell.calls().matches("complete-lifecycle-action").count(), 2);
}

#[tokio::test]
async fn curl_lets_the_termination_go_on_only_when_it_is_safe() {
    let shell = Shell::new().await;
    let cluster = &shell.cluster;
    let caller = cluster.user_with_role("lastcall-caller").await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    cluster.cordon(&node).await;
    // Stands in for the cluster's DNS.
    let service = cluster.service_address("https").await;
    let settings = format!("connect-to = \"::{service}\"\nnoproxy = \"*\"\n");
    std::fs::write(shell.directory.join(".curlrc"), settings).unwrap();
    let variables = [("NODE", node.name()), ("TOKEN", &caller.token), ("INSTANCE", "i-1")];
    run(&mut shell.recipe("curl-ca", &[])).await.success();

    assert_exit(&run(&mut shell.recipe("curl", &variables)).await, 22, &["Abort", pod.name()]);
    assert_eq!(shell.calls(), "");

    cluster.delete_pod(&pod).await;
    assert_exit(&run(&mut shell.recipe("curl", &variables)).await, 0, &["Safe"]);
    assert_eq!(shell.calls(), "aws ec2 terminate-instances --instance-ids i-1\n");
}

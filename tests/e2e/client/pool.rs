//! A pool of nodes under the real scheduler and controller manager, for `remove` to work on.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use lastcall_client::NodeClearance;
use lastcall_tests::{
    Cluster, Named, Output, PodBuilder, Route, from_json, refusal, run, unique, until,
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::Background;

/// Records the node and leaves its Node object. It then waits while `hold-NODE` exists, and fails
/// if `fail` does.
pub const TERMINATE: &str = r#"echo "$LASTCALL_NODE" >> terminated
    while [ -e "hold-$LASTCALL_NODE" ]; do sleep 0.05; done; [ ! -e fail ]"#;

pub struct Pool {
    pub cluster: Cluster,
    /// In the order in which `remove` takes them.
    pub nodes: Vec<Node>,
    pub directory: PathBuf,
    drainer: PathBuf,
}

impl Pool {
    pub async fn of(size: usize) -> Self {
        Self::on(Cluster::shared_with_controllers().await, size).await
    }

    pub async fn on(cluster: Cluster, size: usize) -> Self {
        let drainer = cluster.user_with_role("lastcall-drainer").await.kubeconfig;
        let mut pool = Self { directory: cluster.temp_dir(), cluster, nodes: Vec::new(), drainer };
        for _ in 0..size {
            pool.nodes.push(pool.add_node().await);
        }
        pool.nodes.sort_by_key(|node| (node.creation_timestamp(), node.name_any()));
        pool
    }

    pub async fn add_node(&self) -> Node {
        self.cluster.node().labelled("pool", self.cluster.namespace()).create().await
    }

    /// `remove` on the whole pool, with no more rights than the chart's role gives.
    pub fn bare_command(&self, flags: &[&str]) -> Command {
        let mut command = self.cluster.lastcall_command();
        command.args(["remove", "-l", &format!("pool={}", self.cluster.namespace())]).args(flags);
        command.env("KUBECONFIG", &self.drainer).current_dir(&self.directory);
        command
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.bare_command(flags);
        command.args(["--", "sh", "-c", TERMINATE]);
        command
    }

    pub async fn remove(&self, flags: &[&str]) -> Output {
        run(&mut self.command(flags)).await
    }

    pub fn start(&self, flags: &[&str]) -> Background {
        Background::start(&self.cluster, &mut self.command(flags))
    }

    /// Every node that the command was run for, as often as it was, sorted.
    pub fn terminated(&self) -> Vec<String> {
        let log = std::fs::read_to_string(self.directory.join("terminated")).unwrap_or_default();
        sorted(log.lines().map(String::from))
    }

    pub async fn until_terminated(&self, count: usize) {
        until(&format!("{count} are terminated"), || async { self.terminated().len() >= count })
            .await;
    }

    pub fn set(&self, file: &str, exists: bool) {
        let path = self.directory.join(file);
        if exists { std::fs::write(path, "") } else { std::fs::remove_file(path) }.unwrap();
    }

    /// Starts a Job on this node, by keeping the scheduler from any other.
    pub async fn job_on(&self, node: &Node, job: PodBuilder) -> k8s_openapi::api::core::v1::Pod {
        let here = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node.name()}}});
        self.cluster.wait_until_running(&job.with(here).job().await, 1).await.remove(0)
    }

    /// Covers a Deployment's pods, and returns once the controller has counted `healthy` of them.
    pub async fn budget(&self, app: &impl Named, mut spec: Value, healthy: i32) -> String {
        let api = Api::namespaced(self.cluster.client(), self.cluster.namespace());
        let name = unique("budget");
        spec["selector"] = json!({"matchLabels": {"app": app.name()}});
        let budget: PodDisruptionBudget =
            from_json(json!({"metadata": {"name": name}, "spec": spec}));
        api.create(&PostParams::default(), &budget).await.unwrap();
        until("the budget is counted", || async {
            api.get(&name).await.unwrap().status.is_some_and(|s| s.current_healthy == healthy)
        })
        .await;
        name
    }

    pub async fn taint_keys(&self, node: &Node) -> Vec<String> {
        let taints = self.cluster.current_node(node).await.spec.unwrap().taints;
        taints.into_iter().flatten().map(|taint| taint.key).collect()
    }

    /// Why a pod that tolerates everything and names the node cannot land there.
    pub async fn refuses_pinned_pod(&self, node: &Node) -> String {
        refusal(self.cluster.pod().tolerating_everything().place(node, Route::NodeName).await)
    }

    /// Nothing of any run is left on the node.
    pub async fn assert_as_found(&self, node: &Node) {
        assert_eq!(self.cluster.current_node(node).await.spec, node.spec);
        // lastcall takes its own stamp off a moment later.
        until("the node has its own annotations only", || async {
            self.cluster.current_node(node).await.annotations() == node.annotations()
        })
        .await;
        assert!(!self.cluster.clearances_of(node).await.iter().any(NodeClearance::stands));
    }

    /// Runs the commands that a run printed for undoing what it left.
    pub async fn undo(&self, output: &Output) {
        let undo: Vec<_> = output.stderr.lines().filter(|l| l.starts_with("  kubectl")).collect();
        run(self.cluster.command("sh").args(["-c", &undo.join("\n")])).await;
    }
}

pub fn names<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Vec<String> {
    sorted(nodes.into_iter().map(ResourceExt::name_any))
}

fn sorted(names: impl Iterator<Item = String>) -> Vec<String> {
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

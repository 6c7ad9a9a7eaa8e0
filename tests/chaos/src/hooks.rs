//! Every way to ask whether a node may go.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use http::{Method, Request, header};
use kube::Client;
use lastcall_client::{NodeClearanceSpec, Verdict};
use lastcall_tests::grpc::{
    BEHAVE, Ca, Caller, DELETE, DeleteNodes, Instance, PROXY_NAME, Provider, framed, proxy_values,
};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, Endpoint, KARPENTER_TAINT, Output, Tool, repository, run,
    unique,
};
use prost::Message;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::transport::ClientTlsConfig;

use crate::api::{CLEARANCES, NODES, call, get};
use crate::checker::Asker;
use crate::pods::collection;
use crate::removers::change;
use crate::world::World;

const TIMEOUT_SECONDS: i32 = 4;
/// A paused replica never answers.
const CALL_DEADLINE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    RustClient,
    GoClient,
    GrpcProxy,
    Clear,
    Remove,
    Callback,
    AutoscalerTaint,
    KarpenterTaint,
    Cordon,
    /// The control run's stand-in for lastcall: it lists the node's pods, and says `Safe` to none.
    PlainList,
}

impl Hook {
    pub const OF_LASTCALL: [Self; 9] = [
        Self::RustClient,
        Self::AutoscalerTaint,
        Self::Clear,
        Self::GrpcProxy,
        Self::Callback,
        Self::KarpenterTaint,
        Self::GoClient,
        Self::Cordon,
        Self::Remove,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::RustClient => "Rust client",
            Self::GoClient => "Go client",
            Self::GrpcProxy => "gRPC proxy",
            Self::Clear => "kubectl lastcall clear",
            Self::Remove => "kubectl lastcall remove",
            Self::Callback => "HTTP callback",
            Self::AutoscalerTaint => "taint gate, Cluster Autoscaler",
            Self::KarpenterTaint => "taint gate, Karpenter",
            Self::Cordon => "cordon gate",
            Self::PlainList => "plain list",
        }
    }

    pub fn asker(self) -> Asker {
        match self {
            Self::AutoscalerTaint | Self::KarpenterTaint => Asker::TaintGate,
            Self::Cordon => Asker::CordonGate,
            _ => Asker::Caller,
        }
    }

    pub fn taint(self) -> Option<&'static str> {
        match self {
            Self::AutoscalerTaint => Some(CLUSTER_AUTOSCALER_TAINT),
            Self::KarpenterTaint => Some(KARPENTER_TAINT),
            _ => None,
        }
    }
}

/// What the hooks need, set up before any fault.
pub struct Hooks {
    pub callback: Endpoint,
    go_program: PathBuf,
    proxy: SocketAddr,
    proxy_tls: ClientTlsConfig,
}

impl Hooks {
    /// Installs lastcall with every hook turned on.
    pub async fn install(cluster: &Cluster) -> Self {
        let go_program = cluster.temp_dir().join("ask");
        let mut build = cluster.command(Tool::Go.path());
        build.args(["build", "-o"]).arg(&go_program).arg("./internal/ask").env("CGO_ENABLED", "0");
        let output = build.current_dir(repository().join("hook-client/go")).output().await;
        Output::from(output.expect("run go")).success();

        let (ca, provider) = (Ca::new(), cluster.free_address());
        Provider::start(cluster, provider, &ca.issue(&provider.ip().to_string()));
        cluster
            .upgrade(json!({"grpcProxy": proxy_values(cluster, &ca, &ca, provider).await}))
            .await;
        Self {
            callback: cluster.https().await,
            go_program,
            proxy: cluster.service_address("grpc").await,
            proxy_tls: ca.trusted(PROXY_NAME).identity(ca.issue("autoscaler").identity()),
        }
    }
}

pub enum Answer {
    Yes { clearance: Option<String> },
    No,
}

impl Answer {
    fn of(permitted: bool, clearance: Option<&str>) -> Self {
        if permitted { Self::Yes { clearance: clearance.map(str::to_owned) } } else { Self::No }
    }
}

/// One attempt on a node that is open.
pub struct Ask<'a> {
    pub world: &'a World,
    pub client: &'a Client,
    pub name: &'a str,
    pub node: &'a Value,
    pub ttl: i32,
}

impl Ask<'_> {
    pub async fn through(&self, hook: Hook) -> Result<Answer> {
        let cordon =
            |ungated| change(self.client, self.node, json!({"unschedulable": true}), ungated);
        // The cordon gate would wait out the placements in flight that a clearance has to find.
        if hook.asker() == Asker::Caller && hook != Hook::Remove {
            cordon(true).await?;
        }
        let stored = |_| Answer::Yes { clearance: None };
        match hook {
            Hook::RustClient => {
                let outcome = lastcall_client::Client::new(self.client.clone())
                    .clear(self.spec(hook))
                    .await?;
                Ok(Answer::of(outcome.verdict == Verdict::Safe, outcome.name.as_deref()))
            }
            Hook::GoClient => self.go_client().await,
            Hook::GrpcProxy => self.grpc_proxy().await,
            Hook::Clear => self.command_line("clear", &["--uid", self.uid()]).await,
            Hook::Remove => self.command_line("remove", &["--", "true"]).await,
            Hook::Callback => self.callback().await,
            // Cluster Autoscaler updates the node, and Karpenter patches it.
            Hook::AutoscalerTaint => {
                let (mut node, path) = (self.node.clone(), format!("{NODES}/{}", self.name));
                node["spec"]["taints"] = json!([{"key": hook.taint(), "effect": "NoSchedule"}]);
                call(self.client, Method::PUT, &path, &node).await.map(stored)
            }
            Hook::KarpenterTaint => {
                let node = serde_json::from_value(self.node.clone())?;
                Ok(Answer::of(self.world.cluster.taint_as_karpenter(&node).await.is_ok(), None))
            }
            Hook::Cordon => cordon(false).await.map(stored),
            Hook::PlainList => self.plain_list().await,
        }
    }

    async fn command_line(&self, verb: &str, rest: &[&str]) -> Result<Answer> {
        let [timeout, ttl] = self.terms();
        let arguments = [&[verb, self.name, "-o", "json", &timeout, &ttl], rest].concat();
        let output = self.world.cluster.lastcall(&arguments).await;
        let printed: Value = serde_json::from_str(&output.stdout)?;
        Ok(Answer::of(output.code == Some(0), printed["name"].as_str()))
    }

    async fn go_client(&self) -> Result<Answer> {
        let mut command = self.world.cluster.command(&self.world.hooks.go_program);
        command.args(["--node", self.name, "--uid", self.uid()]).args(self.terms());
        let printed: Value = serde_json::from_str(&run(&mut command).await.stdout)?;
        Ok(Answer::of(printed["verdict"] == "Safe", printed["name"].as_str()))
    }

    async fn grpc_proxy(&self) -> Result<Answer> {
        let Hooks { proxy, proxy_tls, .. } = &self.world.hooks;
        let (name, provider_id) = (self.name.to_owned(), format!("local:///{}", self.name));
        let instance = Instance { name, provider_id, ..Instance::default() };
        let message = DeleteNodes { nodes: vec![instance], id: "pool".into() }.encode_to_vec();
        // The provider only echoes the call, so an answer without a status means that it got there.
        let metadata = [(BEHAVE, "stream"), ("grpc-timeout", "7S")];
        let caller = Caller::new(*proxy, proxy_tls.clone());
        let answer =
            timeout(CALL_DEADLINE, caller.send(DELETE, &metadata, framed(&message))).await?;
        Ok(Answer::of(answer.is_ok(), None))
    }

    fn terms(&self) -> [String; 2] {
        [format!("--timeout={TIMEOUT_SECONDS}s"), format!("--ttl={}s", self.ttl)]
    }

    async fn callback(&self) -> Result<Answer> {
        let request = Request::post("/v1/clearances")
            .header(header::AUTHORIZATION, format!("Bearer {}", self.world.cluster.admin_token()))
            .header(header::CONTENT_TYPE, "application/json")
            .body(serde_json::to_vec(&self.spec(Hook::Callback))?)?;
        let response = timeout(CALL_DEADLINE, self.world.hooks.callback.send(request)).await??;
        let body: Value = serde_json::from_str(&response.body)?;
        Ok(Answer::of(response.status == 200, body["name"].as_str()))
    }

    /// It writes its verdict down as lastcall would, so that the same checker can judge it.
    async fn plain_list(&self) -> Result<Answer> {
        let pods =
            format!("{}?fieldSelector=spec.nodeName={}", collection(self.world, "pods"), self.name);
        if !get(self.client, &pods).await?["items"][0].is_null() {
            return Ok(Answer::No);
        }
        let name = unique(self.name);
        let clearance = lastcall_client::NodeClearance::new(&name, self.spec(Hook::PlainList));
        call(self.client, Method::POST, CLEARANCES, &serde_json::to_value(clearance)?).await?;
        let safe = json!({"status": {"verdict": "Safe"}});
        call(self.client, Method::PATCH, &format!("{CLEARANCES}/{name}/status"), &safe).await?;
        Ok(Answer::Yes { clearance: Some(name) })
    }

    fn spec(&self, hook: Hook) -> NodeClearanceSpec {
        let mut spec = NodeClearanceSpec::new(self.name);
        spec.node_uid = Some(self.uid().to_owned());
        spec.requester = Some(hook.name().to_owned());
        spec.timeout_seconds = TIMEOUT_SECONDS;
        spec.ttl_seconds = self.ttl;
        spec
    }

    fn uid(&self) -> &str {
        self.node["metadata"]["uid"].as_str().unwrap_or_default()
    }
}

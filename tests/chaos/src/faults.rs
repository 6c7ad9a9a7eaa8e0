//! The faults. Each undoes itself, and counts only with evidence from outside lastcall's logs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lastcall_tests::{PATIENCE, Replica};
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::api::{NODES, delete, get, patiently};
use crate::pressure;
use crate::removers::{REUSED, open_node};
use crate::world::{API_SERVERS, World, millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillReplica,
    PauseReplica,
    RestartReplica,
    CutOffReplica,
    StallWatch,
    RestartApiServer,
    PauseEtcd,
    HoldPlacements,
    ReuseNodeName,
    OddClearance,
    RefuseReviews,
    FailOneCanary,
    Throttle,
}

impl Fault {
    pub const ALL: [Self; 13] = [
        Self::KillReplica,
        Self::PauseReplica,
        Self::RestartReplica,
        Self::CutOffReplica,
        Self::StallWatch,
        Self::RestartApiServer,
        Self::PauseEtcd,
        Self::HoldPlacements,
        Self::ReuseNodeName,
        Self::OddClearance,
        Self::RefuseReviews,
        Self::FailOneCanary,
        Self::Throttle,
    ];

    /// Kept brief, these leave the members warm, so they strike while `Safe` is being written.
    pub const MILD: [Self; 4] =
        [Self::StallWatch, Self::PauseReplica, Self::HoldPlacements, Self::ReuseNodeName];

    pub fn name(self) -> &'static str {
        match self {
            Self::KillReplica => "kill a replica",
            Self::PauseReplica => "pause a replica",
            Self::RestartReplica => "restart a replica",
            Self::CutOffReplica => "cut a replica off",
            Self::StallWatch => "stall a watch",
            Self::RestartApiServer => "restart an API server",
            Self::PauseEtcd => "pause etcd",
            Self::HoldPlacements => "hold placements",
            Self::ReuseNodeName => "reuse a node's name",
            Self::OddClearance => "store an undecodable clearance",
            Self::RefuseReviews => "make a replica refuse reviews",
            Self::FailOneCanary => "fail one canary",
            Self::Throttle => "throttle lastcall's calls",
        }
    }

    /// Gives the evidence that it took effect. A `brief` outage is too short to cost a member its Lease.
    pub async fn inject(
        self,
        world: &World,
        replica: &Replica,
        brief: bool,
        dice: &mut StdRng,
    ) -> Result<String> {
        match self {
            Self::KillReplica => {
                let pid = replica.pid();
                ensure!(replica.is_running(), "it was not running");
                replica.kill().await;
                replaced(replica, pid).await
            }
            Self::RestartReplica => {
                let pid = replica.pid();
                let status = timeout(PATIENCE, replica.terminate()).await??;
                ensure!(status.success(), "it ended with {status}");
                replaced(replica, pid).await
            }
            Self::PauseReplica => pause(replica, outage(dice, brief)).await,
            Self::CutOffReplica => {
                replica.cut_off();
                hold_back(replica, "requests and answers", outage(dice, brief)).await
            }
            Self::StallWatch => {
                let resource = ["nodeclearances", "nodes", "leases"][dice.random_range(0..3)];
                replica.stall_watch(resource);
                hold_back(replica, &format!("watches of {resource}"), outage(dice, brief)).await
            }
            Self::RestartApiServer => {
                restart_api_server(world, dice.random_range(0..API_SERVERS)).await
            }
            Self::PauseEtcd => pause_etcd(world, millis(dice, 500..7000)).await,
            Self::HoldPlacements => {
                // The API server gives a request up after 5 s, so some of these are never stored.
                let duration = millis(dice, 1000..5500);
                let held = world.slow_webhook.hold_for(duration).await;
                ensure!(held > 0, "no placement came");
                Ok(format!("another webhook held {held} for up to {duration:.1?}"))
            }
            Self::ReuseNodeName => patiently(|| reuse_name(world)).await,
            Self::OddClearance => patiently(|| pressure::odd_clearance(world)).await,
            Self::RefuseReviews => pressure::refuse_reviews(world, replica).await,
            Self::FailOneCanary => {
                replica.fail_one_canary().await;
                Ok(format!("{}: its link answered one with 502", replica.name()))
            }
            Self::Throttle => pressure::throttle(world, millis(dice, 2000..5000)).await,
        }
    }
}

/// Shorter than the Lease, longer than it, or so long that peers delete the Lease.
fn outage(dice: &mut StdRng, brief: bool) -> Duration {
    if brief {
        return millis(dice, 500..2000);
    }
    let range = [500..3000, 500..3000, 4000..7000, 11_000..13_000][dice.random_range(0..4)].clone();
    millis(dice, range)
}

async fn replaced(replica: &Replica, pid: u32) -> Result<String> {
    patiently(|| async {
        ensure!(state(pid).is_none() && replica.pid() != pid, "process {pid} was not replaced");
        Ok(format!("{}: process {pid} ended, and {} started", replica.name(), replica.pid()))
    })
    .await
}

async fn pause(replica: &Replica, duration: Duration) -> Result<String> {
    let pid = replica.pid();
    replica.pause();
    sleep(duration).await;
    let state = state(pid);
    replica.resume();
    ensure!(state == Some('T'), "the kernel had process {pid} in state {state:?}");
    Ok(format!("{}: the kernel had it stopped after {duration:.1?}", replica.name()))
}

async fn hold_back(replica: &Replica, what: &str, duration: Duration) -> Result<String> {
    let before = replica.held_back();
    sleep(duration).await;
    let held = replica.held_back() - before;
    replica.reconnect();
    ensure!(held > 0, "nothing tried to pass");
    Ok(format!("{}: {held} {what} were held back for up to {duration:.1?}", replica.name()))
}

async fn restart_api_server(world: &World, index: usize) -> Result<String> {
    let (cluster, pid) = (&world.cluster, world.cluster.api_server_pid(index));
    cluster.kill_api_server(index).await;
    let answer = get(&cluster.client_of(index), "/version").await;
    cluster.restart_api_server(index).await;
    ensure!(answer.is_err(), "it went on answering");
    Ok(format!(
        "server {index}: process {pid} stopped answering, and {} is ready",
        cluster.api_server_pid(index)
    ))
}

async fn pause_etcd(world: &World, duration: Duration) -> Result<String> {
    world.cluster.pause_etcd();
    sleep(duration / 2).await;
    let read = timeout(duration / 2, world.history.revision()).await;
    world.cluster.resume_etcd();
    ensure!(read.is_err(), "a read was answered");
    Ok(format!("for {duration:.1?}, and a read got no answer"))
}

/// Replaces a node behind the back of a remover that has cordoned or tainted it.
async fn reuse_name(world: &World) -> Result<String> {
    let client = world.cluster.client();
    let list = get(&client, NODES).await?;
    let is_closed = |node: &&serde_json::Value| {
        node["metadata"]["name"].as_str().is_some_and(|name| name.starts_with(REUSED))
            && (node["spec"]["unschedulable"] == true || node["spec"]["taints"].is_array())
    };
    let node = list["items"].as_array().into_iter().flatten().find(is_closed);
    let metadata = &node.context("no node is being removed")?["metadata"];
    let (name, old) = (metadata["name"].as_str().unwrap_or_default(), &metadata["uid"]);
    delete(&client, &format!("{NODES}/{name}"), &json!({"preconditions": {"uid": old}})).await?;
    let new = &open_node(&client, name).await?["metadata"]["uid"];
    ensure!(new != old, "{name} kept its UID");
    Ok(format!("{name} had UID {old}, and now has {new}"))
}

/// The kernel's letter for what a process is doing.
fn state(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

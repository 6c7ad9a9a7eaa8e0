//! The three races, each with one node and one pod.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, Pod};
use lastcall_client::{NodeClearanceSpec, Outcome, Verdict};
use serde_json::json;
use tokio::time::sleep;

use super::{Terminations, unfinished_pods_on};
use crate::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, eventually, unique};

/// The early race takes its pace from a real incident.
const BINDING_TO_TAINT: Duration = Duration::from_millis(400);
const TAINT_TO_TERMINATION: Duration = Duration::from_millis(300);

/// A point at which a pod can slip into a scale-down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Race {
    /// After the taint.
    Late,
    /// After the autoscaler looked, and before the taint.
    Early,
    /// Admitted before the taint, and stored after the last look.
    InFlight,
}

/// What happened in a race.
#[derive(Debug)]
pub struct Story {
    pub node: Node,
    pub pod: Pod,
    pub timeline: Vec<Step>,
    /// What lastcall told the autoscaler, if it was asked.
    pub outcome: Option<Outcome>,
    /// Why the scheduler's binding was denied, if it was.
    pub denial: Option<String>,
    pub terminated: bool,
    pub lost: Vec<String>,
}

#[derive(Debug)]
pub struct Step {
    pub at: Duration,
    pub actor: &'static str,
    pub text: String,
}

impl Race {
    pub const ALL: [Self; 3] = [Self::Late, Self::Early, Self::InFlight];

    /// Plays the race with an autoscaler that taints and terminates.
    pub async fn play_unguarded(self, cluster: &Cluster) -> Story {
        Box::pin(self.play(cluster, false)).await
    }

    /// Plays the race with an autoscaler that also asks for a clearance. The taint gate is off for
    /// the node, so that each race is stopped by the safeguard that is meant for it.
    pub async fn play_guarded(self, cluster: &Cluster) -> Story {
        Box::pin(self.play(cluster, true)).await
    }

    async fn play(self, cluster: &Cluster, asks: bool) -> Story {
        let cluster = cluster.another_tenant().await;
        let node = cluster.node().annotated("lastcall.internal/ungated", "true").create().await;
        let mut stage = Stage {
            cluster,
            node,
            asks,
            started: Instant::now(),
            timeline: Vec::new(),
            outcome: None,
            denial: None,
            terminations: Terminations::default(),
        };
        let pod = match self {
            Self::Late => stage.late().await,
            Self::Early => stage.early().await,
            Self::InFlight => stage.in_flight().await,
        };
        let Stage { cluster, node, timeline, outcome, denial, terminations, .. } = stage;
        let terminated = !terminations.nodes.is_empty();
        let lost = terminations.lost_pods(&cluster).await;
        Story { node, pod, timeline, outcome, denial, terminated, lost }
    }
}

struct Stage {
    cluster: Cluster,
    node: Node,
    asks: bool,
    started: Instant,
    timeline: Vec<Step>,
    outcome: Option<Outcome>,
    denial: Option<String>,
    terminations: Terminations,
}

impl Stage {
    async fn late(&mut self) -> Pod {
        // Steering would keep a newer pod away, and leave the placement gate nothing to show.
        let pod = self.new_pod().tolerating_everything();
        let pod = pod.with(json!({"spec": {"nodeSelector": {"volume": "ready"}}})).schedule().await;
        self.say(
            "user",
            format!("creates {}, which tolerates every taint and cannot run yet", pod.name()),
        );
        self.look("looks").await;
        self.taint().await;
        self.ask().await;
        let ready = json!({"metadata": {"labels": {"volume": "ready"}}});
        self.cluster.patch_node(&self.node, ready).await.expect("label the node");
        self.say("scheduler", "finds that the pod fits the node now".into());

        let attempt = || binding_attempt(&self.cluster, &pod);
        self.denial = eventually("the scheduler has tried to bind the pod", attempt).await.err();
        match self.denial {
            Some(_) => self.say("lastcall", "denies the scheduler's binding".into()),
            None => self.await_binding(&pod).await,
        }
        self.finish().await;
        if self.denial.is_some() {
            self.cluster.node().labelled("volume", "ready").create().await;
            self.await_binding(&pod).await;
        }
        pod
    }

    async fn early(&mut self) -> Pod {
        self.look("looks").await;
        let pod = self.new_pod().schedule().await;
        self.await_binding(&pod).await;
        sleep(BINDING_TO_TAINT).await;
        self.taint().await;
        sleep(TAINT_TO_TERMINATION).await;
        self.ask().await;
        self.finish().await;
        pod
    }

    async fn in_flight(&mut self) -> Pod {
        let hold = self.cluster.hold_placements_on(&self.node).await;
        self.started = Instant::now();
        self.look("looks").await;
        let pod = self.new_pod().schedule().await;
        hold.arrived().await;
        self.say(
            "scheduler",
            format!("sends the binding of {}; a slow webhook holds it", pod.name()),
        );
        self.taint().await;
        self.look("looks again").await;
        self.ask().await;
        self.finish().await;
        hold.allow();
        self.say("webhook", "lets the binding through".into());
        self.await_binding(&pod).await;
        pod
    }

    fn new_pod(&self) -> crate::PodBuilder {
        self.cluster.pod().named(&unique("web"))
    }

    async fn look(&mut self, verb: &str) {
        let pods = unfinished_pods_on(&self.cluster, &self.node).await;
        self.say("autoscaler", format!("{verb}: {} pods on {}", pods.len(), self.node.name()));
    }

    async fn taint(&mut self) {
        self.cluster.taint(&self.node, CLUSTER_AUTOSCALER_TAINT).await;
        self.say("autoscaler", "taints the node".into());
    }

    async fn ask(&mut self) {
        if !self.asks {
            return;
        }
        let mut spec = NodeClearanceSpec::new(self.node.name());
        spec.requester = Some("scripted-autoscaler".into());
        let outcome = self.cluster.clear_with(spec).await;
        let pods: Vec<_> = outcome.pods.iter().map(|pod| [", ", &pod.name].concat()).collect();
        let Outcome { verdict, reason, .. } = &outcome;
        self.say(
            "lastcall",
            format!("answers the autoscaler: {verdict} ({reason}{})", pods.concat()),
        );
        self.outcome = Some(outcome);
    }

    async fn finish(&mut self) {
        if self.outcome.as_ref().is_none_or(|outcome| outcome.verdict == Verdict::Safe) {
            self.terminations.terminate(&self.cluster, &self.node).await;
            self.say("autoscaler", "terminates the node".into());
        } else {
            self.cluster.untaint(&self.node, CLUSTER_AUTOSCALER_TAINT).await;
            self.say("autoscaler", "gives up, and removes its taint".into());
        }
    }

    async fn await_binding(&mut self, pod: &Pod) {
        let node = self.cluster.wait_until_bound(pod).await;
        let place = if node == self.node.name() { "the node" } else { "another node" };
        self.say("scheduler", format!("has bound {} to {place}", pod.name()));
    }

    fn say(&mut self, actor: &'static str, text: String) {
        self.timeline.push(Step { at: self.started.elapsed(), actor, text });
    }
}

/// Whether the pod was bound or a webhook denied that, once one of them has happened.
async fn binding_attempt(cluster: &Cluster, pod: &Pod) -> Option<Result<(), String>> {
    let pod = cluster.current_pod(pod).await?;
    if pod.spec?.node_name.is_some() {
        return Some(Ok(()));
    }
    let mut messages = pod.status?.conditions?.into_iter().filter_map(|state| state.message);
    messages.find(|message| message.contains("denied the request")).map(Err)
}

//! A Deployment, as far as it says how its pods may be replaced.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;

use super::affinity::Requirement;
use super::pod::{Pod, far_future_if_unreadable};
use crate::selector::Labels;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub(super) generation: i64,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    deletion_timestamp: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: u32,
    paused: bool,
    min_ready_seconds: u32,
    selector: LabelSelector,
    strategy: Strategy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    /// `None` with `Recreate`. The API server fills it in otherwise.
    rolling_update: Option<RollingUpdate>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: Amount,
    max_unavailable: Amount,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    replicas: u32,
    updated_replicas: u32,
    ready_replicas: u32,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    reason: Box<str>,
    message: Box<str>,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    last_transition_time: Option<Timestamp>,
}

/// A number of pods, or a percentage of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum Amount {
    Pods(u32),
    Percent(String),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct LabelSelector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

impl Amount {
    /// Rounded down.
    fn of(&self, pods: u32) -> u32 {
        match self {
            Self::Pods(count) => *count,
            Self::Percent(text) => {
                let percent: u64 = text.trim_end_matches('%').parse().unwrap_or(0);
                (percent.saturating_mul(pods.into()) / 100).try_into().unwrap_or(u32::MAX)
            }
        }
    }

    pub(super) fn is_zero(&self) -> bool {
        self.of(100) == 0
    }
}

impl LabelSelector {
    /// As `kubectl --selector` takes it.
    pub(super) fn text(&self) -> String {
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let expressions = self.match_expressions.iter().map(
            |Requirement { key, operator, values }| match operator.as_str() {
                "Exists" => key.clone(),
                "DoesNotExist" => format!("!{key}"),
                _ => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
            },
        );
        labels.chain(expressions).collect::<Vec<_>>().join(",")
    }
}

impl Deployment {
    /// None once it is being deleted.
    pub fn replicas(&self) -> u32 {
        if self.metadata.deletion_timestamp.is_some() { 0 } else { self.spec.replicas }
    }

    /// How many pods its own rollout keeps available, and at least one.
    pub fn floor(&self) -> u32 {
        let (replicas, strategy) = (self.replicas(), self.spec.strategy.rolling_update.as_ref());
        replicas.saturating_sub(strategy.map_or(0, |it| it.max_unavailable.of(replicas))).max(1)
    }

    /// Whether its status counts fewer Ready pods than that. It counts none that is being replaced.
    pub fn is_short(&self) -> bool {
        self.status.ready_replicas < self.floor()
    }

    /// Whether its own rollout starts a pod before it stops one.
    pub fn surges(&self) -> bool {
        self.spec.strategy.rolling_update.as_ref().is_some_and(|it| !it.max_surge.is_zero())
    }

    pub fn is_paused(&self) -> bool {
        self.spec.paused
    }

    pub fn min_ready(&self) -> Duration {
        Duration::from_secs(self.spec.min_ready_seconds.into())
    }

    /// The label selector of its pods, which other pods may match too.
    pub fn selector(&self) -> String {
        self.spec.selector.text()
    }

    /// Whether the pod is its own, by a `ReplicaSet` or by a hand-over.
    pub fn has(&self, pod: &Pod) -> bool {
        pod.deployment() == Some(&self.metadata.name)
            && pod
                .controller()
                .is_some_and(|it| it.kind != "Deployment" || *it.uid == self.metadata.uid)
    }

    /// Whether its `ReplicaSets` have just the pods that it asks for, all of its current template.
    pub fn is_rolled_out(&self) -> bool {
        let Status { observed_generation, replicas, updated_replicas, .. } = self.status;
        observed_generation >= self.metadata.generation
            && (replicas, updated_replicas) == (self.replicas(), self.replicas())
    }

    /// Since when its new pods are refused, as under a quota. An outage of the API server is no refusal.
    pub fn cannot_create_since(&self) -> Option<Timestamp> {
        let is_refusal = |it: &&Condition| {
            let signs = ["is forbidden", "is invalid", "denied"];
            &*it.reason == "FailedCreate" && signs.iter().any(|sign| it.message.contains(sign))
        };
        Some(
            self.status
                .conditions
                .iter()
                .find(is_refusal)?
                .last_transition_time
                .unwrap_or_default(),
        )
    }
}

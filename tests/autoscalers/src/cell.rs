//! What can be compared with what.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::Display;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Display, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[expect(clippy::enum_variant_names, reason = "that is its name")]
pub enum Autoscaler {
    ClusterAutoscaler,
    Karpenter,
    /// It calls the cloud before it stores anything about the drain.
    #[value(name = "karpenter-1.9")]
    #[strum(serialize = "karpenter-1.9")]
    OldKarpenter,
    /// No autoscaler: an operator replaces the nodes with `kubectl drain`.
    Kubectl,
}

/// Why the nodes go.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Display, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Way {
    /// They are no longer needed.
    Consolidation,
    /// Karpenter's node pool changes.
    Drift,
    /// They reach Karpenter's `expireAfter`.
    Expiry,
    /// Someone runs `kubectl delete node` on Karpenter's nodes.
    Deletion,
    /// `kubectl drain` takes one node at a time.
    OneByOne,
    /// The same after the whole pool was cordoned.
    CordonedFirst,
    /// It takes all nodes at once.
    AllAtOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Size {
    Full,
    Small,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Display, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Load {
    /// A Deployment with a pod for each node.
    Services,
    /// A Job every 2 s.
    Jobs,
    /// Both.
    Mixed,
    /// The Jobs, tolerating every taint.
    Tolerating,
    /// Those, a tolerating service, one with mount pods, their budgets, an exempt one, and a daemon on each node.
    Crowded,
    /// 12 Deployments of one replica and 3 of two. For `kubectl drain`, also 2 of one replica under a budget.
    Singles,
    /// The same with pods that fill three quarters of each node.
    Packed,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Display, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Variant {
    /// No lastcall.
    Unguarded,
    /// lastcall with its default values.
    Lastcall,
    /// lastcall, letting Jobs finish.
    LetFinish,
    /// No lastcall, and each Job has the autoscaler's own mark against eviction.
    Marks,
    /// lastcall, replacing pods first.
    ReplaceFirst,
}

/// Within one of these, the variants are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scenario {
    pub autoscaler: Autoscaler,
    pub way: Way,
    pub load: Load,
    pub size: Size,
    pub seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    pub scenario: Scenario,
    pub variant: Variant,
}

impl Autoscaler {
    pub fn is_karpenter(self) -> bool {
        matches!(self, Self::Karpenter | Self::OldKarpenter)
    }

    /// Whether it removes nodes in this way.
    pub fn has(self, way: Way) -> bool {
        match self {
            Self::ClusterAutoscaler => way == Way::Consolidation,
            Self::Karpenter | Self::OldKarpenter => !way.is_by_hand(),
            Self::Kubectl => way.is_by_hand(),
        }
    }

    pub fn usual_seconds(self, way: Way, load: Load, size: Size) -> u64 {
        match (size, self.is_karpenter()) {
            _ if load.is_for_outages() => 210,
            (Size::Full, false) => 12 * 60,
            (Size::Full, true) => 10 * 60,
            // The last nodes drift one after another, each once the one before has been replaced.
            (Size::Small, _) if way == Way::Drift => 150,
            (Size::Small, _) => 90,
        }
    }

    /// The annotation that keeps it from evicting a pod.
    pub fn mark(self) -> (&'static str, &'static str) {
        match self {
            Self::ClusterAutoscaler => ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
            _ => ("karpenter.sh/do-not-disrupt", "true"),
        }
    }
}

impl Way {
    pub fn is_by_hand(self) -> bool {
        matches!(self, Self::OneByOne | Self::CordonedFirst | Self::AllAtOnce)
    }

    /// Whether Karpenter chooses the moment, within its disruption budget, and taints first.
    pub fn is_voluntary(self) -> bool {
        matches!(self, Self::Consolidation | Self::Drift)
    }
}

impl Size {
    pub fn nodes(self) -> u32 {
        if self == Self::Full { 40 } else { 6 }
    }

    pub fn job_seconds(self) -> RangeInclusive<u64> {
        if self == Self::Full { 10..=90 } else { 10..=30 }
    }

    pub fn usual_peak(self) -> Duration {
        Duration::from_secs(if self == Self::Full { 60 } else { 6 })
    }

    pub fn usual_disruption_budget(self) -> u8 {
        if self == Self::Full { 10 } else { 100 }
    }

    /// The pods that each service's budget lets be missing.
    pub fn most_down(self) -> u32 {
        if self == Self::Full { 2 } else { 1 }
    }
}

impl Load {
    pub fn tolerates(self) -> bool {
        matches!(self, Self::Tolerating | Self::Crowded)
    }

    pub fn has_services(self) -> bool {
        matches!(self, Self::Services | Self::Mixed | Self::Crowded)
    }

    pub fn has_jobs(self) -> bool {
        self != Self::Services && !self.is_for_outages()
    }

    pub fn is_for_outages(self) -> bool {
        matches!(self, Self::Singles | Self::Packed)
    }

    /// What each pod of a service asks for.
    pub fn cpus(self) -> usize {
        if self == Self::Packed { 2 } else { 1 }
    }
}

impl Variant {
    /// The chart's values, if lastcall is installed.
    pub fn values(self) -> Option<Value> {
        match self {
            Self::Unguarded | Self::Marks => None,
            Self::Lastcall => Some(json!({})),
            Self::LetFinish => Some(json!({"letFinish": {"enabled": true, "jobs": true}})),
            Self::ReplaceFirst => Some(json!({"replaceFirst": {"enabled": true}})),
        }
    }

    pub fn is_for_jobs(self) -> bool {
        matches!(self, Self::LetFinish | Self::Marks)
    }
}

impl Scenario {
    pub fn file_stem(self) -> String {
        let small = if self.size == Size::Small { ".small" } else { "" };
        format!("{}.{}.{}{small}.{}s", self.autoscaler, self.way, self.load, self.seconds)
    }
}

impl std::fmt::Display for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {}, {}", self.autoscaler, self.way, self.load)?;
        if self.size == Size::Small {
            write!(f, ", small")?;
        }
        if self.seconds != self.autoscaler.usual_seconds(self.way, self.load, self.size) {
            write!(f, ", {} s", self.seconds)?;
        }
        Ok(())
    }
}

//! What can be compared with what.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::Display;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Display, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Autoscaler {
    ClusterAutoscaler,
    Karpenter,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Display, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Load {
    /// A Deployment of 40 pods.
    Services,
    /// A Job every 2 s.
    Jobs,
    /// Both.
    Mixed,
    /// The Jobs, tolerating every taint.
    Tolerating,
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
}

/// Within one of these, the variants are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scenario {
    pub autoscaler: Autoscaler,
    pub load: Load,
    pub seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    pub scenario: Scenario,
    pub variant: Variant,
}

impl Autoscaler {
    pub fn usual_seconds(self) -> u64 {
        match self {
            Self::ClusterAutoscaler => 12 * 60,
            Self::Karpenter => 10 * 60,
        }
    }

    /// The annotation that keeps it from evicting a pod.
    pub fn mark(self) -> (&'static str, &'static str) {
        match self {
            Self::ClusterAutoscaler => ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
            Self::Karpenter => ("karpenter.sh/do-not-disrupt", "true"),
        }
    }
}

impl Load {
    pub fn has_services(self) -> bool {
        matches!(self, Self::Services | Self::Mixed)
    }

    pub fn has_jobs(self) -> bool {
        self != Self::Services
    }
}

impl Variant {
    /// The chart's values, if lastcall is installed.
    pub fn values(self) -> Option<Value> {
        match self {
            Self::Unguarded | Self::Marks => None,
            Self::Lastcall => Some(json!({})),
            Self::LetFinish => Some(json!({"letFinish": {"enabled": true, "jobs": true}})),
        }
    }

    pub fn is_for_jobs(self) -> bool {
        matches!(self, Self::LetFinish | Self::Marks)
    }
}

impl Scenario {
    pub fn file_stem(self) -> String {
        format!("{}.{}.{}s", self.autoscaler, self.load, self.seconds)
    }
}

impl std::fmt::Display for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {}", self.autoscaler, self.load)?;
        if self.seconds != self.autoscaler.usual_seconds() {
            write!(f, ", {} s", self.seconds)?;
        }
        Ok(())
    }
}

//! Which taints close a node, and what their owners do next.

use serde::{Deserialize, Serialize};

use crate::taint_gate::{CLUSTER_AUTOSCALER_TAINT, KARPENTER_TAINT};

/// Closes a node while `kubectl lastcall remove --drain` empties it. That asks for a clearance of
/// its own afterwards, so the taint gate never holds this one.
pub const DRAIN_TAINT: &str = "lastcall.internal/draining";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// What follows a closing taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaintKind {
    /// Its owner may terminate the node without another look, as Cluster Autoscaler does.
    Terminating,
    /// Its owner drains what it finds, as Karpenter does.
    Draining,
    /// The machine is going whatever lastcall says.
    Involuntary,
}

/// The keys of the closing taints.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct TaintKeys {
    pub terminating: Vec<String>,
    pub draining: Vec<String>,
    pub involuntary: Vec<String>,
}

impl Default for TaintKeys {
    fn default() -> Self {
        let owned = |keys: &[&str]| keys.iter().map(ToString::to_string).collect();
        Self {
            terminating: owned(&[CLUSTER_AUTOSCALER_TAINT]),
            draining: owned(&[
                KARPENTER_TAINT,
                "karpenter.sh/disruption",
                "atlassian.com/escalator",
                "atlassian.com/escalator-force",
            ]),
            involuntary: owned(&[
                "aws-node-termination-handler/spot-itn",
                "aws-node-termination-handler/scheduled-maintenance",
                "aws-node-termination-handler/asg-lifecycle-termination",
                "aws-node-termination-handler/rebalance-recommendation",
                "cloud.google.com/impending-node-termination",
                "node.cloudprovider.kubernetes.io/shutdown",
                "node.kubernetes.io/out-of-service",
                // It is also used for spot notices.
                "autoscaling.cast.ai/draining",
            ]),
        }
    }
}

impl TaintKeys {
    pub fn kind_of_key(&self, key: &str) -> Option<TaintKind> {
        [
            (&self.involuntary, TaintKind::Involuntary),
            (&self.terminating, TaintKind::Terminating),
            (&self.draining, TaintKind::Draining),
        ]
        .into_iter()
        .find_map(|(keys, kind)| keys.iter().any(|known| known == key).then_some(kind))
        .or((key == DRAIN_TAINT).then_some(TaintKind::Draining))
    }

    /// `None` for a taint that does not close a node.
    pub fn kind_of(&self, taint: &Taint) -> Option<TaintKind> {
        self.kind_of_key(&taint.key).filter(|_| taint.effect != "PreferNoSchedule")
    }
}

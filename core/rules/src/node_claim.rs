//! The few fields of a Karpenter `NodeClaim` that decisions rest on.

use jiff::Timestamp;
use serde::Deserialize;

use crate::later;
use crate::marks::Flag;
use crate::pod::{Condition, far_future_if_unreadable};
use crate::text::go_duration;

pub const GROUP: &str = "karpenter.sh";
pub const PLURAL: &str = "nodeclaims";
/// Karpenter adds it to a node as the first step of terminating that.
pub const LOAD_BALANCER_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct NodeClaim {
    pub metadata: Metadata,
    spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    creation_timestamp: Option<Timestamp>,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub deletion_timestamp: Option<Timestamp>,
    labels: Labels,
    pub annotations: Annotations,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct Labels {
    #[serde(rename = "karpenter.sh/capacity-type")]
    capacity_type: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Annotations {
    /// The end of its `terminationGracePeriod`.
    #[serde(rename = "karpenter.sh/nodeclaim-termination-timestamp")]
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub deadline: Option<Timestamp>,
    #[serde(rename = "lastcall.internal/ungated")]
    ungated: Option<Flag>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    expire_after: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub node_name: String,
    pub conditions: Vec<Condition>,
}

impl NodeClaim {
    pub fn is_ungated(&self) -> bool {
        self.metadata.annotations.ungated == Some(Flag::True)
    }

    /// Karpenter calls the cloud only once this condition is stored, whatever its value.
    pub fn is_past_the_gate(&self) -> bool {
        self.has("Drained")
    }

    /// Whether it has that condition as the drain first sets it. With any other value, the cloud
    /// has been called already.
    pub fn is_draining(&self) -> bool {
        let mut conditions = self.status.conditions.iter();
        conditions.any(|it| it.kind == "Drained" && it.status == "Unknown")
    }

    /// Whether its deletion at this time, ahead of its Node's, is taken for a spot notice.
    pub fn looks_interrupted(&self, deleted: Timestamp) -> bool {
        let lifetime = self.spec.expire_after.as_deref().and_then(go_duration);
        let expiry = self.metadata.creation_timestamp.zip(lifetime);
        self.metadata.labels.capacity_type == "spot"
            && !self.has("DisruptionReason")
            && expiry.is_none_or(|(created, lifetime)| deleted < later(created, lifetime))
    }

    fn has(&self, condition: &str) -> bool {
        self.status.conditions.iter().any(|has| has.kind == condition)
    }
}

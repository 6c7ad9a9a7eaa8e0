//! The few fields of a Karpenter `NodeClaim` that decisions rest on.

use jiff::Timestamp;
use serde::Deserialize;

use crate::pods::annotations::Flag;
use crate::pods::pod::{Condition, far_future_if_unreadable};
use crate::text::go_duration;
use crate::time::{CLOCK_SKEW, later};

pub const GROUP: &str = "karpenter.sh";
pub const PLURAL: &str = "nodeclaims";
/// Karpenter adds it to a node as the first step of terminating that.
pub const LOAD_BALANCER_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Until this time the API server keeps the machine while no replica answers, also past the limit.
pub const HELD_UNTIL_ANNOTATION: &str = "lastcall.internal/held-until";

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
    pub resource_version: String,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    creation_timestamp: Option<Timestamp>,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub deletion_timestamp: Option<Timestamp>,
    labels: Labels,
    annotations: Annotations,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct Labels {
    #[serde(rename = "karpenter.sh/capacity-type")]
    capacity_type: String,
    #[serde(rename = "karpenter.sh/nodepool")]
    pool: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "karpenter.sh/nodeclaim-termination-timestamp")]
    #[serde(deserialize_with = "far_future_if_unreadable")]
    deadline: Option<Timestamp>,
    #[serde(rename = "lastcall.internal/ungated")]
    ungated: Option<Flag>,
    #[serde(rename = "lastcall.internal/held-until")]
    #[serde(deserialize_with = "far_future_if_unreadable")]
    held_until: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    expire_after: Option<String>,
    termination_grace_period: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub node_name: String,
    pub conditions: Vec<Condition>,
}

impl NodeClaim {
    /// It keeps the one that its pool had when it was made.
    pub fn termination_grace(&self) -> Option<std::time::Duration> {
        go_duration(self.spec.termination_grace_period.as_deref()?)
    }

    pub fn is_ungated(&self) -> bool {
        self.metadata.annotations.ungated == Some(Flag::True)
    }

    pub fn pool(&self) -> Option<&str> {
        self.metadata.labels.pool.as_deref()
    }

    /// The end of its `terminationGracePeriod`. Karpenter writes that down only some time after the
    /// deletion, and brings it forward to repair a node.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.metadata.annotations.deadline.or_else(|| {
            let grace = go_duration(self.spec.termination_grace_period.as_deref()?)?;
            Some(later(self.metadata.deletion_timestamp?, grace))
        })
    }

    /// What [`HELD_UNTIL_ANNOTATION`] says.
    pub fn held_until(&self) -> Option<Timestamp> {
        self.metadata.annotations.held_until
    }

    /// When it got past the deletion gate. Karpenter calls the cloud only once this condition is
    /// stored, whatever its value.
    pub fn let_go_at(&self) -> Option<Timestamp> {
        Some(self.condition("Drained")?.last_transition_time.unwrap_or(Timestamp::MAX))
    }

    /// When Karpenter called the cloud.
    pub fn terminated_at(&self) -> Option<Timestamp> {
        self.condition("InstanceTerminating")?.last_transition_time
    }

    /// Whether it has `Drained` as the drain first sets it. With any other value, the cloud
    /// has been called already.
    pub fn is_draining(&self) -> bool {
        self.condition("Drained").is_some_and(|it| it.status == "Unknown")
    }

    /// Whether the cloud could be reclaiming its machine, and nothing in it gives another reason
    /// for a deletion at this time.
    pub fn may_be_reclaimed(&self, deleted: Timestamp) -> bool {
        let lifetime = self.spec.expire_after.as_deref().and_then(go_duration);
        let expiry = self.metadata.creation_timestamp.zip(lifetime);
        matches!(&*self.metadata.labels.capacity_type, "spot" | "reserved")
            && self.condition("DisruptionReason").is_none()
            && expiry.is_none_or(|(born, life)| later(deleted, CLOCK_SKEW) < later(born, life))
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|it| it.kind == kind)
    }
}

//! The `NodeClearance` custom resource. The chart's CRD is generated from these types.

use std::fmt;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

/// Asks whether a node may be terminated, and keeps workload off it while the answer is pending or Safe.
#[derive(CustomResource, Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "lastcall.internal",
    version = "v1alpha1",
    kind = "NodeClearance",
    status = "NodeClearanceStatus",
    doc = "A request to terminate a node, and lastcall's verdict on it.",
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".spec.nodeName"}"#,
    printcolumn = r#"{"name":"Kind","type":"string","jsonPath":".status.kind"}"#,
    printcolumn = r#"{"name":"Verdict","type":"string","jsonPath":".status.verdict"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.reason"}"#,
    printcolumn = r#"{"name":"Pods","type":"integer","jsonPath":".status.podCount"}"#,
    printcolumn = r#"{"name":"First pod","type":"string","jsonPath":".status.pods[0].name"}"#,
    printcolumn = r#"{"name":"Requester","type":"string","jsonPath":".spec.requester"}"#,
    printcolumn = r#"{"name":"Ended","type":"date","jsonPath":".status.endedAt"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Taint","type":"string","priority":1,"jsonPath":".spec.taintGate.taintKey"}"#,
    printcolumn = r#"{"name":"Advisory","type":"boolean","priority":1,"jsonPath":".spec.taintGate.advisory"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.message"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "spec is immutable; create another clearance"}]))]
#[non_exhaustive]
pub struct NodeClearanceSpec {
    /// The node to clear.
    #[schemars(
        length(min = 1, max = 253),
        regex(pattern = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$")
    )]
    pub node_name: String,
    /// If set, a node with another UID under that name gives the verdict Gone.
    #[serde(default, rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 128))]
    pub node_uid: Option<String>,
    /// Who is asking, for the record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub requester: Option<String>,
    /// With no other verdict by then, the verdict is Unknown.
    #[serde(default = "default_timeout_seconds")]
    #[schemars(range(min = 1, max = 600))]
    pub timeout_seconds: i32,
    /// How long Safe stands, counted from before the request.
    #[serde(default = "default_ttl_seconds")]
    #[schemars(range(min = 1, max = 86_400))]
    pub ttl_seconds: i32,
    /// Set only by lastcall's taint gate, which asks just about pods that an autoscaler may have missed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taint_gate: Option<TaintGate>,
}

impl NodeClearanceSpec {
    /// A request for this node, with the default timeout (60 s) and TTL (600 s).
    pub fn new(node_name: impl Into<String>) -> Self {
        Self {
            node_name: node_name.into(),
            node_uid: None,
            requester: None,
            timeout_seconds: default_timeout_seconds(),
            ttl_seconds: default_ttl_seconds(),
            taint_gate: None,
        }
    }

    #[doc(hidden)]
    pub fn kind(&self) -> ClearanceKind {
        match &self.taint_gate {
            None => ClearanceKind::Full,
            Some(gate) if gate.advisory => ClearanceKind::Advisory,
            Some(_) => ClearanceKind::TaintGate,
        }
    }

    /// False for the cordon gate's and the deletion gate's, which only make a write wait.
    #[doc(hidden)]
    pub fn decides_a_scale_down(&self) -> bool {
        let follow_up = self.taint_gate.as_ref().and_then(|gate| gate.follow_up);
        !matches!(follow_up, Some(FollowUp::PodList | FollowUp::Termination))
    }

    #[doc(hidden)]
    pub fn check_durations(&self) -> Result<(), String> {
        let ranges = [
            ("timeoutSeconds", self.timeout_seconds, 600),
            ("ttlSeconds", self.ttl_seconds, 86_400),
        ];
        match ranges.into_iter().find(|(_, value, most)| !(1..=*most).contains(value)) {
            Some((field, value, most)) => {
                Err(format!("{field} must be from 1 to {most}, not {value}"))
            }
            None => Ok(()),
        }
    }
}

/// A duration in a clearance's spec. A negative one counts as none.
pub fn seconds(count: i32) -> Duration {
    Duration::from_secs(count.try_into().unwrap_or_default())
}

/// A new name for a clearance of this node. It is not left to `generateName`, so that a create
/// whose answer was lost can still be undone.
pub fn name_for(node: &str) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let host = node.split('.').next().unwrap_or(node).chars().take(54);
    let suffix = (0..8).map(|_| char::from(ALPHABET[rand::random_range(..ALPHABET.len())]));
    host.chain(['-']).chain(suffix).collect()
}

fn default_timeout_seconds() -> i32 {
    60
}

fn default_ttl_seconds() -> i32 {
    600
}

/// Who asked, and so what the verdict means. The text is its label in metrics and logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ClearanceKind {
    /// A caller asks about all workload.
    Full,
    /// A gate asks about the pods that an autoscaler may have missed.
    TaintGate,
    /// The same in audit mode. It closes nothing, and ends with its verdict.
    Advisory,
}

/// The node update that the taint gate is holding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TaintGate {
    /// The key of the taint that the update adds.
    #[schemars(length(max = 317))]
    pub taint_key: String,
    /// The value of that taint.
    #[serde(default)]
    #[schemars(length(max = 63))]
    pub taint_value: String,
    /// The node's resource version before the update.
    #[schemars(length(max = 64))]
    pub node_resource_version: String,
    /// A pod that arrived at most this long before the clearance is recent.
    #[schemars(range(min = 0, max = 86_400))]
    pub window_seconds: i32,
    /// In audit mode: the verdict is only recorded, and the node is not closed.
    #[serde(default)]
    pub advisory: bool,
    /// What else guards the node after the taint, so that the question can be narrower.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", length(max = 63))]
    pub follow_up: Option<FollowUp>,
    /// The member whose gate asks.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub asked_by: Option<String>,
    /// When the gate asked, in Unix time. A burst can delay the clearance's creation.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 253_402_207_200_i64))]
    pub asked_at_second: Option<i64>,
}

/// What guards a node once the write that a gate is holding is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FollowUp {
    /// The autoscaler looks at the node again.
    SecondLook,
    /// lastcall's deletion gate can hold the autoscaler's next call.
    DeletionGate,
    /// The write is a cordon, and a drain lists the node's pods next.
    PodList,
    /// Nothing does: the write is the last before the machine is terminated.
    Termination,
    /// From a later release. It counts as none.
    #[serde(other)]
    Other,
}

/// The answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeClearanceStatus {
    /// Full asks about all workload. TaintGate asks only about pods that an autoscaler may have missed. Advisory is that in audit mode, and stops nothing.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", regex(pattern = "^(Full|TaintGate|Advisory)$"))]
    pub kind: Option<ClearanceKind>,
    /// Written once. Only Safe is permission to terminate the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", regex(pattern = "^(Safe|Abort|Gone|Unknown)$"))]
    pub verdict: Option<Verdict>,
    /// Why, in one word.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub reason: Option<Reason>,
    /// Why, and what to do next, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The node that was judged. Clusters before 1.25 do not keep the spec from being edited.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// The UID of the node that was judged.
    #[serde(default, rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// The first 20 pods that stand in the way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<BlockingPod>,
    /// How many pods stand in the way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 2_147_483_647))]
    pub pod_count: Option<i32>,
    /// With a gate's Safe: how many workload pods are left for the autoscaler to drain.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 2_147_483_647))]
    pub workload_count: Option<i32>,
    /// The members that have closed the node. Each member's last entry counts.
    #[serde(default)]
    pub acks: Vec<Ack>,
    /// When the clearance stopped closing the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub ended_at: Option<Time>,
    /// The workload pod that landed while Safe stood, and so ended the clearance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_by: Option<BlockingPod>,
}

/// Whether a node may be terminated. Only [`Verdict::Safe`] is permission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Verdict {
    /// No workload pod is on the node, and none can land there while the clearance stands.
    Safe,
    /// A pod is there or on its way, or the node is neither tainted nor cordoned.
    Abort,
    /// No such node, or another node under that name. A mistyped name looks the same.
    Gone,
    /// It could not be shown in time.
    Unknown,
}

/// Why a verdict is what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, EnumIter)]
#[non_exhaustive]
pub enum Reason {
    /// Safe: the node holds no workload.
    NodeEmpty,
    /// Safe, for the taint gate: the node holds no pod that the autoscaler may have missed.
    NoMissedPods,
    /// Abort: workload is bound to the node.
    PodsPresent,
    /// Abort: a placement was admitted and may still be stored.
    PlacementInFlight,
    /// Abort: the node is neither tainted nor cordoned.
    NodeOpen,
    /// Gone: no node has that name or provider ID.
    NodeNotFound,
    /// Gone: the node with that name has another UID.
    NodeReplaced,
    /// Unknown: a member did not acknowledge.
    AcksMissing,
    /// Unknown: no member's canary has passed for a whole commit bound.
    NotWarm,
    /// Unknown: members disagree on which pods are workload.
    RulesDiffer,
    /// Unknown: a call to the API server failed.
    ApiFailed,
    /// Unknown: too many clearances are pending.
    TooManyClearances,
    /// Unknown: the spec was edited, which clusters before 1.25 do not prevent.
    SpecChanged,
    /// Unknown: no member wrote a verdict before the caller's deadline.
    NoAnswer,
    /// Unknown: the clearance was deleted or had ended before the caller could use it.
    Ended,
    /// Unknown: another clearance of this node cannot be read.
    ClearanceUnreadable,
    /// Unknown: no node has that name, but it is some node's ID.
    NodeMisnamed,
    /// A reason from a later release.
    #[serde(other)]
    Other,
}

/// A pod that keeps a node from being cleared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct BlockingPod {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID, unless the placement did not name one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// Whether the pod is on the node already or still on its way.
    #[schemars(with = "String", regex(pattern = "^(Bound|InFlight)$"))]
    pub state: PodState,
}

/// Where a blocking pod is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodState {
    /// Stored with this node's name.
    #[default]
    Bound,
    /// Admitted, and not known to be stored or refused.
    InFlight,
}

/// Marks an ack that does not vouch. It is part of the name, so that a release that knows nothing
/// of it finds no ack from that member, and still sees what is in flight.
pub const PARTIAL_ACK: &str = "/partial";

/// A member's word that it has closed the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Ack {
    /// The name of the member's Lease, followed by /partial if the member may have missed a placement.
    pub member: String,
    /// A fingerprint of the member's workload rule.
    pub rule: String,
    /// Whether the member was warm. The last warm one to acknowledge decides first.
    #[serde(default)]
    pub warm: bool,
    /// The first 20 placements that it admitted and that may still be stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub in_flight: Vec<BlockingPod>,
    /// How many such placements there are.
    #[serde(default)]
    #[schemars(range(min = 0, max = 2_147_483_647))]
    pub in_flight_count: i32,
    /// Whether a drain might leave one of them on the node.
    #[serde(default)]
    pub in_flight_resists_drain: bool,
}

impl NodeClearance {
    /// The verdict, once it is written.
    pub fn verdict(&self) -> Option<Verdict> {
        self.status.as_ref()?.verdict
    }

    /// The node that it is about, whatever its spec was edited to say after the verdict.
    #[doc(hidden)]
    pub fn node(&self) -> &str {
        self.status
            .as_ref()
            .and_then(|status| status.node_name.as_deref())
            .unwrap_or(&self.spec.node_name)
    }

    /// Whether the clearance is pending or Safe, and has not ended.
    pub fn stands(&self) -> bool {
        self.status.as_ref().is_none_or(|status| {
            status.ended_at.is_none() && matches!(status.verdict, None | Some(Verdict::Safe))
        })
    }
}

impl Reason {
    /// The verdict that a member writes with this reason. `None` for one that no member writes.
    #[doc(hidden)]
    pub fn written_with(self) -> Option<Verdict> {
        match self {
            Self::NodeEmpty | Self::NoMissedPods => Some(Verdict::Safe),
            Self::PodsPresent | Self::PlacementInFlight | Self::NodeOpen => Some(Verdict::Abort),
            Self::NodeNotFound | Self::NodeReplaced => Some(Verdict::Gone),
            Self::AcksMissing
            | Self::NotWarm
            | Self::RulesDiffer
            | Self::ApiFailed
            | Self::TooManyClearances
            | Self::SpecChanged
            | Self::ClearanceUnreadable
            | Self::NodeMisnamed => Some(Verdict::Unknown),
            Self::NoAnswer | Self::Ended | Self::Other => None,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl fmt::Display for BlockingPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

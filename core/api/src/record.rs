//! The record of what lastcall did, which outlives events. Each replica writes pages of its own,
//! so a write never conflicts, and a burst costs one call. Readers put the pages together.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use kube::CustomResource;
use lastcall_rules::departures::fate::{EndedBy, PodOutcome, Prediction};
use lastcall_rules::departures::loss::Cause;
use lastcall_rules::text::plain;
use lastcall_rules::{Pod, PodId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BlockingPod, Reason};

/// A running replica moves its page's `until` on at least this often.
pub const RECORD_HEARTBEAT: Duration = Duration::from_secs(60);

/// What one replica saw and did over a stretch of time.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "lastcall.internal",
    version = "v1alpha1",
    kind = "ScaleDownRecord",
    doc = "A page of lastcall's record of scale-downs. Read it with kubectl lastcall audit.",
    printcolumn = r#"{"name":"From","type":"string","jsonPath":".spec.from"}"#,
    printcolumn = r#"{"name":"Until","type":"string","jsonPath":".spec.until"}"#
)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "a stored format")]
pub struct RecordPage {
    /// The process that wrote it.
    #[schemars(length(max = 63))]
    pub writer: String,
    /// Its place among that writer's pages, from 0.
    #[schemars(range(min = 0, max = 4_294_967_295_u32))]
    pub number: u32,
    /// When the stretch began.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub from: Timestamp,
    /// When it ended, or the page was last written. The replica could see throughout.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub until: Timestamp,
    /// Whether nothing more will be added.
    #[serde(default)]
    pub closed: bool,
    /// Whether the replica saw evictions, which takes the eviction webhook.
    #[serde(default)]
    pub sees_evictions: bool,
    /// Whether its entries tell of replacements, and say how long jobs had run and nodes waited.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_durations: bool,
    /// Whether entries were left out, because they could not be written fast enough.
    #[serde(default)]
    pub incomplete: bool,
    /// What happened, oldest first.
    #[serde(default)]
    #[schemars(length(max = 1000))]
    pub entries: Vec<RecordEntry>,
}

/// One thing that happened to a node or to pods on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecordEntry {
    /// What happened.
    #[schemars(with = "String")]
    pub kind: Happening,
    /// The last time that it happened.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
    /// The first time, if it happened more than once, or when the wait began that it ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub first: Option<Timestamp>,
    /// How often it happened.
    #[schemars(range(min = 0, max = 4_294_967_295_u32))]
    pub count: u32,
    /// The node's name.
    pub node: String,
    /// The UID of a node that was removed. Every replica records that.
    #[serde(default, rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// Audit mode recorded it, and let it through.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub advisory: bool,
    /// Who asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requester: Option<String>,
    /// The key of the taint that began the scale-down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taint: Option<String>,
    /// The name of the clearance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clearance: Option<String>,
    /// The reason for a verdict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub reason: Option<Reason>,
    /// Why the first of its pods was lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cause: Option<Cause>,
    /// When a hold ends at the latest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub until: Option<Timestamp>,
    /// The first 250 pods that it concerns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<RecordedPod>,
    /// How many pods it concerns.
    #[schemars(range(min = 0, max = 4_294_967_295_u32))]
    pub pod_count: u32,
    /// The same, for people.
    pub message: String,
}

/// Named as the event reasons are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Happening {
    BindingRejected,
    PodSteered,
    ScaleDownAborted,
    ScaleDownUnverified,
    ScaleDownCleared,
    ClearanceRevoked,
    DeletionHeld,
    EvictionHeld,
    ReplacementStarted,
    JobFinished,
    PodEvicted,
    /// For a pod that neither finished nor was evicted.
    WaitEnded,
    StuckTaint,
    NodeRemoved,
    PodLost,
    /// From a later release.
    #[serde(other)]
    Other,
}

/// A pod, which may be long gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RecordedPod {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name. Empty for a new pod that has none yet.
    pub name: String,
    /// What controls it, such as Deployment/web.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// The pod's UID. A pod whose creation was refused has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// What became of it. lastcall 0.2 did not write this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fate: Option<Fate>,
}

/// What one replica saw become of a pod in one scale-down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Fate {
    /// How it ended. Absent until that is seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub outcome: Option<PodOutcome>,
    /// Why it was evicted or deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub ended_by: Option<EndedBy>,
    /// Why it was lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cause: Option<Cause>,
    /// In audit mode, what enforcement would have made of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub prediction: Option<Prediction>,
    /// Whether lastcall saved it or, with a prediction, would have.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub saved: bool,
    /// For a job that was saved, how long it had run when it would have been stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 4_294_967_295_u32))]
    pub work_seconds: Option<u32>,
}

impl RecordedPod {
    pub fn with(self, fate: Fate) -> Self {
        Self { fate: Some(fate), ..self }
    }

    /// Its namespace and name. One owner's refused creations count as one pod, under the owner.
    pub fn key(&self) -> (&str, &str) {
        let is_refused = self.fate.is_some_and(|fate| fate.outcome == Some(PodOutcome::KeptOff));
        let owner = self.owner.as_ref().filter(|_| is_refused && self.uid.is_none());
        (&self.namespace, owner.unwrap_or(&self.name))
    }
}

impl RecordEntry {
    pub fn new(kind: Happening, node: &str, message: &str, time: Timestamp) -> Self {
        Self {
            kind,
            time,
            first: None,
            count: 1,
            node: plain(node, 253),
            node_uid: None,
            advisory: false,
            requester: None,
            taint: None,
            clearance: None,
            reason: None,
            cause: None,
            until: None,
            pods: Vec::new(),
            pod_count: 0,
            message: plain(message, 512),
        }
    }

    /// `count` may be more than `pods` names.
    pub fn about(self, pods: impl IntoIterator<Item = RecordedPod>, count: usize) -> Self {
        let pod_count = count.try_into().unwrap_or(u32::MAX);
        Self { pods: pods.into_iter().collect(), pod_count, ..self }
    }
}

impl From<&PodId> for RecordedPod {
    fn from(pod: &PodId) -> Self {
        let uid = pod.uid.as_deref().filter(|uid| !uid.is_empty()).map(|uid| plain(uid, 64));
        Self {
            namespace: plain(&pod.namespace, 63),
            name: plain(&pod.name, 253),
            uid,
            ..Self::default()
        }
    }
}

impl From<&BlockingPod> for RecordedPod {
    fn from(pod: &BlockingPod) -> Self {
        let (namespace, name) = (pod.namespace.as_str().into(), pod.name.as_str().into());
        Self::from(&PodId { namespace, name, uid: pod.uid.as_deref().map(Into::into) })
    }
}

impl From<&RecordedPod> for PodId {
    fn from(pod: &RecordedPod) -> Self {
        let (namespace, name) = (pod.namespace.as_str().into(), pod.name.as_str().into());
        Self { namespace, name, uid: pod.uid.as_deref().map(Into::into) }
    }
}

impl From<&Pod> for RecordedPod {
    fn from(pod: &Pod) -> Self {
        Self { owner: pod.owner(), ..Self::from(&pod.id()) }
    }
}

impl fmt::Display for RecordedPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

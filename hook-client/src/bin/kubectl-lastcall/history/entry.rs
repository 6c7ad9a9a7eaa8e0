//! One line of the timeline, from whichever source. No I/O.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
pub use lastcall_api::Happening as Kind;
use lastcall_api::{
    EVENT_ADVISORY_ANNOTATION, EVENT_CLEARANCE_ANNOTATION, EVENT_NODE_ANNOTATION,
    EVENT_UNTIL_ANNOTATION, RecordEntry, RecordedPod,
};
use lastcall_client::{NodeClearance, Reason, Verdict};
use lastcall_rules::loss::Cause;
use serde::{Serialize, Serializer};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// The last time that it happened.
    pub time: Timestamp,
    pub kind: Kind,
    /// Audit mode recorded it, and let it through.
    pub advisory: bool,
    pub count: usize,
    pub node: String,
    #[serde(serialize_with = "as_names")]
    pub pods: Vec<RecordedPod>,
    pub pod_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clearance: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requester: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    pub message: String,
}

fn as_names<S: Serializer>(pods: &[RecordedPod], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(pods.iter().filter(|pod| !pod.name.is_empty()).map(ToString::to_string))
}

impl From<RecordEntry> for Entry {
    fn from(entry: RecordEntry) -> Self {
        Self {
            time: entry.time,
            kind: entry.kind,
            advisory: entry.advisory,
            count: entry.count as usize,
            node: entry.node,
            pods: entry.pods,
            pod_count: entry.pod_count as usize,
            clearance: entry.clearance,
            requester: entry.requester,
            taint: entry.taint,
            reason: entry.reason,
            cause: entry.cause,
            until: entry.until,
            message: entry.message,
        }
    }
}

impl Entry {
    pub fn of_event(event: &Event) -> Option<Self> {
        let annotation = |key| event.annotations().get(key).cloned();
        let about = &event.involved_object;
        let name = about.name.clone().unwrap_or_default();
        let pod = (about.kind.as_deref() == Some("Pod")).then(|| RecordedPod {
            namespace: about.namespace.clone().unwrap_or_default(),
            name: name.clone(),
            owner: None,
        });
        let kind = serde_json::from_value(event.reason.clone()?.into()).ok();
        let time = event.last_timestamp.as_ref().or(event.metadata.creation_timestamp.as_ref())?.0;
        let node = annotation(EVENT_NODE_ANNOTATION).or(pod.is_none().then_some(name))?;
        let entry = RecordEntry::new(kind.filter(|kind| *kind != Kind::Other)?, &node, "", time);
        Some(Self {
            advisory: annotation(EVENT_ADVISORY_ANNOTATION).is_some_and(|value| value == "true"),
            count: event.count.and_then(|count| count.try_into().ok()).unwrap_or(1),
            pod_count: pod.iter().len(),
            pods: pod.into_iter().collect(),
            clearance: annotation(EVENT_CLEARANCE_ANNOTATION),
            until: annotation(EVENT_UNTIL_ANNOTATION).and_then(|until| until.parse().ok()),
            message: event.message.clone().unwrap_or_default(),
            ..entry.into()
        })
    }

    pub fn of_clearance(clearance: &NodeClearance) -> Option<Self> {
        let status = clearance.status.as_ref()?;
        let gate = clearance.spec.taint_gate.as_ref();
        let kind = match status.verdict? {
            Verdict::Safe => Kind::ScaleDownCleared,
            // The update that the gate held was overtaken, so nothing was stopped.
            Verdict::Abort if gate.is_some() && status.reason == Some(Reason::NodeOpen) => {
                return None;
            }
            Verdict::Abort => Kind::ScaleDownAborted,
            Verdict::Unknown => Kind::ScaleDownUnverified,
            Verdict::Gone => return None,
        };
        Some(Self {
            advisory: gate.is_some_and(|gate| gate.advisory),
            pods: status.pods.iter().map(RecordedPod::from).collect(),
            pod_count: status.pod_count.and_then(|count| count.try_into().ok()).unwrap_or(0),
            clearance: Some(clearance.name_any()),
            requester: clearance.spec.requester.clone(),
            taint: gate.map(|gate| gate.taint_key.clone()),
            reason: status.reason,
            message: status.message.clone().unwrap_or_default(),
            ..RecordEntry::new(kind, clearance.node(), "", clearance.creation_timestamp()?.0).into()
        })
    }

    pub fn is_verdict(&self) -> bool {
        use Kind::{ScaleDownAborted, ScaleDownCleared, ScaleDownUnverified};
        matches!(self.kind, ScaleDownAborted | ScaleDownCleared | ScaleDownUnverified)
    }

    pub fn what(&self) -> &'static str {
        match (self.kind, self.advisory) {
            (Kind::BindingRejected, false) => "pod rejected",
            (Kind::BindingRejected, true) => "would have rejected pod",
            (Kind::PodSteered, false) => "pod steered",
            (Kind::PodSteered, true) => "would have steered pod",
            (Kind::ScaleDownAborted, false) => "scale-down aborted",
            (Kind::ScaleDownAborted, true) => "would have aborted scale-down",
            (Kind::ScaleDownUnverified, _) => "scale-down unverified",
            (Kind::ScaleDownCleared, _) => "scale-down cleared",
            (Kind::ClearanceRevoked, _) => "clearance revoked",
            (Kind::DeletionHeld, false) => "deletion held",
            (Kind::DeletionHeld, true) => "would have held deletion",
            (Kind::EvictionHeld, false) => "eviction held",
            (Kind::EvictionHeld, true) => "would have held eviction",
            (Kind::JobFinished, _) => "job finished",
            (Kind::PodEvicted, _) => "pod evicted",
            (Kind::StuckTaint, _) => "taint stuck",
            (Kind::NodeRemoved, _) => "node removed",
            (Kind::PodLost, _) => "POD LOST",
            (Kind::Other, _) => "something new",
        }
    }

    /// A message mostly repeats the other columns, so what is particular stands in for it.
    pub fn detail(&self) -> String {
        let why = match (self.reason, self.cause, self.until) {
            (Some(reason), ..) => reason.to_string(),
            (_, Some(cause), _) if cause.is_preventable() => {
                format!("preventable. {}", cause.advice())
            }
            (_, Some(cause), _) => format!("not preventable. {}", cause.advice()),
            (.., Some(until)) => format!("until {until:.0} at the latest"),
            _ => self.message.clone(),
        };
        match &self.requester {
            Some(requester) => format!("{why}, asked by {requester}"),
            None => why,
        }
    }
}

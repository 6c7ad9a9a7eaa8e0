//! One line of the timeline, from whichever source. No I/O.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
pub use lastcall_api::Happening as Kind;
use lastcall_api::{
    EVENT_ADVISORY_ANNOTATION, EVENT_CLEARANCE_ANNOTATION, EVENT_NODE_ANNOTATION,
    EVENT_UNTIL_ANNOTATION, Fate, RecordEntry, RecordedPod,
};
use lastcall_client::{NodeClearance, Reason, Verdict};
use lastcall_rules::departures::fate::{EndedBy, PodOutcome, Prediction};
use lastcall_rules::departures::loss::Cause;
use serde::{Serialize, Serializer};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Entry {
    /// The last time that it happened.
    pub time: Timestamp,
    #[serde(skip)]
    pub first: Timestamp,
    pub kind: Kind,
    /// Audit mode recorded it, and let it through.
    pub advisory: bool,
    pub count: usize,
    pub node: Arc<str>,
    #[serde(serialize_with = "as_names")]
    pub pods: Vec<RecordedPod>,
    pub pod_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clearance: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requester: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taint: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// `None` for a job that is still waited for, and for an entry about a node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<PodOutcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_by: Option<EndedBy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
    /// With a prediction, it would have been.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub saved: bool,
    /// For a job that was saved, how long it had run when it would have been stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work_seconds: Option<u32>,
    /// For a pod that was waited for, or would have been.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    pub message: Arc<str>,
    /// A replica that recorded it is still running.
    #[serde(skip)]
    pub(super) is_followed: bool,
    /// Its times are the start and the end of its wait, which releases before 0.4 did not record.
    #[serde(skip)]
    pub is_timed: bool,
}

fn as_names<S: Serializer>(pods: &[RecordedPod], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(pods.iter().filter(|pod| !pod.name.is_empty()).map(ToString::to_string))
}

impl From<RecordEntry> for Entry {
    fn from(entry: RecordEntry) -> Self {
        Self {
            time: entry.time,
            first: entry.first.unwrap_or(entry.time),
            kind: entry.kind,
            advisory: entry.advisory,
            count: entry.count as usize,
            node: entry.node.into(),
            pods: entry.pods,
            pod_count: entry.pod_count as usize,
            clearance: entry.clearance,
            requester: entry.requester.map(Arc::from),
            taint: entry.taint.map(Arc::from),
            reason: entry.reason,
            outcome: Self::outcome_of(entry.kind, entry.advisory),
            ended_by: None,
            cause: entry.cause,
            prediction: Self::prediction_of(entry.kind, entry.advisory),
            saved: false,
            work_seconds: None,
            until: entry.until,
            message: entry.message.into(),
            is_followed: false,
            is_timed: false,
        }
    }
}

impl Entry {
    /// What the kind alone says, for a source that says no more.
    pub(super) fn outcome_of(kind: Kind, advisory: bool) -> Option<PodOutcome> {
        match kind {
            Kind::BindingRejected if !advisory => Some(PodOutcome::KeptOff),
            Kind::JobFinished => Some(PodOutcome::Finished),
            Kind::PodEvicted => Some(PodOutcome::Evicted),
            Kind::PodLost => Some(PodOutcome::Lost),
            _ => None,
        }
    }

    pub(super) fn prediction_of(kind: Kind, advisory: bool) -> Option<Prediction> {
        match kind {
            _ if !advisory => None,
            Kind::BindingRejected => Some(Prediction::KeptOff),
            Kind::EvictionHeld | Kind::DeletionHeld => Some(Prediction::WaitedFor),
            Kind::ReplacementStarted => Some(Prediction::ReplacedFirst),
            Kind::ScaleDownAborted => Some(Prediction::Stays),
            _ => None,
        }
    }

    pub fn of_event(event: &Event) -> Option<Self> {
        let annotation = |key| event.annotations().get(key).cloned();
        let about =
            Some(&event.involved_object).filter(|it| it.kind.as_deref() != Some("Deployment"))?;
        let name = about.name.clone().unwrap_or_default();
        let pod = (about.kind.as_deref() == Some("Pod")).then(|| RecordedPod {
            namespace: about.namespace.clone().unwrap_or_default(),
            name: name.clone(),
            uid: about.uid.clone(),
            ..RecordedPod::default()
        });
        let kind = serde_json::from_value(event.reason.clone()?.into()).ok();
        let time = event.last_timestamp.as_ref().or(event.metadata.creation_timestamp.as_ref())?.0;
        let node = annotation(EVENT_NODE_ANNOTATION).or(pod.is_none().then_some(name))?;
        let entry = RecordEntry::new(kind.filter(|kind| *kind != Kind::Other)?, &node, "", time);
        let count = usize::from(pod.is_some());
        let entry = RecordEntry {
            first: event.first_timestamp.as_ref().map(|first| first.0),
            advisory: annotation(EVENT_ADVISORY_ANNOTATION).is_some_and(|value| value == "true"),
            count: event.count.and_then(|count| count.try_into().ok()).unwrap_or(1),
            clearance: annotation(EVENT_CLEARANCE_ANNOTATION),
            until: annotation(EVENT_UNTIL_ANNOTATION).and_then(|until| until.parse().ok()),
            message: event.message.clone().unwrap_or_default(),
            ..entry
        };
        Some(entry.about(pod, count).into())
    }

    pub fn of_clearance(clearance: &NodeClearance) -> Option<Self> {
        let status = clearance.status.as_ref().filter(|_| clearance.spec.decides_a_scale_down())?;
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
        Some(Self::from(RecordEntry {
            advisory: gate.is_some_and(|gate| gate.advisory),
            pods: status.pods.iter().map(RecordedPod::from).collect(),
            pod_count: status.pod_count.and_then(|count| count.try_into().ok()).unwrap_or(0),
            clearance: Some(clearance.name_any()),
            requester: clearance.spec.requester.clone(),
            taint: gate.map(|gate| gate.taint_key.clone()),
            reason: status.reason,
            message: status.message.clone().unwrap_or_default(),
            ..RecordEntry::new(kind, clearance.node(), "", clearance.creation_timestamp()?.0)
        }))
    }

    /// Whether entries of this kind tell what became of their pods, and so are told pod by pod.
    pub(super) fn concerns_single_pods(kind: Kind) -> bool {
        use Kind::{BindingRejected, DeletionHeld, EvictionHeld, ReplacementStarted, WaitEnded};
        matches!(
            kind,
            BindingRejected | DeletionHeld | EvictionHeld | ReplacementStarted | WaitEnded
        ) || Self::outcome_of(kind, false).is_some()
    }

    pub fn is_about_one_pod(&self) -> bool {
        Self::concerns_single_pods(self.kind) && self.pods.len() == 1
    }

    /// Each pod that it names, with what became of that.
    pub fn fates(&self) -> impl Iterator<Item = (&RecordedPod, Fate)> {
        let Self { outcome, ended_by, cause, prediction, saved, work_seconds, .. } = *self;
        let own = self.is_about_one_pod().then_some(Fate {
            outcome,
            ended_by,
            cause,
            prediction,
            saved,
            work_seconds,
        });
        self.pods.iter().map(move |pod| (pod, own.or(pod.fate).unwrap_or_default()))
    }

    /// Enforcement would have done this before anything else could happen to the pod.
    pub(super) fn predict(&mut self, prediction: Option<Prediction>, saved: bool) {
        (self.prediction, self.saved) = (prediction, saved);
        if self.cause.is_some_and(Cause::is_preventable) {
            self.cause = Some(Cause::AuditMode);
        }
    }

    /// Whether its node was really kept for it, until it had finished or was replaced.
    pub fn was_waited_for(&self) -> bool {
        self.until.is_some() && self.prediction.is_none()
    }

    pub fn was_evicted_at_its_limit(&self) -> bool {
        (self.outcome, self.ended_by) == (Some(PodOutcome::Evicted), Some(EndedBy::Limit))
    }

    pub fn is_verdict(&self) -> bool {
        use Kind::{ScaleDownAborted, ScaleDownCleared, ScaleDownUnverified};
        matches!(self.kind, ScaleDownAborted | ScaleDownCleared | ScaleDownUnverified)
    }

    pub fn what(&self) -> &'static str {
        match (self.kind, self.advisory) {
            _ if self.ended_by == Some(EndedBy::Replacement) => "pod replaced",
            _ if self.outcome == Some(PodOutcome::Evicted) => "pod evicted",
            _ if self.outcome == Some(PodOutcome::Deleted) => "pod deleted",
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
            (Kind::ReplacementStarted, false) => "replacement started",
            (Kind::ReplacementStarted, true) => "would have replaced pod",
            (Kind::JobFinished, _) => "job finished",
            (Kind::PodEvicted, _) => "pod evicted",
            (Kind::WaitEnded, _) => "wait ended",
            (Kind::StuckTaint, _) => "taint stuck",
            (Kind::NodeRemoved, _) => "node removed",
            (Kind::PodLost, _) => "POD LOST",
            (Kind::Other, _) => "something new",
        }
    }

    /// The pod's outcome as a sentence.
    pub fn ending(&self) -> Option<&'static str> {
        use PodOutcome::{Deleted, Evicted, Finished, KeptOff, Lost, Stayed, Unknown};
        Some(match (self.outcome?, self.ended_by) {
            (Lost, _) => "It died with its node",
            (Evicted | Deleted, Some(EndedBy::Deadline)) => {
                "It was stopped in time for the remover's deadline"
            }
            (Evicted, Some(EndedBy::Replacement)) => {
                "It served until its replacement was available"
            }
            (Evicted, Some(EndedBy::NoReplacement)) => {
                "Its replacement was started first, but was not available in time"
            }
            (Evicted, Some(EndedBy::Limit)) => "It was evicted at its limit",
            (Evicted, Some(EndedBy::Annotation)) => {
                "It was evicted after it was annotated let-finish=false"
            }
            (Evicted, Some(EndedBy::Interruption)) => {
                "It was evicted because its node was interrupted"
            }
            (Evicted, Some(EndedBy::Ungated)) => {
                "It was evicted after its node was annotated ungated"
            }
            (Evicted, Some(EndedBy::Lastcall)) => {
                "lastcall evicted it, since the drain would have left it behind"
            }
            (Evicted, _) => "It was evicted",
            (Deleted, _) if self.kind == Kind::ReplacementStarted => {
                "It was deleted while it was being replaced"
            }
            (Stayed, _) if self.kind == Kind::ReplacementStarted => {
                "It was handed back to its ReplicaSet"
            }
            (Deleted, _) => "It was deleted before it had finished",
            (Finished, _) => "It finished",
            (Stayed, _) => "The scale-down was called off, and it ran on",
            (KeptOff, _) => "It was kept off the node",
            (Unknown, _) => "No replica saw how it ended",
        })
    }

    /// A message mostly repeats the other columns, so what is particular stands in for it.
    pub fn detail(&self) -> String {
        let ending = self.ending().filter(|_| self.kind != Kind::BindingRejected);
        let why = match (self.reason, self.cause, ending, self.until) {
            (Some(reason), ..) => reason.to_string(),
            (_, Some(cause), ..) if cause.is_preventable() => {
                format!("preventable. {}", cause.advice())
            }
            (_, Some(cause), ..) => format!("not preventable. {}", cause.advice()),
            (_, _, Some(ending), _) => ending.to_owned(),
            (.., Some(until)) => format!("until {until:.0} at the latest"),
            _ => self.message.to_string(),
        };
        let asked = self.requester.as_ref().map(|requester| format!(", asked by {requester}"));
        let would = match self.prediction.filter(|_| self.is_about_one_pod()) {
            Some(Prediction::KeptOff) => ". Enforcement would have kept it off",
            Some(Prediction::WaitedFor) => ". Enforcement would have waited for it",
            Some(Prediction::ReplacedFirst) => {
                ". Enforcement would have started its replacement first"
            }
            Some(Prediction::Evicted) if self.cause.is_some() => {
                ". Enforcement would have evicted it"
            }
            Some(Prediction::Stays) => ". Enforcement would have aborted the scale-down",
            Some(Prediction::Dies) => ". Enforcement would not have saved it",
            _ => "",
        };
        format!("{why}{}{would}", asked.unwrap_or_default())
    }
}

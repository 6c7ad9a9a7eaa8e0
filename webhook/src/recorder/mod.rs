//! The one place where a decision becomes an event, a metric, a log line and an entry in the record.

mod aborts;
mod events;
pub mod metrics;
mod outcomes;
mod pages;
mod queue;
mod record;
mod streaks;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use lastcall_api::{
    BlockingPod, ClearanceKind, Happening, NodeClearance, NodeClearanceStatus, PodState, Reason,
    RecordEntry, RecordedPod, Verdict,
};
use lastcall_rules::protocol::history::Retention;
use lastcall_rules::protocol::verdict::PodList;
use lastcall_rules::text::plain;
use lastcall_rules::{Moment, PodId};
use tracing::{debug, info, warn};

use self::aborts::{Abort, Aborts};
use self::events::Events;
use self::metrics::{Decision, GateMetrics, Metrics};
use self::outcomes::Outcomes;
pub use self::queue::{About, Event, EventReason, Once};
use self::record::Record;
use self::streaks::Streaks;
use crate::cluster::SharedMember;
use crate::cluster::api::Lane;

const MAX_LOGGED_BYTES: usize = 512;

pub struct Recorder {
    pub metrics: Arc<Metrics>,
    pub events: Arc<Events>,
    pub record: Record,
    pub streaks: Streaks,
    aborts: Aborts,
    pub outcomes: Outcomes,
}

/// A gate's answer to one review.
pub struct Admission<'a> {
    pub metrics: &'a GateMetrics,
    pub decision: Decision,
    pub reason: &'static str,
    pub node: &'a str,
    pub pod: Option<&'a PodId>,
    pub user: &'a str,
    /// Empty for an answer that needs no explaining.
    pub message: &'a str,
    pub dry_run: bool,
    pub took: Duration,
}

impl Admission<'_> {
    pub fn record(&self) {
        let Self { metrics, decision, reason, message, dry_run, .. } = *self;
        if dry_run {
            return;
        }
        metrics.count(decision, reason, self.took);
        let safe = |text: &str| plain(text, MAX_LOGGED_BYTES);
        macro_rules! log {
            ($level:ident, $message:expr) => {
                $level!(
                    gate = metrics.gate,
                    decision = decision.label(),
                    reason,
                    node = safe(self.node),
                    pod = self.pod.map(|pod| safe(&pod.to_string())),
                    user = safe(self.user),
                    "{}",
                    $message
                )
            };
        }
        match (decision, message) {
            (_, "") => log!(debug, decision.label()),
            // The lost Lease is logged once, and a hold has its event. A line for each try would
            // bury those.
            (Decision::Unavailable | Decision::Held, _) => log!(debug, safe(message)),
            _ => log!(info, safe(message)),
        }
    }
}

impl Recorder {
    pub fn new(sees_evictions: bool) -> Self {
        let metrics = Arc::new(Metrics::new());
        let events = Arc::new(Events::new(&metrics));
        Self {
            outcomes: Outcomes::new(Arc::clone(&metrics), Arc::clone(&events)),
            record: Record::new(sees_evictions),
            streaks: Streaks::new(),
            aborts: Aborts::default(),
            metrics,
            events,
        }
    }

    pub async fn write_record(
        self: Arc<Self>,
        member: SharedMember,
        lane: Lane,
        retention: Retention,
    ) -> Infallible {
        tokio::select! {
            biased;
            never = self.record.look(&member) => never,
            never = self.aborts.keep(&lane, &member.config, |entry| self.ended(entry)) => never,
            never = self.record.keep(&lane, retention) => never,
        }
    }

    /// Writes the last events and the rest of the record, for a replica that is leaving.
    pub async fn flush(&self, member: &SharedMember, lane: &Lane) {
        for entry in self.aborts.judge(lane, &member.config).await {
            self.ended(entry);
        }
        if self.aborts.has_any() {
            self.record.missed_something();
        }
        tokio::join!(self.events.flushed(), self.record.close(lane));
    }

    /// Records and counts what has become of the entry's pods.
    pub fn ended(&self, entry: RecordEntry) {
        entry.pods.iter().for_each(|pod| self.outcomes.count(pod, &entry.node));
        self.record.note(entry);
    }

    /// Writes the event, and records it for these pods. `count` may be more than they are.
    pub fn report(&self, event: Event, pods: impl IntoIterator<Item = RecordedPod>, count: usize) {
        self.record.note(event.entry(Timestamp::now()).about(pods, count));
        self.events.push(event, None);
    }

    /// `instance` names this replica in the events.
    pub async fn write_events(self: Arc<Self>, lane: Lane, instance: Option<String>) -> Infallible {
        self.events.write_queued(&lane, instance.as_deref()).await
    }

    /// A placement of a pod that exists, or is being created, was denied or would have been.
    pub fn rejection(&self, id: &PodId, pod: RecordedPod, node: &str, message: &str, now: Moment) {
        let advisory = pod.fate.is_some_and(|fate| fate.prediction.is_some());
        if !advisory {
            self.streaks.pod_denied(id, now);
        }
        let event = Event::new(EventReason::BindingRejected, About::Pod(id.clone()), node, message);
        let event = Event { advisory, ..event };
        self.outcomes.count(&pod, node);
        self.record.note_denial(event.entry(Timestamp::now()).about([pod], 1));
        self.events.push(event, None);
    }

    /// The taint gate refused by what it could read, so no member will report a verdict.
    pub fn refused_without_verdict(
        &self,
        (node, taint): (&str, &str),
        pods: [&PodList; 2],
        message: &str,
        advisory: bool,
    ) {
        let event = Event::new(EventReason::ScaleDownAborted, About::Node, node, message);
        let event = Event { advisory, ..event };
        let named = pods.iter().flat_map(|pods| &pods.named).map(RecordedPod::from);
        let entry = RecordEntry { taint: Some(plain(taint, 317)), ..event.entry(Timestamp::now()) };
        let entry = entry.about(named, pods.iter().map(|pods| pods.count).sum());
        self.note_verdict(Abort { missed: vec![true; entry.pods.len()], entry });
        self.events.push(event, None);
    }

    fn note_verdict(&self, verdict: Abort) {
        if verdict.entry.kind == Happening::ScaleDownAborted {
            self.metrics.scale_downs_aborted(verdict.entry.advisory).inc();
        }
        if verdict.entry.pods.is_empty() {
            self.record.note(verdict.entry);
        } else if !self.aborts.push(verdict) {
            self.record.missed_something();
        }
    }

    /// A gate got no verdict at all, so no member will report one.
    pub fn unanswered(&self, node: &str, message: &str, advisory: bool) {
        let event = Event::new(EventReason::ScaleDownUnverified, About::Node, node, message);
        self.report(Event { advisory, ..event }, [], 0);
    }

    /// Called by the one member whose write succeeded.
    pub fn verdict_written(&self, clearance: &NodeClearance, took: Duration) {
        let Some(status) = &clearance.status else { return };
        let NodeClearanceStatus { verdict: Some(verdict), reason: Some(reason), .. } = *status
        else {
            return;
        };
        let (node, kind) = (&clearance.spec.node_name, clearance.spec.kind());
        let advisory = kind == ClearanceKind::Advisory;
        self.metrics.verdict(kind, verdict, reason, took);
        if !clearance.spec.decides_a_scale_down() {
            return;
        }

        let requester =
            plain(clearance.spec.requester.as_deref().unwrap_or("an unnamed caller"), 256);
        let (event, outcome) = match (verdict, advisory) {
            // The update that the gate held can no longer be stored, so nothing was stopped.
            (Verdict::Abort, _) if kind != ClearanceKind::Full && reason == Reason::NodeOpen => {
                (None, "was overtaken")
            }
            (Verdict::Gone, _) => (None, "found the node gone"),
            (Verdict::Safe, false) => (Some(EventReason::ScaleDownCleared), "was cleared"),
            (Verdict::Safe, true) => {
                (Some(EventReason::ScaleDownCleared), "would have been cleared")
            }
            (Verdict::Abort, false) => (Some(EventReason::ScaleDownAborted), "was aborted"),
            (Verdict::Abort, true) => {
                (Some(EventReason::ScaleDownAborted), "would have been aborted")
            }
            (Verdict::Unknown, _) => {
                (Some(EventReason::ScaleDownUnverified), "could not be verified")
            }
        };
        let message = format!(
            "scale-down by {requester} {outcome}: {}",
            status.message.as_deref().unwrap_or_default()
        );
        let pods: Vec<String> = status.pods.iter().map(ToString::to_string).collect();
        macro_rules! log {
            ($level:ident) => {
                $level!(
                    clearance = clearance.name_any(),
                    node,
                    kind = <&str>::from(kind),
                    verdict = verdict.to_string(),
                    reason = reason.to_string(),
                    requester,
                    pods = (!pods.is_empty()).then(|| plain(&pods.join(","), 4096)),
                    "{}",
                    plain(&message, 1024)
                )
            };
        }
        if verdict == Verdict::Unknown {
            log!(warn);
        } else {
            log!(info);
        }
        if let Some(reason) = event {
            let event = Event { advisory, ..Event::new(reason, About::Node, node, &message) };
            self.report_of(clearance, event, &status.pods);
        }
    }

    /// Called by the one member whose write ended a clearance that was `Safe`.
    pub fn end_written(&self, clearance: &NodeClearance) {
        let Some(pod) = clearance.status.as_ref().and_then(|status| status.revoked_by.as_ref())
        else {
            return;
        };
        let (name, node) = (clearance.name_any(), clearance.node());
        let message = format!(
            "pod {pod} landed on node {node} while clearance {name} was Safe, so that has ended. Do not \
             terminate the node. The pod is exempt, or its placement failed open: run `kubectl lastcall doctor`"
        );
        self.metrics.clearances_revoked.inc();
        warn!(
            reason = "ClearanceRevoked",
            clearance = name,
            node,
            pod = pod.to_string(),
            "{message}"
        );
        let event = Event::new(EventReason::ClearanceRevoked, About::Node, node, &message);
        self.report_of(clearance, event, std::slice::from_ref(pod));
    }

    fn report_of(&self, clearance: &NodeClearance, event: Event, pods: &[BlockingPod]) {
        let (spec, status) = (&clearance.spec, clearance.status.as_ref());
        let count = status.and_then(|status| status.pod_count?.try_into().ok()).unwrap_or(0);
        let entry = RecordEntry {
            clearance: Some(clearance.name_any()),
            requester: spec.requester.as_deref().map(|requester| plain(requester, 256)),
            taint: spec.taint_gate.as_ref().map(|gate| plain(&gate.taint_key, 317)),
            reason: status
                .and_then(|status| status.reason)
                .filter(|_| event.reason != EventReason::ClearanceRevoked),
            ..event.entry(Timestamp::now())
        };
        let entry = entry.about(pods.iter().map(RecordedPod::from), pods.len().max(count));
        // A gate names only the pods that its remover may have missed. A caller is told of all.
        let is_missed =
            |pod: &BlockingPod| spec.taint_gate.is_some() || pod.state == PodState::InFlight;
        self.note_verdict(Abort { entry, missed: pods.iter().map(is_missed).collect() });
        self.events.push(event, Some(clearance.name_any()));
    }

    /// Called by every member when its watch first shows a verdict.
    pub fn verdict_seen(&self, clearance: &NodeClearance) {
        if clearance.spec.kind() == ClearanceKind::Advisory
            || !clearance.spec.decides_a_scale_down()
        {
            return;
        }
        let node = &clearance.spec.node_name;
        match clearance.status.as_ref().and_then(|status| status.reason) {
            Some(Reason::PodsPresent | Reason::PlacementInFlight) => {
                self.streaks.node_refused(node);
            }
            Some(Reason::NodeEmpty | Reason::NoMissedPods) => self.streaks.forget_node(node),
            _ => {}
        }
    }
}

//! The one place where a decision becomes an event, a metric and a log line.

mod events;
pub mod metrics;
mod queue;
mod streaks;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use lastcall_api::{ClearanceKind, NodeClearance, NodeClearanceStatus, Reason, Verdict};
use lastcall_rules::text::plain;
use lastcall_rules::{Moment, PodId};
use tracing::{debug, info, warn};

use self::events::Events;
use self::metrics::{Decision, GateMetrics, Metrics};
pub use self::queue::{About, Event, EventReason, Once};
use self::streaks::Streaks;
use crate::cluster::api::Lane;

const MAX_LOGGED_BYTES: usize = 512;

pub struct Audit {
    pub metrics: Metrics,
    pub events: Events,
    pub streaks: Streaks,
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

impl Audit {
    pub fn new() -> Self {
        let metrics = Metrics::new();
        Self { events: Events::new(&metrics), metrics, streaks: Streaks::new() }
    }

    /// `instance` names this replica in the events.
    pub async fn write_events(self: Arc<Self>, lane: Lane, instance: Option<String>) -> Infallible {
        self.events.write_queued(&lane, instance.as_deref()).await
    }

    /// A placement of a pod that exists, or is being created, was denied or would have been.
    pub fn rejection(&self, pod: &PodId, node: &str, message: &str, advisory: bool, now: Moment) {
        if !advisory {
            self.streaks.pod_denied(pod, now);
        }
        let event =
            Event::new(EventReason::BindingRejected, About::Pod(pod.clone()), node, message);
        self.events.push(Event { advisory, ..event }, None);
    }

    /// The taint gate refused by what it could read, so no member will report a verdict.
    pub fn refused_without_verdict(&self, node: &str, message: &str, advisory: bool) {
        let event = Event::new(EventReason::ScaleDownAborted, About::Node, node, message);
        self.events.push(Event { advisory, ..event }, None);
    }

    /// A gate got no verdict at all, so no member will report one.
    pub fn unanswered(&self, node: &str, message: &str, advisory: bool) {
        let event = Event::new(EventReason::ScaleDownUnverified, About::Node, node, message);
        self.events.push(Event { advisory, ..event }, None);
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
            let event = Event::new(reason, About::Node, node, &message);
            self.events.push(Event { advisory, ..event }, Some(clearance.name_any()));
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
        self.events.push(
            Event::new(EventReason::ClearanceRevoked, About::Node, node, &message),
            Some(name),
        );
    }

    /// Called by every member when its watch first shows a verdict.
    pub fn verdict_seen(&self, clearance: &NodeClearance) {
        if clearance.spec.kind() == ClearanceKind::Advisory {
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

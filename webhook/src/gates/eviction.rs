//! The eviction gate: holds the eviction of a job from a draining node until the job has finished.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::{Happening, RecordEntry};
use lastcall_rules::patience::{LET_FINISH_ANNOTATION, LetFinish, may_wait_for_jobs};
use lastcall_rules::text::plain;
use lastcall_rules::{Node, Pod, PodId};
use serde::Deserialize;
use strum::{EnumIter, IntoStaticStr};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::answer::{self, Effect};
use super::review::Request;
use super::{Answer, Gate, Review, Subject};
use crate::audit::metrics::Decision;
use crate::audit::{About, Audit, Event, EventReason};
use crate::cluster::api::Lane;
use crate::cluster::jobs::Jobs;
use crate::cluster::nodes::{NodeReader, NodeScope};
use crate::cluster::{SharedMember, pods};
use crate::http::Refusal;
use crate::reports::held::HeldJobs;

/// For all of an eviction's reads together. The webhook's timeout is 3 s.
const READ_DEADLINE: Duration = Duration::from_millis(2500);
/// Evictions that wait for a read. More pass unchecked.
static WAITING: Semaphore = Semaphore::const_new(512);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    NotWaitedFor,
    NodeNotDraining,
    /// The eviction passes unchecked.
    Unknown,
    JobRunning,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::NotWaitedFor | Self::NodeNotDraining | Self::Unknown => Effect::Allow,
            Self::JobRunning => Effect::Hold,
        }
    }
}

pub struct Eviction {
    pod: PodId,
    /// `kubectl drain --dry-run=server` says so here, and not in its request.
    dry_run: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    metadata: Metadata,
    delete_options: Option<DeleteOptions>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Vec<String>,
}

impl Subject for Eviction {
    type Object = Object;

    fn of(request: &mut Request<'_, Object>, _: &NodeScope) -> Result<Option<Self>, Refusal> {
        if !request.is("CREATE", ["", "pods", "eviction"]) {
            return Ok(None);
        }
        let Object { metadata, delete_options } = request.object()?;
        let dry_run = delete_options.is_some_and(|options| !options.dry_run.is_empty());
        Ok(Some(Self { pod: request.pod_id(metadata.name, None), dry_run }))
    }

    fn node(&self) -> &'static str {
        ""
    }

    fn pod(&self) -> Option<&PodId> {
        Some(&self.pod)
    }

    fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}

pub struct EvictionGate {
    pub member: SharedMember,
    pub lane: Lane,
    pub nodes: NodeReader,
    pub jobs: Jobs,
    pub held: Arc<HeldJobs>,
    pub audit: Arc<Audit>,
}

impl Gate for EvictionGate {
    const NAME: &'static str = "eviction";
    const PATH: &'static str = "/admit/eviction";
    type Subject = Eviction;
    type Reason = Reason;

    async fn decide(&self, review: &Review<Eviction>) -> Answer<Reason> {
        let why = match WAITING.try_acquire() {
            Ok(_place) => match timeout(READ_DEADLINE, self.check(review)).await {
                Ok(Ok(answer)) => return answer,
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it could not be read in time".to_owned(),
            },
            Err(_) => "too many evictions are being checked at once".to_owned(),
        };
        let pod = &review.subject.pod;
        Answer::new(
            Reason::Unknown,
            &format!("eviction allowed, but lastcall could not check pod {pod}: {why}"),
        )
    }
}

impl EvictionGate {
    async fn check(&self, review: &Review<Eviction>) -> anyhow::Result<Answer<Reason>> {
        let Some(pod) = pods::read(&self.lane, &review.subject.pod).await? else {
            return Ok(Reason::NotWaitedFor.into());
        };
        let answer = match self.jobs.waits_until(&pod).await? {
            None => Reason::NotWaitedFor.into(),
            Some(until) => match self.draining(&pod.spec.node_name).await? {
                None => Reason::NodeNotDraining.into(),
                Some(node) => self.hold(&pod, until, node.enforced, review.dry_run),
            },
        };
        if !review.dry_run && answer.decision() != Decision::Held {
            self.record_eviction(&pod, &review.user);
        }
        Ok(Answer { warning: self.warn_of_annotation(&pod, review.dry_run), ..answer })
    }

    /// Only those that are part of a scale-down. A disruption budget may yet refuse it.
    fn record_eviction(&self, pod: &Pod, user: &str) {
        let (name, now) = (&pod.spec.node_name, Timestamp::now());
        let node = self.member.with(|member, _| member.nodes.get(name).cloned());
        let is_running = pod.metadata.deletion_timestamp.is_none()
            && self.member.settings.workload.is_workload(pod, now);
        if let Some(node) = node.filter(|node| is_running && !node.looks_open()) {
            self.held.evicted(&pod.id());
            let message = format!("the eviction of pod {} from node {name} was allowed", pod.id());
            let entry = RecordEntry {
                requester: Some(plain(user, 256)),
                taint: node.taints.first().map(|taint| taint.key.clone()),
                ..RecordEntry::new(Happening::PodEvicted, name, &message, now)
            };
            self.audit.record.note(entry.about([pod.into()], 1));
        }
    }

    async fn draining(&self, name: &str) -> anyhow::Result<Option<Node>> {
        let waits = |node: &Node| may_wait_for_jobs(node, &self.member.settings.taints);
        match self.member.with(|member, _| member.nodes.get(name).cloned()).filter(waits) {
            Some(watched) => Ok(Some(watched)),
            // The cordon may be only milliseconds old.
            None => Ok(self.nodes.read(name).await?.filter(waits)),
        }
    }

    fn hold(&self, pod: &Pod, until: Timestamp, enforced: bool, dry_run: bool) -> Answer<Reason> {
        let (id, node) = (pod.id(), &pod.spec.node_name);
        let owner =
            pod.controller().map(|owner| plain(&format!(" of {} {}", owner.kind, owner.name), 320));
        let why = format!(
            "node {node} waits for pod {id}{} to finish, until {until:.0} at the latest",
            owner.unwrap_or_default()
        );
        let answer = if enforced {
            let advice = format!("To evict it now, annotate it {LET_FINISH_ANNOTATION}=false");
            Answer::new(Reason::JobRunning, &format!("eviction held: {why}. {advice}"))
        } else {
            let message =
                format!("lastcall would have held this eviction, but is in audit mode: {why}");
            Answer::audited(Reason::JobRunning, &message)
        };
        if !dry_run {
            if enforced {
                self.held.hold(&id, node, until);
            }
            let event =
                Event::new(EventReason::EvictionHeld, About::Pod(id), node, &answer.message);
            let event = Event { advisory: !enforced, until: Some(until), ..event };
            self.audit.report(event, [pod.into()], 1);
        }
        answer
    }

    fn warn_of_annotation(&self, pod: &Pod, dry_run: bool) -> Option<String> {
        pod.metadata.annotations.let_finish.filter(|value| *value == LetFinish::NotUnderstood)?;
        let id = pod.id();
        let warning = format!(
            "pod {id}: {LET_FINISH_ANNOTATION} is not understood, so the default limit applies. \
             Write true, false, or a duration such as 2h"
        );
        if !dry_run {
            let event = Event::new(
                EventReason::AnnotationNotUnderstood,
                About::Pod(id),
                &pod.spec.node_name,
                &warning,
            );
            self.audit.events.push(event, None);
        }
        Some(warning)
    }
}

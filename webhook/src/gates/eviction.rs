//! The eviction gate: holds the eviction of a job, and of what it depends on, from a node that is
//! going, until the job has finished.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::Happening;
use lastcall_rules::departure::Way;
use lastcall_rules::marks::{LET_FINISH_ANNOTATION, LetFinish};
use lastcall_rules::outlook::{Around, Neighbours, Wait, WaitRule};
use lastcall_rules::text::plain;
use lastcall_rules::{Config, Departure, Node, Outlook, Pod, PodId, TaintKind, outlook};
use moka::sync::Cache;
use serde::Deserialize;
use strum::{EnumIter, IntoStaticStr};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::answer::{self, Effect};
use super::review::Request;
use super::{Answer, Gate, Review, Subject};
use crate::cluster::api::{ApiError, Lane};
use crate::cluster::namespaces::Namespaces;
use crate::cluster::node_pods::NodePods;
use crate::cluster::nodes::NodeReader;
use crate::cluster::programs::Programs;
use crate::cluster::{SharedMember, pods};
use crate::http::Refusal;
use crate::recorder::{About, Event, EventReason, Recorder};
use crate::reports::fates::Fates;

/// For all of an eviction's reads together. The webhook's timeout is 3 s.
const READ_DEADLINE: Duration = Duration::from_secs(2);
/// Evictions that wait for a read. More are answered as if it had failed.
static WAITING: Semaphore = Semaphore::const_new(512);
const MAX_REPORTED: u64 = 20_000;
const REPORTED_FOR: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    NotWaitedFor,
    NodeNotDraining,
    /// The eviction passes unchecked.
    Unknown,
    #[strum(serialize = "Unknown")]
    UnknownAndHeld,
    JobRunning,
    NeededByJob,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::NotWaitedFor | Self::NodeNotDraining | Self::Unknown => Effect::Allow,
            Self::UnknownAndHeld | Self::JobRunning | Self::NeededByJob => Effect::Hold,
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

    fn of(request: &mut Request<'_, Object>, _: &Config) -> Result<Option<Self>, Refusal> {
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
    pub pods: Arc<NodePods>,
    pub namespaces: Arc<Namespaces>,
    pub programs: Programs,
    pub fates: Arc<Fates>,
    pub recorder: Arc<Recorder>,
    pub reported: Reported,
}

/// The UIDs of the pods that have had their event, so that a retry writes none.
pub struct Reported(Cache<String, ()>);

impl Default for Reported {
    fn default() -> Self {
        Self(Cache::builder().max_capacity(MAX_REPORTED).time_to_idle(REPORTED_FOR).build())
    }
}

/// A pod and what becomes of it.
struct Judged {
    pod: Arc<Pod>,
    /// With the outlook where lastcall enforces. `None` if the pod's node is not going.
    departure: Option<(Departure, Outlook)>,
}

impl Judged {
    fn hold(&self) -> Option<(&Departure, Wait)> {
        let (departure, outlook) = self.departure.as_ref()?;
        Some((departure, outlook.holds_eviction()?))
    }

    /// Nothing is held on its node, whatever has become of the pod.
    fn is_beyond_holding(&self) -> bool {
        self.departure.as_ref().is_some_and(|(it, _)| it.interrupted || it.ungated || !it.enforced)
    }
}

impl Gate for EvictionGate {
    const NAME: &'static str = "eviction";
    const PATH: &'static str = "/admit/eviction";
    type Subject = Eviction;
    type Reason = Reason;

    async fn decide(&self, review: &Review<Eviction>) -> Answer<Reason> {
        let (id, deadline) = (&review.subject.pod, Instant::now() + READ_DEADLINE);
        let program = self.programs.of(review.sender.as_ref()).await;
        let interrupts = program.is_some_and(|it| it.remover.kind == TaintKind::Involuntary);
        let remembered = match self.pods.find(id) {
            Some(pod) => timeout_at(deadline, self.judge(review, pod, None, interrupts)).await.ok(),
            None => None,
        };
        let remembered = remembered.and_then(Result::ok);
        if let Some(judged) = remembered.as_ref().filter(|judged| judged.hold().is_some()) {
            return self.answer(review, judged);
        }
        // An eviction cannot be taken back, so it needs a live read.
        let why = match WAITING.try_acquire() {
            Ok(_place) => match timeout_at(deadline, Box::pin(self.read(review, interrupts))).await
            {
                Ok(Ok(Some(judged))) => return self.answer(review, &judged),
                Ok(Ok(None)) => return Reason::NotWaitedFor.into(),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it could not be read in time".to_owned(),
            },
            Err(_) => "too many evictions are being checked at once".to_owned(),
        };
        let why = format!("lastcall could not check pod {id}: {why}");
        let holds = !interrupts && self.member.config.holds_unchecked_evictions(&id.namespace);
        // Memory may lack the taint or the annotation that would hold this pod.
        match remembered.filter(|judged| !holds || judged.is_beyond_holding()) {
            Some(judged) => self.answer(review, &judged),
            None if holds => {
                Answer::new(Reason::UnknownAndHeld, &format!("eviction held: {why}. Try again"))
            }
            None => Answer::new(Reason::Unknown, &format!("eviction allowed, but {why}")),
        }
    }
}

impl EvictionGate {
    async fn read(
        &self,
        review: &Review<Eviction>,
        interrupts: bool,
    ) -> Result<Option<Judged>, ApiError> {
        let Some(pod) = pods::read(&self.lane, &review.subject.pod).await? else { return Ok(None) };
        let name = &pod.spec.node_name;
        let is_going =
            self.member.with(|member, _| member.nodes.get(name).is_some_and(|it| !it.looks_open()));
        // The cordon may be only milliseconds old.
        let node = if is_going { None } else { self.nodes.read(name).await? };
        self.judge(review, Arc::new(pod), node, interrupts).await.map(Some)
    }

    /// `node` is a newer reading than the watch has, if there is one.
    async fn judge(
        &self,
        review: &Review<Eviction>,
        pod: Arc<Pod>,
        node: Option<Node>,
        interrupts: bool,
    ) -> Result<Judged, ApiError> {
        let (name, config) = (&pod.spec.node_name, &self.member.config);
        let departure = self.member.with(|member, now| {
            if !review.dry_run {
                member.nodes.renew(name, now.wall);
            }
            let departure = match &node {
                Some(node) => member.nodes.departure_as_read(name, node, now.wall),
                None => member.nodes.departure(name, now.wall),
            }?;
            // With a taint, such a drainer says itself that the node is interrupted.
            if interrupts && !review.dry_run && departure.way == Way::Cordon {
                member.nodes.interrupt(name, now.wall);
            }
            Some(Departure { interrupted: departure.interrupted || interrupts, ..departure })
        });
        let Some(departure) = departure else { return Ok(Judged { pod, departure: None }) };
        if !review.dry_run {
            self.pods.follow(name);
        }
        let (enforcing, now) = (departure.with_enforcement(true), Timestamp::now());
        let mut around = Around { namespace: self.namespaces.of(&pod), ..Around::default() };
        if pod.serves_its_neighbours() && enforcing.may_wait_for_jobs(config) {
            let pods = self.pods.on(name).await?;
            around.neighbours =
                Neighbours::of(config, &enforcing, self.namespaces.of_each(&pods), now);
        }
        let outlook = outlook(config, &enforcing, &pod, around, now);
        Ok(Judged { pod, departure: Some((departure, outlook)) })
    }

    fn answer(&self, review: &Review<Eviction>, judged: &Judged) -> Answer<Reason> {
        let Judged { pod, departure } = judged;
        let answer = match judged.hold() {
            Some((departure, wait)) => self.hold(pod, wait, departure, review.dry_run),
            None if departure.is_none() => Reason::NodeNotDraining.into(),
            None => Reason::NotWaitedFor.into(),
        };
        let is_allowed = judged.hold().is_none() || !answer.enforced;
        if let Some((departure, outlook)) =
            departure.as_ref().filter(|_| is_allowed && !review.dry_run)
        {
            self.fates.evicting(pod, departure, *outlook, Some(&review.user));
        }
        Answer { warning: self.warn_of_annotation(pod, review.dry_run), ..answer }
    }

    fn hold(&self, pod: &Pod, wait: Wait, departure: &Departure, dry_run: bool) -> Answer<Reason> {
        let enforced = departure.enforced;
        let (id, node, Wait { until, rule }) = (pod.id(), &pod.spec.node_name, wait);
        let owner =
            pod.controller().map(|owner| plain(&format!(" of {} {}", owner.kind, owner.name), 320));
        let who = format!("pod {id}{}", owner.unwrap_or_default());
        let (reason, why) = if rule == WaitRule::Dependency {
            (Reason::NeededByJob, format!("node {node} waits for a job that may need {who}"))
        } else {
            (Reason::JobRunning, format!("node {node} waits for {who} to finish"))
        };
        let why = format!("{why}, until {until:.0} at the latest");
        let answer = if enforced {
            let advice = format!("To evict it now, annotate it {LET_FINISH_ANNOTATION}=false");
            Answer::new(reason, &format!("eviction held: {why}. {advice}"))
        } else {
            let message =
                format!("lastcall would have held this eviction, but is in audit mode: {why}");
            Answer::audited(reason, &message)
        };
        let is_new = || match reason {
            Reason::JobRunning => self.fates.held(Happening::EvictionHeld, pod, departure, until),
            _ => self.reported.0.entry_by_ref(&pod.metadata.uid).or_default().is_fresh(),
        };
        if !dry_run && is_new() {
            let event =
                Event::new(EventReason::EvictionHeld, About::Pod(id), node, &answer.message);
            let event = Event { advisory: !enforced, until: Some(until), ..event };
            self.recorder.events.push(event, None);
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
        let key = format!("annotation of {}", pod.metadata.uid);
        if !dry_run && self.reported.0.entry(key).or_default().is_fresh() {
            let (reason, node) = (EventReason::AnnotationNotUnderstood, &pod.spec.node_name);
            self.recorder.events.push(Event::new(reason, About::Pod(id), node, &warning), None);
        }
        Some(warning)
    }
}

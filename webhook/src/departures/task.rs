//! The task of one departing node.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use lastcall_api::HeldJob;
use lastcall_rules::departures::fate::PodOutcome;
use lastcall_rules::departures::tracker::{Context, Step, Tracker};
use lastcall_rules::protocol::peers::Role;
use lastcall_rules::{Departure, Node, Pod, Sources, Way};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::{Departures, jobs, karpenter, news, pods};
use crate::cluster::api::ApiError;
use crate::cluster::pods::{duty, evict, read};
use crate::replacements::Ruling;
use crate::sync::lock;

const TICK: Duration = Duration::from_secs(1);
/// Every drainer tries again well within this time.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
/// The watches of nodes and of pods are this far apart at most.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
/// For the reads before a hand-over.
const CHECKED_WITHIN: Duration = Duration::from_secs(3);

pub struct Task {
    pub(super) of: Arc<Departures>,
    pub(super) node: String,
    pub began: Instant,
    tracker: Mutex<Tracker>,
    /// When a gate last asked, or the plan last had something to wait for.
    wanted: Mutex<Instant>,
    waits: Mutex<Vec<(Arc<Pod>, Timestamp)>>,
    changed: watch::Sender<()>,
    pub(super) is_stale: Notify,
}

impl Task {
    pub(super) fn start(of: &Arc<Departures>, node: &str) -> Arc<Self> {
        let task = Arc::new(Self {
            of: Arc::clone(of),
            node: node.to_owned(),
            began: Instant::now(),
            tracker: Mutex::default(),
            wanted: Mutex::new(Instant::now()),
            waits: Mutex::default(),
            changed: watch::Sender::default(),
            is_stale: Notify::new(),
        });
        let running = Arc::clone(&task);
        let lets_finish = of.member.config.gates.let_finish;
        of.supervisor.spawn("a departing node's task", async move {
            tokio::select! {
                () = running.work() => {}
                never = pods::watch(&running) => match never {},
                never = jobs::store_ends(&running), if lets_finish => match never {},
                never = jobs::read_owners(&running), if lets_finish => match never {},
                never = karpenter::keep_held_until(&running) => match never {},
            }
        });
        task
    }

    pub fn tracker(&self) -> MutexGuard<'_, Tracker> {
        lock(&self.tracker)
    }

    /// Runs `action` with everything that a plan rests on.
    pub fn with<T>(
        &self,
        departure: &Departure,
        action: impl FnOnce(&mut Tracker, Context<'_>) -> T,
    ) -> T {
        let mut tracker = self.tracker();
        self.of.with(departure, |context| action(&mut tracker, context))
    }

    /// Returns once the pods are listed and `is_ready` holds. The caller supplies the deadline.
    pub async fn until(&self, is_ready: impl Fn() -> bool) {
        let is_listed = || self.tracker().is_listed();
        let _ = self.changed.subscribe().wait_for(|()| is_listed() && is_ready()).await;
    }

    /// A read has shown something that the watch has not.
    pub fn list_again(&self) {
        self.is_stale.notify_one();
    }

    pub fn wake(&self) {
        self.changed.send_replace(());
    }

    pub(super) fn keep(&self) {
        *lock(&self.wanted) = Instant::now();
    }

    pub(super) fn waits(&self) -> Vec<HeldJob> {
        let job = |(pod, until): &(Arc<Pod>, Timestamp)| HeldJob {
            node: self.node.clone(),
            pod: pod.id().to_string(),
            until: *until,
        };
        lock(&self.waits).iter().map(job).collect()
    }

    pub(super) fn departure(&self) -> Option<Departure> {
        self.of.member.with(|member, now| member.nodes.departure(&self.node, now.wall))
    }

    async fn work(&self) {
        let (mut changes, mut evictions) = (self.changed.subscribe(), FuturesUnordered::new());
        let (config, mut counted) = (&self.of.member.config, Instant::now());
        // The watch of nodes may not have the cordon yet.
        let unknown = Node::default();
        let mut last =
            Departure::new(config, Sources::beginning(&unknown, Way::Cordon), Timestamp::now());
        let mut was_going = Instant::now();
        loop {
            let step = if let Some(departure) = self.departure() {
                (last, was_going) = (departure, Instant::now());
                let is_first = self.of.roster.role() == Role::First;
                self.with(&last, |tracker, context| tracker.step(context, is_first))
            } else {
                Step { has_workload: true, ..Step::default() }
            };
            let seconds = counted.elapsed().as_secs();
            counted += Duration::from_secs(seconds);
            self.of.recorder.metrics.node_hold_seconds.inc_by(if step.holds_the_node {
                seconds
            } else {
                0
            });
            self.stamp(&last, &step);
            news::report(self, &last, step.news);
            evictions.extend(step.evict.into_iter().map(|pod| self.evict(pod)));
            *lock(&self.waits) = step.waits;

            let patience = if step.has_workload { FORGOTTEN_AFTER } else { SETTLED_AFTER };
            if self.retire(patience, was_going.elapsed() >= SETTLED_AFTER) {
                return self.close(&last);
            }
            let until =
                |at| Duration::try_from(Timestamp::now().duration_until(at)).unwrap_or_default();
            let tick = TICK.min(config.max_taint_age / 4);
            tokio::select! {
                _ = changes.changed() => {}
                Some(()) = evictions.next() => {}
                () = sleep(step.look_again.map_or(tick, until).min(tick)) => {}
            }
        }
    }

    /// Puts into the node's stamp what the other replicas and the remover have to know.
    fn stamp(&self, departure: &Departure, step: &Step) {
        let (of, node) = (&self.of, &self.node);
        let (is_deleting, is_news) = of.member.with(|member, now| {
            let before = member.nodes.stamp(node).cloned();
            member.nodes.follow(node, step, now.wall);
            let is_deleting = member.nodes.get(node).is_some_and(|it| it.deleting);
            (is_deleting, member.nodes.stamp(node) != before.as_ref())
        });
        if is_news {
            of.marker.node_changed(node);
        }
        let can_be_held = departure.remover().held_at_termination.is_some();
        let is_terminating = is_deleting && can_be_held && of.member.config.gates.deletion;
        if is_terminating {
            of.needs_karpenter.notify_one();
        }
        if !step.waits.is_empty()
            || (is_terminating && (step.has_workload || !departure.is_let_go()))
        {
            self.keep();
        }
    }

    /// Under the lock that [`Departures::follow`] takes, so that no gate gets a task that is over.
    fn retire(&self, patience: Duration, is_over: bool) -> bool {
        let mut tasks = lock(&self.of.tasks);
        let patience = if is_over { SETTLED_AFTER } else { patience };
        lock(&self.wanted).elapsed() >= patience && tasks.remove(&self.node).is_some()
    }

    fn close(&self, last: &Departure) {
        let is_open = self
            .of
            .member
            .with(|member, _| member.nodes.get(&self.node).is_some_and(Node::looks_open));
        let outcome = if is_open { PodOutcome::Stayed } else { PodOutcome::Unknown };
        news::report(
            self,
            last,
            self.with(last, |tracker, context| tracker.close(context, outcome)),
        );
    }

    async fn evict(&self, planned: Arc<Pod>) {
        let (Departures { lane, member, replacements, .. }, id) = (&*self.of, planned.id());
        let evicted = async {
            let mut read = read(lane, &id).await?;
            if let Some(pod) = &mut read {
                pod.status.duty = duty(lane, &member.config, pod).await;
            }
            if !self.tracker().confirm(&member.config, &planned, read.clone(), Timestamp::now()) {
                return Ok(false);
            }
            if let Some((pod, departure)) = read.zip(self.departure()) {
                let ruling =
                    replacements.begin(pod, &departure, false, Instant::now() + CHECKED_WITHIN);
                if matches!(ruling.await, Ruling::HandedOver(..) | Ruling::Unchecked(_)) {
                    self.tracker().put_off(&planned, Timestamp::now());
                    return Ok(false);
                }
            }
            evict(lane, &id, None).await.map(|()| true)
        };
        let (node, pod) = (&self.node, id.to_string());
        match Box::pin(evicted).await {
            Ok(false) => return,
            Ok(true) => info!(node, pod, "evicted a pod that the drain leaves behind"),
            Err(ApiError::Refused(status)) if status.code == 403 => {
                let error = ApiError::Refused(status).to_string();
                warn!(node, pod, error, "may not evict a pod that the drain leaves behind");
            }
            Err(error) => {
                debug!(
                    node,
                    pod,
                    error = error.to_string(),
                    "could not evict a pod; will keep trying"
                );
            }
        }
        self.tracker().tried(&planned, Timestamp::now());
    }
}

//! The eviction gate. On a node that is going, it holds the eviction of a job until that has
//! finished, of a service's pod until its replacement is available, and of what those depend on.

mod subject;
mod words;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::departures::Newer;
use lastcall_rules::departures::outlook::{Wait, WaitRule};
use lastcall_rules::departures::replacement::hold_ends;
use lastcall_rules::departures::tracker::{Asked, Context, Tracker};
use lastcall_rules::removers::Drainer;
use lastcall_rules::text::plain;
use lastcall_rules::{CORDON_TAINT, Departure, Node, Pod, Way};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use self::subject::Eviction;
use self::words::Reason;
use super::{Answer, Gate, Review};
use crate::cluster::SharedMember;
use crate::cluster::api::ApiError;
use crate::cluster::nodes::NodeReader;
use crate::cluster::pods::{self, PodLister};
use crate::cluster::programs::Programs;
use crate::departures::{Departures, Task};
use crate::recorder::{About, Event, EventReason, Once, Recorder};
use crate::replacements::{Ruling, UNCHECKED_FOR};

/// For all of an eviction's reads together. The webhook's timeout is 3 s.
const READ_DEADLINE: Duration = Duration::from_secs(2);
/// Time enough for a replica that only stands in to write a stamp.
const STAMPED_WITHIN: Duration = Duration::from_secs(1);
/// Time enough for the evictions that were sent together with a daemon's to hand their pods over.
const HANDED_OVER_WITHIN: Duration = Duration::from_secs(1);
/// Evictions that wait for a read. More are answered as if it had failed.
static WAITING: Semaphore = Semaphore::const_new(512);

pub struct EvictionGate {
    pub member: SharedMember,
    pub nodes: NodeReader,
    pub departures: Arc<Departures>,
    pub pods: Arc<PodLister>,
    pub programs: Programs,
    pub recorder: Arc<Recorder>,
    /// lastcall's own evictions are the plan's, and no replica holds those.
    pub account: String,
}

/// A pod, and what the plan for its node says.
struct Judged {
    pod: Arc<Pod>,
    /// `None` if that node is not going.
    departure: Option<Departure>,
    task: Option<Arc<Task>>,
    /// Where lastcall enforces.
    hold: Option<Wait>,
    at: Timestamp,
    warning: Option<String>,
}

impl Gate for EvictionGate {
    const NAME: &'static str = "eviction";
    const PATH: &'static str = "/admit/eviction";
    type Subject = Eviction;
    type Reason = Reason;

    async fn decide(&self, review: &Review<Eviction>) -> Answer<Reason> {
        if review.user == self.account {
            return Reason::NotWaitedFor.into();
        }
        let (id, deadline) = (&review.subject.pod, Instant::now() + READ_DEADLINE);
        let program = self.programs.of(review.sender.as_ref()).await;
        let drainer = Drainer::of(&review.user, program.as_deref());
        let replacements = &self.departures.replacements;
        let remembered = match replacements.find(id).or_else(|| self.departures.find(id)) {
            Some(pod) => timeout_at(deadline, self.judge(review, pod, None, drainer)).await.ok(),
            None => None,
        };
        let remembered = remembered.and_then(Result::ok);
        if let Some(judged) = remembered.as_ref().filter(|judged| judged.hold.is_some()) {
            return self.answer(review, judged);
        }
        // An eviction cannot be taken back, so it needs a live read.
        let read = match WAITING.try_acquire() {
            Ok(_place) => match timeout_at(deadline, Box::pin(self.read(review, drainer))).await {
                Ok(read) => read.map_err(|error| error.to_string()),
                Err(_) => Err("it could not be read in time".to_owned()),
            },
            Err(_) => Err("too many evictions are being checked at once".to_owned()),
        };
        // That also leaves the pod time for its grace period.
        let is_patient = drainer.can_wait(3 * UNCHECKED_FOR / 2);
        let why = match read {
            Ok(None) => return Reason::NotWaitedFor.into(),
            Ok(Some((judged, pod))) => {
                return match Box::pin(self.replace_first(review, judged, pod, deadline)).await {
                    Ok(judged) => self.answer(review, &judged),
                    Err(why) => words::unchecked(id, &why, is_patient),
                };
            }
            Err(why) => why,
        };
        // Memory may lack the taint or the annotation that would hold this pod.
        let (config, known) = (&self.member.config, remembered.as_ref());
        let departure = known.and_then(|it| it.departure.as_ref());
        let may_be_a_job = drainer.can_wait(Duration::ZERO)
            && config.holds_unchecked_evictions(&id.namespace)
            && departure.is_none_or(|it| it.may_wait_for_jobs(config));
        let is_left_alone = departure.zip(known).is_some_and(|(departure, it)| {
            !departure.is_enforced() || replacements.leaves_alone(departure, &it.pod)
        });
        let is_held =
            may_be_a_job || (is_patient && !is_left_alone && replacements.holds_unchecked(id));
        match known.filter(|_| !is_held) {
            Some(judged) => self.answer(review, judged),
            None => words::unchecked(id, &why, is_held),
        }
    }
}

impl EvictionGate {
    /// Also gives the whole pod.
    async fn read(
        &self,
        review: &Review<Eviction>,
        drainer: Drainer,
    ) -> Result<Option<(Judged, Pod)>, ApiError> {
        let Some(mut pod) = pods::read(&self.nodes.lane, &review.subject.pod).await? else {
            return Ok(None);
        };
        let name = &pod.spec.node_name;
        let is_going =
            self.member.with(|member, _| member.nodes.get(name).is_some_and(|it| !it.looks_open()));
        // The cordon may be only milliseconds old.
        let node = if is_going { None } else { self.nodes.read(name).await? };
        if is_going || node.as_ref().is_some_and(|it| !it.looks_open()) {
            pod.status.duty = pods::duty(&self.nodes.lane, &self.member.config, &pod).await;
        }
        let could_come_back =
            pod.may_be_tied() && pod.tolerates(CORDON_TAINT, Some(""), "NoSchedule");
        let judged = self.judge(review, Arc::new(pod.clone().slimmed()), node, drainer).await?;
        if could_come_back {
            let _ = timeout(STAMPED_WITHIN, self.until_stamped(&judged)).await;
        }
        Ok(Some((judged, pod)))
    }

    /// Hands over a pod whose eviction nothing holds yet. An error says why that is not decided.
    async fn replace_first(
        &self,
        review: &Review<Eviction>,
        mut judged: Judged,
        pod: Pod,
        deadline: Instant,
    ) -> Result<Judged, String> {
        let is_open = judged.hold.is_none() && self.member.config.gates.replace_first;
        let Some(departure) = judged.departure.as_ref().filter(|_| is_open) else {
            return Ok(judged);
        };
        if let Some(task) =
            judged.task.as_ref().filter(|_| pod.serves_its_neighbours() && departure.is_enforced())
        {
            let hold = || {
                task.with(departure, |tracker, context| {
                    tracker.outlook(context, &pod).holds_eviction()
                })
            };
            let is_decided = || {
                hold().is_some()
                    || !task.with(departure, |tracker, context| tracker.may_hand_over(context))
            };
            let _ = timeout_at(
                deadline.min(Instant::now() + HANDED_OVER_WITHIN),
                task.until(is_decided),
            )
            .await;
            judged.hold = hold();
            return Ok(judged);
        }
        let wait = |until| Some(Wait { until, rule: WaitRule::Replacement });
        match self.departures.replacements.begin(pod, departure, review.dry_run, deadline).await {
            Ruling::Passes(warning) => judged.warning = warning,
            Ruling::HandedOver(pod, until) => (judged.pod, judged.hold) = (pod, wait(until)),
            Ruling::WouldHandOver(until) => judged.hold = wait(until),
            Ruling::Unchecked(why) => return Err(why),
        }
        Ok(judged)
    }

    /// Any replica may be asked about the pod's replacement, and has to know of the drain by then.
    async fn until_stamped(&self, Judged { pod, departure, task, hold, .. }: &Judged) {
        let is_due =
            departure.as_ref().is_some_and(|it| it.is_enforced() && *it.way() == Way::Cordon);
        let Some(task) = task.as_ref().filter(|_| is_due && hold.is_none()) else { return };
        let (name, max_age) = (&pod.spec.node_name, self.member.config.max_taint_age);
        self.departures.marker.node_changed(name);
        let is_stamped = || {
            self.member.with(|member, now| {
                let stored = member.nodes.get(name).and_then(|node| node.stamp.readable(now.wall));
                stored.is_some_and(|stamp| stamp.is_draining(max_age, now.wall))
            })
        };
        task.until(is_stamped).await;
    }

    /// `node` is a newer reading than the watch has, if there is one.
    async fn judge(
        &self,
        review: &Review<Eviction>,
        pod: Arc<Pod>,
        node: Option<Node>,
        drainer: Drainer,
    ) -> Result<Judged, ApiError> {
        let (name, config) = (&pod.spec.node_name, &self.member.config);
        let departure = self.member.with(|member, now| {
            if !review.dry_run {
                member.nodes.drain(name, node.as_ref(), drainer.deadline, now.wall);
            }
            let newer =
                Newer { node: node.as_ref(), drainer: drainer.interrupter, ..Newer::default() };
            let departure = member.nodes.departure_as(name, newer, now.wall)?;
            // With a taint, such a drainer says itself that the node is interrupted.
            if drainer.interrupter.is_some() && !review.dry_run && *departure.way() == Way::Cordon {
                member.nodes.interrupt(name, now.wall);
            }
            Some(departure)
        });
        let Some(departure) = departure else {
            // A hand-over goes on when its node reopens, and so may its drain.
            let at = Timestamp::now();
            let until = hold_ends(config, None, &pod, at)
                .filter(|it| at < *it && drainer.can_wait(Duration::ZERO));
            let hold = until.map(|until| Wait { until, rule: WaitRule::Replacement });
            return Ok(Judged { pod, departure: None, task: None, hold, at, warning: None });
        };
        let task = (!review.dry_run).then(|| self.departures.follow(name));
        let needs_neighbours = pod.serves_its_neighbours()
            && departure.with_enforcement(true).may_wait_for_pods(config);
        let (outlook, at) = if let Some(task) = &task {
            if needs_neighbours {
                task.until(|| true).await;
            }
            task.with(&departure, |tracker, context| (tracker.outlook(context, &pod), context.now))
        } else {
            // A dry run starts no task.
            let listed =
                if needs_neighbours { self.pods.unfinished(name).await? } else { Vec::new() };
            self.departures.with(&departure, |context| {
                (Tracker::outlook_among(context, &pod, &listed), context.now)
            })
        };
        Ok(Judged {
            pod,
            departure: Some(departure),
            task,
            hold: outlook.holds_eviction(),
            at,
            warning: None,
        })
    }

    fn answer(&self, review: &Review<Eviction>, judged: &Judged) -> Answer<Reason> {
        let Judged { pod, departure, task, hold, at, warning } = judged;
        let (user, not_understood) = (plain(&review.user, 256), words::not_understood(pod));
        let is_replacing = hold.is_some_and(|wait| wait.rule == WaitRule::Replacement);
        let unless = match departure {
            Some(departure) if !departure.is_enforced() => Some("is in audit mode"),
            // Otherwise `kubectl drain --dry-run=server` would wait for what never begins.
            _ => (is_replacing && !pod.is_being_replaced()).then_some("it is a dry run"),
        };
        let answer = match (hold, departure) {
            (Some(wait), _) => words::held(pod, *wait, unless),
            (None, Some(_)) => Reason::NotWaitedFor.into(),
            (None, None) => Reason::NodeNotDraining.into(),
        };
        let answer = Answer { warning: not_understood.clone().or(warning.clone()), ..answer };
        if is_replacing && unless.is_none() && !review.dry_run {
            self.departures.replacements.asked(pod, &user);
        }
        let Some((departure, task)) = departure.as_ref().zip(task.as_ref()) else { return answer };
        let Asked { is_first, is_news } = task.with(departure, |tracker, context| {
            tracker.asked(Context { now: *at, ..context }, pod, *hold, &user)
        });
        if is_news || (is_first && hold.is_some()) {
            task.wake();
        }
        // A drainer's retries reach every replica.
        let tell = |reason, message: &str, advisory, until| {
            let event = Event::new(reason, About::Pod(pod.id()), &pod.spec.node_name, message);
            let once = Once::named(format!("{} {message}", pod.metadata.uid));
            self.recorder.events.push_once(Event { advisory, until, ..event }, once);
        };
        if let Some(wait) = hold.filter(|_| is_news) {
            tell(EventReason::EvictionHeld, &answer.message, !answer.enforced, Some(wait.until));
        }
        if let Some(warning) = not_understood.as_ref().filter(|_| is_first) {
            tell(EventReason::AnnotationNotUnderstood, warning, false, None);
        }
        answer
    }
}

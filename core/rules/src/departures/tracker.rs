//! What one replica knows of one departing node's pods, and what it does about them next. The
//! server and the simulation both drive it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::fate::PodOutcome;
use super::outlook::{Outlook, Wait, WaitRule};
use super::plan::{Plan, Resident, Termination, plan};
use super::replacement::by_departure;
use super::story::{Hold, Story, has_done_its_work};
pub use super::tracked::{Context, News};
use super::tracked::{Seen, Tracked};
use super::wait::end_to_store;
use crate::config::Config;
use crate::pods::kinds::Duty;
use crate::pods::{Pod, PodId};
use crate::removers::node_claim::NodeClaim;
use crate::time::{later, whole_second};

/// Four times what a kubelet runs.
pub const MAX_PODS: usize = 1000;
/// By then a watch has shown what a review or another watch has.
const SEEN_WITHIN: Duration = Duration::from_secs(2);
const STAND_IN_AFTER: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(4);

/// What to do now. Each action is safe to do twice.
#[derive(Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts, not a state machine")]
pub struct Step {
    /// Answer each with [`Tracker::tried`] or [`Tracker::put_off`].
    pub evict: Vec<Arc<Pod>>,
    pub begins_evicting: bool,
    /// The jobs that are waited for, each with the end of its wait.
    pub waits: Vec<(Arc<Pod>, Timestamp)>,
    /// A gate is keeping the node for one of them, or for a replacement.
    pub holds_the_node: bool,
    /// The hold of the termination has just ended.
    pub has_released: bool,
    pub has_workload: bool,
    pub look_again: Option<Timestamp>,
    pub news: Vec<News>,
}

/// In whole seconds. With `None`, no pod needs the machine past the limit.
#[derive(Clone, Copy, Debug)]
pub struct HeldUntil(pub Option<Timestamp>);

/// What is new about a request to evict a pod.
#[derive(Clone, Copy, Debug, Default)]
pub struct Asked {
    pub is_first: bool,
    /// Nobody has been told of this hold yet.
    pub is_news: bool,
}

#[derive(Debug, Default)]
pub struct Tracker {
    /// The unfinished ones, by `namespace/name`.
    pods: BTreeMap<Box<str>, Tracked>,
    is_listed: bool,
    was_held: bool,
    /// Since when only placements in flight could have held the termination.
    clear_since: Option<Timestamp>,
    news: Vec<News>,
    /// Waits that ended for no known reason, and when. Another watch may be about to show one.
    unexplained: Vec<(News, Timestamp)>,
}

fn key(pod: &PodId) -> Box<str> {
    pod.to_string().into()
}

impl Tracker {
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn clear_since(&self) -> Option<Timestamp> {
        self.clear_since
    }

    /// `None` also while it is not known whether the pod has any work.
    pub fn find(&self, pod: &PodId) -> Option<Arc<Pod>> {
        let tracked = self
            .pods
            .get(&key(pod))
            .filter(|it| it.is_watched() && !it.pod.needs_its_owner_read())?;
        Some(Arc::clone(&tracked.pod))
    }

    /// The UIDs of the jobs that a gate has waited for.
    pub fn held(&self) -> impl Iterator<Item = &str> {
        let held = self.pods.values().filter(|it| it.story.as_deref().is_some_and(Story::is_held));
        held.map(|it| it.pod.metadata.uid.as_str())
    }

    /// The pods of the last whole list are planned for meanwhile.
    pub fn begin_list(&mut self) {
        let listed = self.pods.values_mut().filter(|it| it.seen == Seen::Listed);
        listed.for_each(|it| it.seen = Seen::Earlier);
    }

    pub fn end_list(&mut self) {
        self.is_listed = true;
        self.drop_unseen(|seen| seen == Seen::Earlier);
    }

    /// `is_gone` says that this was the pod's last state.
    pub fn observe(&mut self, config: &Config, mut pod: Pod, is_gone: bool, now: Timestamp) {
        pod.status.duty = self.same(&pod).map_or(Duty::Unknown, |it| it.pod.status.duty);
        let (key, pod) = (key(&pod.id()), Arc::new(pod.slimmed()));
        let is_over = is_gone || pod.is_finished();
        let Some(tracked) = self.track(&key, &pod, Seen::Listed, !is_over) else { return };
        (tracked.pod, tracked.seen) = (Arc::clone(&pod), Seen::Listed);
        let outcome = tracked.story.as_ref().and_then(|it| it.outcome(config, &pod, is_gone, now));
        let news = outcome.and_then(|outcome| tracked.end(outcome));
        self.news.extend(news);
        if is_over {
            self.pods.remove(&key);
        }
    }

    /// The pods whose owners say whether they have any work.
    pub fn with_duties(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.watched().map(|it| &it.pod).filter(|pod| pod.supervisor().is_some())
    }

    /// What a read of the pod's owner has shown.
    pub fn learn(&mut self, pod: &Pod, duty: Duty) {
        if let Some(tracked) = self.same(pod).filter(|it| it.pod.status.duty != duty) {
            Arc::make_mut(&mut tracked.pod).status.duty = duty;
        }
    }

    /// The plan where lastcall enforces, for these pods in place of the watched ones.
    pub fn plan_for<'a>(
        &self,
        context: Context<'_>,
        pods: impl IntoIterator<Item = &'a Pod>,
    ) -> Plan<'a> {
        plan_in(context, pods.into_iter().map(|pod| self.resident(context, pod)))
    }

    pub fn plan(&self, context: Context<'_>) -> Plan<'_> {
        plan_in(context, self.residents(context))
    }

    /// The outlook of a pod whose eviction is being asked for. It may be newer than the watch has it.
    pub fn outlook(&self, context: Context<'_>, pod: &Pod) -> Outlook {
        outlook_among(context, self.resident(context, pod), self.residents(context))
    }

    /// The same for a node that has these pods.
    pub fn outlook_among<'a>(
        context: Context<'_>,
        pod: &'a Pod,
        pods: impl IntoIterator<Item = &'a Pod>,
    ) -> Outlook {
        let resident = |pod| Tracked::resident(None, pod, context);
        outlook_among(context, resident(pod), pods.into_iter().map(resident))
    }

    /// The ends that are to be stored on pods, so that they outlast this replica and this closing.
    pub fn ends_due(&self, context: Context<'_>) -> Vec<(Arc<Pod>, Timestamp)> {
        let Context { config, departure, now, .. } = context;
        let due = |(tracked, it): (&Tracked, Resident<'_>)| {
            let end = end_to_store(config, departure, it.pod, it.around(), now)?;
            Some((Arc::clone(&tracked.pod), end))
        };
        self.watched().zip(self.residents(context)).filter_map(due).collect()
    }

    /// `user` wants the pod evicted. The gate has held that, or would have, or has allowed it.
    pub fn asked(
        &mut self,
        context: Context<'_>,
        pod: &Arc<Pod>,
        hold: Option<Wait>,
        user: &str,
    ) -> Asked {
        let Context { config, departure, now, .. } = context;
        let is_evicted = (hold.is_none() || !departure.is_enforced())
            && config.workload.is_workload(pod, now)
            && !(pod.is_terminating() || has_done_its_work(pod));
        let is_of_note = is_evicted || hold.is_some();
        let outlook = is_evicted.then(|| outlook_among(context, self.resident(context, pod), []));
        if pod.status.duty != Duty::Unknown {
            self.learn(pod, pod.status.duty);
        }
        let Some(tracked) = self.track(&key(&pod.id()), pod, Seen::InReview(now), is_of_note)
        else {
            return Asked::default();
        };
        let (mut news, mut asked) = (None, Asked::default());
        asked.is_first = tracked.asked.is_none();
        tracked.asked.get_or_insert(now);
        match hold {
            Some(wait) if wait.rule == WaitRule::Dependency => asked.is_news = asked.is_first,
            Some(wait) if wait.rule == WaitRule::Replacement => {}
            Some(wait) => {
                news = tracked.hold(context, Hold::Eviction, wait.until);
                asked.is_news = news.is_some() || asked.is_first;
            }
            None => {}
        }
        if let Some(outlook) = outlook {
            let story = tracked.note_eviction(context, outlook);
            (story.allowed, story.requester) = (Some(now), Some(user.to_owned()));
        }
        self.news.extend(news);
        asked
    }

    /// An eviction cannot be taken back, so it needs a live read. True if that shows the pod as it
    /// was planned for. Otherwise the next step goes by the read.
    pub fn confirm(
        &mut self,
        config: &Config,
        planned: &Pod,
        read: Option<Pod>,
        now: Timestamp,
    ) -> bool {
        let version = &planned.metadata.resource_version;
        let read = read.filter(|read| read.metadata.uid == planned.metadata.uid);
        if let Some(read) = &read {
            self.learn(read, read.status.duty);
        }
        let Some(tracked) = self.same(planned) else { return false };
        let is_as_planned = |read: &Pod| {
            read.metadata.resource_version == *version && read.is_job() == planned.is_job()
        };
        if read.as_ref().is_some_and(is_as_planned) {
            tracked.story.iter_mut().for_each(|story| story.allowed = Some(now));
            return true;
        }
        tracked.next_try = Some(now);
        match read {
            Some(read) if tracked.pod.metadata.resource_version == *version => {
                self.observe(config, read, false, now);
            }
            Some(_) => {}
            // The watch may yet show how it ended.
            None => tracked.seen = Seen::InReview(now),
        }
        false
    }

    /// lastcall's own eviction was answered, or could not be sent.
    pub fn tried(&mut self, pod: &Pod, now: Timestamp) {
        let Some(tracked) = self.same(pod) else { return };
        let tried_for = now.duration_since(*tracked.tried.get_or_insert(now)).unsigned_abs();
        tracked.next_try = Some(later(now, tried_for.clamp(FIRST_RETRY, LONGEST_RETRY)));
    }

    /// In place of that, the pod was handed over, or could not be checked.
    pub fn put_off(&mut self, pod: &Pod, now: Timestamp) {
        self.same(pod).into_iter().for_each(|it| it.next_try = Some(later(now, FIRST_RETRY)));
    }

    /// Whether a pod is there whose eviction would begin with a hand-over, as far as can be told.
    pub fn may_hand_over(&self, context: Context<'_>) -> bool {
        let Context { config, departure, now, .. } = context;
        let may =
            |it: Resident<'_>| by_departure(config, departure, it.pod, it.namespace, now).is_ok();
        self.residents(context).any(may)
    }

    /// The first replica evicts at once. The others give it a moment, as one eviction is enough.
    pub fn step(&mut self, context: Context<'_>, is_first: bool) -> Step {
        let Context { config, departure, now, .. } = context;
        if !self.is_listed {
            return Step {
                news: self.take_news(context, SEEN_WITHIN),
                has_workload: true,
                ..Step::default()
            };
        }
        self.drop_unseen(
            |seen| matches!(seen, Seen::InReview(at) if now >= later(at, SEEN_WITHIN)),
        );
        let pods: Vec<_> = self.watched().map(|it| Arc::clone(&it.pod)).collect();
        let residents = self.watched().zip(&pods);
        let plan =
            plan_in(context, residents.map(|(it, pod)| Tracked::resident(Some(it), pod, context)));
        let is_at_the_gate = departure.with_enforcement(true).is_at_the_gate(config);
        let acts = departure.is_enforced();
        let mut step = Step {
            begins_evicting: acts && plan.begins_evicting,
            has_released: self.was_held && !plan.termination.is_held(),
            has_workload: pods.iter().any(|pod| config.workload.is_workload(pod, now)),
            ..Step::default()
        };
        let mut changes = Vec::from_iter(plan.look_again);
        let watched = self.pods.values_mut().filter(|it| it.is_watched());
        for (tracked, planned) in watched.zip(&plan.pods) {
            let wait = planned.job_wait().filter(|_| acts);
            step.waits.extend(wait.map(|wait| (Arc::clone(&tracked.pod), wait.until)));
            if let Some(wait) = planned.gate_wait(departure).filter(|_| is_at_the_gate) {
                self.news.extend(tracked.hold(context, Hold::Termination, wait.until));
            } else if let Some(wait) =
                wait.filter(|_| planned.pod.wait_ends().is_some() && departure.is_draining())
            {
                // Another replica has held its eviction, and may be gone by the time that it ends.
                self.news.extend(tracked.hold(context, Hold::Eviction, wait.until));
            }
            let is_held = wait.is_some() && tracked.story.as_deref().is_some_and(Story::is_held);
            let is_replaced =
                planned.outlook.holds_eviction().is_some_and(|it| it.rule == WaitRule::Replacement);
            step.holds_the_node |= is_held || (acts && is_replaced);
            if acts && planned.evict {
                if !has_done_its_work(planned.pod) {
                    tracked.note_eviction(context, planned.outlook);
                }
                let first_try = if is_first { now } else { later(now, STAND_IN_AFTER) };
                match tracked.next_try.get_or_insert(first_try) {
                    due if *due <= now => {
                        *due = Timestamp::MAX;
                        step.evict.push(Arc::clone(&tracked.pod));
                    }
                    due => changes.push(*due),
                }
            }
        }
        self.was_held = plan.termination.is_held();
        let is_clear = matches!(plan.termination, Termination::Empty | Termination::Insisting);
        self.clear_since = is_clear.then(|| self.clear_since.unwrap_or(now));
        Step {
            look_again: changes.into_iter().min(),
            news: self.take_news(context, SEEN_WITHIN),
            ..step
        }
    }

    /// What the claim should be annotated with in place of what it has.
    pub fn annotation_due(&self, context: Context<'_>, claim: &NodeClaim) -> Option<HeldUntil> {
        let Context { config, departure, .. } = context;
        if !self.is_listed || !departure.is_at_the_gate(config) || departure.is_let_go() {
            return None;
        }
        let until = self.plan(context).held_until.map(whole_second);
        (until != claim.held_until()).then_some(HeldUntil(until))
    }

    /// Ends the stories of the pods that are still there, as nothing follows them any more.
    pub fn close(&mut self, context: Context<'_>, outcome: PodOutcome) -> Vec<News> {
        for tracked in self.pods.values_mut() {
            let has_gone = self.is_listed && !tracked.is_watched();
            self.news.extend(if has_gone { tracked.end_unseen() } else { tracked.end(outcome) });
        }
        self.take_news(context, Duration::ZERO)
    }

    fn take_news(&mut self, context: Context<'_>, patience: Duration) -> Vec<News> {
        let Context { departure, now, .. } = context;
        self.unexplained.extend(self.news.drain(..).map(|news| (news, now)));
        let is_ready = |(News { pod, story, outcome, ended_by }, at): &mut (News, Timestamp)| {
            let was_stopped = matches!(outcome, Some(PodOutcome::Evicted | PodOutcome::Deleted))
                && story.prediction.is_none();
            // No kubelet is there to stop it, so the machine has.
            if was_stopped && story.is_held() && departure.is_down() {
                *outcome = Some(PodOutcome::Lost);
                return true;
            }
            *ended_by = story.ended_by(pod, departure, *at).filter(|_| was_stopped);
            !(was_stopped && story.hold.is_some() && ended_by.is_none())
                || now >= later(*at, patience)
        };
        self.unexplained.extract_if(.., is_ready).map(|(news, _)| news).collect()
    }

    fn watched(&self) -> impl Iterator<Item = &Tracked> {
        self.pods.values().filter(|it| it.is_watched())
    }

    fn residents<'a>(&'a self, context: Context<'_>) -> impl Iterator<Item = Resident<'a>> {
        self.watched().map(move |it| Tracked::resident(Some(it), &it.pod, context))
    }

    fn resident<'a>(&self, context: Context<'_>, pod: &'a Pod) -> Resident<'a> {
        let tracked = self.pods.get(&key(&pod.id()));
        Tracked::resident(
            tracked.filter(|it| it.pod.metadata.uid == pod.metadata.uid),
            pod,
            context,
        )
    }

    fn same(&mut self, pod: &Pod) -> Option<&mut Tracked> {
        self.pods.get_mut(&key(&pod.id())).filter(|it| it.pod.metadata.uid == pod.metadata.uid)
    }

    /// The pod's entry, which takes the place of a namesake's if `may_add`.
    fn track(
        &mut self,
        key: &str,
        pod: &Arc<Pod>,
        seen: Seen,
        may_add: bool,
    ) -> Option<&mut Tracked> {
        if may_add && self.same(pod).is_none() {
            let namesake = self.pods.remove(key);
            self.news.extend(namesake.and_then(|mut it| it.end_unseen()));
            if self.pods.len() < MAX_PODS {
                self.pods.insert(key.into(), Tracked::new(Arc::clone(pod), seen));
            }
        }
        self.same(pod)
    }

    fn drop_unseen(&mut self, is_gone: impl Fn(Seen) -> bool) {
        let gone = self.pods.extract_if(.., |_, tracked| is_gone(tracked.seen));
        self.news.extend(gone.filter_map(|(_, mut tracked)| tracked.end_unseen()));
    }
}

fn plan_in<'a>(
    Context { config, departure, now, .. }: Context<'_>,
    residents: impl Iterator<Item = Resident<'a>>,
) -> Plan<'a> {
    plan(config, &departure.with_enforcement(true), &residents.collect::<Vec<_>>(), now)
}

fn outlook_among<'a>(
    context: Context<'_>,
    asked: Resident<'a>,
    all: impl IntoIterator<Item = Resident<'a>>,
) -> Outlook {
    let asked = Resident { asked: asked.asked.or(Some(context.now)), ..asked };
    let others = all.into_iter().filter(|it| it.pod.metadata.uid != asked.pod.metadata.uid);
    let plan = plan_in(context, [asked].into_iter().chain(others));
    plan.pods.first().map_or(Outlook::NotWorkload, |it| it.outlook)
}

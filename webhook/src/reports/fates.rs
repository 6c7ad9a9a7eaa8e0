//! Follows each pod that a gate has waited for or let be evicted, until its end is seen.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use lastcall_api::{Fate, Happening, RecordEntry, RecordedPod};
use lastcall_rules::fate::{EndedBy, PodOutcome, Prediction, Rulings, has_done_its_work};
use lastcall_rules::loss::{is_at_risk, is_job};
use lastcall_rules::text::plain;
use lastcall_rules::{Departure, Outlook, Pod, PodId};
use moka::sync::Cache;
use tokio::time::sleep;

use crate::cluster::api::Lane;
use crate::cluster::node_pods::NodePods;
use crate::cluster::{SharedMember, pods};
use crate::recorder::Recorder;
use crate::sync::lock;

/// With more, the record has a gap.
const MAX_PODS: usize = 20_000;
const MAX_LET_IN: u64 = 5000;
const TICK: Duration = Duration::from_secs(1);
/// By then a node's watch has its first list, and an eviction that was allowed is stored.
const SETTLED_AFTER: SignedDuration = SignedDuration::from_secs(2);
const READS_A_TICK: usize = 64;
const READS_AT_ONCE: usize = 4;

struct Followed {
    pod: RecordedPod,
    node: String,
    since: Timestamp,
    rulings: Rulings,
    /// How it was waited for, or would have been.
    hold: Option<Happening>,
    prediction: Option<Prediction>,
    is_at_risk: bool,
    is_job: bool,
    requester: Option<String>,
    taint: Option<String>,
}

pub struct Fates {
    member: SharedMember,
    recorder: Arc<Recorder>,
    /// Both by the pod's UID.
    followed: Mutex<HashMap<String, Box<Followed>>>,
    let_in: Cache<String, ()>,
}

impl Followed {
    fn is_held(&self) -> bool {
        self.hold.is_some() && self.prediction.is_none()
    }

    /// The message names no pod, so that a reader can share it among a node's entries.
    fn entry(&self, kind: Happening, message: &str, fate: Fate) -> RecordEntry {
        let entry = RecordEntry {
            advisory: self.prediction.is_some(),
            requester: self.requester.clone(),
            taint: self.taint.clone(),
            until: self.hold.and(self.rulings.limit),
            ..RecordEntry::new(kind, &self.node, message, Timestamp::now())
        };
        entry.about([self.pod.clone().with(Fate { prediction: self.prediction, ..fate })], 1)
    }
}

impl Fates {
    pub fn new(member: SharedMember, recorder: Arc<Recorder>) -> Self {
        Self { member, recorder, followed: Mutex::default(), let_in: Cache::new(MAX_LET_IN) }
    }

    /// A gate waits for the job, or would but for audit mode. True the first time.
    pub fn held(
        &self,
        kind: Happening,
        pod: &Pod,
        departure: &Departure,
        until: Timestamp,
    ) -> bool {
        let entry = self.follow(pod, departure, |followed| {
            followed.rulings.limit = Some(until);
            if followed.hold.replace(kind).is_some() {
                return None;
            }
            followed.prediction = followed.prediction.and(Some(Prediction::WaitedFor));
            let waits = if departure.enforced { "waits" } else { "would have waited" };
            let message = format!("node {} {waits} for the job to finish", followed.node);
            let saved = followed.is_at_risk && !departure.enforced;
            Some(followed.entry(kind, &message, Fate { saved, ..Fate::default() }))
        });
        entry.flatten().map(|entry| self.recorder.record.note(entry)).is_some()
    }

    /// The eviction that `user` sent is going ahead, unless a disruption budget refuses it. With no
    /// user, lastcall has yet to send one, and the pod may be gone by then.
    pub fn evicting(&self, pod: &Pod, departure: &Departure, outlook: Outlook, user: Option<&str>) {
        let now = Timestamp::now();
        if pod.is_terminating()
            || has_done_its_work(pod)
            || !self.member.config.workload.is_workload(pod, now)
        {
            return;
        }
        self.follow(pod, departure, |Followed { rulings, requester, .. }| {
            if let Some(user) = user {
                (rulings.allowed, *requester) = (Some(now), Some(plain(user, 256)));
            }
            if let Outlook::Evicted(eviction) = outlook
                && departure.enforced
            {
                rulings.by_lastcall |= eviction.by_lastcall;
                rulings.limit = eviction.after.map(|wait| wait.until).or(rulings.limit);
            }
        });
    }

    /// The remover will end these pods by then, whatever lastcall says.
    pub fn deadline(&self, pods: &[Arc<Pod>], deadline: Timestamp) {
        let mut all = lock(&self.followed);
        for pod in pods {
            if let Some(followed) = all.get_mut(&pod.metadata.uid) {
                followed.rulings.deadline = Some(deadline);
            }
        }
    }

    /// The placement gate has let it onto a closed node on purpose.
    pub fn let_in(&self, uid: &str) {
        self.let_in.insert(uid.to_owned(), ());
    }

    pub fn was_let_in(&self, pod: &Pod) -> bool {
        self.let_in.contains_key(&pod.metadata.uid)
    }

    /// The UIDs of the pods whose eviction from this node is held.
    pub fn held_on(&self, node: &str) -> HashSet<String> {
        let all = lock(&self.followed);
        let held = all.iter().filter(|(_, it)| it.node == node && it.is_held());
        held.map(|(uid, _)| uid.clone()).collect()
    }

    fn follow<T>(
        &self,
        pod: &Pod,
        departure: &Departure,
        change: impl FnOnce(&mut Followed) -> T,
    ) -> Option<T> {
        let (mut all, now) = (lock(&self.followed), Timestamp::now());
        if all.len() >= MAX_PODS && !all.contains_key(&pod.metadata.uid) {
            self.recorder.record.missed_something();
            return None;
        }
        let followed = all.entry(pod.metadata.uid.clone()).or_insert_with(|| {
            let draining = Departure { lapsed: false, ..departure.clone() };
            Box::new(Followed {
                pod: pod.into(),
                node: pod.spec.node_name.clone(),
                since: now,
                rulings: Rulings::default(),
                hold: None,
                prediction: (!departure.enforced).then_some(Prediction::Evicted),
                is_at_risk: is_at_risk(&self.member.config, &draining, pod, None, now),
                is_job: is_job(pod),
                requester: None,
                taint: departure.taint().map(|taint| taint.key.clone()),
            })
        });
        followed.rulings.deadline = departure.deadline.or(followed.rulings.deadline);
        Some(change(followed))
    }

    /// For each change to a pod on a node that is being drained.
    pub fn seen(&self, pod: &Pod, is_gone: bool) {
        let (uid, now) = (&pod.metadata.uid, Timestamp::now());
        let Some(rulings) = lock(&self.followed).get(uid).map(|it| it.rulings) else { return };
        let Some(outcome) = rulings.outcome(&self.member.config, pod, is_gone, now) else { return };
        let departure =
            self.member.with(|member, _| member.nodes.departure(&pod.spec.node_name, now));
        self.end(uid, outcome, rulings.ended_by(pod, departure.as_ref(), now));
    }

    fn end(&self, uid: &str, outcome: PodOutcome, ended_by: Option<EndedBy>) {
        let Some(followed) = lock(&self.followed).remove(uid) else { return };
        let (kind, what) = match outcome {
            PodOutcome::Evicted => (Happening::PodEvicted, "the pod was evicted from"),
            // Nothing happened that lastcall had a part in.
            _ if followed.hold.is_none() => return,
            PodOutcome::Finished if followed.is_held() => {
                (Happening::JobFinished, "the job finished on")
            }
            _ => (Happening::WaitEnded, "the job is no longer waited for on"),
        };
        // An eviction that would have come anyway saves nothing.
        let is_our_doing = outcome != PodOutcome::Evicted || followed.rulings.by_lastcall;
        let fate = Fate {
            outcome: Some(outcome),
            ended_by: ended_by
                .filter(|_| matches!(outcome, PodOutcome::Evicted | PodOutcome::Deleted))
                .filter(|_| followed.prediction.is_none()),
            saved: followed.is_at_risk
                && match followed.prediction {
                    None => is_our_doing && outcome.saves(followed.is_job),
                    Some(prediction) => prediction == Prediction::WaitedFor,
                },
            ..Fate::default()
        };
        self.recorder.ended(followed.entry(kind, &format!("{what} node {}", followed.node), fate));
    }

    /// Settles the pods that no watch shows: they went before it began, or it is over.
    pub async fn settle(self: Arc<Self>, watched: Arc<NodePods>, lane: Lane) -> Infallible {
        loop {
            sleep(TICK).await;
            let unseen = self.unseen(&watched);
            let is_going: HashMap<&str, Option<bool>> = self.member.with(|member, _| {
                let going = |node| member.nodes.get(node).map(|node| !node.looks_open());
                unseen.iter().map(|it| (&*it.node, going(&it.node))).collect()
            });
            let mut to_read = Vec::new();
            for pod in &unseen {
                let is_going = is_going.get(&*pod.node).copied().flatten();
                let if_running = match is_going {
                    Some(false) => Some(PodOutcome::Stayed),
                    Some(true) if pod.is_node_watched || pod.is_waited_for => None,
                    _ => Some(PodOutcome::Unknown),
                };
                if pod.was_allowed || (pod.is_node_watched && if_running.is_none()) {
                    to_read.push((pod.id.clone(), if_running));
                } else if let Some(outcome) = if_running {
                    self.end(pod.id.uid.as_deref().unwrap_or_default(), outcome, None);
                }
            }
            let reads = stream::iter(to_read).take(READS_A_TICK);
            let read = |(pod, if_running)| self.read(&lane, pod, if_running);
            reads.for_each_concurrent(READS_AT_ONCE, read).await;
        }
    }

    fn unseen(&self, watched: &NodePods) -> Vec<Unseen> {
        let (watched, now) = (watched.all(), Timestamp::now());
        let nodes: HashSet<&str> = watched.iter().map(|(node, _)| &**node).collect();
        let pods = watched.iter().flat_map(|(_, pods)| pods);
        let pods: HashSet<&str> = pods.map(|pod| &*pod.metadata.uid).collect();
        let is_waited_for = |it: &Followed| it.is_held() && Some(now) < it.rulings.limit;
        let all = lock(&self.followed);
        let waiting = all.values().filter(|it| is_waited_for(it)).map(|it| &it.node);
        let waiting = waiting.collect::<HashSet<_>>().len() as u64;
        self.recorder.metrics.node_hold_seconds.inc_by(TICK.as_secs() * waiting);
        let unseen = all.iter().filter(|(uid, it)| {
            !pods.contains(uid.as_str()) && now.duration_since(it.since) >= SETTLED_AFTER
        });
        let unseen = unseen.map(|(_, it)| Unseen {
            id: PodId::from(&it.pod),
            node: it.node.clone(),
            is_node_watched: nodes.contains(&*it.node),
            is_waited_for: is_waited_for(it),
            was_allowed: it.rulings.allowed.is_some(),
        });
        unseen.collect()
    }

    async fn read(&self, lane: &Lane, id: PodId, if_running: Option<PodOutcome>) {
        let uid = id.uid.as_deref().unwrap_or_default();
        let Ok(pod) = pods::read(lane, &id).await else { return };
        if let Some(pod) = pod.filter(|pod| id.is(pod)) {
            self.seen(&pod, false);
            if_running.inspect(|outcome| self.end(uid, *outcome, None));
            return;
        }
        let Some(rulings) = lock(&self.followed).get(uid).map(|it| it.rulings) else { return };
        let outcome = rulings.allowed.map_or(PodOutcome::Unknown, |_| PodOutcome::Evicted);
        self.end(uid, outcome, rulings.ended_by(&Pod::default(), None, Timestamp::now()));
    }
}

struct Unseen {
    id: PodId,
    node: String,
    is_node_watched: bool,
    is_waited_for: bool,
    was_allowed: bool,
}

//! Reports the workload that was still on a node when the node was deleted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::{Fate, Happening, RecordEntry, RecordedPod};
use lastcall_rules::departures::fate::PodOutcome;
use lastcall_rules::departures::loss::{Cause, Known, Loss};
use lastcall_rules::{Node, Pod, Removed};
use moka::sync::Cache;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::clearance::{Clearances, Cover};
use crate::cluster::SharedMember;
use crate::cluster::api::ApiError;
use crate::cluster::pods::{Phases, PodLister};
use crate::departures::Departures;
use crate::recorder::{About, Event, EventReason, Once, Recorder};

const MAX_LET_IN: u64 = 5000;
const MAX_REMOVALS_WAITING: usize = 5000;
/// As many as a kubelet runs. More are only counted.
const PODS_NAMED: usize = 250;
/// Kubernetes deletes a removed node's pods after about 40 s, so there is no use in trying longer.
const ATTEMPTS: u32 = 10;
const RETRY: Duration = Duration::from_secs(3);
/// An autoscaler may delete a node before the watch has brought this member the verdict.
const VERDICT_LAG: Duration = Duration::from_secs(1);
/// Where each list would be a scan, these share one sweep.
const LISTS_AT_ONCE: usize = 512;

#[derive(Default)]
struct Lost {
    count: u64,
    /// Each with its loss if the node had no clearance from a caller, and if it had one.
    named: Vec<(RecordedPod, [Loss; 2])>,
}

pub struct Losses {
    member: SharedMember,
    pods: Arc<PodLister>,
    clearances: Arc<Clearances>,
    recorder: Arc<Recorder>,
    departures: Arc<Departures>,
    /// The UIDs of the pods that the placement gate has let onto a closed node on purpose.
    pub let_in: Cache<Box<str>, ()>,
    /// A permit for each removed node whose pods have yet to be listed.
    removals: Arc<Semaphore>,
    listing: Semaphore,
}

impl Losses {
    pub fn new(
        departures: &Arc<Departures>,
        pods: Arc<PodLister>,
        clearances: Arc<Clearances>,
    ) -> Self {
        Self {
            member: departures.member.clone(),
            pods,
            clearances,
            recorder: Arc::clone(&departures.recorder),
            departures: Arc::clone(departures),
            let_in: Cache::new(MAX_LET_IN),
            removals: Arc::new(Semaphore::new(MAX_REMOVALS_WAITING)),
            listing: Semaphore::new(LISTS_AT_ONCE),
        }
    }

    pub fn node_removed(self: &Arc<Self>, name: &str, gone: Removed) {
        let (node, held) = (gone.node.clone(), self.departures.held_on(name));
        self.recorder.streaks.forget_node(name);
        let (removed, noticed) = (self.member.moment(), Timestamp::now());
        let cover = self.clearances.cover(name, &node, removed);
        let Ok(place) = Arc::clone(&self.removals).try_acquire_owned() else {
            self.recorder.metrics.nodes_removed(cover.is_some()).inc();
            self.recorder.record.missed_something();
            return warn!(
                node = name,
                "too many nodes removed at once to look for this one's pods"
            );
        };
        let (losses, name) = (Arc::clone(self), name.to_owned());
        self.departures.supervisor.spawn("the search for lost pods", async move {
            let cover = async {
                if cover.is_some() {
                    return cover;
                }
                sleep(VERDICT_LAG).await;
                losses.clearances.cover(&name, &node, removed)
            };
            let lost = losses.list_with_retries(&name, Arc::new((gone, held)), noticed);
            let (cover, lost) = tokio::join!(cover, lost);
            losses.recorder.metrics.nodes_removed(cover.is_some()).inc();
            if cover.is_none() {
                info!(node = name, "node removed without a clearance");
            }
            let removed = format!("node {name} was removed");
            losses.recorder.record.note(entry(
                Happening::NodeRemoved,
                &name,
                &node,
                cover.as_ref(),
                &removed,
            ));
            match lost {
                Ok(lost) if lost.count > 0 => losses.claim(name, &node, lost, cover),
                Ok(_) => {}
                Err(error) => {
                    losses.recorder.record.missed_something();
                    warn!(node = name, error = error.to_string(), "cannot look for lost pods");
                }
            }
            drop(place);
        });
    }

    /// `gone` has the UIDs of the pods whose eviction from the node was held.
    async fn list_with_retries(
        self: &Arc<Self>,
        node: &str,
        gone: Arc<(Removed, HashSet<String>)>,
        noticed: Timestamp,
    ) -> Result<Lost, ApiError> {
        let (losses, name) = (Arc::clone(self), node.to_owned());
        let collect = move |lost: &mut Lost, pod: &Pod| {
            let (Self { member, departures, let_in, .. }, (removed, held)) = (&*losses, &*gone);
            let name_is_reused = || member.with(|member, _| member.nodes.get(&name).is_some());
            // Clocks differ, so a pod's time alone must not excuse it: the last pod is the one that matters.
            let was_there = pod.arrived_at().is_none_or(|at| at <= noticed) || !name_is_reused();
            let is_counted = || losses.recorder.outcomes.has_counted(&pod.into(), PodOutcome::Lost);
            if was_there && !is_counted() && member.config.workload.is_workload(pod, noticed) {
                lost.count += 1;
                let namespace = departures.namespaces.of(pod);
                let let_in = let_in.contains_key(pod.metadata.uid.as_str());
                let held = held.contains(&pod.metadata.uid);
                let judge = |cleared| {
                    let known = Known { namespace, let_in, held, cleared };
                    Loss::of(&member.config, removed, pod, known, noticed)
                };
                let has_room = lost.named.len() < PODS_NAMED;
                lost.named.extend(has_room.then(|| (pod.into(), [false, true].map(judge))));
            }
        };
        let mut attempt = 1;
        loop {
            let turn = self.listing.acquire().await;
            match Box::pin(self.pods.fold(node, Phases::Unfinished, collect.clone())).await {
                Err(_) if attempt < ATTEMPTS => attempt += 1,
                listed => return listed,
            }
            drop(turn);
            sleep(RETRY).await;
        }
    }

    /// Every member finds the same pods. The one whose event on the node is stored reports them,
    /// so each is counted once however many of their own events there is room for.
    fn claim(&self, name: String, node: &Node, lost: Lost, cover: Option<Cover>) {
        let is_cleared = cover.as_ref().is_some_and(|cover| cover.full);
        let judged = |(pod, [uncleared, cleared]): (RecordedPod, [Loss; 2])| {
            let Loss { cause, prediction, saved } = if is_cleared { cleared } else { uncleared };
            let outcome = Some(PodOutcome::Lost);
            (
                pod.with(Fate {
                    outcome,
                    cause: Some(cause),
                    prediction,
                    saved,
                    ..Fate::default()
                }),
                cause,
            )
        };
        let (count, judged) = (lost.count, lost.named.into_iter().map(judged).collect::<Vec<_>>());
        let causes = judged.iter().map(|(_, cause)| *cause);
        let cause = causes.min_by_key(|cause| !cause.is_preventable()).unwrap_or(Cause::Other);
        let named = cover.as_ref().map(|cover| format!(" (clearance {})", cover.clearance));
        let named = named.unwrap_or_default();
        let pods = if count == 1 { "pod" } else { "pods" };
        let message = format!(
            "node {name} was deleted with {count} workload {pods} on it. {}{named}",
            cause.advice()
        );
        let event = Event::new(EventReason::WorkloadLost, About::Node, &name, &message);
        let pods = judged.iter().map(|(pod, _)| pod.clone());
        let entry = entry(Happening::PodLost, &name, node, cover.as_ref(), &message);
        let entry = RecordEntry { cause: Some(cause), ..entry };
        self.recorder.record.note(entry.about(pods, count.try_into().unwrap_or(usize::MAX)));
        let recorder = Arc::clone(&self.recorder);
        let report = Box::new(move || {
            recorder.metrics.pods_lost(cover.is_some()).inc_by(count);
            let clearance = cover.map(|cover| cover.clearance);
            for (pod, cause) in judged {
                let owner = pod.owner.as_ref().map(|owner| owner.replacen('/', " ", 1));
                let owned_by = owner.as_deref().unwrap_or("no owner");
                let message = format!(
                    "node {name} was deleted with pod {pod} ({owned_by}) on it. {}{named}",
                    cause.advice()
                );
                warn!(
                    reason = "PodLost",
                    node = name,
                    pod = pod.to_string(),
                    owner,
                    clearance,
                    "{message}"
                );
                recorder.events.push(
                    Event::new(EventReason::PodLost, About::Pod((&pod).into()), &name, &message),
                    None,
                );
            }
        });
        self.recorder
            .events
            .push_once(event, Once { identity: format!("lost {}", node.uid), report });
    }
}

fn entry(
    kind: Happening,
    name: &str,
    node: &Node,
    cover: Option<&Cover>,
    message: &str,
) -> RecordEntry {
    RecordEntry {
        node_uid: Some(node.uid.to_string()),
        taint: node.taints.first().map(|taint| taint.key.clone()),
        clearance: cover.map(|cover| cover.clearance.clone()),
        ..RecordEntry::new(kind, name, message, Timestamp::now())
    }
}

//! The placement gate: makes the live reads that the rules ask for.

mod subject;
mod words;

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use jiff::Timestamp;
use lastcall_api::{CANARY_MESSAGE, CANARY_POD, Fate, RecordedPod};
use lastcall_rules::departures::fate::{Harm, PodOutcome, Prediction};
use lastcall_rules::departures::landing::Arrival;
use lastcall_rules::gates::placement::{
    Allowed, Company, Evidence, Need, Placement, Read, Route, Ruling,
};
use lastcall_rules::{Pod, PodId};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use self::words::{Reason, word};
use super::{Answer, Gate, Review};
use crate::cluster::SharedMember;
use crate::cluster::api::{ApiError, Lane};
use crate::cluster::nodes::NodeReader;
use crate::cluster::pods::{self, Phases, PodLister};
use crate::cluster::volumes;
use crate::departures::Departures;
use crate::recorder::Recorder;
use crate::reports::lost::Losses;
use crate::reports::unplaced::Unplaced;

/// For all of a placement's reads together: half the webhook's timeout.
const READ_DEADLINE: Duration = Duration::from_millis(1500);
/// Reviews that wait for a read. With more than this, a read counts as failed at once.
static WAITING: Semaphore = Semaphore::const_new(512);

pub struct PlacementGate {
    pub member: SharedMember,
    pub lane: Lane,
    pub nodes: NodeReader,
    pub pods: Arc<PodLister>,
    pub departures: Arc<Departures>,
    pub recorder: Arc<Recorder>,
    pub losses: Arc<Losses>,
    pub unplaced: Arc<Unplaced>,
    /// The node in this release's own canaries.
    pub canary_node: String,
}

impl Gate for PlacementGate {
    const NAME: &'static str = "placement";
    const PATH: &'static str = "/admit/placement";
    type Subject = Placement;
    type Reason = Reason;

    async fn decide(&self, review: &Review<Placement>) -> Answer<Reason> {
        let placement = &review.subject;
        if is_canary(placement) {
            // Another release must not take this one's answer for proof of its own webhooks.
            let is_ours = [CANARY_POD, &self.canary_node].contains(&&*placement.node);
            return if is_ours {
                Answer::new(Reason::Canary, CANARY_MESSAGE)
            } else {
                Reason::NotWorkload.into()
            };
        }
        match self.admit(placement, &Evidence::default()) {
            Ok(ruling @ Ruling::Allow(_)) => word(&ruling, placement),
            // Boxed, so that the usual placement does not carry the state of API calls around.
            first_try => Box::pin(self.investigate(placement, first_try)).await,
        }
    }

    fn missed_one(&self) {
        self.member.missed_a_placement();
    }
}

pub(super) fn is_canary(placement: &Placement) -> bool {
    let is_binding = matches!(placement.route, Route::Binding(_));
    placement.dry_run && is_binding && *placement.pod.name == *CANARY_POD
}

impl PlacementGate {
    fn admit(&self, placement: &Placement, evidence: &Evidence) -> Result<Ruling, Need> {
        let ruling = self.member.with(|member, now| member.admit(placement, evidence, now));
        if let Ok(Ruling::Allow(Allowed::Insisted | Allowed::Companion)) = ruling
            && let Some(uid) = placement.pod.uid.as_ref().filter(|_| !placement.dry_run)
        {
            self.losses.let_in.insert(uid.clone(), ());
        }
        ruling
    }

    async fn investigate(
        &self,
        placement: &Placement,
        mut tried: Result<Ruling, Need>,
    ) -> Answer<Reason> {
        let deadline = Instant::now() + READ_DEADLINE;
        let mut evidence = Evidence::default();
        let ruling = loop {
            match tried {
                Ok(ruling) => break ruling,
                Err(need) => self.gather(placement, need, &mut evidence, deadline).await,
            }
            tried = self.admit(placement, &evidence);
        };
        self.departures.node_changed(&placement.node);
        let answer = word(&ruling, placement);
        if matches!(ruling, Ruling::Deny(_) | Ruling::WouldDeny(_))
            && !placement.dry_run
            && let Some((id, pod)) = self.rejected_pod(placement, evidence, deadline).await
        {
            let now = self.member.moment();
            let recorded = self.kept_off(placement, &id, pod.as_ref(), answer.enforced);
            self.recorder.rejection(&id, recorded, &placement.node, &answer.message, now);
            if answer.enforced && matches!(placement.route, Route::Binding(_)) {
                self.unplaced.denied(&id, &placement.node, now);
            }
        }
        answer
    }

    async fn gather(
        &self,
        placement: &Placement,
        need: Need,
        evidence: &mut Evidence,
        deadline: Instant,
    ) {
        let pod = |pod| read(pods::read(&self.lane, pod), deadline);
        match &need {
            Need::Node => {
                evidence.node = Some(read(self.nodes.read(&placement.node), deadline).await);
            }
            Need::Pod => evidence.pod = Some(pod(&placement.pod).await),
            Need::Creator(creator) => evidence.creator = Some(pod(creator).await),
            Need::Tie => {
                evidence.tie = Some(match &evidence.pod {
                    Some(Read::Found(pod)) => {
                        read(volumes::is_tied(&self.member, &self.lane, pod).map_ok(Some), deadline)
                            .await
                    }
                    _ => Read::Failed,
                });
            }
            Need::Company => {
                let (asked, rule) = (placement.clone(), self.member.config.workload);
                let count = move |found: &mut Company, pod: &_| {
                    found.count(&asked, pod, rule, Timestamp::now());
                };
                let listed =
                    self.pods.fold(&placement.node, Phases::Unfinished, count).map_ok(Some);
                evidence.company = Some(read(listed, deadline).await);
            }
        }
    }

    /// The pod to put the event on, and the pod itself if it was read. `kubectl describe` finds
    /// events by UID, which a Binding may lack.
    async fn rejected_pod(
        &self,
        placement: &Placement,
        mut evidence: Evidence,
        deadline: Instant,
    ) -> Option<(PodId, Option<Pod>)> {
        if placement.pod.uid.is_none() && evidence.pod.is_none() {
            self.gather(placement, Need::Pod, &mut evidence, deadline).await;
        }
        match (evidence.pod, &placement.route) {
            (Some(Read::Found(pod)), _) => Some((pod.id(), Some(pod))),
            (Some(Read::Missing), _) => None,
            (_, Route::Create { pod, .. }) => Some((placement.pod.clone(), Some((**pod).clone()))),
            (_, Route::Binding(_)) => Some((placement.pod.clone(), None)),
        }
    }

    /// The pod for the record, with what its denial means for it.
    fn kept_off(
        &self,
        placement: &Placement,
        id: &PodId,
        pod: Option<&Pod>,
        enforced: bool,
    ) -> RecordedPod {
        let (config, now) = (&self.member.config, Timestamp::now());
        let is_binding = matches!(placement.route, Route::Binding(_));
        let arrival = Some(if is_binding { Arrival::Binding } else { Arrival::Created });
        let (departure, exists) = self.member.with(|member, _| {
            (
                member.nodes.departure(&placement.node, now),
                member.nodes.get(&placement.node).is_some(),
            )
        });
        // A node that is closed ahead of its taint has yet to be drained, which would evict the pod.
        let harm = |pod| {
            departure.map_or(Harm::seen(pod, exists), |it| {
                Harm::foreseen(config, &it, pod, arrival, now)
            })
        };
        let named = RecordedPod::from(id);
        RecordedPod {
            owner: pod.and_then(Pod::owner),
            uid: named.uid.filter(|_| is_binding || !enforced),
            fate: Some(Fate {
                outcome: enforced.then_some(PodOutcome::KeptOff),
                prediction: (!enforced).then_some(Prediction::KeptOff),
                saved: pod.is_some_and(|pod| harm(pod).is_averted_by(PodOutcome::KeptOff)),
                ..Fate::default()
            }),
            ..named
        }
    }
}

async fn read<T>(
    call: impl Future<Output = Result<Option<T>, ApiError>>,
    deadline: Instant,
) -> Read<T> {
    let Ok(_place) = WAITING.try_acquire() else { return Read::Failed };
    match timeout_at(deadline, call).await {
        Ok(Ok(Some(found))) => Read::Found(found),
        Ok(Ok(None)) => Read::Missing,
        _ => Read::Failed,
    }
}

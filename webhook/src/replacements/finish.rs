//! The task that brings one Deployment's hand-overs to their end.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::departures::replacement::hold_ends;
use lastcall_rules::departures::succession::{Census, Next, next, waits_with_no_census};
use lastcall_rules::pods::deployment::Deployment;
use lastcall_rules::protocol::peers::Role;
use lastcall_rules::{Departure, Pod};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use super::news::{self, Ending};
use super::{Followed, Key, Replacements, deployment, same_as};
use crate::cluster::api::{ApiError, Outage};
use crate::cluster::pods;
use crate::sync::lock;

static TURNS: Semaphore = Semaphore::const_new(8);
const TICK: Duration = Duration::from_secs(1);
/// One replica's eviction is enough, so the others give the first a moment.
const STAND_IN_AFTER: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// In case a watch has fallen silent.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
/// Between two lists, for each pod of the Deployment.
const PAUSE_PER_POD: Duration = Duration::from_millis(2);

/// What one look at the Deployment has come to.
struct Look {
    /// `None` if something has to be tried again.
    wait_until: Option<Timestamp>,
    pause: Duration,
}

impl Replacements {
    pub(super) async fn finish(self: Arc<Self>, key: Key, changed: Arc<Notify>) {
        let mut outage =
            Outage::of(format!("finish a hand-over to Deployment {}/{}", key.0, key.1));
        let mut retry = FIRST_RETRY;
        loop {
            if self.roster.role() != Role::First || !self.acts() {
                sleep(STAND_IN_AFTER).await;
            }
            let ends = self.ends(&key);
            if self.retire(&key) {
                return;
            } else if !self.acts() {
                continue;
            }
            self.memory.needs_deployments.notify_one();
            let look = Box::pin(self.look(&key)).await;
            let look = look.inspect(|_| outage.worked()).inspect_err(|error| outage.failed(error));
            let Look { wait_until, pause } =
                look.unwrap_or(Look { wait_until: None, pause: FIRST_RETRY });
            let until = wait_until.unwrap_or(Timestamp::now() + retry);
            retry = if wait_until.is_some() { FIRST_RETRY } else { LONGEST_RETRY.min(retry * 2) };
            sleep(pause).await;
            // An interruption or a drainer's deadline ends a hold with no change to its pod.
            while let Ok(left) = Duration::try_from(Timestamp::now().duration_until(until)) {
                if self.ends(&key) != ends
                    || timeout(left.min(TICK), changed.notified()).await.is_ok()
                {
                    break;
                }
            }
        }
    }

    /// Under the lock that a new hand-over takes, so that none joins a group that has no task.
    fn retire(&self, key: &Key) -> bool {
        let mut groups = lock(&self.memory.groups);
        groups.get(key).is_some_and(|group| group.pods.is_empty()) && groups.remove(key).is_some()
    }

    fn followed(&self, key: &Key) -> Vec<Followed> {
        lock(&self.memory.groups).get(key).map(|group| group.pods.clone()).unwrap_or_default()
    }

    fn departure(&self, pod: &Pod) -> Option<Departure> {
        self.member.with(|member, now| member.nodes.departure(&pod.spec.node_name, now.wall))
    }

    fn ends(&self, key: &Key) -> Vec<Option<Timestamp>> {
        let (config, now) = (&self.member.config, Timestamp::now());
        let end = |it: &Followed| hold_ends(config, self.departure(&it.pod).as_ref(), &it.pod, now);
        self.followed(key).iter().map(end).collect()
    }

    fn all_wait(&self, followed: &[Followed], deployment: &Deployment) -> Option<Timestamp> {
        let (config, now) = (&self.member.config, Timestamp::now());
        followed.iter().try_fold(Timestamp::MAX, |first, Followed { pod, requests, .. }| {
            let departure = self.departure(pod);
            let until =
                waits_with_no_census(config, departure.as_ref(), pod, deployment, *requests, now)?;
            Some(first.min(until))
        })
    }

    async fn look(self: &Arc<Self>, key: &Key) -> Result<Look, ApiError> {
        let _turn = TURNS.acquire().await;
        let (lane, followed) = (&self.finishing, self.followed(key));
        if followed.is_empty() {
            return Ok(Look { wait_until: Some(Timestamp::now()), pause: Duration::ZERO });
        }
        let (deployment, mut listed) = (deployment(lane, &key.0, &key.1).await?, Vec::new());
        let mut wait_until = Some(Timestamp::now() + LOOK_AGAIN);
        // A list can make the API server decode every pod of the namespace.
        if let Some(until) = deployment.as_ref().and_then(|it| self.all_wait(&followed, it)) {
            return Ok(Look { wait_until: wait_until.min(Some(until)), pause: Duration::ZERO });
        }
        let keep = |pod: Pod| {
            listed.extend(followed.iter().any(|it| same_as(&pod)(&it.pod)).then(|| pod.slimmed()));
        };
        let census = match &deployment {
            Some(deployment) => self.census(lane, deployment, keep).await?,
            None => Census::default(),
        };
        for Followed { pod: known, .. } in &followed {
            let listed =
                listed.iter().position(same_as(known)).map(|index| listed.swap_remove(index));
            let owner = deployment.as_ref().filter(|_| listed.is_some()).map(|it| (it, &census));
            let pod = match listed {
                None => pods::read(lane, &known.id()).await?.filter(same_as(known)),
                listed => listed,
            };
            match pod {
                None => self.settle(known, news::unseen),
                Some(pod) if pod.is_terminating() || !pod.has_hand_over_marks() => {
                    self.observe(pod.into());
                }
                Some(pod) => wait_until = wait_until.min(self.act(&pod, owner).await?),
            }
        }
        Ok(Look { wait_until, pause: PAUSE_PER_POD * census.available })
    }

    /// Both writes apply only to the version of the pod that was listed, so of two replicas that
    /// disagree, one wins.
    async fn act(
        &self,
        pod: &Pod,
        owner: Option<(&Deployment, &Census)>,
    ) -> Result<Option<Timestamp>, ApiError> {
        let (lane, now) = (&self.finishing, Timestamp::now());
        let requests = self.change(same_as(pod), |it| it.requests).unwrap_or_default();
        let shortfall =
            || owner.map(|(_, census)| census.shortfall().to_owned()).unwrap_or_default();
        let ending = match next(
            &self.member.config,
            self.departure(pod).as_ref(),
            pod,
            owner,
            requests,
            now,
        ) {
            Next::Wait(until) => return Ok(Some(until)),
            Next::Retire => Ending::Replaced,
            Next::Evict => Ending::Evicted(shortfall()),
            Next::HandBack(why) => Ending::HandedBack(why, shortfall()),
        };
        self.change(same_as(pod), |it| it.attempt = Some((ending.clone(), now)));
        let evicts = !matches!(ending, Ending::HandedBack(..));
        let written = match ending {
            Ending::HandedBack(why, _) => {
                pods::patch(lane, pod, pod.handing_back(why, now)).await.map(drop)
            }
            _ => pods::evict(lane, &pod.id(), Some(&pod.metadata.resource_version)).await,
        };
        let Err(error) = written else {
            self.settle(pod, |_| ending.into());
            return Ok(Some(Timestamp::MAX));
        };
        if let ApiError::Refused(status) = &error {
            self.change(same_as(pod), |it| {
                (it.attempt, it.requests.refused) =
                    (None, evicts.then_some(now).or(it.requests.refused));
            });
            // A budget's refusal, or another replica's write.
            if matches!(status.code, 404 | 409 | 429) || (evicts && !error.is_final()) {
                return Ok(None);
            }
        }
        Err(error)
    }
}

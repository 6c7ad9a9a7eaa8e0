//! What happens to an eviction that nothing else holds: it passes, or its pod is handed over.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use lastcall_rules::departures::Newer;
use lastcall_rules::departures::replacement::{Ties, by_departure, by_deployment};
use lastcall_rules::pods::budget::Budget;
use lastcall_rules::{Departure, Node, Pod, PodId};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::{MOST_FOLLOWED, Replacements, deployment, news};
use crate::cluster::api::{ApiError, resource, within};
use crate::cluster::nodes::NodeReader;
use crate::cluster::watch::PAGE_SIZE;
use crate::cluster::{pods, volumes};
use crate::sync::lock;

/// For how long an eviction waits while its pod cannot be checked.
pub const UNCHECKED_FOR: Duration = Duration::from_secs(60);
/// Checks that wait for their turn.
const MOST_CHECKS: usize = 1000;
/// A check that has begun is finished before the next begins, so a burst cannot stall them all.
static TURNS: Semaphore = Semaphore::const_new(8);
const CHECK_DEADLINE: Duration = Duration::from_secs(30);
const WATCH_CATCHES_UP: Duration = Duration::from_millis(500);

pub enum Ruling {
    /// With a warning, if lastcall could not do its part.
    Passes(Option<String>),
    /// The pod as it is now.
    HandedOver(Arc<Pod>, Timestamp),
    /// In audit mode, and in a dry run.
    WouldHandOver(Timestamp),
    /// The eviction has to be asked for again, for this reason.
    Unchecked(String),
}

impl Replacements {
    /// Whether the pod or its node already says that there is no hand-over.
    pub fn leaves_alone(&self, departure: &Departure, pod: &Pod) -> bool {
        let namespace = self.namespaces.of(pod);
        by_departure(&self.member.config, departure, pod, namespace, Timestamp::now()).is_err()
    }

    /// Whether the pod's eviction is to wait, although it could not be checked.
    pub fn holds_unchecked(&self, id: &PodId) -> bool {
        let first = || self.memory.unchecked.get_with(id.to_string(), Instant::now);
        self.acts()
            && self.member.config.may_hold_unchecked(&id.namespace)
            && first().elapsed() < UNCHECKED_FOR
    }

    /// `pod` is a whole, live reading. The check goes on after `deadline`, so a drain of many pods
    /// makes progress between its retries.
    pub async fn begin(
        self: &Arc<Self>,
        pod: Pod,
        departure: &Departure,
        dry_run: bool,
        deadline: Instant,
    ) -> Ruling {
        if self.leaves_alone(departure, &pod) {
            return Ruling::Passes(None);
        }
        let (id, (answer, answered)) = (pod.id(), oneshot::channel());
        let has_place = {
            let mut checking = lock(&self.memory.checking);
            checking.len() < MOST_CHECKS && checking.insert(pod.metadata.uid.clone())
        };
        if has_place {
            let this = Arc::clone(self);
            self.supervisor.spawn("the check before a hand-over", async move {
                let checked = within(CHECK_DEADLINE, async {
                    let _turn = TURNS.acquire().await;
                    Box::pin(this.check(&pod, dry_run)).await
                });
                drop(answer.send(checked.await));
                lock(&this.memory.checking).remove(&pod.metadata.uid);
            });
        } else {
            drop(answer);
        }
        let (why, may_pass_later) = match timeout_at(deadline, answered).await {
            Ok(Ok(Ok(ruling))) => return ruling,
            Ok(Ok(Err(error))) => (error.to_string(), !error.is_final()),
            _ => ("it is still being checked".to_owned(), true),
        };
        if may_pass_later && departure.is_enforced() && !dry_run && self.holds_unchecked(&id) {
            return Ruling::Unchecked(why);
        }
        warn!(
            pod = id.to_string(),
            error = why,
            "could not replace a pod first, so its eviction passes"
        );
        Ruling::Passes(Some(format!("lastcall could not replace pod {id} first: {why}")))
    }

    async fn check(self: &Arc<Self>, pod: &Pod, dry_run: bool) -> Result<Ruling, ApiError> {
        let (lane, config, name) = (&self.beginning, &self.member.config, &pod.spec.node_name);
        let nodes = NodeReader { lane: lane.clone(), member: self.member.clone() };
        let (node, deployment) = tokio::try_join!(
            nodes.read(name),
            deployment(lane, &pod.metadata.namespace, pod.deployment().unwrap_or_default()),
        )?;
        let Some((node, deployment)) = node.zip(deployment) else {
            return Ok(Ruling::Passes(None));
        };
        if by_deployment(pod, &deployment, Ties::default()).is_err() {
            return Ok(Ruling::Passes(None));
        }
        if deployment.replicas() > 1
            && self.has_seen(name, &node).await
            && self.census(lane, &deployment, drop).await?.can_spare_one(&deployment)
        {
            return Ok(Ruling::Passes(None));
        }
        let (claim, budget) = tokio::try_join!(
            volumes::has_claim_for_one_node(lane, pod),
            self.is_asked_for_first(pod)
        )?;
        let now = Timestamp::now();
        let departure =
            self.member.with(|member, _| member.nodes.departure_as(name, Newer::node(&node), now));
        let until = departure.as_ref().and_then(|departure| {
            by_deployment(pod, &deployment, Ties { claim, budget }).ok()?;
            by_departure(config, departure, pod, self.namespaces.of(pod), now).ok()
        });
        let Some((departure, until)) = departure.zip(until) else {
            return Ok(Ruling::Passes(None));
        };
        if dry_run || !departure.is_enforced() {
            if !dry_run {
                news::would_start(&self.recorder, pod, &deployment);
            }
            return Ok(Ruling::WouldHandOver(until));
        }
        if self.counts().0 >= MOST_FOLLOWED / 2 {
            return Err(ApiError::Broken("too many pods are being replaced at once".to_owned()));
        }
        let heeded: Vec<_> =
            departure.remover().opt_outs.iter().map(|it| it.annotation()).collect();
        let patch = pod.handing_over(&deployment, (now, until), &heeded);
        let pod = Arc::new(pods::patch(lane, pod, patch).await?.slimmed());
        self.observe(Arc::clone(&pod));
        Ok(Ruling::HandedOver(pod, until))
    }

    /// Whether the watch of nodes has got as far as this reading. Then it also shows each node that
    /// had closed before, whose pods may have been evicted for this one's sake.
    async fn has_seen(&self, name: &str, read: &Node) -> bool {
        let revision = |node: &Node| node.resource_version.parse::<u64>().ok();
        let is_behind = || {
            let watched = self.member.with(|member, _| member.nodes.get(name).and_then(revision));
            watched.is_none() || watched < revision(read)
        };
        let caught_up = async {
            while is_behind() {
                sleep(WATCH_CATCHES_UP / 20).await;
            }
        };
        timeout(WATCH_CATCHES_UP, caught_up).await.is_ok()
    }

    /// Whether a budget with `maxUnavailable: 0` covers the pod.
    async fn is_asked_for_first(&self, pod: &Pod) -> Result<bool, ApiError> {
        let (lane, namespace, mut budgets) =
            (&self.beginning, Some(&*pod.metadata.namespace), Vec::new());
        let keep = |budget: Budget| budgets.extend(budget.asks_first().then_some(budget));
        lane.list(
            &resource::<PodDisruptionBudget>(namespace),
            ListParams::default().limit(PAGE_SIZE),
            keep,
        )
        .await?;
        if budgets.is_empty() {
            return Ok(false);
        }
        // Only here do all of a pod's labels matter.
        let read: Option<PartialObjectMeta> =
            lane.get(&resource::<v1::Pod>(namespace), &pod.metadata.name).await?;
        let labels = read.and_then(|it| it.metadata.labels).unwrap_or_default();
        Ok(budgets.iter().any(|budget| budget.covers(&pod.metadata.namespace, &labels)))
    }
}

//! Evicts the pods that a drain leaves behind, and reports the jobs that are waited for instead.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::api::PostParams;
use lastcall_api::Happening;
use lastcall_rules::deletion_gate::{State, Survey, survey};
use lastcall_rules::outlook::Around;
use lastcall_rules::verdict::PodList;
use lastcall_rules::{Departure, Pod, PodId, outlook};
use moka::sync::Cache;
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::{debug, info};

use crate::clearance;
use crate::cluster::SharedMember;
use crate::cluster::api::{self, ApiError, Lane, resource};
use crate::cluster::namespaces::Namespaces;
use crate::recorder::{About, Event, EventReason, Recorder};
use crate::reports::fates::Fates;
use crate::supervisor::Supervisor;

const MAX_PODS: u64 = 20_000;
/// Karpenter asks at least every 10 s.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
/// At first it asks several times a second.
const EVICT_EVERY: Duration = Duration::from_secs(1);
const EVICTIONS_AT_ONCE: usize = 8;

pub struct Leftovers {
    pub member: SharedMember,
    pub lane: Lane,
    pub namespaces: Arc<Namespaces>,
    pub recorder: Arc<Recorder>,
    pub fates: Arc<Fates>,
    pub supervisor: Supervisor,
    pub memory: PodMemory,
}

/// Each by the pod's UID.
#[derive(Clone)]
pub struct PodMemory {
    tried: Cache<String, ()>,
    refused: Cache<String, ()>,
}

impl Default for PodMemory {
    fn default() -> Self {
        let cache = || Cache::builder().max_capacity(MAX_PODS);
        Self {
            tried: cache().time_to_live(EVICT_EVERY).build(),
            refused: cache().time_to_live(REMEMBERED_FOR).build(),
        }
    }
}

impl Leftovers {
    /// The state of the node where lastcall enforces. Elsewhere nothing is evicted.
    pub fn tend(&self, node: &str, departure: &Departure, pods: &[Arc<Pod>]) -> State {
        departure.deadline.inspect(|deadline| self.fates.deadline(pods, *deadline));
        let was_refused = |pod: &Pod| self.memory.refused.contains_key(&pod.metadata.uid);
        let (enforcing, pods) = (departure.with_enforcement(true), self.namespaces.of_each(pods));
        let survey = survey(&self.member.config, &enforcing, &pods, was_refused, Timestamp::now());
        self.report(node, &survey, departure);
        let is_due =
            |pod: &&&Pod| self.memory.tried.entry_by_ref(&pod.metadata.uid).or_default().is_fresh();
        let due: Vec<PodId> = survey.evict.iter().filter(is_due).map(|pod| pod.id()).collect();
        if departure.enforced && !due.is_empty() {
            let (lane, memory, node) = (self.lane.clone(), self.memory.clone(), node.to_owned());
            self.supervisor.spawn("the deletion gate's evictions", async move {
                let each = |pod| evict(&lane, &memory, &node, pod);
                stream::iter(due).for_each_concurrent(EVICTIONS_AT_ONCE, each).await;
            });
        }
        survey.state
    }

    fn report(&self, node: &str, survey: &Survey<'_>, departure: &Departure) {
        let (enforced, now) = (departure.enforced, Timestamp::now());
        for pod in survey.evict.iter().filter(|_| enforced) {
            let around = Around { namespace: self.namespaces.of(pod), ..Around::default() };
            let outlook = outlook(&self.member.config, departure, pod, around, now);
            self.fates.evicting(pod, departure, outlook, None);
        }
        let State::JobsRunning(until) = survey.state else { return };
        let mut jobs = PodList::default();
        for (pod, wait) in &survey.jobs {
            if self.fates.held(Happening::DeletionHeld, pod, departure, wait.until) {
                jobs.push(pod.id());
            }
        }
        if jobs.count == 0 {
            return;
        }
        let message = format!(
            "the termination of node {node} {}: {}, and the drain would not wait. The node does, \
             until {until:.0} at the latest",
            if enforced { "is held" } else { "would have been held" },
            clearance::blocked(node, &jobs, &PodList::default()).1
        );
        let event = Event::new(EventReason::DeletionHeld, About::Node, node, &message);
        self.recorder.events.push(Event { advisory: !enforced, until: Some(until), ..event }, None);
    }
}

async fn evict(lane: &Lane, memory: &PodMemory, node: &str, pod: PodId) {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    let evicted = async {
        let (pods, body) = (resource::<v1::Pod>(Some(&pod.namespace)), api::json(&eviction)?);
        let call = pods.create_subresource("eviction", &pod.name, &PostParams::default(), body);
        lane.call::<IgnoredAny>(call).await
    };
    match evicted.await {
        Ok(_) => info!(node, pod = pod.to_string(), "evicted a pod that the drain leaves behind"),
        Err(error) => {
            memory.refused.insert(pod.uid.as_deref().unwrap_or_default().to_owned(), ());
            let is_denied = matches!(&error, ApiError::Refused(status) if status.code == 403);
            let (pod, error) = (pod.to_string(), error.to_string());
            if is_denied {
                tracing::warn!(
                    node,
                    pod,
                    error,
                    "may not evict a pod that the drain leaves behind"
                );
            } else {
                debug!(node, pod, error, "could not evict a pod; will keep trying");
            }
        }
    }
}

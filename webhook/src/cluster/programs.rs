//! Knows a remover by its own pod, which the review names.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1;
use lastcall_api::list::OddMeta;
use lastcall_rules::PodId;
use lastcall_rules::removers::{Container, Program};
use lastcall_rules::text::is_object_name;
use moka::future::Cache;
use serde::Deserialize;
use tokio::time::timeout;

use super::api::{ApiError, Lane, resource};

const MAX_PODS: u64 = 1000;
const FORGOTTEN_AFTER: Duration = Duration::from_hours(6);
/// The rest of the review's time is for the gate.
const READ_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Programs {
    lane: Lane,
    known: Cache<PodId, Option<Arc<Program>>>,
}

#[derive(Deserialize)]
struct Object {
    metadata: OddMeta,
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    containers: Vec<Container>,
}

impl Programs {
    pub fn new(lane: Lane) -> Self {
        let known = Cache::builder().max_capacity(MAX_PODS).time_to_idle(FORGOTTEN_AFTER).build();
        Self { lane, known }
    }

    /// `None` also if the pod cannot be read now. The next request tries again.
    pub async fn of(&self, sender: Option<&PodId>) -> Option<Arc<Program>> {
        let id = sender.filter(|id| is_object_name(&id.namespace))?;
        let read = async {
            let pods = resource::<v1::Pod>(Some(&id.namespace));
            let pod: Option<Object> = self.lane.get(&pods, &id.name).await?;
            let pod = pod.filter(|pod| id.uid.as_deref() == Some(&pod.metadata.uid));
            Ok::<_, ApiError>(
                pod.and_then(|pod| Program::among(&pod.spec.containers)).map(Arc::new),
            )
        };
        timeout(READ_DEADLINE, self.known.try_get_with_by_ref(id, read)).await.ok()?.ok()?
    }
}

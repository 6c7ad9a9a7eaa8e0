//! Which pods a drain waits for, given their namespaces' labels.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::core::{Selector, SelectorExt};
use lastcall_rules::patience::LetFinishPolicy;
use lastcall_rules::{Pod, WorkloadRule};
use moka::future::Cache;
use serde::Deserialize;

use super::api::{ApiError, Lane, resource};

const MAX_NAMESPACES: u64 = 1000;
const LABELS_FRESH_FOR: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Jobs {
    policy: LetFinishPolicy,
    rule: WorkloadRule,
    /// Where jobs are waited for without an annotation.
    namespaces: Selector,
    lane: Lane,
    selected: Cache<String, bool>,
}

#[derive(Deserialize)]
struct Namespace {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

impl Jobs {
    pub fn new(
        policy: LetFinishPolicy,
        rule: WorkloadRule,
        namespaces: Selector,
        lane: Lane,
    ) -> Self {
        let selected =
            Cache::builder().max_capacity(MAX_NAMESPACES).time_to_live(LABELS_FRESH_FOR).build();
        Self { policy, rule, namespaces, lane, selected }
    }

    /// [`Self::waits_until`], if the pod's namespace is selected.
    pub fn may_wait_until(&self, pod: &Pod) -> Option<Timestamp> {
        self.policy.holds_until(pod, self.rule, Timestamp::now())
    }

    /// Until when the eviction of this pod from a draining node is held.
    pub async fn waits_until(&self, pod: &Pod) -> Result<Option<Timestamp>, Arc<ApiError>> {
        let until = self.may_wait_until(pod);
        if until.is_none()
            || pod.metadata.annotations.let_finish.is_some()
            || self.namespaces.selects_all()
        {
            return Ok(until);
        }
        let name = &pod.metadata.namespace;
        let read = async {
            let namespace: Option<Namespace> =
                self.lane.get(&resource::<v1::Namespace>(None), name).await?;
            Ok(namespace
                .is_some_and(|namespace| self.namespaces.matches(&namespace.metadata.labels)))
        };
        let is_selected = self.selected.try_get_with_by_ref(name, read).await?;
        Ok(until.filter(|_| is_selected))
    }
}

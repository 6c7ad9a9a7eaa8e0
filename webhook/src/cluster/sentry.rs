//! Watches a cleared node for a pod that lands on it anyway, as one whose review failed open can.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::api::ListParams;
use lastcall_rules::{Pod, PodId, WorkloadRule};
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;

use super::api::{Lane, resource};
use super::pods;
use super::watch::{Store, Watcher};
use crate::sync::lock;

/// Each takes a connection. A node past this number waits for its turn.
const MAX_WATCHES: usize = 256;
const MAX_SUSPECTS: usize = 100;
/// A clearance that is used and gone at once needs no watch. A later watch still shows every pod.
const START_AFTER: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(250);

pub struct Sentries {
    watcher: Watcher,
    lane: Lane,
    rule: WorkloadRule,
    watches: Semaphore,
}

impl Sentries {
    pub fn new(watcher: Watcher, lane: Lane, rule: WorkloadRule) -> Self {
        Self { watcher, lane, rule, watches: Semaphore::new(MAX_WATCHES) }
    }

    /// Returns once a workload pod is on the node.
    pub async fn landing(&self, node: &str) -> PodId {
        sleep(START_AFTER).await;
        let _turn = self.watches.acquire().await;
        let suspects = Suspects { rule: self.rule, pods: Mutex::default(), added: Notify::new() };
        let (all, on_node) = (
            resource::<v1::Pod>(None),
            ListParams::default().fields(&format!("spec.nodeName={node}")),
        );
        tokio::select! {
            never = self.watcher.keep(&all, on_node.match_any(), &suspects) => match never {},
            pod = self.confirm(node, &suspects) => pod,
        }
    }

    /// The watch may start in the past, when the node still had pods.
    async fn confirm(&self, node: &str, suspects: &Suspects) -> PodId {
        loop {
            let next = lock(&suspects.pods).pop_first();
            let Some(id) = next else {
                suspects.added.notified().await;
                continue;
            };
            match pods::read(&self.lane, &id).await {
                Ok(Some(pod))
                    if pod.spec.node_name == node
                        && self.rule.is_workload(&pod, Timestamp::now()) =>
                {
                    return pod.id();
                }
                Ok(_) => {}
                Err(_) => {
                    lock(&suspects.pods).insert(id);
                    sleep(RETRY).await;
                }
            }
        }
    }
}

struct Suspects {
    rule: WorkloadRule,
    pods: Mutex<BTreeSet<PodId>>,
    added: Notify,
}

impl Store for &Suspects {
    type Object = Pod;
    const WHAT: &'static str = "a cleared node's pods";

    fn version(pod: &Pod) -> &str {
        &pod.metadata.resource_version
    }

    fn apply(&mut self, pod: Pod) {
        let mut pods = lock(&self.pods);
        if pods.len() < MAX_SUSPECTS && self.rule.is_workload(&pod, Timestamp::now()) {
            pods.insert(pod.id());
            self.added.notify_one();
        }
    }

    fn delete(&mut self, pod: Pod) {
        lock(&self.pods).remove(&pod.id());
    }
}

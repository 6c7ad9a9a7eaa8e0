//! What a task writes on the jobs of its node, and reads about them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use lastcall_rules::pods::annotations::WAIT_ENDS_ANNOTATION;
use lastcall_rules::pods::kinds::Duty;
use serde_json::json;
use tokio::time::sleep;

use super::task::Task;
use crate::cluster::api::Outage;
use crate::cluster::pods::{duty, patch};

const BETWEEN_WRITES: Duration = Duration::from_millis(500);
const AFTER_A_REFUSAL: Duration = Duration::from_secs(10);
const BETWEEN_READS: Duration = Duration::from_secs(15);

/// Until an end is stored, this replica goes by its own memory.
pub async fn store_ends(task: &Task) -> Infallible {
    let mut outage = Outage::of("annotate a held pod");
    let due = || {
        let due = |it| task.with(&it, |tracker, context| tracker.ends_due(context));
        task.departure().map(due).unwrap_or_default()
    };
    loop {
        task.until(|| !due().is_empty()).await;
        let mut pause = BETWEEN_WRITES;
        for (pod, end) in due() {
            let version = &pod.metadata.resource_version;
            let change = json!({"metadata": {"resourceVersion": version, "annotations": {WAIT_ENDS_ANNOTATION: end}}});
            match Box::pin(patch(&task.of.lane, &pod, change)).await {
                Err(error) if !(error.is_not_found() || error.is_conflict()) => {
                    outage.failed(&error);
                    pause = AFTER_A_REFUSAL;
                }
                _ => outage.worked(),
            }
        }
        sleep(pause).await;
    }
}

/// An owner's word can change with no change to its pod.
pub async fn read_owners(task: &Task) -> Infallible {
    let of = &task.of;
    loop {
        task.until(|| task.tracker().with_duties().next().is_some()).await;
        let pods: Vec<_> = task.tracker().with_duties().map(Arc::clone).collect();
        for pod in pods {
            let duty = Box::pin(duty(&of.lane, &of.member.config, &pod)).await;
            if duty != Duty::Unknown {
                task.tracker().learn(&pod, duty);
            }
        }
        task.wake();
        sleep(BETWEEN_READS).await;
    }
}

//! What workload is left on a node. This only decides when to ask; the verdict is the server's.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lastcall_rules::WorkloadRule;
use tokio::time::{Instant, sleep_until};

use super::pods::{NodePod, Watch};
use crate::terminal::output::{counted, some_of};
use crate::terminal::waiting::Waiting;

/// A terminating pod stops being workload by the clock alone, with no event.
pub const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// The workload among these pods, as `namespace/name`.
pub fn names<'a>(pods: impl IntoIterator<Item = &'a NodePod>, rule: WorkloadRule) -> Vec<String> {
    let now = Timestamp::now();
    let workload = pods.into_iter().filter(|pod| rule.is_workload(&pod.pod, now));
    workload.map(ToString::to_string).collect()
}

/// Returns once the node has no workload, but not before `earliest`, or else at `deadline`.
pub async fn until_empty(
    node: &str,
    watch: &mut Watch,
    rule: WorkloadRule,
    since: Instant,
    earliest: Instant,
    deadline: Instant,
) -> Result<()> {
    let mut waiting = Waiting::new(node, since);
    while Instant::now() < deadline {
        match watch.pods().map(|pods| names(pods, rule)) {
            Some(left) if left.is_empty() && Instant::now() >= earliest => break,
            _ if watch.is_broken() => {
                waiting.show("lost the watch on its pods; retrying".into(), Some(deadline));
            }
            Some(left) if !left.is_empty() => {
                let (count, names) = (counted(left.len(), "pod"), some_of(&left, left.len()));
                waiting.show(format!("waiting for {count} to finish: {names}"), Some(deadline));
            }
            _ => {}
        }
        tokio::select! {
            changed = watch.changed() => changed?,
            () = sleep_until(deadline.min(Instant::now() + LOOK_AGAIN)) => {}
        }
    }
    Ok(())
}

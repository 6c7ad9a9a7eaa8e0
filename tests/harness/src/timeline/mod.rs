//! What became of a test's nodes and pods while a remover was at work, by the API server's own
//! history. It uses none of lastcall's code, so it can be held against `audit`.

mod audit;
mod observer;
mod replay;
mod services;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use audit::{Counts, Total};
pub use observer::{Observer, is_ready};
use serde::{Deserialize, Serialize};

/// Each job and each service's pod asks for one.
pub const CPUS_PER_NODE: usize = 8;

/// All times are in seconds. Workload is the pods of Jobs and services.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub node_minutes: f64,
    pub nodes_removed: u32,
    /// Of those, the ones whose termination showed only by their Node going.
    pub nodes_removed_unannounced: u32,
    /// Of the nodes that were there at the start.
    pub old_nodes_left: u32,
    /// Tainted, with no workload, for over 30 s.
    pub nodes_stranded: u32,
    /// From the end of a closed node's last workload to the node's termination.
    pub longest_linger: f64,
    pub jobs: u32,
    /// Workload that was on a machine when that was terminated, or was bound to it afterwards.
    pub lost: Vec<String>,
    pub jobs_lost: u32,
    pub helpers_lost: u32,
    /// Exempt pods that landed on a draining node, and died with it. Any other is in `lost`.
    pub insisted: u32,
    /// Evictions of a pod that had landed on its node after one of its kind was evicted from there.
    pub evicted_again: u32,
    /// Workload and helpers.
    pub pods_evicted: u32,
    pub jobs_evicted: u32,
    /// For each job that finished on a closed node, for how long that had been draining.
    pub finished_after: Vec<f64>,
    /// For how long those jobs had run when their drains began.
    pub job_seconds_saved: f64,
    /// For how long nodes had a pod that was handed over, and drained nodes a running job.
    pub node_seconds_replacing: f64,
    pub node_seconds_with_jobs: f64,
    /// The most pods of one service that were missing at once.
    pub most_down: u32,
    /// The times that a service had no ready pod, and for how long in all.
    pub outages: u32,
    pub outage_seconds: f64,
    /// Pods that were handed over, and evicted once their service had all its pods without them.
    pub pods_replaced: u32,
    /// The same, evicted or not.
    pub pods_handed_over: u32,
    /// From then until such an eviction.
    pub longest_overlap: f64,
    /// At the end, the pods of services beyond those that they began with.
    pub pods_left_over: u32,
    pub nodes_started: u32,
    pub drains_hung: u32,
    /// A pod that has no node at the end has waited until then.
    pub longest_wait: f64,
    /// Counts only the time in which an open node had room for the pod, less what was excused.
    pub longest_wait_beside_room: f64,
    /// The seconds at which the number of nodes changed, with the new number.
    pub nodes: Vec<(f64, u32)>,
}

impl Figures {
    pub fn pods_lost(&self) -> u32 {
        count(&self.lost)
    }

    /// What `audit` must say. A job that finishes in the first `seconds_to_ask` of a drain may do
    /// so before the remover has asked for its end, and then nobody has waited for it.
    pub fn counts(&self, seconds_to_ask: f64) -> Counts {
        let waited_for = self.finished_after.iter().filter(|after| **after > seconds_to_ask);
        let at_least = |fewest: u32, more: u32| -> RangeInclusive<u32> { fewest..=fewest + more };
        Counts {
            // A helper insisted on its node, so its end there need not be called a loss.
            lost: at_least(self.pods_lost(), self.helpers_lost),
            evicted: at_least(self.pods_evicted, 0),
            seconds: None,
            replaced: self.pods_replaced..=self.pods_handed_over,
            finished: count(waited_for)..=count(&self.finished_after),
        }
    }

    /// The same with the seconds, where nothing but `letFinish.jobs` waits for a job.
    pub fn counts_with_seconds(&self, lets_jobs_finish: bool) -> Counts {
        let [saved, held] = [self.job_seconds_saved, self.node_seconds_with_jobs]
            .map(|it| if lets_jobs_finish { it } else { 0.0 });
        let whole = |seconds: f64| {
            u32::try_from(Duration::from_secs_f64(seconds + 0.5).as_secs()).expect("a short run")
        };
        let near = |seconds: f64| whole(0.95 * seconds)..=whole(1.05 * seconds);
        let seconds = Some([saved, held + self.node_seconds_replacing].map(near));
        Counts { seconds, ..self.counts(if lets_jobs_finish { 2.0 } else { f64::MAX }) }
    }
}

fn count(items: impl IntoIterator) -> u32 {
    items.into_iter().count().try_into().expect("a small cluster")
}

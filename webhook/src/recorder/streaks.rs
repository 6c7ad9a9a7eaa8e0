//! Trouble that lasts: a pod denied again and again, or a node that never gets cleared.

use std::time::Duration;

use lastcall_rules::{Moment, PodId};
use moka::sync::Cache;

const CAPACITY: u64 = 5000;
/// The scheduler retries a denied pod at least every 10 s.
const DENIAL_GAP: Duration = Duration::from_secs(60);
/// Cluster Autoscaler comes back to a refused node after some minutes.
const REFUSAL_GAP: Duration = Duration::from_secs(30 * 60);

pub struct Streaks {
    /// The first and the last denial.
    denials: Cache<PodId, (Moment, Moment)>,
    refusals: Cache<String, u32>,
}

impl Streaks {
    pub fn new() -> Self {
        Self {
            denials: Cache::builder().max_capacity(CAPACITY).time_to_live(DENIAL_GAP).build(),
            refusals: Cache::builder().max_capacity(CAPACITY).time_to_live(REFUSAL_GAP).build(),
        }
    }

    pub fn pod_denied(&self, pod: &PodId, now: Moment) {
        // A controller that creates the same pod again and again gives it a new UID each time.
        let pod = PodId { uid: None, ..pod.clone() };
        let first = self.denials.get(&pod).map_or(now, |(first, _)| first);
        self.denials.insert(pod, (first, now));
    }

    pub fn longest_denial(&self) -> Duration {
        let lengths = self.denials.iter().map(|(_, (first, last))| last.saturating_sub(first));
        lengths.max().unwrap_or_default()
    }

    pub fn node_refused(&self, node: &str) {
        self.refusals
            .insert(node.to_owned(), self.refusals.get(node).unwrap_or(0).saturating_add(1));
    }

    pub fn forget_node(&self, node: &str) {
        self.refusals.invalidate(node);
    }

    pub fn longest_refusal_run(&self) -> u32 {
        self.refusals.iter().map(|(_, run)| run).max().unwrap_or(0)
    }
}

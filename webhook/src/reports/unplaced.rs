//! Follows the pods whose binding was denied until they have a node. Not every scheduler tries
//! again, so the denials alone would not show a pod that is stranded.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lastcall_api::UnplacedPod;
use lastcall_rules::{Moment, PodId};
use tokio::time::sleep;

use crate::cluster::api::Lane;
use crate::cluster::pods;
use crate::sync::lock;

const CAPACITY: usize = 1000;
const INTERVAL: Duration = Duration::from_secs(5);
const READS_PER_INTERVAL: usize = 20;
const NAMED: usize = 20;

struct Denied {
    pod: PodId,
    node: String,
    since: Moment,
    /// A read after the denial found it without a node.
    confirmed: bool,
}

/// In the order in which they are read.
#[derive(Default)]
pub struct Unplaced(Mutex<VecDeque<Denied>>);

impl Unplaced {
    pub fn denied(&self, pod: &PodId, node: &str, now: Moment) {
        let mut pods = lock(&self.0);
        if pods.len() < CAPACITY && pods.iter().all(|known| known.pod != *pod) {
            pods.push_back(Denied {
                pod: pod.clone(),
                node: node.to_owned(),
                since: now,
                confirmed: false,
            });
        }
    }

    pub fn count(&self) -> usize {
        lock(&self.0).iter().filter(|denied| denied.confirmed).count()
    }

    /// Those that have waited longest, the longest first.
    pub fn longest(&self, now: Moment) -> Vec<UnplacedPod> {
        let pods = lock(&self.0);
        let mut confirmed: Vec<&Denied> = pods.iter().filter(|denied| denied.confirmed).collect();
        confirmed.sort_by_key(|denied| denied.since);
        let name = |denied: &Denied| UnplacedPod {
            namespace: denied.pod.namespace.to_string(),
            name: denied.pod.name.to_string(),
            denied_node: denied.node.clone(),
            seconds: now.saturating_sub(denied.since).as_secs(),
        };
        confirmed.into_iter().take(NAMED).map(name).collect()
    }

    pub async fn follow(self: Arc<Self>, lane: Lane) -> Infallible {
        loop {
            sleep(INTERVAL).await;
            let due = lock(&self.0).len().min(READS_PER_INTERVAL);
            for _ in 0..due {
                let Some(id) = lock(&self.0).front().map(|denied| denied.pod.clone()) else {
                    break;
                };
                let waits = pods::read(&lane, &id).await.map(|pod| {
                    pod.is_some_and(|pod| {
                        id.is(&pod) && pod.spec.node_name.is_empty() && !pod.is_finished()
                    })
                });
                let mut pods = lock(&self.0);
                if let Some(denied) = pods.pop_front().filter(|_| !matches!(waits, Ok(false))) {
                    pods.push_back(Denied {
                        confirmed: denied.confirmed || waits.is_ok(),
                        ..denied
                    });
                }
            }
        }
    }
}

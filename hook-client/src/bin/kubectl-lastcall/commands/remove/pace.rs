//! `--min-ready`: counts the pool's open nodes whenever another node could start.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::Config;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::candidates::Candidate;
use super::plan::{Census, Plan, Presence};
use crate::cluster::claim::{Standing, standing};
use crate::cluster::nodes::{self, Node};
use crate::cluster::{Cluster, explain, labelled};
use crate::terminal::output::note;
use crate::terminal::progress::Progress;

const COUNT_AGAIN: Duration = Duration::from_secs(2);

pub struct Pacer<'a> {
    pub cluster: &'a Cluster,
    pub selector: &'a str,
    pub min_ready: usize,
    pub config: &'a Config,
    pub candidates: &'a [Candidate],
}

impl Pacer<'_> {
    /// Returns only after it has ended the run.
    pub async fn keep(&self, plan: &watch::Sender<Plan>) {
        let began = Instant::now();
        let (mut changes, mut progress) = (plan.subscribe(), Progress::default());
        loop {
            if !plan.borrow().needs_census() {
                progress = Progress::default();
                let _ = changes.wait_for(Plan::needs_census).await;
            }
            let list = || nodes::list(self.cluster, labelled(self.selector));
            match self.cluster.through_outage(list).await {
                Ok(pool) => {
                    let (census, mut goes_on) = (self.census(&pool), true);
                    plan.send_modify(|plan| goes_on = plan.take_census(census, began.elapsed()));
                    if !goes_on {
                        drop(progress);
                        return note(format!(
                            "giving up: within --min-ready-timeout, no further node could go and \
                             leave {} Ready and open",
                            self.min_ready
                        ));
                    }
                }
                Err(error) => {
                    note(format!("error: {}", explain(&error)));
                    return plan.send_modify(Plan::stop);
                }
            }
            if changes.borrow_and_update().needs_census() {
                if let Some(open) = plan.borrow().open_after_next() {
                    progress.show(format!(
                        "waiting for replacements: the next node would leave {open} Ready and \
                         open, and --min-ready is {}",
                        self.min_ready
                    ));
                }
                let _ = timeout(COUNT_AGAIN, changes.changed()).await;
            }
        }
    }

    fn census(&self, pool: &[Node]) -> Census {
        let mut by_uid: HashMap<_, _> = pool.iter().map(|n| (&n.metadata.uid, n)).collect();
        let presence = |candidate: &Candidate| {
            match candidate.node().and_then(|node| by_uid.remove(&node.metadata.uid)) {
                Some(node) if node.facts(self.config).is_in_service() => Presence::Open,
                // Whether a node is removed does not depend on the time.
                Some(node) if standing(node, Timestamp::UNIX_EPOCH) != Standing::Removed => {
                    Presence::OutOfService
                }
                _ => Presence::Absent,
            }
        };
        let candidates = self.candidates.iter().map(presence).collect();
        let others_open =
            by_uid.values().filter(|node| node.facts(self.config).is_in_service()).count();
        Census { candidates, others_open }
    }
}

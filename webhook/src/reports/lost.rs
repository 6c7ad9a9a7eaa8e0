//! Reports the workload that was still on a node when the node was deleted.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::text::plain;
use lastcall_rules::{Node, Pod, PodId};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::audit::{About, Audit, Event, EventReason, MAX_OTHERS, Once};
use crate::clearance::{Clearances, Cover};
use crate::cluster::SharedMember;
use crate::cluster::api::ApiError;
use crate::cluster::pods::{Phases, PodLister};
use crate::supervisor::Supervisor;

const MAX_REMOVALS_WAITING: usize = 5000;
/// Kubernetes deletes a removed node's pods after about 40 s, so there is no use in trying longer.
const ATTEMPTS: u32 = 10;
const RETRY: Duration = Duration::from_secs(3);
/// An autoscaler may delete a node before the watch has brought this member the verdict.
const VERDICT_LAG: Duration = Duration::from_secs(1);
/// Verdicts list pods too, and a mass removal must leave room for them.
static LISTING: Semaphore = Semaphore::const_new(2);

struct Lost {
    pod: PodId,
    owner: Option<String>,
}

pub struct Losses {
    member: SharedMember,
    pods: Arc<PodLister>,
    clearances: Arc<Clearances>,
    audit: Arc<Audit>,
    supervisor: Supervisor,
    /// A permit for each removed node whose pods have yet to be listed.
    removals: Arc<Semaphore>,
}

impl Losses {
    pub fn new(
        member: SharedMember,
        pods: Arc<PodLister>,
        clearances: Arc<Clearances>,
        audit: Arc<Audit>,
        supervisor: Supervisor,
    ) -> Self {
        let removals = Arc::new(Semaphore::new(MAX_REMOVALS_WAITING));
        Self { member, pods, clearances, audit, supervisor, removals }
    }

    pub fn node_removed(self: &Arc<Self>, name: &str, node: Node) {
        self.audit.streaks.forget_node(name);
        let (removed, noticed) = (self.member.moment(), Timestamp::now());
        let cover = self.clearances.cover(name, &node, removed);
        let Ok(place) = Arc::clone(&self.removals).try_acquire_owned() else {
            self.audit.metrics.nodes_removed(cover.is_some()).inc();
            return warn!(
                node = name,
                "too many nodes removed at once to look for this one's pods"
            );
        };
        let (losses, name) = (Arc::clone(self), name.to_owned());
        self.supervisor.spawn("the search for lost pods", async move {
            let cover = async {
                if cover.is_some() {
                    return cover;
                }
                sleep(VERDICT_LAG).await;
                losses.clearances.cover(&name, &node, removed)
            };
            let (cover, lost) = tokio::join!(cover, losses.list_with_retries(&name, noticed));
            losses.audit.metrics.nodes_removed(cover.is_some()).inc();
            if cover.is_none() {
                info!(node = name, "node removed without a clearance");
            }
            match lost {
                Ok(lost) => {
                    for lost in lost {
                        losses.report(&name, lost, cover.as_ref());
                    }
                }
                Err(error) => {
                    warn!(node = name, error = error.to_string(), "cannot look for lost pods");
                }
            }
            drop(place);
        });
    }

    async fn list_with_retries(
        &self,
        node: &str,
        noticed: Timestamp,
    ) -> Result<Vec<Lost>, ApiError> {
        let (member, name) = (self.member.clone(), node.to_owned());
        let collect = move |lost: &mut Vec<Lost>, pod: &Pod| {
            let name_is_reused = || member.with(|member, _| member.nodes.get(&name).is_some());
            // Clocks differ, so a pod's time alone must not excuse it: the last pod is the one that matters.
            let was_there = pod.arrived_at().is_none_or(|at| at <= noticed) || !name_is_reused();
            if was_there
                && lost.len() < MAX_OTHERS
                && member.settings.workload.is_workload(pod, noticed)
            {
                let owner = pod.controller().map(|o| plain(&format!("{} {}", o.kind, o.name), 320));
                lost.push(Lost { pod: pod.id(), owner });
            }
        };
        let mut attempt = 1;
        loop {
            let turn = LISTING.acquire().await;
            match self.pods.fold(node, Phases::Unfinished, collect.clone()).await {
                Err(_) if attempt < ATTEMPTS => attempt += 1,
                listed => return listed,
            }
            drop(turn);
            sleep(RETRY).await;
        }
    }

    fn report(&self, node: &str, Lost { pod, owner }: Lost, cover: Option<&Cover>) {
        let explanation = match cover {
            None => {
                "The node had no clearance. Have whatever removed it ask lastcall first".to_owned()
            }
            Some(Cover { clearance, full: false }) => format!(
                "The node had clearance {clearance} from the taint gate, which leaves the pods that \
             the autoscaler knew of to its drain. Check that drain"
            ),
            Some(Cover { clearance, full: true }) => format!(
                "The node had clearance {clearance}, so the pod was exempt or its placement failed \
             open. Run `kubectl lastcall doctor`, and consider strict mode"
            ),
        };
        let owned_by = owner.as_deref().unwrap_or("no owner");
        let message =
            format!("node {node} was deleted with pod {pod} ({owned_by}) on it. {explanation}");
        let event = Event::new(EventReason::PodLost, About::Pod(pod.clone()), node, &message);

        let identity = format!("lost {}", pod.uid.as_deref().unwrap_or_default());
        let (counter, node) = (self.audit.metrics.pods_lost(cover.is_some()), node.to_owned());
        let clearance = cover.map(|cover| cover.clearance.clone());
        let report = Box::new(move || {
            counter.inc();
            warn!(reason = "PodLost", node, pod = pod.to_string(), owner, clearance, "{message}");
        });
        self.audit.events.push_once(event, Once { identity, report });
    }
}

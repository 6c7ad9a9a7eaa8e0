//! The clearances as the watch has delivered them. Only the watch closes and reopens nodes:
//! anything learned another way could be undone by an older list.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::ResourceExt;
use lastcall_client::{NodeClearance, Reason, Verdict};
use lastcall_rules::history::Ended;
use lastcall_rules::{Closure, Moment, Node};
use tokio::sync::{Notify, Semaphore, watch};

use super::worker;
use crate::app::{App, lock};
use crate::cluster::watch::Store;

/// A peer may end a clearance for want of its node before this member hears of the deletion.
const WATCH_SKEW: Duration = Duration::from_secs(5);

pub struct Clearances {
    index: Mutex<Index>,
    /// A permit for each clearance that may be pending.
    pub(super) places: Arc<Semaphore>,
    pub(super) one_ended: Notify,
}

#[derive(Default)]
struct Index {
    /// By node name, then by UID.
    by_node: HashMap<String, HashMap<String, Record>>,
    /// By UID. The spec can be edited before Kubernetes 1.25, so the first name seen is kept.
    node_of: HashMap<String, String>,
}

struct Record {
    name: String,
    verdict: Option<Verdict>,
    /// Set once the verdict is `Safe`, unless that is only advisory.
    cleared_uid: Option<String>,
    gate_taint: Option<String>,
    life: Life,
    listed: bool,
}

enum Life {
    /// Its worker hears of each change through this, and stops when it is dropped.
    Standing(watch::Sender<Arc<NodeClearance>>),
    Ended {
        ended: Ended,
        seen: Option<Moment>,
    },
}

/// The clearance under which a node was removed.
pub struct Cover {
    pub clearance: String,
    pub full: bool,
}

impl Clearances {
    pub fn new(max_pending: usize) -> Self {
        let places = Arc::new(Semaphore::new(max_pending));
        Self { index: Mutex::default(), places, one_ended: Notify::new() }
    }

    /// Wakes the workers of this node's clearances.
    pub fn node_changed(&self, node: &str) {
        for record in lock(&self.index).by_node.get(node).into_iter().flat_map(HashMap::values) {
            if let Life::Standing(updates) = &record.life {
                updates.send_modify(|_| {});
            }
        }
    }

    pub fn pending_count(&self) -> usize {
        let is_pending = |r: &&Record| r.verdict.is_none() && matches!(r.life, Life::Standing(_));
        lock(&self.index).by_node.values().flat_map(HashMap::values).filter(is_pending).count()
    }

    pub fn cover(&self, name: &str, removed: &Node, now: Moment) -> Option<Cover> {
        let covers = |record: &&Record| {
            let stood = match record.life {
                Life::Standing(_) => true,
                Life::Ended { seen, .. } => {
                    !removed.looks_open() && seen.is_some_and(|seen| now <= seen + WATCH_SKEW)
                }
            };
            // A drain may outlast the gate's clearance by hours; the taint that it let in remains.
            let let_taint_in =
                removed.taints.iter().any(|t| Some(&t.key) == record.gate_taint.as_ref());
            record.cleared_uid.as_deref() == Some(&*removed.uid) && (stood || let_taint_in)
        };
        let index = lock(&self.index);
        let records = index.by_node.get(name)?.values().filter(covers);
        let covers =
            records.map(|r| Cover { clearance: r.name.clone(), full: r.gate_taint.is_none() });
        covers.max_by_key(|cover| cover.full)
    }

    /// Each ended clearance, by name and UID.
    pub(super) fn ended(&self) -> Vec<((String, String), Ended)> {
        let index = lock(&self.index);
        let records = index.by_node.values().flatten();
        let ended = records.filter_map(|(uid, record)| match record.life {
            Life::Ended { ended, .. } => Some(((record.name.clone(), uid.clone()), ended)),
            Life::Standing(_) => None,
        });
        ended.collect()
    }
}

pub struct Feed<'a> {
    pub app: &'a Arc<App>,
    pub lease_name: String,
}

impl Feed<'_> {
    fn forget(&self, index: &mut Index, uid: &str) {
        let Some(node) = index.node_of.remove(uid) else { return };
        self.app.with_member(|member, _| member.reopen(&node, uid));
        if let Some(records) = index.by_node.get_mut(&node) {
            records.remove(uid);
            if records.is_empty() {
                index.by_node.remove(&node);
            }
        }
    }

    fn life(
        &self,
        node: &str,
        uid: &str,
        clearance: Arc<NodeClearance>,
        was: Option<Life>,
    ) -> Life {
        let gate = clearance.spec.taint_gate.as_ref();
        if !clearance.stands() {
            self.app.with_member(|member, _| member.reopen(node, uid));
            self.app.clearances.one_ended.notify_one();
            let seen = match was {
                Some(Life::Standing(_)) => Some(self.app.moment()),
                Some(Life::Ended { seen, .. }) => seen,
                None => None,
            };
            return Life::Ended { ended: summarise(&clearance), seen };
        }
        if let Some(Life::Standing(updates)) = was {
            updates.send_replace(clearance);
            return Life::Standing(updates);
        }
        if gate.is_none_or(|gate| !gate.advisory) {
            let closure = Closure { clearance: clearance.name_any(), full: gate.is_none() };
            self.app.with_member(|member, _| member.close(node, uid, closure));
        }
        let (updates, receiver) = watch::channel(clearance);
        worker::spawn(Arc::clone(self.app), receiver);
        Life::Standing(updates)
    }
}

fn summarise(clearance: &NodeClearance) -> Ended {
    let status = clearance.status.as_ref();
    let at = status.and_then(|s| s.ended_at.clone()).or_else(|| clearance.creation_timestamp());
    let overtaken = clearance.spec.taint_gate.is_some()
        && status.is_some_and(|status| status.reason == Some(Reason::NodeOpen));
    Ended {
        at: at.map(|time| time.0).unwrap_or_default(),
        routine: overtaken || clearance.verdict() == Some(Verdict::Safe),
    }
}

impl Store for Feed<'_> {
    type Object = NodeClearance;

    fn version(clearance: &NodeClearance) -> &str {
        clearance.metadata.resource_version.as_deref().unwrap_or_default()
    }

    fn begin_list(&mut self) {
        let mut index = lock(&self.app.clearances.index);
        index.by_node.values_mut().flat_map(HashMap::values_mut).for_each(|r| r.listed = false);
    }

    fn apply(&mut self, mut clearance: NodeClearance) {
        clearance.metadata.managed_fields = None;
        clearance.metadata.annotations = None;
        let clearance = Arc::new(clearance);
        let uid = clearance.uid().unwrap_or_default();
        let gate = clearance.spec.taint_gate.as_ref();
        let cleared =
            clearance.verdict() == Some(Verdict::Safe) && gate.is_none_or(|g| !g.advisory);

        let mut index = lock(&self.app.clearances.index);
        let node = index.node_of.entry(uid.clone());
        let node = node.or_insert_with(|| clearance.spec.node_name.clone()).clone();
        let records = index.by_node.entry(node.clone()).or_default();
        let was = records.remove(&uid);
        if was.as_ref().is_some_and(|was| was.verdict.is_none()) {
            self.app.audit.verdict_seen(&clearance);
        }
        let record = Record {
            name: clearance.name_any(),
            verdict: clearance.verdict(),
            cleared_uid: clearance
                .status
                .as_ref()
                .filter(|_| cleared)
                .and_then(|s| s.node_uid.clone()),
            gate_taint: gate.map(|gate| gate.taint_key.clone()),
            listed: true,
            life: self.life(&node, &uid, Arc::clone(&clearance), was.map(|was| was.life)),
        };
        records.insert(uid, record);
    }

    fn end_list(&mut self) {
        let mut index = lock(&self.app.clearances.index);
        let gone = index.by_node.values().flatten().filter(|(_, record)| !record.listed);
        for uid in gone.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            self.forget(&mut index, &uid);
        }
        self.app.with_member(|member, _| member.clearances_loaded(&self.lease_name));
    }

    fn delete(&mut self, clearance: NodeClearance) {
        self.forget(&mut lock(&self.app.clearances.index), &clearance.uid().unwrap_or_default());
    }
}

//! The watch of clearances. Only it closes and reopens nodes: anything learned another way could
//! be undone by an older list.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use kube::ResourceExt;
use kube::api::ListParams;
use lastcall_api::{ClearanceKind, NodeClearance, Reason, Verdict};
use lastcall_rules::Closure;
use lastcall_rules::history::Ended;
use tokio::sync::watch;

use super::store::{Index, Record, State};
use super::{Clearances, Workshop, clearances, worker};
use crate::cluster::watch::{Store, Watcher};
use crate::sync::lock;

/// Watches clearances, with a new list for each Lease: a verdict written before that Lease
/// existed did not wait for this member, so it must be known before anything is allowed.
pub async fn follow(
    watcher: Watcher,
    store: Arc<Clearances>,
    shop: Arc<Workshop>,
    mut lease_names: watch::Receiver<Option<String>>,
) -> Infallible {
    loop {
        let lease_name = lease_names.borrow_and_update().clone();
        let watch = async {
            let Some(lease_name) = lease_name else { return std::future::pending().await };
            let feed = Feed { store: &store, shop: &shop, lease_name };
            watcher.keep(&clearances(), ListParams::default(), feed).await
        };
        tokio::select! {
            never = watch => return never,
            Ok(()) = lease_names.changed() => {}
        }
    }
}

struct Feed<'a> {
    store: &'a Clearances,
    shop: &'a Arc<Workshop>,
    lease_name: String,
}

impl Feed<'_> {
    fn forget(&self, index: &mut Index, uid: &str) {
        let Some(node) = index.node_of.remove(uid) else { return };
        self.shop.member.with(|member, _| member.reopen(&node, uid));
        if let Some(records) = index.by_node.get_mut(&node) {
            records.remove(uid);
            if records.is_empty() {
                index.by_node.remove(&node);
            }
        }
    }

    fn state(
        &self,
        node: &str,
        uid: &str,
        clearance: Arc<NodeClearance>,
        was: Option<State>,
    ) -> State {
        let member = &self.shop.member;
        if !clearance.stands() {
            member.with(|member, _| member.reopen(node, uid));
            self.store.one_ended.notify_one();
            let seen = match was {
                Some(State::Standing(_)) => Some(member.moment()),
                Some(State::Ended { seen, .. }) => seen,
                None => None,
            };
            return State::Ended {
                ended: summarise(&clearance),
                seen,
                whole: seen.map(|_| clearance),
            };
        }
        if let Some(State::Standing(updates)) = was {
            updates.send_replace(clearance);
            return State::Standing(updates);
        }
        let kind = clearance.spec.kind();
        if kind != ClearanceKind::Advisory {
            let closure =
                Closure { clearance: clearance.name_any(), full: kind == ClearanceKind::Full };
            member.with(|member, _| member.close(node, uid, closure));
        }
        let (updates, receiver) = watch::channel(clearance);
        worker::spawn(self.shop, receiver);
        State::Standing(updates)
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
    const WHAT: &'static str = "clearances";

    fn version(clearance: &NodeClearance) -> &str {
        clearance.metadata.resource_version.as_deref().unwrap_or_default()
    }

    fn begin_list(&mut self) {
        let mut index = lock(&self.store.index);
        index.by_node.values_mut().flat_map(HashMap::values_mut).for_each(|r| r.listed = false);
    }

    fn apply(&mut self, mut clearance: NodeClearance) {
        clearance.metadata.managed_fields = None;
        clearance.metadata.annotations = None;
        let clearance = Arc::new(clearance);
        let uid = clearance.uid().unwrap_or_default();
        let cleared = clearance.verdict() == Some(Verdict::Safe)
            && clearance.spec.kind() != ClearanceKind::Advisory;
        let judged = clearance.status.as_ref().and_then(|status| status.node_uid.clone());

        let mut index = lock(&self.store.index);
        let node = index.node_of.entry(uid.clone());
        let node = node.or_insert_with(|| clearance.spec.node_name.clone()).clone();
        let records = index.by_node.entry(node.clone()).or_default();
        let was = records.remove(&uid);
        if was.as_ref().is_some_and(|was| was.verdict.is_none()) {
            self.shop.audit.verdict_seen(&clearance);
        }
        let reason = clearance.status.as_ref().and_then(|status| status.reason);
        let record = Record {
            refused: clearance.spec.kind() == ClearanceKind::TaintGate
                && matches!(reason, Some(Reason::PodsPresent | Reason::PlacementInFlight)),
            first_seen: was
                .as_ref()
                .map_or_else(|| self.shop.member.moment(), |was| was.first_seen),
            name: clearance.name_any(),
            verdict: clearance.verdict(),
            cleared_uid: judged.filter(|_| cleared),
            gate_taint: clearance.spec.taint_gate.as_ref().map(|gate| gate.taint_key.clone()),
            listed: true,
            state: self.state(&node, &uid, Arc::clone(&clearance), was.map(|was| was.state)),
        };
        records.insert(uid, record);
        self.store.changed.notify_waiters();
    }

    fn end_list(&mut self) {
        let mut index = lock(&self.store.index);
        let gone = index.by_node.values().flatten().filter(|(_, record)| !record.listed);
        for uid in gone.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            self.forget(&mut index, &uid);
        }
        self.shop.member.with(|member, _| member.clearances_loaded(&self.lease_name));
    }

    fn delete(&mut self, clearance: NodeClearance) {
        self.forget(&mut lock(&self.store.index), &clearance.uid().unwrap_or_default());
    }
}

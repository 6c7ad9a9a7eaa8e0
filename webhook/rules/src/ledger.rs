//! The placements that this member let through and that the API server may still store.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;

use crate::pod::Marks;
use crate::{Moment, Pod, PodId, WorkloadRule};

/// Names can be 253 bytes long, so the count of entries alone would bound memory poorly.
const TEXT_BYTES_PER_ENTRY: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub node: Box<str>,
    pub pod: PodId,
    pub kind: EntryKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EntryKind {
    /// With the annotations that storing it would put on the pod.
    Binding(Marks),
    /// The pod cannot be read until it is stored, so what the taint gate needs is noted here.
    Create { resists_drain: bool },
}

impl Entry {
    /// Whether the placement can no longer put workload on the node unseen, given a consistent
    /// read of the pod with its name.
    pub fn is_settled(&self, pod: Option<&Pod>, rule: WorkloadRule, now: Timestamp) -> bool {
        if self.pod.uid.is_none() {
            return false;
        }
        match (self.kind, pod.filter(|pod| self.pod.is(pod))) {
            (EntryKind::Create { .. }, pod) => pod.is_some(),
            (EntryKind::Binding(_), None) => true,
            (EntryKind::Binding(marks), Some(pod)) => {
                !pod.spec.node_name.is_empty()
                    || pod.metadata.deletion_timestamp.is_some()
                    || !rule.is_workload(&pod.with_marks(marks), now)
            }
        }
    }

    /// Whether a drain after this taint might leave the pod on the node.
    pub fn resists_drain(&self, pod: Option<&Pod>, key: &str, value: &str) -> bool {
        match self.kind {
            EntryKind::Create { resists_drain } => resists_drain,
            EntryKind::Binding(marks) => {
                pod.is_some_and(|pod| pod.with_marks(marks).resists_drain(key, Some(value)))
            }
        }
    }

    fn text_bytes(&self) -> usize {
        let uid = self.pod.uid.as_deref().unwrap_or_default();
        self.node.len() + self.pod.namespace.len() + self.pod.name.len() + uid.len()
    }
}

/// One queue in order of expiry. Writing is the hot path; reading by node is rare and scans it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ledger {
    entries: VecDeque<(Moment, Entry)>,
    text_bytes: usize,
    /// When the last placement that did not fit can no longer be stored.
    incomplete_until: Option<Moment>,
    capacity: usize,
    commit_bound: Duration,
}

impl Ledger {
    pub fn new(capacity: usize, commit_bound: Duration) -> Self {
        let entries = VecDeque::new();
        Self { entries, text_bytes: 0, incomplete_until: None, capacity, commit_bound }
    }

    pub fn write(&mut self, entry: Entry, now: Moment) {
        self.expire(now);
        let expires = now + self.commit_bound;
        let text_bytes = self.text_bytes + entry.text_bytes();
        if self.entries.len() >= self.capacity
            || text_bytes > self.capacity.saturating_mul(TEXT_BYTES_PER_ENTRY)
        {
            self.incomplete_until = Some(expires);
        } else {
            self.text_bytes = text_bytes;
            self.entries.push_back((expires, entry));
        }
    }

    /// The live entries for a node, or `None` while some placement is missing from the ledger.
    pub fn entries_for(&mut self, node: &str, now: Moment) -> Option<Vec<Entry>> {
        self.expire(now);
        let entries = self.entries.iter().map(|(_, entry)| entry);
        self.incomplete_until
            .is_none()
            .then(|| entries.filter(|entry| &*entry.node == node).cloned().collect())
    }

    pub fn len(&mut self, now: Moment) -> usize {
        self.expire(now);
        self.entries.len()
    }

    pub fn is_complete(&mut self, now: Moment) -> bool {
        self.expire(now);
        self.incomplete_until.is_none()
    }

    /// Whether nothing that this member admitted can still be stored.
    pub fn is_empty(&mut self, now: Moment) -> bool {
        self.is_complete(now) && self.entries.is_empty()
    }

    fn expire(&mut self, now: Moment) {
        while let Some((_, entry)) = self.entries.pop_front_if(|(expires, _)| *expires <= now) {
            self.text_bytes -= entry.text_bytes();
        }
        self.incomplete_until.take_if(|until| *until <= now);
    }
}

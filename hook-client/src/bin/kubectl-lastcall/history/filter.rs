//! Which part of the history is wanted. No I/O.

use jiff::Timestamp;
use lastcall_api::{Outline, RecordedPod};

use super::entry::Entry;

#[derive(Clone, Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub node: Option<String>,
    pub namespace: Option<String>,
    /// As `NAME` or `NAMESPACE/NAME`.
    pub pod: Option<String>,
    /// As `Job/report`.
    pub owner: Option<String>,
}

impl Filter {
    pub(super) fn may_want(&self, page: &Outline) -> bool {
        let pod = self.pod.iter().flat_map(|pod| pod.split('/'));
        let others = [&self.node, &self.namespace, &self.owner].into_iter().flatten();
        others.map(String::as_str).chain(pod).all(|name| page.may_name(name))
    }

    /// Keeps only the pods that were asked about. `None` if the entry is not about what was asked.
    pub(super) fn narrow(&self, mut entry: Entry) -> Option<Entry> {
        let is_wanted = |pod: &RecordedPod| {
            self.namespace.as_ref().is_none_or(|namespace| pod.namespace == *namespace)
                && self
                    .pod
                    .as_ref()
                    .is_none_or(|name| pod.name == *name || pod.to_string() == *name)
                && (self.owner.is_none() || pod.owner == self.owner)
        };
        let is_about_pods = self.namespace.is_some() || self.pod.is_some() || self.owner.is_some();
        if is_about_pods {
            entry.pods.retain(is_wanted);
            entry.pod_count = entry.pods.len();
        }
        let matches = self.since.is_none_or(|since| entry.time.as_second() >= since.as_second())
            && self.node.as_deref().is_none_or(|node| *entry.node == *node)
            && !(is_about_pods && entry.pods.is_empty());
        matches.then_some(entry)
    }
}

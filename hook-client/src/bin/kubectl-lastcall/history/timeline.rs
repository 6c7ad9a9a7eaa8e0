//! Merges the record, clearances and events into one timeline. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Event;
use lastcall_api::{RecordEntry, RecordPage, RecordedPod};
use lastcall_client::NodeClearance;
use serde::Serialize;

use super::entry::{Entry, Kind};
use crate::args::Audit;

/// A clearance is usually created at most this long before its verdict's event.
const TIME_TO_VERDICT: SignedDuration = SignedDuration::from_secs(60);

/// How often each thing happened, retries included.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub placements_rejected: usize,
    pub pods_rejected: usize,
    pub placements_would_be_rejected: usize,
    pub scale_downs_aborted: usize,
    pub scale_downs_would_be_aborted: usize,
    pub scale_downs_unverified: usize,
    pub scale_downs_cleared: usize,
    pub stuck_taints: usize,
    pub pods_lost: usize,
}

/// Keeps only the pods that were asked about. `None` if the entry is not about what was asked.
fn narrowed(mut entry: Entry, filter: &Audit) -> Option<Entry> {
    let is_wanted = |pod: &RecordedPod| {
        filter.namespace.as_ref().is_none_or(|namespace| pod.namespace == *namespace)
            && filter.pod.as_ref().is_none_or(|name| pod.name == *name || pod.to_string() == *name)
    };
    let is_about_pods = filter.namespace.is_some() || filter.pod.is_some();
    if is_about_pods {
        entry.pods.retain(is_wanted);
        entry.pod_count = entry.pods.len();
    }
    let matches = filter.since.is_none_or(|since| entry.time.as_second() >= since.as_second())
        && filter.node.as_ref().is_none_or(|node| entry.node == *node)
        && !(is_about_pods && entry.pods.is_empty());
    (matches && entry.count > 0).then_some(entry)
}

/// The record's entries, with what every replica noted told once, and each loss by itself.
fn recorded(pages: &[RecordPage]) -> Vec<Entry> {
    let mut all: Vec<&RecordEntry> = pages.iter().flat_map(|page| &page.entries).collect();
    all.retain(|entry| entry.kind != Kind::Other);
    all.sort_by_key(|entry| Reverse(entry.pod_count));
    let mut told = BTreeSet::new();
    all.retain(|entry| match (entry.kind, &entry.node_uid) {
        (kind, Some(uid)) => told.insert((kind, uid.clone())),
        (Kind::JobFinished, _) => {
            told.insert((entry.kind, format!("{:?}", entry.pods.first().map(ToString::to_string))))
        }
        _ => true,
    });
    let split = |entry: Entry| -> Vec<Entry> {
        if entry.kind != Kind::PodLost {
            return vec![entry];
        }
        let unnamed = entry.pod_count.saturating_sub(entry.pods.len());
        let bare = Entry { pods: Vec::new(), pod_count: unnamed, count: 1, ..entry };
        let named = |pod| Entry { pods: vec![pod], pod_count: 1, ..bare.clone() };
        entry.pods.into_iter().map(named).chain((unnamed > 0).then(|| bare.clone())).collect()
    };
    all.into_iter().cloned().map(Entry::from).flat_map(split).collect()
}

/// Oldest first. What several sources have is told once: by the record, or else by a clearance.
pub fn merge(
    pages: &[RecordPage],
    events: &[Event],
    clearances: &[NodeClearance],
    filter: &Audit,
) -> Vec<Entry> {
    let (mut verdicts, mut entries): (Vec<_>, Vec<_>) =
        recorded(pages).into_iter().partition(Entry::is_verdict);
    let named: BTreeSet<_> = verdicts.iter().filter_map(|entry| entry.clearance.clone()).collect();
    let stored = clearances.iter().filter_map(Entry::of_clearance);
    verdicts
        .extend(stored.filter(|entry| entry.clearance.iter().all(|name| !named.contains(name))));
    let key = |entry: &Entry, pod: Option<&RecordedPod>| {
        (entry.kind, entry.advisory, entry.node.clone(), pod.map(ToString::to_string))
    };
    let keys = entries.iter().flat_map(|entry| [key(entry, None), key(entry, entry.pods.first())]);
    let on_record: BTreeSet<_> = keys.collect();

    verdicts.sort_by_key(|verdict| Reverse(verdict.time));
    let mut unmatched = BTreeMap::<_, Vec<&Entry>>::new();
    for verdict in &verdicts {
        unmatched.entry((verdict.node.clone(), verdict.kind)).or_default().push(verdict);
    }

    let mut events: Vec<_> = events.iter().collect();
    events.sort_by_key(|event| &event.last_timestamp);
    for event in events {
        let is_new = |entry: &Entry| !on_record.contains(&key(entry, entry.pods.first()));
        let Some(mut entry) = Entry::of_event(event).filter(is_new) else { continue };
        // An event counts a series of verdicts but names only the last one's clearance, and any of
        // them may have been released or pruned. Keep just the ones that no clearance tells of.
        let first = event.first_timestamp.as_ref().map_or(entry.time, |first| first.0);
        if let Some(verdicts) = unmatched.get_mut(&(entry.node.clone(), entry.kind)) {
            verdicts.retain(|verdict| {
                let during = verdict.time.as_second() <= entry.time.as_second()
                    && first.duration_since(verdict.time) <= TIME_TO_VERDICT;
                let counted = entry.count > 0 && (during || verdict.clearance == entry.clearance);
                entry.count = entry.count.saturating_sub(usize::from(counted) * verdict.count);
                !counted
            });
        }
        entries.push(entry);
    }
    entries.extend(verdicts);
    let mut entries: Vec<_> =
        entries.into_iter().filter_map(|entry| narrowed(entry, filter)).collect();
    entries.sort_by_key(|entry| (entry.time.as_second(), entry.kind));
    entries
}

pub fn totals(entries: &[Entry]) -> Totals {
    let mut totals = Totals::default();
    let mut rejected = BTreeSet::new();
    let mut stuck = BTreeSet::new();
    for entry in entries {
        match (entry.kind, entry.advisory) {
            (Kind::BindingRejected, false) => {
                totals.placements_rejected += entry.count;
                rejected.extend(entry.pods.iter().map(ToString::to_string));
            }
            (Kind::BindingRejected, true) => totals.placements_would_be_rejected += entry.count,
            (Kind::ScaleDownAborted, false) => totals.scale_downs_aborted += entry.count,
            (Kind::ScaleDownAborted, true) => totals.scale_downs_would_be_aborted += entry.count,
            (Kind::ScaleDownUnverified, _) => totals.scale_downs_unverified += entry.count,
            (Kind::ScaleDownCleared, _) => totals.scale_downs_cleared += entry.count,
            (Kind::StuckTaint, _) => stuck.extend([&entry.node]),
            (Kind::PodLost, _) => totals.pods_lost += entry.pod_count,
            _ => {}
        }
    }
    Totals { pods_rejected: rejected.len(), stuck_taints: stuck.len(), ..totals }
}

#[cfg(test)]
mod tests {
    use lastcall_api::{
        EVENT_ADVISORY_ANNOTATION, EVENT_CLEARANCE_ANNOTATION, EVENT_NODE_ANNOTATION,
    };
    use serde_json::{Value, from_value, json};

    use super::*;

    fn event(reason: &str, minute: u8, about: &Value, annotations: &Value) -> Event {
        let time = format!("2030-01-01T00:{minute:02}:00Z");
        let metadata = json!({"annotations": annotations});
        from_value(json!({"metadata": metadata, "involvedObject": about, "reason": reason,
            "count": 3, "lastTimestamp": time}))
        .unwrap()
    }

    fn timeline(filter: &Audit) -> Vec<Entry> {
        let node = json!({"kind": "Node", "name": "a"});
        let pod = json!({"kind": "Pod", "namespace": "ci", "name": "job"});
        let on_b = json!({EVENT_NODE_ANNOTATION: "b", EVENT_ADVISORY_ANNOTATION: "true"});
        let events = [
            event("BindingRejected", 3, &pod, &on_b),
            event("ScaleDownAborted", 2, &node, &json!({EVENT_CLEARANCE_ANNOTATION: "kept"})),
            event("ScaleDownCleared", 1, &node, &json!({EVENT_CLEARANCE_ANNOTATION: "released"})),
            event("FromALaterRelease", 1, &node, &json!({})),
        ];
        let clearance = |name: &str, status: Value| {
            let metadata = json!({"name": name, "creationTimestamp": "2030-01-01T00:01:00Z"});
            from_value(json!({"metadata": metadata, "spec": {"nodeName": "a"}, "status": status}))
                .unwrap()
        };
        let web = json!({"namespace": "shop", "name": "web", "state": "Bound"});
        let abort = || json!({"verdict": "Abort", "podCount": 1, "pods": [web]});
        let clearances = [
            clearance("first", abort()),
            clearance("second", abort()),
            clearance("kept", abort()),
            clearance("standing", json!({"verdict": "Safe"})),
        ];
        merge(&[], &events, &clearances, filter)
    }

    const ALL: Audit =
        Audit { since: None, node: None, pod: None, namespace: None, all_namespaces: false };

    #[test]
    fn a_verdict_counts_once_and_audit_mode_counts_apart() {
        let expected = Totals {
            placements_would_be_rejected: 3,
            scale_downs_aborted: 3,
            scale_downs_cleared: 3,
            ..Totals::default()
        };
        assert_eq!(totals(&timeline(&ALL)), expected);
    }

    #[test]
    fn a_loss_that_two_replicas_and_an_event_tell_of_counts_once_with_its_unnamed_pods() {
        let pod = RecordedPod { namespace: "ci".into(), name: "job".into(), owner: None };
        let lost = RecordEntry::new(Kind::PodLost, "a", "", jiff::Timestamp::UNIX_EPOCH);
        let lost = RecordEntry { node_uid: Some("uid".into()), ..lost.about([pod], 300) };
        let page = RecordPage { entries: vec![lost], ..RecordPage::default() };
        let about = json!({"kind": "Pod", "namespace": "ci", "name": "job"});
        let event = event("PodLost", 1, &about, &json!({EVENT_NODE_ANNOTATION: "a"}));

        let entries = merge(&[page.clone(), page], &[event], &[], &ALL);

        assert_eq!((entries.len(), totals(&entries).pods_lost), (2, 300));
    }

    #[test]
    fn filters_apply_to_both_sources() {
        use Kind::{BindingRejected, ScaleDownAborted, ScaleDownCleared};
        let since = "2030-01-01T00:03:00.5Z".parse().ok();
        let cases: [(Audit, &[Kind]); 4] = [
            (ALL, &[ScaleDownAborted, ScaleDownCleared, BindingRejected]),
            (Audit { since, ..ALL }, &[BindingRejected]),
            (Audit { node: Some("b".into()), ..ALL }, &[BindingRejected]),
            (Audit { namespace: Some("shop".into()), ..ALL }, &[ScaleDownAborted]),
        ];
        for (filter, expected) in cases {
            let mut kinds: Vec<_> = timeline(&filter).iter().map(|entry| entry.kind).collect();
            kinds.dedup();
            assert_eq!(kinds, expected);
        }
    }
}

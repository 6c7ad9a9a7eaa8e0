//! Merges events and clearances into one timeline. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use lastcall_api::{EVENT_ADVISORY_ANNOTATION, EVENT_CLEARANCE_ANNOTATION, EVENT_NODE_ANNOTATION};
use lastcall_client::{NodeClearance, Reason, Verdict};
use serde::{Deserialize, Serialize};

use crate::args::Audit;

/// A clearance is usually created at most this long before its verdict's event.
const TIME_TO_VERDICT: SignedDuration = SignedDuration::from_secs(60);

/// Named as the event reasons are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    BindingRejected,
    ScaleDownAborted,
    ScaleDownUnverified,
    ScaleDownCleared,
    StuckTaint,
    PodLost,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// The last time that it happened.
    pub time: Timestamp,
    pub kind: Kind,
    /// Audit mode recorded it, and let it through.
    pub advisory: bool,
    pub count: usize,
    pub node: String,
    /// As `namespace/name`; the first 20.
    pub pods: Vec<String>,
    pub pod_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clearance: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requester: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    pub message: String,
}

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

impl Entry {
    pub fn of_event(event: &Event) -> Option<Self> {
        let annotation = |key| event.annotations().get(key).cloned();
        let about = &event.involved_object;
        let name = about.name.clone().unwrap_or_default();
        let pod = (about.kind.as_deref() == Some("Pod"))
            .then(|| format!("{}/{name}", about.namespace.as_deref().unwrap_or_default()));
        Some(Self {
            time: event.last_timestamp.as_ref().or(event.metadata.creation_timestamp.as_ref())?.0,
            kind: serde_json::from_value(event.reason.clone()?.into()).ok()?,
            advisory: annotation(EVENT_ADVISORY_ANNOTATION).is_some_and(|value| value == "true"),
            count: event.count.and_then(|count| count.try_into().ok()).unwrap_or(1),
            node: annotation(EVENT_NODE_ANNOTATION).or(pod.is_none().then_some(name))?,
            pod_count: pod.iter().len(),
            pods: pod.into_iter().collect(),
            clearance: annotation(EVENT_CLEARANCE_ANNOTATION),
            requester: None,
            reason: None,
            message: event.message.clone().unwrap_or_default(),
        })
    }

    fn of_clearance(clearance: &NodeClearance) -> Option<Self> {
        let status = clearance.status.as_ref()?;
        let gate = clearance.spec.taint_gate.as_ref();
        Some(Self {
            time: clearance.creation_timestamp()?.0,
            kind: match status.verdict? {
                Verdict::Safe => Kind::ScaleDownCleared,
                Verdict::Abort => Kind::ScaleDownAborted,
                Verdict::Unknown => Kind::ScaleDownUnverified,
                Verdict::Gone => return None,
            },
            advisory: gate.is_some_and(|gate| gate.advisory),
            count: 1,
            node: clearance.spec.node_name.clone(),
            pods: status.pods.iter().map(ToString::to_string).collect(),
            pod_count: status.pod_count.and_then(|count| count.try_into().ok()).unwrap_or(0),
            clearance: Some(clearance.name_any()),
            requester: clearance.spec.requester.clone(),
            reason: status.reason,
            message: status.message.clone().unwrap_or_default(),
        })
    }

    fn matches(&self, filter: &Audit) -> bool {
        let has_pod_in = |namespace: &String| {
            self.pods.iter().any(|pod| pod.split('/').next() == Some(namespace))
        };
        filter.since.is_none_or(|since| self.time.as_second() >= since.as_second())
            && filter.node.as_ref().is_none_or(|node| self.node == *node)
            && filter.namespace.as_ref().is_none_or(has_pod_in)
    }
}

/// Oldest first. A verdict that has both a clearance and an event is told once, by the clearance.
pub fn merge(events: &[Event], clearances: &[NodeClearance], filter: &Audit) -> Vec<Entry> {
    let mut verdicts: Vec<_> = clearances.iter().filter_map(Entry::of_clearance).collect();
    verdicts.sort_by_key(|verdict| Reverse(verdict.time));
    let mut unmatched = BTreeMap::<_, Vec<&Entry>>::new();
    for verdict in &verdicts {
        unmatched.entry((verdict.node.clone(), verdict.kind)).or_default().push(verdict);
    }

    let mut events: Vec<_> = events.iter().collect();
    events.sort_by_key(|event| &event.last_timestamp);
    let mut entries = Vec::new();
    for event in events {
        let Some(mut entry) = Entry::of_event(event) else { continue };
        // An event counts a series of verdicts but names only the last one's clearance, and any of
        // them may have been released or pruned. Keep just the ones that no clearance tells of.
        let first = event.first_timestamp.as_ref().map_or(entry.time, |first| first.0);
        if let Some(verdicts) = unmatched.get_mut(&(entry.node.clone(), entry.kind)) {
            verdicts.retain(|verdict| {
                let during = verdict.time <= entry.time
                    && first.duration_since(verdict.time) <= TIME_TO_VERDICT;
                let counted = entry.count > 0 && (during || verdict.clearance == entry.clearance);
                entry.count -= usize::from(counted);
                !counted
            });
        }
        entries.push(entry);
    }
    entries.extend(verdicts);
    entries.retain(|entry| entry.count > 0 && entry.matches(filter));
    entries.sort_by_key(|entry| (entry.time, entry.kind));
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
                rejected.extend(&entry.pods);
            }
            (Kind::BindingRejected, true) => totals.placements_would_be_rejected += entry.count,
            (Kind::ScaleDownAborted, false) => totals.scale_downs_aborted += entry.count,
            (Kind::ScaleDownAborted, true) => totals.scale_downs_would_be_aborted += entry.count,
            (Kind::ScaleDownUnverified, _) => totals.scale_downs_unverified += entry.count,
            (Kind::ScaleDownCleared, _) => totals.scale_downs_cleared += entry.count,
            (Kind::StuckTaint, _) => stuck.extend([&entry.node]),
            (Kind::PodLost, _) => totals.pods_lost += 1,
        }
    }
    Totals { pods_rejected: rejected.len(), stuck_taints: stuck.len(), ..totals }
}

#[cfg(test)]
mod tests {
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
        merge(&events, &clearances, filter)
    }

    const ALL: Audit = Audit { since: None, node: None, namespace: None };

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

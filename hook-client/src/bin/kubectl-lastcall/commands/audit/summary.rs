//! Totals that count pods and owners, and not retries. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::history::{Entry, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Fate {
    Lost,
    /// Of the lost ones.
    LostPreventably,
    Saved,
    WouldBeSaved,
    Steered,
    JobHeld,
    JobWouldBeHeld,
    JobFinished,
    Evicted,
}

#[derive(Debug, Default, Serialize)]
pub struct Row {
    pub namespace: String,
    /// `None` for pods that have none, or whose owner is not on record.
    pub owner: Option<String>,
    pub pods: BTreeMap<Fate, usize>,
}

#[derive(Debug, Default)]
pub struct Summary {
    /// Those who lost most come first.
    pub owners: Vec<Row>,
    pods: BTreeMap<Fate, usize>,
}

fn fates(entry: &Entry) -> Vec<Fate> {
    let either = |real, audited| if entry.advisory { audited } else { real };
    let is_job = entry.until.is_some();
    let saved = entry.kind.saves_pods().then(|| either(Fate::Saved, Fate::WouldBeSaved));
    let other = match entry.kind {
        Kind::PodLost => Some(Fate::Lost),
        Kind::PodSteered if !entry.advisory => Some(Fate::Steered),
        Kind::EvictionHeld | Kind::DeletionHeld if is_job => {
            Some(either(Fate::JobHeld, Fate::JobWouldBeHeld))
        }
        Kind::JobFinished => Some(Fate::JobFinished),
        Kind::PodEvicted => Some(Fate::Evicted),
        _ => None,
    };
    let preventably = entry.cause.filter(|cause| cause.is_preventable());
    saved.into_iter().chain(other).chain(preventably.map(|_| Fate::LostPreventably)).collect()
}

impl Summary {
    pub fn of(entries: &[Entry]) -> Self {
        let all_pods = || entries.iter().flat_map(|entry| &entry.pods);
        let with_owner = all_pods().filter(|pod| !pod.name.is_empty() && pod.owner.is_some());
        let owner_of: BTreeMap<_, _> =
            with_owner.map(|pod| (pod.to_string(), &pod.owner)).collect();
        let (mut summary, mut seen) = (Self::default(), BTreeSet::new());
        let mut owners = BTreeMap::<_, BTreeMap<Fate, usize>>::new();
        for entry in entries {
            for fate in fates(entry) {
                if entry.kind == Kind::PodLost && entry.pods.is_empty() {
                    *summary.pods.entry(fate).or_default() += entry.pod_count;
                }
                for pod in &entry.pods {
                    // A pod is steered once, as it is created, so there each count is a pod.
                    let count = match fate {
                        Fate::Steered => entry.count,
                        Fate::Lost | Fate::LostPreventably => 1,
                        _ => usize::from(seen.insert((fate, pod.to_string()))),
                    };
                    let owner = *owner_of.get(&pod.to_string()).unwrap_or(&&pod.owner);
                    *owners.entry((&pod.namespace, owner)).or_default().entry(fate).or_default() +=
                        count;
                    *summary.pods.entry(fate).or_default() += count;
                }
            }
        }
        summary.owners.extend(owners.into_iter().map(|((namespace, owner), pods)| Row {
            namespace: namespace.clone(),
            owner: owner.clone(),
            pods,
        }));
        summary.owners.sort_by_key(|owner| {
            Reverse((owner.count(Fate::Lost), owner.pods.values().sum::<usize>()))
        });
        summary
    }

    pub fn pods(&self, fate: Fate) -> usize {
        self.pods.get(&fate).copied().unwrap_or(0)
    }

    pub fn owners_with(&self, fate: Fate) -> usize {
        self.owners.iter().filter(|owner| owner.owner.is_some() && owner.count(fate) > 0).count()
    }
}

impl Row {
    pub fn count(&self, fate: Fate) -> usize {
        self.pods.get(&fate).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use lastcall_api::{RecordEntry, RecordedPod};
    use lastcall_rules::loss::Cause;

    use super::*;

    #[test]
    fn a_pod_counts_once_under_its_owner_however_often_it_was_stopped() {
        let entry = |kind, name: &str, owner: Option<&str>| -> Entry {
            let (namespace, owner) = ("ci".into(), owner.map(String::from));
            let pod = RecordedPod { namespace, name: name.into(), owner };
            let entry =
                RecordEntry::new(kind, "a", "", jiff::Timestamp::UNIX_EPOCH).about([pod], 1);
            RecordEntry { count: 7, ..entry }.into()
        };
        let lost = |cause| Entry { cause: Some(cause), ..entry(Kind::PodLost, "db", None) };
        let summary = Summary::of(&[
            entry(Kind::ScaleDownAborted, "one", None),
            entry(Kind::BindingRejected, "one", Some("Job/build")),
            entry(Kind::BindingRejected, "two", Some("Job/build")),
            entry(Kind::PodSteered, "", Some("Job/build")),
            Entry { advisory: true, ..entry(Kind::BindingRejected, "three", None) },
            lost(Cause::Interrupted),
            lost(Cause::Unasked),
        ]);

        let fates =
            [Fate::Saved, Fate::WouldBeSaved, Fate::Steered, Fate::Lost, Fate::LostPreventably];
        assert_eq!(fates.map(|fate| summary.pods(fate)), [2, 1, 7, 2, 1]);
        assert_eq!(summary.owners_with(Fate::Saved), 1);
        assert_eq!(fates.map(|fate| summary.owners[1].count(fate)), [2, 0, 7, 0, 0]);
    }
}

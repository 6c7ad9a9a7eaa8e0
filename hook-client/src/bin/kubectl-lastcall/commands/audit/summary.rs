//! The one set of counts, behind every format. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use lastcall_api::RecordedPod;
use lastcall_rules::departures::fate::{EndedBy, PodOutcome, Prediction};
use serde::Serialize;

use crate::history::coverage::Coverage;
use crate::history::{Entry, Kind};

/// What pods are counted under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Count {
    Lost,
    /// Of the lost ones.
    LostPreventably,
    Saved,
    WouldBeSaved,
    ReplacedFirst,
    WouldBeReplacedFirst,
    Steered,
    JobHeld,
    JobWouldBeHeld,
    JobFinished,
    Evicted,
    /// Of the evicted ones.
    JobEvictedAtLimit,
    Deleted,
    Unknown,
}

#[derive(Debug, Default, Serialize)]
pub struct Row<'a> {
    pub namespace: &'a str,
    /// `None` for pods that have none, or whose owner is not on record.
    pub owner: Option<&'a str>,
    pub pods: Counts,
}

#[derive(Debug, Default, Serialize)]
pub struct Counts(BTreeMap<Count, usize>);

/// How often each thing happened.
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

#[derive(Debug, Default)]
pub struct Summary<'a> {
    /// Those who lost most come first.
    pub owners: Vec<Row<'a>>,
    pub pods: Counts,
    pub totals: Totals,
    pub job_seconds_saved: u64,
}

impl Count {
    /// Whether the record has every pod that belongs here.
    pub fn is_exact(self, coverage: &Coverage) -> bool {
        match self {
            Self::ReplacedFirst | Self::WouldBeReplacedFirst => coverage.durations_complete,
            Self::JobFinished | Self::Evicted | Self::JobEvictedAtLimit | Self::Deleted => {
                coverage.evictions_complete
            }
            _ => coverage.complete,
        }
    }

    /// Other than being saved, which a verdict's pods can be too.
    fn of(entry: &Entry) -> impl Iterator<Item = Self> {
        let ended = |outcome| entry.outcome == Some(outcome);
        let is_held = entry.was_waited_for() && entry.kind != Kind::ReplacementStarted;
        let counts = [
            (Self::Lost, ended(PodOutcome::Lost)),
            (
                Self::LostPreventably,
                entry.cause.is_some_and(lastcall_rules::departures::loss::Cause::is_preventable),
            ),
            (Self::Steered, entry.kind == Kind::PodSteered && !entry.advisory),
            (Self::ReplacedFirst, entry.ended_by == Some(EndedBy::Replacement)),
            (Self::WouldBeReplacedFirst, entry.prediction == Some(Prediction::ReplacedFirst)),
            (Self::JobHeld, is_held),
            (Self::JobWouldBeHeld, entry.prediction == Some(Prediction::WaitedFor)),
            (Self::JobFinished, entry.kind == Kind::JobFinished),
            (Self::Evicted, ended(PodOutcome::Evicted)),
            (Self::JobEvictedAtLimit, entry.was_evicted_at_its_limit()),
            (Self::Deleted, ended(PodOutcome::Deleted) && is_held),
            (Self::Unknown, ended(PodOutcome::Unknown) && is_held),
        ];
        counts.into_iter().filter_map(|(count, holds)| holds.then_some(count))
    }
}

impl Counts {
    pub fn of(&self, count: Count) -> usize {
        self.0.get(&count).copied().unwrap_or(0)
    }

    fn add(&mut self, count: Count, pods: usize) {
        *self.0.entry(count).or_default() += pods;
    }
}

impl<'a> Summary<'a> {
    pub fn of(entries: &'a [Entry]) -> Self {
        let (mut all, mut owners) = (Counts::default(), BTreeMap::<_, Counts>::new());
        let mut add = |pod: Option<&'a RecordedPod>, count, pods| {
            all.add(count, pods);
            if let Some(RecordedPod { namespace, owner, .. }) = pod {
                owners.entry((&**namespace, owner.as_deref())).or_default().add(count, pods);
            }
        };
        let losses = entries.iter().filter(|entry| entry.outcome == Some(PodOutcome::Lost));
        let lost: HashSet<_> =
            losses.filter_map(|it| Some((&it.node, identity(it.pods.first()?)))).collect();
        // A pod that is kept off several nodes, or stops several scale-downs, is saved once.
        let (mut saved, mut job_seconds_saved) = (HashSet::new(), 0);
        for entry in entries {
            // A pod is steered once, as it is created, so there each repeat is a pod.
            let pods = if entry.kind == Kind::PodSteered { entry.count } else { entry.pod_count };
            Count::of(entry).for_each(|count| add(entry.pods.first(), count, pods));
            for (pod, fate) in entry.fates().filter(|(_, fate)| fate.saved) {
                let (count, way) = match fate.prediction {
                    Some(_) => (Count::WouldBeSaved, None),
                    None if lost.contains(&(&entry.node, identity(pod))) => continue,
                    None => (Count::Saved, fate.outcome),
                };
                if saved.insert((way, identity(pod))) {
                    add(Some(pod), count, 1);
                    job_seconds_saved +=
                        u64::from(fate.work_seconds.filter(|_| count == Count::Saved).unwrap_or(0));
                }
            }
        }
        let row = |((namespace, owner), pods)| Row { namespace, owner, pods };
        let mut owners: Vec<_> = owners.into_iter().map(row).collect();
        owners.sort_by_key(|Row { pods, .. }| {
            Reverse((pods.of(Count::Lost), pods.0.values().sum::<usize>()))
        });
        let totals = Totals { pods_lost: all.of(Count::Lost), ..Totals::of(entries) };
        Self { owners, pods: all, totals, job_seconds_saved }
    }

    /// The workloads that had three evictions or more, those with most first.
    pub fn evicted_often(&self) -> Vec<&Row<'a>> {
        let is_often = |row: &&Row<'_>| row.owner.is_some() && row.pods.of(Count::Evicted) >= 3;
        let mut rows: Vec<_> = self.owners.iter().filter(is_often).collect();
        rows.sort_by_key(|row| Reverse(row.pods.of(Count::Evicted)));
        rows
    }
}

/// A hash, since sets of the names on a full record take a third of the memory allowed.
fn identity(pod: &RecordedPod) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((pod.key(), &pod.uid))
}

impl Totals {
    fn of(entries: &[Entry]) -> Self {
        let (mut totals, mut rejected, mut stuck) =
            (Self::default(), HashSet::new(), HashSet::new());
        for entry in entries {
            match (entry.kind, entry.advisory) {
                (Kind::BindingRejected, false) => {
                    totals.placements_rejected += entry.count;
                    rejected.extend(entry.pods.iter().map(identity));
                }
                _ if entry.prediction == Some(Prediction::KeptOff) => {
                    totals.placements_would_be_rejected += entry.count;
                }
                (Kind::ScaleDownAborted, false) => totals.scale_downs_aborted += entry.count,
                (Kind::ScaleDownAborted, true) => {
                    totals.scale_downs_would_be_aborted += entry.count;
                }
                (Kind::ScaleDownUnverified, _) => totals.scale_downs_unverified += entry.count,
                (Kind::ScaleDownCleared, _) => totals.scale_downs_cleared += entry.count,
                (Kind::StuckTaint, _) => stuck.extend([&entry.node]),
                _ => {}
            }
        }
        Self { pods_rejected: rejected.len(), stuck_taints: stuck.len(), ..totals }
    }
}

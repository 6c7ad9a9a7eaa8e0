//! Puts what the replicas recorded together, into one entry for each pod and scale-down. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use jiff::SignedDuration;
use lastcall_api::{Fate, RecordEntry, RecordPage, RecordedPod};
use lastcall_rules::departures::fate::{PodOutcome, Prediction};
use lastcall_rules::departures::loss::Cause;

use super::entry::{Entry, Kind};
use super::filter::Filter;

/// A clearance is usually created at most this long before its verdict's event.
const TIME_TO_VERDICT: SignedDuration = SignedDuration::from_secs(60);
/// Replicas note one pod's end within this time. A later end without a UID is a namesake's.
const SAME_END: SignedDuration = SignedDuration::from_secs(60);

pub struct Timeline<'a> {
    filter: &'a Filter,
    entries: Vec<Entry>,
    /// What every replica records of a node that was removed, by the node's UID.
    told: HashSet<(Kind, String)>,
    /// Most texts are repeated many times over.
    texts: HashSet<Arc<str>>,
}

impl<'a> Timeline<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        Self { filter, entries: Vec::new(), told: HashSet::new(), texts: HashSet::new() }
    }

    /// `is_running` says whether the page's replica still follows the jobs that it waited for.
    pub fn add_page(&mut self, page: RecordPage, is_running: bool) {
        for mut recorded in page.entries.into_iter().filter(|entry| entry.kind != Kind::Other) {
            let told = recorded.node_uid.take().map(|uid| (recorded.kind, uid));
            let is_news = told.is_none_or(|told| self.told.insert(told));
            for entry in split(recorded) {
                if is_news || entry.is_about_one_pod() {
                    self.add(Entry {
                        is_followed: is_running,
                        is_timed: page.has_durations,
                        ..entry
                    });
                }
            }
        }
        self.texts.clear();
    }

    fn add(&mut self, entry: Entry) {
        let Some(mut entry) = self.filter.narrow(entry) else { return };
        let optional = [&mut entry.requester, &mut entry.taint].into_iter().flatten();
        for text in optional.chain([&mut entry.node, &mut entry.message]) {
            match self.texts.get(text) {
                Some(known) => *text = Arc::clone(known),
                None => drop(self.texts.insert(Arc::clone(text))),
            }
        }
        entry.pods.shrink_to_fit();
        self.entries.push(entry);
    }

    /// Adds what the record does not tell. What both of these have is told by the clearance.
    pub fn add_others(&mut self, mut clearances: Vec<Entry>, mut events: Vec<Entry>) {
        let key = |entry: &Entry| {
            let pod = entry.pods.first().map(ToString::to_string);
            (entry.kind, Arc::clone(&entry.node), pod.filter(|_| entry.is_about_one_pod()))
        };
        let mut untold: BTreeSet<_> = events.iter().map(key).collect();
        let mut verdicts = BTreeMap::<_, Vec<&Entry>>::new();
        let named: BTreeSet<_> =
            self.entries.iter().filter_map(|it| it.clearance.as_ref()).collect();
        clearances.retain(|entry| entry.clearance.iter().all(|name| !named.contains(name)));
        for entry in self.entries.iter().chain(&clearances).filter(|_| !events.is_empty()) {
            if entry.is_verdict() {
                verdicts.entry((&entry.node, entry.kind)).or_default().push(entry);
            } else {
                untold.remove(&key(entry));
                untold.remove(&(entry.kind, Arc::clone(&entry.node), None));
            }
        }
        for all in verdicts.values_mut() {
            all.sort_by_key(|verdict| Reverse(verdict.time));
        }
        events.retain(|event| untold.contains(&key(event)));
        events.sort_by_key(|event| event.time);
        // An event counts a series of verdicts but names only the last one's clearance, and any of
        // them may have been released or pruned. Keep just the ones that nothing else tells of.
        for event in &mut events {
            let same = verdicts.iter_mut().find(|(key, _)| **key == (&event.node, event.kind));
            let Some((_, same)) = same else { continue };
            same.retain(|verdict| {
                let during = verdict.time.as_second() <= event.time.as_second()
                    && event.first.duration_since(verdict.time) <= TIME_TO_VERDICT;
                let counted = event.count > 0 && (during || verdict.clearance == event.clearance);
                event.count = event.count.saturating_sub(usize::from(counted) * verdict.count);
                !counted
            });
        }
        for entry in clearances.into_iter().chain(events).filter(|entry| entry.count > 0) {
            self.add(entry);
        }
    }

    /// Oldest first.
    pub fn finish(self) -> Vec<Entry> {
        fn place(entry: &Entry) -> impl Ord {
            let pod = entry.pods.first().filter(|_| entry.is_about_one_pod());
            (&entry.node, pod.map(RecordedPod::key), entry.time)
        }
        let mut entries = self.entries;
        entries.sort_unstable_by(|a, b| place(a).cmp(&place(b)));
        entries.dedup_by(|later, entry| is_same_story(entry, later) && merge(entry, later));
        predict_aborts(&mut entries);
        for entry in entries.iter_mut().filter(|entry| entry.is_about_one_pod()) {
            // Nothing follows a pod that audit mode let land.
            if !entry.is_followed || entry.until.is_none() {
                entry.outcome.get_or_insert(PodOutcome::Unknown);
            }
        }
        entries.sort_unstable_by(|a, b| {
            let when = |entry: &Entry| (entry.time.as_second(), entry.kind);
            when(a).cmp(&when(b)).then_with(|| place(a).cmp(&place(b)))
        });
        entries
    }
}

/// One entry for each pod, where the entry is about what became of pods, and one for any unnamed.
fn split(mut recorded: RecordEntry) -> Vec<Entry> {
    for pod in &mut recorded.pods {
        pod.fate.get_or_insert(Fate {
            outcome: Entry::outcome_of(recorded.kind, recorded.advisory),
            cause: recorded.cause,
            // This is as 0.2 counted, but for a caller's clearance, which any old pod aborts.
            saved: matches!(recorded.kind, Kind::BindingRejected | Kind::JobFinished)
                || (recorded.kind == Kind::ScaleDownAborted && recorded.taint.is_some()),
            prediction: Entry::prediction_of(recorded.kind, recorded.advisory),
            ..Fate::default()
        });
    }
    let mut whole = Entry::from(recorded);
    if !Entry::concerns_single_pods(whole.kind) {
        return vec![whole];
    }
    let pods = std::mem::take(&mut whole.pods);
    whole.pod_count = whole.pod_count.saturating_sub(pods.len());
    let single = |pod: RecordedPod| {
        let Fate { outcome, ended_by, cause, prediction, saved, work_seconds } =
            pod.fate.unwrap_or_default();
        let entry = Entry { pods: vec![pod], pod_count: 1, ..whole.clone() };
        Entry { outcome, ended_by, cause, prediction, saved, work_seconds, ..entry }
    };
    let mut entries: Vec<_> = pods.into_iter().map(single).collect();
    entries.extend((whole.pod_count > 0).then_some(whole));
    entries
}

fn is_same_story(entry: &Entry, later: &Entry) -> bool {
    let ([pod], [other]) = (&entry.pods[..], &later.pods[..]) else { return false };
    let is_same_pod = match (&pod.uid, &other.uid) {
        (Some(uid), Some(other)) => uid == other,
        _ => {
            matches!(entry.outcome, None | Some(PodOutcome::KeptOff))
                || later.time.duration_since(entry.time) <= SAME_END
        }
    };
    let is_same_scale_down = match (entry.outcome, later.outcome) {
        (Some(PodOutcome::Stayed), next) => {
            matches!(next, Some(PodOutcome::Stayed | PodOutcome::Unknown))
        }
        (Some(PodOutcome::KeptOff), next) => {
            matches!(next, Some(PodOutcome::KeptOff | PodOutcome::Lost))
        }
        _ => true,
    };
    entry.is_about_one_pod()
        && later.is_about_one_pod()
        && (&entry.node, pod.key()) == (&later.node, other.key())
        && is_same_pod
        && is_same_scale_down
}

/// Always true, for `dedup_by`.
fn merge(entry: &mut Entry, later: &mut Entry) -> bool {
    // A replica that has lost sight of a job yields to one that waits for it.
    let rank = |entry: &Entry| match entry.outcome {
        Some(PodOutcome::Unknown) | None => (PodOutcome::Unknown, Reverse(Some(entry.time))),
        Some(seen) => (seen, Reverse(None)),
    };
    let is_better =
        (rank(later), later.cause, !later.saved) < (rank(entry), entry.cause, !entry.saved);
    // What enforcement would have done first decides, unless it would have died while it waited.
    let keeps_prediction = entry.prediction == Some(Prediction::KeptOff)
        || (matches!(entry.prediction, Some(Prediction::WaitedFor | Prediction::ReplacedFirst))
            && later.cause.is_none_or(|cause| cause == Cause::CutShort));
    let (prediction, saved) = (entry.prediction, entry.saved);
    if is_better {
        (entry.outcome, entry.cause) = (later.outcome, later.cause);
        (entry.prediction, entry.saved) = (later.prediction, later.saved);
    }
    if keeps_prediction {
        entry.predict(prediction, saved);
    }
    if (entry.kind, later.kind) == (Kind::BindingRejected, Kind::BindingRejected) {
        entry.count += later.count;
    }
    let is_end = matches!(later.kind, Kind::PodLost | Kind::JobFinished);
    if (is_better && is_end) || entry.kind == Kind::WaitEnded {
        (entry.kind, entry.advisory) = (later.kind, later.advisory);
        (entry.message, entry.clearance) = (Arc::clone(&later.message), later.clearance.take());
    }
    if let ([pod], [other]) = (&mut entry.pods[..], &mut later.pods[..]) {
        pod.owner = pod.owner.take().or(other.owner.take());
        pod.uid = pod.uid.take().or(other.uid.take());
    }
    entry.work_seconds = entry.work_seconds.into_iter().chain(later.work_seconds).min();
    entry.ended_by = entry.ended_by.into_iter().chain(later.ended_by).min();
    if later.kind != Kind::ReplacementStarted || entry.kind == later.kind {
        entry.until = later.until.or(entry.until);
    }
    entry.requester = entry.requester.take().or(later.requester.take());
    entry.taint = entry.taint.take().or(later.taint.take());
    entry.is_followed |= later.is_followed;
    entry.is_timed |= later.is_timed;
    (entry.first, entry.time) = (entry.first.min(later.first), later.time);
    true
}

/// Under enforcement, nothing would have happened to the pods that would have aborted a scale-down.
fn predict_aborts(entries: &mut [Entry]) {
    let aborts = entries.iter().filter(|it| it.kind == Kind::ScaleDownAborted && it.advisory);
    let mut stopped = BTreeMap::new();
    for abort in aborts {
        for pod in &abort.pods {
            let saved = pod.fate.is_some_and(|fate| fate.saved);
            stopped.insert((Arc::clone(&abort.node), pod.to_string()), saved);
        }
    }
    let is_open = |entry: &&mut Entry| {
        entry.is_about_one_pod() && entry.prediction.is_some_and(|it| it != Prediction::KeptOff)
    };
    for entry in entries.iter_mut().filter(is_open) {
        let pod = entry.pods.first().map(ToString::to_string).unwrap_or_default();
        if let Some(saved) = stopped.get(&(Arc::clone(&entry.node), pod)) {
            entry.predict(Some(Prediction::Stays), *saved);
        }
    }
}

#[cfg(test)]
#[path = "timeline_tests.rs"]
mod tests;

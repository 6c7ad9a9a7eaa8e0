//! What the record says became of a pod, in words. No I/O.

use std::time::Duration;

use humantime::format_duration;
use jiff::Timestamp;
use lastcall_rules::Config;
use lastcall_rules::departures::fate::{EndedBy, PodOutcome, Prediction};
use lastcall_rules::pods::annotations::LET_FINISH_ANNOTATION;

use crate::history::{Entry, History};

/// Whether the pod's life ended in the scale-down.
pub fn is_an_end(entry: &Entry) -> bool {
    use PodOutcome::{Deleted, Evicted, Finished, Lost};
    matches!(entry.outcome, Some(Lost | Evicted | Deleted | Finished))
}

pub fn fate(pod: &str, entry: &Entry, config: &Config) -> String {
    let Entry { time, node, .. } = entry;
    let by = entry.requester.as_ref().map(|who| format!(" by {who}")).unwrap_or_default();
    let mut sentences = vec![match entry.outcome {
        Some(PodOutcome::Lost) => format!("Pod {pod} died with node {node} at {time:.0}."),
        Some(PodOutcome::Evicted) => {
            format!("Pod {pod} was evicted from node {node} at {time:.0}{by}.")
        }
        Some(PodOutcome::Deleted) => {
            format!("Pod {pod} was deleted from node {node} at {time:.0}, before it had finished.")
        }
        Some(PodOutcome::Finished) => format!("Pod {pod} finished at {time:.0}."),
        Some(PodOutcome::KeptOff) => {
            return format!("Pod {pod} was last kept off a node at {time:.0}: {}.", entry.message);
        }
        _ => {
            return format!(
                "How pod {pod} ended is not on record. It was last seen on node {node} at {time:.0}."
            );
        }
    }];
    if entry.until.is_some() && !entry.advisory {
        let waited =
            Duration::from_secs(time.duration_since(entry.first).as_secs().max(1).unsigned_abs());
        sentences.push(format!(
            "The removal of node {node} had waited {} for it.",
            format_duration(waited)
        ));
    }
    sentences.extend(entry.cause.map(|cause| format!("{}.", cause.advice())));
    sentences.extend(match entry.ended_by {
        Some(EndedBy::Limit) => Some(limit(entry, config)),
        Some(EndedBy::Deadline) => Some("The wait ended in time for the remover's deadline. Raise its drain timeout, or the NodePool's terminationGracePeriod, to give jobs longer.".into()),
        Some(_) => entry.ending().map(|ending| format!("{ending}.")),
        None if entry.outcome != Some(PodOutcome::Evicted) => None,
        None if entry.prediction == Some(Prediction::ReplacedFirst) => Some("lastcall would have started its replacement first, but was in audit mode.".into()),
        None if entry.until.is_some() => entry.advisory.then(|| "lastcall would have waited for it, but was in audit mode.".into()),
        None => (!config.gates.let_finish).then(|| "lastcall holds the eviction of a job only with letFinish.enabled.".into()),
    });
    sentences.join(" ")
}

fn limit(entry: &Entry, config: &Config) -> String {
    let gates = &config.gates;
    let (value, limit) = if entry.taint.is_none() && gates.let_finish_cordon_limit_seconds.is_some()
    {
        ("letFinish.cordonLimit", gates.cordon_limit())
    } else {
        ("letFinish.limit", gates.let_finish_limit)
    };
    format!(
        "The wait had reached its limit. That is {value}, now {}, unless {LET_FINISH_ANNOTATION} gives a duration.",
        format_duration(limit)
    )
}

/// Who asked for the node's last scale-down before this time, by the node's entries.
pub fn who_asked(node: &str, entries: &[Entry], before: Timestamp) -> Option<String> {
    let earlier = || entries.iter().rev().filter(|entry| entry.time <= before);
    let who =
        earlier().filter(|entry| entry.is_verdict()).find_map(|entry| entry.requester.as_ref());
    let by = who.map(|who| format!(" by {who}")).unwrap_or_default();
    let with = earlier()
        .find_map(|it| it.taint.as_ref())
        .map(|taint| format!(" with taint {taint}"))
        .unwrap_or_default();
    (!by.is_empty() || !with.is_empty())
        .then(|| format!("The removal of node {node} was asked for{by}{with}."))
}

/// For something that the record does not name.
pub fn not_involved(history: &History) -> String {
    match history.coverage.since.filter(|_| history.coverage.complete) {
        Some(since) => {
            format!("lastcall has not stepped in for it since its record began at {since:.0}.")
        }
        None => {
            "lastcall has not stepped in for it as far as is known, but its record is incomplete."
                .into()
        }
    }
}

//! The audit in a few sentences, for someone who has never heard of lastcall. No I/O.

use super::cost::Cost;
use super::summary::{Count, Row, Summary};
use crate::history::coverage::Coverage;
use crate::terminal::output::{counted, some_of};

pub fn sentences(summary: &Summary, cost: &Cost, coverage: &Coverage) -> Vec<String> {
    let Some(since) = coverage.since else {
        return vec!["lastcall has no record here, so it is not known what it has saved.".into()];
    };
    let of = |which| summary.pods.of(which);
    let amount =
        |text: String, is_none: bool, is_exact: bool, unknown: &str| match (is_exact, is_none) {
            (true, _) => text,
            (false, false) => format!("at least {text}"),
            (false, true) => format!("an unknown {unknown}"),
        };
    let count = |which: Count, noun: &str| {
        amount(
            counted(of(which), noun),
            of(which) == 0,
            which.is_exact(coverage),
            &format!("number of {noun}s"),
        )
    };
    let time = |seconds: u64, what: &str| {
        amount(
            format!("{} of {what}", span(seconds)),
            seconds == 0,
            coverage.durations_complete,
            &format!("amount of {what}"),
        )
    };
    let longest = (cost.longest_seconds > 0)
        .then(|| format!(", and the longest wait took {}", span(cost.longest_seconds)));
    let mut sentences = vec![
        format!(
            "Since {since:.0}, lastcall has saved {} and {}, and prevented {}.",
            count(Count::Saved, "pod"),
            time(summary.job_seconds_saved, "work"),
            count(Count::ReplacedFirst, "outage"),
        ),
        format!(
            "That cost {}{}.",
            time(cost.node_seconds, "node time"),
            longest.unwrap_or_default()
        ),
    ];
    let (pods, outages) = (of(Count::WouldBeSaved), of(Count::WouldBeReplacedFirst));
    sentences.extend((pods + outages > 0).then(|| {
        format!(
            "In enforce mode it would have saved {}, and prevented {}.",
            counted(pods, "more pod"),
            counted(outages, "more outage")
        )
    }));
    sentences.extend((of(Count::Lost) > 0).then(|| {
        format!(
            "Node removals still killed {}, of which {} could have been saved.",
            count(Count::Lost, "pod"),
            of(Count::LostPreventably)
        )
    }));
    let often = summary.evicted_often();
    let name = |row: &&Row| {
        format!(
            "{} in {} ({})",
            row.owner.unwrap_or_default(),
            row.namespace,
            row.pods.of(Count::Evicted)
        )
    };
    sentences.extend((!often.is_empty()).then(|| {
        format!("Evicted three times or more: {}.", some_of(often.iter().map(name), often.len()))
    }));
    sentences
}

/// `45 seconds`, `12 minutes` or `3.5 hours`.
fn span(seconds: u64) -> String {
    let whole = |count: u64, unit| counted(count.try_into().unwrap_or(usize::MAX), unit);
    match seconds {
        0..120 => whole(seconds, "second"),
        120..5400 => whole((seconds + 30) / 60, "minute"),
        _ => format!("{}.{} hours", (seconds + 180) / 3600, (seconds + 180) % 3600 / 360),
    }
}

#[test]
fn a_span_is_rounded_to_what_a_reader_can_use() {
    let spans = [1, 119, 150, 5399, 5400, 35_990].map(span);
    assert_eq!(
        spans,
        ["1 second", "119 seconds", "3 minutes", "90 minutes", "1.5 hours", "10.0 hours"]
    );
}

//! The audit as people read it: the totals first.

use super::summary::{Count, Summary};
use crate::history::coverage::{Coverage, Gap};
use crate::history::sources::Sources;
use crate::history::{Entry, print_timeline};
use crate::terminal::output::{self, counted, say, some_of};

const OWNERS_SHOWN: usize = 20;

pub fn print(entries: &[&Entry], summary: &Summary, coverage: &Coverage, sources: &Sources) {
    caveats(coverage).into_iter().for_each(say);
    say("");
    say("Totals");
    print_totals(summary, coverage);
    if !summary.owners.is_empty() {
        say("");
        print_owners(summary, coverage);
    }
    if !entries.is_empty() {
        say("");
        print_timeline(entries);
    }
    say("");
    say("Sources");
    for (name, source) in sources.all() {
        let name = format!("{name}:");
        let note = source.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
        say(match (source.readable, source.oldest) {
            (false, _) => format!("  {name:11} not read{note}"),
            (true, None) => format!("  {name:11} none{note}"),
            (true, Some(oldest)) => format!("  {name:11} back to {oldest}{note}"),
        });
        if let Some(unreadable) = &source.unreadable {
            say(format!("    left out: {unreadable}"));
        }
    }
}

pub fn caveats(coverage: &Coverage) -> Vec<String> {
    let span = |Gap { from, until }: &Gap| format!("{from:.0} to {until:.0}");
    let gaps = some_of(coverage.gaps.iter().map(span), coverage.gaps.len());
    let why = match coverage {
        Coverage { durations_complete: true, .. } => return Vec::new(),
        Coverage { evictions_complete: true, .. } => {
            "An earlier release recorded a part of this time, and did not measure work or waits"
                .into()
        }
        Coverage { complete: true, .. } => {
            "For a part of this time lastcall was not set to see evictions".into()
        }
        _ if gaps.is_empty() => "There is no whole record of this".into(),
        _ => format!("The record does not cover {gaps}"),
    };
    vec![format!("{why}, so more may have happened.")]
}

fn figure(count: usize, complete: bool) -> String {
    match (count, complete) {
        (_, true) => count.to_string(),
        (0, false) => "unknown".into(),
        (_, false) => format!("{count} or more"),
    }
}

fn print_totals(summary: &Summary, coverage: &Coverage) {
    let totals = &summary.totals;
    let count = |count| figure(count, coverage.complete);
    let remark = |count: usize, what: &str| match count {
        0 => String::new(),
        _ => format!("; {count} {what}"),
    };
    let pods = |which: Count| figure(summary.pods.of(which), which.is_exact(coverage));
    let also = |which, what| remark(summary.pods.of(which), what);
    let would = "more in enforce mode";
    for (name, value) in [
        ("pods saved", pods(Count::Saved) + &also(Count::WouldBeSaved, would)),
        (
            "pods replaced first",
            pods(Count::ReplacedFirst) + &also(Count::WouldBeReplacedFirst, would),
        ),
        ("pods steered", pods(Count::Steered)),
        ("jobs waited for", pods(Count::JobHeld) + &also(Count::JobWouldBeHeld, would)),
        (
            "jobs finished",
            pods(Count::JobFinished)
                + &also(Count::Deleted, "deleted first")
                + &also(Count::Unknown, "not seen to end"),
        ),
        ("pods evicted", pods(Count::Evicted) + &also(Count::JobEvictedAtLimit, "at their limit")),
        ("pods lost", pods(Count::Lost) + &also(Count::LostPreventably, "preventable")),
        ("scale-downs cleared", count(totals.scale_downs_cleared)),
        (
            "scale-downs aborted",
            count(totals.scale_downs_aborted) + &remark(totals.scale_downs_would_be_aborted, would),
        ),
        ("scale-downs unverified", count(totals.scale_downs_unverified)),
        ("stuck taints", count(totals.stuck_taints)),
    ] {
        say(format!("  {:24}{value}", format!("{name}:")));
    }
}

fn print_owners(summary: &Summary, coverage: &Coverage) {
    let rows = summary.owners.iter().take(OWNERS_SHOWN).map(|owner| {
        let cell = |which| match (owner.pods.of(which), which) {
            (0, _) if coverage.complete && !which.is_exact(coverage) => "?".into(),
            (0, _) => "-".into(),
            (count, _) => count.to_string(),
        };
        [
            owner.namespace.to_owned(),
            owner.owner.unwrap_or("(none)").to_owned(),
            cell(Count::Saved),
            cell(Count::WouldBeSaved),
            cell(Count::Steered),
            cell(Count::JobFinished),
            cell(Count::Evicted),
            cell(Count::Lost),
        ]
    });
    let header =
        ["NAMESPACE", "OWNER", "SAVED", "WOULD SAVE", "STEERED", "FINISHED", "EVICTED", "LOST"];
    output::table(header, rows);
    if let Some(more) = summary.owners.len().checked_sub(OWNERS_SHOWN).filter(|more| *more > 0) {
        say(format!("and {}, which -o json and -o csv list", counted(more, "more owner")));
    }
}

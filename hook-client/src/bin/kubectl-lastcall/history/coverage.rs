//! Which times the record can speak for. No I/O.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use lastcall_api::{RECORD_HEARTBEAT, RecordPage};
use serde::Serialize;

/// For a write that is late, and for clocks that differ.
const SLACK: SignedDuration = SignedDuration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub from: Timestamp,
    pub until: Timestamp,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Coverage {
    /// The time that was asked about. `None` if none was given and there is no record.
    pub since: Option<Timestamp>,
    /// Whether a count of none means that nothing happened.
    pub complete: bool,
    /// The same for evictions, which only the eviction gate sees.
    pub evictions_complete: bool,
    pub gaps: Vec<Gap>,
}

impl Coverage {
    pub fn of(pages: &[RecordPage], since: Option<Timestamp>, now: Timestamp) -> Self {
        let horizon = horizon(pages);
        let since = since.or(horizon).or(pages.iter().map(|page| page.from).min());
        let gaps = |pages: &mut dyn Iterator<Item = &RecordPage>| {
            since.map(|since| gaps(pages, since, horizon.unwrap_or(since), now))
        };
        let evictions = gaps(&mut pages.iter().filter(|page| page.sees_evictions));
        let mut all = gaps(&mut pages.iter());
        let lacking = pages.iter().filter(|page| page.incomplete && Some(page.until) >= since);
        let lacking = lacking.map(|page| Gap { from: page.from, until: page.until });
        if let Some(all) = &mut all {
            all.extend(lacking);
        }
        let complete = all.as_ref().is_some_and(Vec::is_empty);
        Self {
            since,
            complete,
            evictions_complete: complete && evictions.is_some_and(|gaps| gaps.is_empty()),
            gaps: all.unwrap_or_default(),
        }
    }
}

/// Before this, some replica's pages have been pruned, whatever another's still cover.
fn horizon(pages: &[RecordPage]) -> Option<Timestamp> {
    let mut first_kept = BTreeMap::<&str, &RecordPage>::new();
    for page in pages {
        let first = first_kept.entry(&page.writer).or_insert(page);
        if page.number < first.number {
            *first = page;
        }
    }
    first_kept.values().filter(|page| page.number > 0).map(|page| page.from).max()
}

fn gaps(
    pages: &mut dyn Iterator<Item = &RecordPage>,
    since: Timestamp,
    horizon: Timestamp,
    now: Timestamp,
) -> Vec<Gap> {
    let span = |page: &RecordPage| {
        let grace = SLACK + SignedDuration::try_from(RECORD_HEARTBEAT).unwrap_or_default();
        let until = page.until.checked_add(grace).ok().filter(|_| !page.closed);
        (page.from.max(horizon), until.unwrap_or(page.until))
    };
    let mut spans: Vec<_> = pages.map(span).filter(|(from, until)| from <= until).collect();
    spans.sort();
    let (mut gaps, mut reached) = (Vec::new(), since);
    for (from, until) in spans.into_iter().chain([(now, now)]) {
        gaps.extend((reached < from.min(now)).then(|| Gap { from: reached, until: from.min(now) }));
        reached = reached.max(until);
    }
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(hour: i64) -> Timestamp {
        Timestamp::from_second(3600 * hour).unwrap()
    }

    #[test]
    fn a_time_is_covered_only_if_a_replica_was_writing_and_nothing_was_pruned() {
        let page = |writer: &str, number, from, until| RecordPage {
            writer: writer.into(),
            number,
            from: at(from),
            until: at(until),
            closed: true,
            ..RecordPage::default()
        };
        let lacking = RecordPage { incomplete: true, ..page("b", 0, 3, 4) };
        for (pages, since, gaps) in [
            (vec![], Some(2), vec![(2, 10)]),
            (vec![page("a", 0, 1, 10)], None, vec![]),
            (vec![page("a", 0, 1, 10)], Some(0), vec![(0, 1)]),
            (vec![page("a", 0, 1, 5), page("b", 0, 4, 10)], Some(2), vec![]),
            (vec![page("a", 0, 1, 5), page("b", 0, 6, 9)], None, vec![(5, 6), (9, 10)]),
            (vec![page("a", 0, 1, 10), page("b", 3, 6, 10)], Some(2), vec![(2, 6)]),
            (vec![page("a", 0, 1, 10), lacking], Some(2), vec![(3, 4)]),
        ] {
            let coverage = Coverage::of(&pages, since.map(at), at(10));

            let gaps: Vec<_> =
                gaps.iter().map(|&(a, b)| Gap { from: at(a), until: at(b) }).collect();
            assert_eq!(coverage.gaps, gaps, "{pages:?}");
            assert_eq!((coverage.complete, coverage.evictions_complete), (gaps.is_empty(), false));
        }
        assert!(!Coverage::of(&[], None, at(10)).complete);
    }
}

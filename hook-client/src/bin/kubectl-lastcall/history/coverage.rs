//! Which times the record can speak for. There is one rule: a total is exact only if every replica
//! was recording it for the whole time. No I/O.

use jiff::{SignedDuration, Timestamp};
use lastcall_api::{Outline, RECORD_HEARTBEAT, RecordPage};
use serde::Serialize;

/// A running replica has written within this time, even if it is late and clocks differ.
pub const FRESH_FOR: SignedDuration =
    SignedDuration::from_secs(RECORD_HEARTBEAT.as_secs().cast_signed() + 15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub from: Timestamp,
    pub until: Timestamp,
}

/// The time that one page covers.
#[derive(Clone, Debug, Default)]
pub struct Stretch {
    /// Without its entries.
    page: RecordPage,
    has_losses: bool,
    /// Its replica is running, so it has seen whatever has happened since it last wrote.
    is_current: bool,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Coverage {
    /// The time that was asked about. `None` if none was given and there is no record.
    pub since: Option<Timestamp>,
    /// Whether every replica was recording for all of that time.
    pub complete: bool,
    /// The same, and they saw evictions.
    pub evictions_complete: bool,
    /// The same, and they are of a release that tells of replacements and durations.
    pub durations_complete: bool,
    pub gaps: Vec<Gap>,
}

impl Stretch {
    /// `may_run` is false if its replica is known to hold no Lease.
    pub fn of(outline: &Outline, may_run: bool, now: Timestamp) -> Self {
        let Outline { page, has_losses, .. } = outline;
        let is_current = may_run && !page.closed && now.duration_since(page.until) <= FRESH_FOR;
        Self { page: page.clone(), has_losses: *has_losses, is_current }
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.page.writer == earlier.page.writer
            && Some(self.page.number) == earlier.page.number.checked_add(1)
    }
}

impl Coverage {
    pub fn of(mut all: Vec<Stretch>, since: Option<Timestamp>, now: Timestamp) -> Self {
        all.sort_by(|a, b| (&a.page.writer, a.page.number).cmp(&(&b.page.writer, b.page.number)));
        let with_earlier = || all.iter().zip([None].into_iter().chain(all.iter().map(Some)));
        // Before this, some replica's pages have been pruned, whatever another's still cover.
        let horizon = with_earlier()
            .filter(|(it, earlier)| it.page.number > 0 && !earlier.is_some_and(|e| it.follows(e)))
            .map(|(it, _)| it.page.from)
            .max();
        // Losses outlast the rest, and the whole record is to show them.
        let shown = all.iter().filter(|it| horizon.is_none() || it.has_losses);
        let Some(since) = since.or(shown.map(|it| it.page.from).chain(horizon).min()) else {
            return Self::default();
        };
        let asked_about = || all.iter().filter(|it| it.is_current || it.page.until >= since);
        let evictions_complete = asked_about().all(|it| it.page.sees_evictions);
        let durations_complete =
            evictions_complete && asked_about().all(|it| it.page.has_durations);
        let mut coverage = Self {
            since: Some(since),
            complete: true,
            evictions_complete,
            durations_complete,
            gaps: Vec::new(),
        };
        let own = with_earlier().flat_map(|(it @ Stretch { page, is_current, .. }, earlier)| {
            let earlier = earlier.filter(|earlier| it.follows(earlier));
            let has_crashed = !(page.closed || *is_current);
            [
                earlier
                    .map(|earlier| (earlier.page.until, page.from))
                    .filter(|(from, until)| from < until),
                page.incomplete.then_some((page.from, page.until)),
                has_crashed.then(|| (page.until, now.min(page.until + FRESH_FOR))),
            ]
        });
        let own = own
            .flatten()
            .filter(|(_, until)| *until >= since)
            .map(|(from, until)| Gap { from: from.max(since), until });
        for gap in gaps(all.iter(), since, horizon.unwrap_or(since), now).into_iter().chain(own) {
            coverage.add_gap(gap);
        }
        coverage
    }

    /// Gaps that touch become one.
    pub fn add_gap(&mut self, mut gap: Gap) {
        for other in
            self.gaps.extract_if(.., move |it| it.from <= gap.until && gap.from <= it.until)
        {
            gap = Gap { from: gap.from.min(other.from), until: gap.until.max(other.until) };
        }
        self.gaps.insert(self.gaps.partition_point(|it| it.from < gap.from), gap);
        self.doubt();
    }

    pub fn doubt(&mut self) {
        (self.complete, self.evictions_complete, self.durations_complete) = (false, false, false);
    }

    /// Whether the record may lack something that happened at this time, given in whole seconds.
    pub fn lacks(&self, time: Timestamp) -> bool {
        let is_in =
            |gap: &Gap| (gap.from.as_second()..=gap.until.as_second()).contains(&time.as_second());
        self.gaps.iter().any(is_in) || (!self.complete && self.gaps.is_empty())
    }
}

fn gaps<'a>(
    stretches: impl Iterator<Item = &'a Stretch>,
    since: Timestamp,
    horizon: Timestamp,
    now: Timestamp,
) -> Vec<Gap> {
    let span = |it: &Stretch| {
        (it.page.from.max(horizon), if it.is_current { Timestamp::MAX } else { it.page.until })
    };
    let mut spans: Vec<_> = stretches.map(span).filter(|(from, until)| from <= until).collect();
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

    fn page(writer: &str, number: u32, from: i64, until: i64) -> Stretch {
        let (writer, from, until) = (writer.into(), at(from), at(until));
        let page = RecordPage { writer, number, from, until, ..RecordPage::default() };
        let page = RecordPage { closed: true, sees_evictions: true, ..page };
        Stretch { page, ..Stretch::default() }
    }

    #[test]
    fn a_time_is_covered_only_if_a_replica_could_see_and_nothing_was_pruned() {
        let mut lacking = page("b", 0, 3, 4);
        lacking.page.incomplete = true;
        let loss = Stretch { has_losses: true, ..page("a", 1, 2, 3) };
        for (pages, since, gaps) in [
            (vec![], Some(2), vec![(2, 10)]),
            (vec![page("a", 0, 1, 10)], None, vec![]),
            (vec![page("a", 0, 1, 10)], Some(0), vec![(0, 1)]),
            (vec![page("a", 0, 1, 5), page("b", 0, 4, 10)], Some(2), vec![]),
            (vec![page("a", 0, 1, 5), page("b", 0, 6, 9)], None, vec![(5, 6), (9, 10)]),
            (vec![page("a", 0, 1, 5), page("a", 1, 6, 10)], None, vec![(5, 6)]),
            (vec![page("a", 0, 1, 10), page("b", 3, 6, 10)], Some(2), vec![(2, 6)]),
            (vec![page("a", 0, 1, 10), page("b", 3, 6, 10)], None, vec![]),
            (vec![loss, page("a", 5, 7, 10)], None, vec![(2, 7)]),
            (vec![page("a", 0, 1, 10), lacking], Some(2), vec![(3, 4)]),
        ] {
            let coverage = Coverage::of(pages.clone(), since.map(at), at(10));

            let gaps: Vec<_> =
                gaps.iter().map(|&(a, b)| Gap { from: at(a), until: at(b) }).collect();
            assert_eq!(coverage.gaps, gaps, "{pages:?}");
            assert_eq!([coverage.complete, coverage.evictions_complete], [gaps.is_empty(); 2]);
        }
        assert!(!Coverage::of(Vec::new(), None, at(10)).complete);
    }

    #[test]
    fn a_total_is_exact_only_while_no_replica_crashed_or_was_blind() {
        let mut crashed = page("b", 0, 1, 4);
        crashed.page.closed = false;
        let paused = vec![page("b", 0, 1, 4), page("b", 1, 5, 10)];
        for (mut pages, since, is_known) in [
            (vec![page("b", 0, 1, 4)], 2, true),
            (vec![crashed.clone()], 2, false),
            (vec![crashed], 6, true),
            (paused.clone(), 2, false),
            (paused, 6, true),
        ] {
            pages.push(page("a", 0, 1, 10));

            let coverage = Coverage::of(pages.clone(), Some(at(since)), at(10));

            assert_eq!(
                (coverage.complete, coverage.evictions_complete),
                (is_known, is_known),
                "{pages:?}"
            );
        }
    }
}

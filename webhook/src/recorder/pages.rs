//! The pages of the record that are not yet stored for good. No I/O.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};
use lastcall_api::{RecordEntry, RecordPage};

/// Entries and pods on a page. One entry may take it past this.
const PAGE_WEIGHT: usize = 250;
/// Pages go whole, so this is how closely the record keeps to its maximum age.
const PAGE_SPAN: SignedDuration = SignedDuration::from_hours(6);
const MAX_WAITING: usize = 200;
/// A repeat within this time is a retry.
const RETRY_GAP: SignedDuration = SignedDuration::from_mins(10);

pub struct Pages {
    full: VecDeque<RecordPage>,
    current: RecordPage,
    weight: usize,
    has_news: bool,
}

impl Pages {
    pub fn new(first: RecordPage) -> Self {
        Self { full: VecDeque::new(), current: first, weight: 0, has_news: true }
    }

    pub fn add(&mut self, entry: RecordEntry) {
        self.has_news = true;
        let repeated = |earlier: &&mut RecordEntry| {
            (earlier.kind, earlier.advisory, &earlier.node, &earlier.pods, &earlier.clearance)
                == (entry.kind, entry.advisory, &entry.node, &entry.pods, &entry.clearance)
                && earlier.node_uid == entry.node_uid
                && entry.time.duration_since(earlier.time) <= RETRY_GAP
        };
        if let Some(earlier) = self.current.entries.iter_mut().rev().find(repeated) {
            *earlier = RecordEntry { count: earlier.count.saturating_add(1), ..entry };
            return;
        }
        if self.weight >= PAGE_WEIGHT && !self.turn(entry.time) {
            self.current.incomplete = true;
            return;
        }
        self.weight += 1 + entry.pods.len();
        self.current.entries.push(entry);
    }

    /// The next page to write, if one has changed or `anyway` is set.
    pub fn due(&mut self, now: Timestamp, anyway: bool) -> Option<RecordPage> {
        if now.duration_since(self.current.from) >= PAGE_SPAN {
            self.turn(now);
        }
        if let Some(page) = self.full.front() {
            return Some(page.clone());
        }
        self.current.until = now;
        (std::mem::take(&mut self.has_news) || anyway).then(|| self.current.clone())
    }

    pub fn written(&mut self, page: &RecordPage) {
        self.full.pop_front_if(|full| page.closed && full.number == page.number);
    }

    pub fn not_written(&mut self) {
        self.has_news = true;
    }

    /// For a replica that is leaving.
    pub fn close(&mut self) {
        (self.current.closed, self.has_news) = (true, true);
    }

    fn turn(&mut self, now: Timestamp) -> bool {
        if self.full.len() >= MAX_WAITING {
            return false;
        }
        let entries = std::mem::take(&mut self.current.entries);
        self.full.push_back(RecordPage {
            entries,
            until: now,
            closed: true,
            ..self.current.clone()
        });
        let number = self.current.number.saturating_add(1);
        self.current = RecordPage { number, from: now, incomplete: false, ..self.current.clone() };
        (self.weight, self.has_news) = (0, true);
        true
    }
}

#[cfg(test)]
mod tests {
    use lastcall_api::Happening;

    use super::*;

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(60 * minute).unwrap()
    }

    fn denial(node: usize, minute: i64) -> RecordEntry {
        RecordEntry::new(Happening::BindingRejected, &node.to_string(), "", at(minute))
    }

    fn written(pages: &mut Pages, minute: i64) -> Vec<RecordPage> {
        std::iter::from_fn(|| pages.due(at(minute), false).inspect(|page| pages.written(page)))
            .collect()
    }

    #[test]
    fn retries_are_one_entry_and_a_quiet_page_is_not_written_again() {
        let mut pages = Pages::new(RecordPage::default());
        for minute in [0, 10, 20, 31] {
            pages.add(denial(1, minute));
        }

        let entries = written(&mut pages, 31).remove(0).entries;

        let found: Vec<_> = entries.iter().map(|entry| (entry.time, entry.count)).collect();
        assert_eq!(found, [(at(20), 3), (at(31), 1)]);
        assert_eq!(pages.due(at(32), false), None);
        assert_eq!(pages.due(at(32), true).unwrap().until, at(32));
    }

    #[test]
    fn a_flood_is_bounded_and_the_page_says_what_it_lacks() {
        let mut pages = Pages::new(RecordPage::default());
        (0..51_000).for_each(|node| pages.add(denial(node, 1)));

        let all = written(&mut pages, 2);

        assert_eq!(all.len(), 201);
        assert!(all.iter().all(|page| page.entries.len() == 250));
        assert!(all.iter().all(|page| page.incomplete == (page.number == 200)));
        assert!(all.windows(2).all(|pair| pair[0].closed && pair[0].until == pair[1].from));
    }

    #[test]
    fn a_page_that_filled_while_it_was_being_written_is_written_again() {
        let mut pages = Pages::new(RecordPage::default());
        let being_written = pages.due(at(0), false).unwrap();
        (0..251).for_each(|node| pages.add(denial(node, 1)));
        pages.written(&being_written);

        let sizes: Vec<_> = written(&mut pages, 7 * 60).iter().map(|p| p.entries.len()).collect();

        assert_eq!(sizes, [250, 1, 0]);
    }
}

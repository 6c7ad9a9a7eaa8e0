//! The pages of the record that are not yet stored for good. No I/O.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};
use lastcall_api::{RecordEntry, RecordPage, RecordedPod};

/// Entries and pods on a page. One entry may take it past this.
const PAGE_WEIGHT: usize = 250;
/// Pages go whole, so this is how closely the record keeps to its maximum age.
const PAGE_SPAN: SignedDuration = SignedDuration::from_hours(6);
const MAX_WAITING: usize = 200;
/// A repeat within this time is a retry.
const RETRY_GAP: SignedDuration = SignedDuration::from_mins(10);

/// A replica that has not looked for this long may have missed something.
const BLIND_AFTER: SignedDuration = SignedDuration::from_secs(3);

#[expect(clippy::struct_excessive_bools, reason = "independent facts, not a state machine")]
pub struct Pages {
    full: VecDeque<RecordPage>,
    current: RecordPage,
    weight: usize,
    has_news: bool,
    has_looked: bool,
    is_blind: bool,
    /// When the API server was last seen to call lastcall.
    asked: Option<Timestamp>,
    is_unasked: bool,
    has_gap: bool,
}

impl Pages {
    pub fn new(first: RecordPage) -> Self {
        let (full, current) = (VecDeque::new(), first);
        Self {
            full,
            current,
            weight: 0,
            has_news: true,
            has_looked: false,
            is_blind: false,
            asked: None,
            is_unasked: false,
            has_gap: false,
        }
    }

    pub fn add(&mut self, entry: RecordEntry) {
        let Err(entry) = self.repeat(entry) else { return };
        self.has_news = true;
        if self.weight >= PAGE_WEIGHT && !self.turn(self.current.until) {
            self.current.incomplete = true;
            return;
        }
        self.weight += 1 + entry.pods.len();
        self.current.entries.push(*entry);
    }

    /// Raises the count of the same entry on the current page, or else hands it back.
    pub fn repeat(&mut self, entry: RecordEntry) -> Result<(), Box<RecordEntry>> {
        let is_same_pod = |(a, b): (&RecordedPod, &RecordedPod)| {
            (a.key(), &a.uid, &a.owner, a.fate) == (b.key(), &b.uid, &b.owner, b.fate)
        };
        let is_repeated = |earlier: &&mut RecordEntry| {
            (earlier.kind, earlier.advisory, &earlier.node, &earlier.node_uid, &earlier.clearance)
                == (entry.kind, entry.advisory, &entry.node, &entry.node_uid, &entry.clearance)
                && earlier.pods.len() == entry.pods.len()
                && earlier.pods.iter().zip(&entry.pods).all(is_same_pod)
                && entry.time.duration_since(earlier.time) <= RETRY_GAP
        };
        let Some(earlier) = self.current.entries.iter_mut().rev().find(is_repeated) else {
            return Err(Box::new(entry));
        };
        let (count, first) =
            (earlier.count.saturating_add(1), earlier.first.or(Some(earlier.time)));
        (*earlier, self.has_news) = (RecordEntry { first, count, ..entry }, true);
        Ok(())
    }

    /// The replica can see now. No page covers a time in which it could not, so after one a new
    /// page begins, and this says true.
    pub fn looked(&mut self, now: Timestamp) -> bool {
        if self.is_blind || self.is_unasked {
            return false;
        }
        let was_blind = std::mem::take(&mut self.has_gap)
            || now.duration_since(self.current.until) > BLIND_AFTER;
        if !std::mem::replace(&mut self.has_looked, true) {
            let first = self.current.entries.first().map(|it| it.first.unwrap_or(it.time));
            (self.current.from, self.has_news) = (first.unwrap_or(now), true);
        } else if was_blind && !self.turn(now) {
            self.current.incomplete = true;
        }
        self.current.until = now;
        if now.duration_since(self.current.from) >= PAGE_SPAN {
            self.turn(now);
        }
        was_blind
    }

    /// Readers take a running replica's open page to cover the present, so a blind one closes it.
    pub fn set_blind(&mut self, is_blind: bool) {
        if std::mem::replace(&mut self.is_blind, is_blind) != is_blind {
            (self.current.closed, self.has_news) = (is_blind || self.is_unasked, true);
        }
    }

    /// The same for one that the API server passes over, as after break glass. Says if that is news.
    pub fn set_asked(&mut self, is_asked: bool, now: Timestamp) -> bool {
        let is_news = std::mem::replace(&mut self.is_unasked, !is_asked) == is_asked;
        match self.asked {
            _ if is_asked => self.asked = Some(now),
            Some(last) => {
                (self.current.until, self.has_gap) =
                    (self.current.until.min(last).max(self.current.from), true);
            }
            // It has yet to begin.
            None => self.has_looked = false,
        }
        if is_news {
            (self.current.closed, self.has_news) = (self.is_blind || !is_asked, true);
        }
        is_news
    }

    /// Something that has just happened will not be on record.
    pub fn missed_something(&mut self, now: Timestamp) {
        let before = now - BLIND_AFTER * 2;
        if before < self.current.from {
            (self.current.incomplete, self.has_news) = (true, true);
        } else {
            self.current.until = self.current.until.min(before);
        }
    }

    /// The next page to write, if one has changed or `anyway` is set.
    pub fn due(&mut self, anyway: bool) -> Option<RecordPage> {
        if let Some(page) = self.full.front() {
            return Some(page.clone());
        }
        (std::mem::take(&mut self.has_news) || anyway).then(|| self.current.clone())
    }

    pub fn written(&mut self, page: &RecordPage) {
        self.full.pop_front_if(|full| full == page);
    }

    pub fn not_written(&mut self) {
        self.has_news = true;
    }

    /// For a replica that is leaving.
    pub fn close(&mut self) {
        (self.current.closed, self.has_news) = (true, true);
    }

    /// Closes the current page, and begins the next at this time.
    fn turn(&mut self, from: Timestamp) -> bool {
        if self.full.len() >= MAX_WAITING {
            return false;
        }
        let entries = std::mem::take(&mut self.current.entries);
        self.full.push_back(RecordPage { entries, closed: true, ..self.current.clone() });
        let number = self.current.number.saturating_add(1);
        self.current =
            RecordPage { number, from, until: from, incomplete: false, ..self.current.clone() };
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

    fn written(pages: &mut Pages) -> Vec<RecordPage> {
        std::iter::from_fn(|| pages.due(false).inspect(|page| pages.written(page))).collect()
    }

    #[test]
    fn retries_are_one_entry_and_a_quiet_page_is_not_written_again() {
        let mut pages = Pages::new(RecordPage::default());
        for minute in [0, 10, 20, 31] {
            pages.add(denial(1, minute));
        }

        let entries = written(&mut pages).remove(0).entries;

        let found: Vec<_> = entries.iter().map(|entry| (entry.time, entry.count)).collect();
        assert_eq!(found, [(at(20), 3), (at(31), 1)]);
        assert_eq!(pages.due(false), None);
        assert!(pages.due(true).is_some());
    }

    #[test]
    fn a_flood_is_bounded_and_the_page_says_what_it_lacks() {
        let mut pages = Pages::new(RecordPage::default());
        (0..51_000).for_each(|node| pages.add(denial(node, 1)));

        let all = written(&mut pages);

        assert_eq!(all.len(), 201);
        assert!(all.iter().all(|page| page.entries.len() == 250));
        assert!(all.iter().all(|page| page.incomplete == (page.number == 200)));
        assert!(all.windows(2).all(|pair| pair[0].closed && pair[0].until == pair[1].from));
    }

    #[test]
    fn a_page_that_filled_while_it_was_being_written_is_written_again() {
        let mut pages = Pages::new(RecordPage::default());
        let being_written = pages.due(false).unwrap();
        (0..251).for_each(|node| pages.add(denial(node, 1)));
        pages.written(&being_written);

        let sizes: Vec<_> = written(&mut pages).iter().map(|p| p.entries.len()).collect();

        assert_eq!(sizes, [250, 1]);
    }

    #[test]
    fn no_page_covers_a_time_in_which_the_api_server_did_not_ask() {
        let mut pages = Pages::new(RecordPage::default());
        for second in 2..=30 {
            let now = Timestamp::from_second(second).unwrap();
            pages.set_asked(!matches!(second, 2..=4 | 20), now);
            pages.looked(now);
        }

        let span = |page: &RecordPage| (page.from.as_second(), page.until.as_second());
        assert_eq!(written(&mut pages).iter().map(span).collect::<Vec<_>>(), [(5, 19), (21, 30)]);
    }

    #[test]
    fn no_page_covers_a_time_in_which_the_replica_did_not_look_or_missed_something() {
        let (mut pages, second) = (Pages::new(RecordPage::default()), Timestamp::from_second);
        for now in (10..=20).chain(40..=60) {
            pages.looked(second(now).unwrap());
            if now == 55 {
                pages.missed_something(second(now).unwrap());
            }
        }

        let span = |page: &RecordPage| (page.from.as_second(), page.until.as_second());
        let spans: Vec<_> = written(&mut pages).iter().map(span).collect();

        assert_eq!(spans, [(10, 20), (40, 49), (56, 60)]);
    }
}

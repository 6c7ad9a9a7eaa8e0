//! For how long lastcall kept nodes waiting. No I/O.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::history::Entry;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// A node that waits for several pods at once counts once.
    pub node_seconds: u64,
    /// The longest that one node waited without a break.
    pub longest_seconds: u64,
}

impl Cost {
    /// A wait that goes on counts until `now`.
    pub fn of(entries: &[Entry], since: Option<Timestamp>, now: Timestamp) -> Self {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for entry in entries.iter().filter(|entry| entry.is_timed && entry.was_waited_for()) {
            let end = entry
                .until
                .filter(|_| entry.outcome.is_none())
                .map_or(entry.time, |it| it.min(now));
            by_node
                .entry(&entry.node)
                .or_default()
                .push((entry.first.max(since.unwrap_or(entry.first)), end));
        }
        let (mut total, mut longest) = (SignedDuration::ZERO, SignedDuration::ZERO);
        for mut waits in by_node.into_values() {
            waits.sort_unstable();
            waits.dedup_by(|later, wait| {
                let overlaps = later.0 <= wait.1;
                wait.1 = if overlaps { wait.1.max(later.1) } else { wait.1 };
                overlaps
            });
            for length in waits
                .iter()
                .map(|(from, until)| until.duration_since(*from).max(SignedDuration::ZERO))
            {
                (total, longest) = (total + length, longest.max(length));
            }
        }
        let seconds = |span: SignedDuration| {
            (span + SignedDuration::from_millis(500)).as_secs().unsigned_abs()
        };
        Self { node_seconds: seconds(total), longest_seconds: seconds(longest) }
    }
}

#[test]
fn waits_on_one_node_count_once_and_only_within_the_time_asked_about() {
    use lastcall_api::{Happening, RecordEntry};

    let at = |second| Timestamp::from_second(second).unwrap();
    let wait = |node, kind, from, to| {
        let entry = RecordEntry::new(kind, node, "", at(to));
        let mut entry =
            Entry::from(RecordEntry { first: Some(at(from)), until: Some(at(900)), ..entry });
        entry.is_timed = node != "of an earlier release";
        entry
    };
    let entries = [
        wait("a", Happening::JobFinished, 0, 50),
        wait("a", Happening::JobFinished, 20, 70),
        wait("a", Happening::PodEvicted, 80, 85),
        wait("of an earlier release", Happening::JobFinished, 0, 90),
        wait("b", Happening::EvictionHeld, 60, 60),
        Entry::from(RecordEntry::new(Happening::PodEvicted, "c", "", at(30))),
    ];

    assert_eq!(
        Cost::of(&entries, Some(at(10)), at(100)),
        Cost { node_seconds: 105, longest_seconds: 60 }
    );
}

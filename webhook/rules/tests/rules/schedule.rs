use std::time::Duration;

use lastcall_rules::schedule::{Look, Schedule, Situation};
use lastcall_rules::verdict::Ack;

use crate::secs;

fn ack(member: &str, warm: bool) -> Ack {
    Ack { member: member.to_owned(), warm, ..Ack::default() }
}

/// The looks of a member that reconsiders every 100 ms, up to the first that ends the wait.
fn looks(acks: &[Ack], quorum_likely: bool, looks_moot: bool) -> Vec<(u64, Look)> {
    let (mut schedule, mut looks) = (Schedule::default(), Vec::new());
    for millis in (0..).step_by(100) {
        let age = Duration::from_millis(millis);
        let situation =
            Situation { age, timeout: secs(10), me: Some("me"), acks, quorum_likely, looks_moot };
        looks.extend(schedule.next(&situation).map(|look| (millis, look)));
        if looks.last().is_some_and(|(_, look)| *look != Look::Early) {
            break;
        }
    }
    looks
}

#[test]
fn the_last_warm_member_to_acknowledge_goes_first() {
    assert_eq!(looks(&[ack("peer", true), ack("me", true)], true, false), [(0, Look::Deciding)]);
    assert_eq!(looks(&[ack("me", true), ack("peer", false)], true, false), [(0, Look::Deciding)]);
    assert_eq!(looks(&[ack("me", true), ack("peer", true)], true, false), [(2000, Look::Deciding)]);
}

#[test]
fn a_clearance_that_has_to_wait_gets_an_early_look_and_a_last_one() {
    let waiting = [(500, Look::Early), (9500, Look::Last)];
    assert_eq!(looks(&[ack("me", true)], false, false), waiting);

    let mut in_flight = ack("me", true);
    in_flight.in_flight.count = 1;
    let at_once = [&[(0, Look::Early)], &waiting[..]].concat();
    assert_eq!(looks(&[in_flight], false, false), at_once);
    assert_eq!(looks(&[], false, true), at_once);
}

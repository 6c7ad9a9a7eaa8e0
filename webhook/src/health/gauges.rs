//! The gauges. They are read at each scrape, so that none can be left at a stale value.

use std::time::{Duration, UNIX_EPOCH};

use super::Health;
use crate::recorder::metrics::Reading;

fn count(count: usize) -> f64 {
    f64::from(u32::try_from(count).unwrap_or(u32::MAX))
}

fn of_nodes_and_placements(health: &Health) -> Vec<Reading> {
    health.member.with(|member, now| {
        let (wall, now) = (now.wall, now.moment);
        vec![
            (
                "ledger_entries",
                "Placements that may still be stored",
                count(member.ledger.len(now)),
            ),
            (
                "ledger_overflowing",
                "1 while a placement is missing from the ledger",
                (!member.ledger.is_complete(now)).into(),
            ),
            (
                "closed_nodes",
                "Nodes closed by a taint, a cordon or a clearance",
                count(member.closed_node_count(wall)),
            ),
            (
                "stuck_taints",
                "Nodes with a taint past its maximum age",
                count(member.stuck(wall).count()),
            ),
            (
                "unreadable_stamps",
                "Nodes that are not guarded because their annotation lastcall.internal/closing cannot be read",
                count(member.nodes.with_unreadable_stamps(wall).count()),
            ),
            (
                "unseen_terminations",
                "Nodes terminated in a row without the deletion gate being asked, up to 20",
                count(member.nodes.unseen_terminations().len()),
            ),
        ]
    })
}

pub fn read(health: &Health) -> Vec<Reading> {
    let mut gauges = of_nodes_and_placements(health);
    let streaks = &health.recorder.streaks;
    let members = health.roster.watched().len();
    let unplaced = health.unplaced.longest(health.member.moment());
    let longest_wait = Duration::from_secs(unplaced.first().map_or(0, |pod| pod.seconds));
    let (being_replaced, left_over) = health.departures.replacements.counts();
    gauges.extend([
        (
            "pods_being_replaced",
            "Pods that serve on until their replacement is available",
            count(being_replaced),
        ),
        (
            "hand_overs_left_over",
            "Of those, the ones that no replica is bringing to an end",
            count(left_over),
        ),
        ("protecting", "1 while this replica can give verdicts", health.problem().is_none().into()),
        (
            "unreadable_clearances",
            "Stored clearances that cannot be read",
            count(health.clearances.odd_count()),
        ),
        (
            "unplaced_pods",
            "Pods that were denied a node and still have none",
            count(health.unplaced.count()),
        ),
        ("held_jobs", "Jobs that are waited for now", count(health.departures.waiting().0)),
        (
            "marking_failing",
            "1 while nodes cannot be annotated or labelled",
            health.marker.error().is_some().into(),
        ),
        (
            "evictions_fail_closed",
            "1 if evictions wait while no replica answers",
            health.member.config.holds_unchecked_evictions("").into(),
        ),
        ("members", "Replicas that hold a Lease", count(members)),
        (
            "pending_clearances",
            "Clearances without a verdict",
            count(health.clearances.pending_count()),
        ),
        (
            "longest_refusal_run",
            "Most scale-downs of one node aborted in a row",
            streaks.longest_refusal_run().into(),
        ),
        (
            "longest_denial_seconds",
            "Longest that one pod has been denied, or has had no node since",
            streaks.longest_denial().max(longest_wait).as_secs_f64(),
        ),
        (
            "certificate_rejected",
            "1 while the Secret holds an unusable certificate",
            health.certificates.problem().is_some().into(),
        ),
    ]);
    if let Some(expiry) =
        health.certificates.expires_at().and_then(|at| at.duration_since(UNIX_EPOCH).ok())
    {
        gauges.push((
            "certificate_expiry_timestamp_seconds",
            "When the certificate in use expires",
            expiry.as_secs_f64(),
        ));
    }
    gauges
}

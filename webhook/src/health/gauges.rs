//! The gauges. They are read at each scrape, so that none can be left at a stale value.

use std::time::UNIX_EPOCH;

use super::Health;
use crate::audit::metrics::Reading;

pub fn read(health: &Health) -> Vec<Reading> {
    let count = |count: usize| f64::from(u32::try_from(count).unwrap_or(u32::MAX));
    let mut gauges = health.member.with(|member, now| {
        let now = now.moment;
        let protecting = member.warmth.is_warm(now) && member.may_allow(now);
        vec![
            ("protecting", "1 while this member is warm and holds its Lease", protecting.into()),
            (
                "ledger_entries",
                "Placements that may still be stored",
                count(member.ledger.len(now)),
            ),
            (
                "ledger_overflowing",
                "1 while a placement is missing from the full ledger",
                (!member.ledger.is_complete(now)).into(),
            ),
            (
                "closed_nodes",
                "Nodes closed by a taint or a clearance",
                count(member.closed_node_count(now)),
            ),
            (
                "stuck_taints",
                "Nodes with a taint past its maximum age",
                count(member.nodes.stuck(now).count()),
            ),
        ]
    });
    let streaks = &health.audit.streaks;
    let members = health.roster.watched().len();
    gauges.extend([
        ("members", "Members that hold a Lease", count(members)),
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
            "Longest that one pod has been denied",
            streaks.longest_denial().as_secs_f64(),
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

//! What a replica says about itself: in its probes, its gauges and its Lease.

mod gauges;
mod probes;

use std::sync::Arc;

use lastcall_api::MemberInfo;
use lastcall_certs::Certificates;
use lastcall_rules::Checks;

pub use self::probes::routes;
use crate::clearance::Clearances;
use crate::cluster::SharedMember;
use crate::cluster::canary::Canary;
use crate::cluster::marker::Marker;
use crate::cluster::membership::Membership;
use crate::cluster::peers::Roster;
use crate::departures::Departures;
use crate::http::Shutdown;
use crate::recorder::Recorder;
use crate::reports::unplaced::Unplaced;

const NODES_NAMED: usize = 20;

/// The parts that it reads.
pub struct Health {
    pub member: SharedMember,
    pub membership: Arc<Membership>,
    pub roster: Arc<Roster>,
    pub canary: Arc<Canary>,
    pub clearances: Arc<Clearances>,
    pub recorder: Arc<Recorder>,
    pub unplaced: Arc<Unplaced>,
    pub departures: Arc<Departures>,
    pub marker: Arc<Marker>,
    pub certificates: Certificates,
    pub shutdown: Shutdown,
}

impl Health {
    /// Why no verdict can be had from this replica, if none can.
    pub fn problem(&self) -> Option<String> {
        let own = self.member.with(|member, now| {
            if !member.may_allow(now.moment) {
                Some("it does not hold its Lease, or has not loaded the clearances and nodes")
            } else if !member.warmth.is_warm(now.moment) {
                Some("it has just started, or the API server has lately failed to call it")
            } else {
                member
                    .may_have_missed(now.moment)
                    .then_some("it may have missed a pod, because it was overloaded")
            }
        });
        let watch_error = || self.clearances.watch_error(self.member.moment());
        let cause = (own.map(str::to_owned))
            .or_else(|| watch_error().map(|error| format!("it cannot watch clearances: {error}")))
            .or_else(|| {
                self.roster.silent().map(|peer| {
                    format!("verdicts wait for replica {peer}, which has fallen silent")
                })
            });
        self.member.with(|member, now| {
            if cause.is_some() {
                // That explains the scale-downs that went unchecked, and they say nothing once it is over.
                member.checks = Checks::default();
            }
            let failing = member.checks.are_failing(now.moment);
            cause.or_else(|| {
                failing.then(|| "most recent scale-downs got no verdict in time".to_owned())
            })
        })
    }

    pub fn describe(&self) -> MemberInfo {
        let (held_job_count, held_jobs) = self.departures.waiting();
        let info = MemberInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            config: (*self.member.config).clone(),
            canary_namespace: self.canary.namespace.clone(),
            leaving: self.shutdown.is_draining(),
            problem: self.problem(),
            canary_error: self.canary.error(),
            certificate: self.certificates.serving_pem(),
            certificate_error: self.certificates.problem(),
            unplaced_pods: self.unplaced.longest(self.member.moment()),
            held_jobs,
            held_job_count,
            record_writer: self.recorder.record.writer.clone(),
            marking_error: self.marker.error(),
            ..MemberInfo::default()
        };
        self.member.with(|member, now| MemberInfo {
            warm: member.warmth.is_warm(now.moment),
            stuck_nodes: named(member.stuck(now.wall).map(|(name, _)| name)),
            unreadable_nodes: named(member.nodes.with_unreadable_stamps(now.wall)),
            unseen_terminations: member.nodes.unseen_terminations().clone().into(),
            ..info
        })
    }
}

fn named<'a>(nodes: impl Iterator<Item = &'a str>) -> Vec<String> {
    nodes.take(NODES_NAMED).map(str::to_owned).collect()
}

//! What a replica says about itself: in its probes, its gauges and its Lease.

mod gauges;
mod probes;

use std::sync::Arc;
use std::time::Duration;

use lastcall_api::{Gates, MemberInfo};
use lastcall_certs::Certificates;
use lastcall_rules::Checks;

pub use self::probes::routes;
use crate::audit::Audit;
use crate::clearance::Clearances;
use crate::cluster::SharedMember;
use crate::cluster::canary::Canary;
use crate::cluster::membership::Membership;
use crate::cluster::peers::Roster;
use crate::http::Shutdown;
use crate::reports::held::HeldJobs;
use crate::reports::unplaced::Unplaced;

const STUCK_NODES_NAMED: usize = 20;

/// The parts that it reads.
pub struct Health {
    pub member: SharedMember,
    pub membership: Arc<Membership>,
    pub roster: Arc<Roster>,
    pub canary: Arc<Canary>,
    pub clearances: Arc<Clearances>,
    pub audit: Arc<Audit>,
    pub unplaced: Arc<Unplaced>,
    pub held: Arc<HeldJobs>,
    pub certificates: Certificates,
    pub shutdown: Shutdown,
    pub audit_mode: bool,
    pub gates: Gates,
}

impl Health {
    /// Why no verdict can be had from this replica, if none can.
    pub fn problem(&self) -> Option<String> {
        let own = self.member.with(|member, now| {
            if !member.may_allow(now.moment) {
                Some("it does not hold its Lease, or has not loaded the clearances and nodes")
            } else if !member.warmth.is_warm(now.moment) {
                Some("its canary has not passed for a whole commit bound")
            } else {
                member.may_have_missed(now.moment).then_some(
                    "it could not note a placement: it turned a review away, or its ledger is full",
                )
            }
        });
        let watch_error = || self.clearances.watch_error(self.member.moment());
        let cause = (own.map(str::to_owned))
            .or_else(|| watch_error().map(|error| format!("it cannot watch clearances: {error}")))
            .or_else(|| {
                self.roster
                    .silent()
                    .map(|peer| format!("verdicts wait for member {peer}, which has fallen silent"))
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
        let millis =
            |d: Duration| u64::try_from(d.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
        let (warm, stuck_nodes) = self.member.with(|member, now| {
            let stuck = member.stuck(now.moment).take(STUCK_NODES_NAMED);
            (member.warmth.is_warm(now.moment), stuck.map(|(name, _)| name.to_owned()).collect())
        });
        let settings = &self.member.settings;
        MemberInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            lease_duration_millis: millis(settings.lease_duration),
            commit_bound_millis: millis(settings.commit_bound),
            max_taint_age_millis: millis(settings.max_taint_age),
            workload: settings.workload,
            taints: settings.taints.clone(),
            audit: self.audit_mode,
            canary_namespace: self.canary.namespace.clone(),
            warm,
            leaving: self.shutdown.is_draining(),
            problem: self.problem(),
            canary_error: self.canary.error(),
            certificate: self.certificates.serving_pem(),
            certificate_error: self.certificates.problem(),
            stuck_nodes,
            unplaced_pods: self.unplaced.longest(self.member.moment()),
            held_jobs: self.held.longest(),
            gates: self.gates.clone(),
        }
    }
}

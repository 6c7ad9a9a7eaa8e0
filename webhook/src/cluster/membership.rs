//! This process's Lease: joining, renewing, joining again, and giving it up.

use std::pin::pin;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{PostParams, Preconditions};
use kube::core::Request;
use lastcall_api::{MEMBER_ANNOTATION, MEMBER_LABEL, MemberInfo};
use tokio::time::sleep;
use tracing::{info, warn};

use super::api::{ApiError, Outage, json, resource, within};
use crate::app::{App, lock};
use crate::flags::Mode;

const RENEWALS_PER_LEASE: u32 = 4;
const RETRY: Duration = Duration::from_millis(250);
const GIVE_UP_DEADLINE: Duration = Duration::from_secs(3);
const STUCK_NODES_NAMED: usize = 20;

pub fn leases(app: &App) -> Request {
    resource::<Lease>(Some(&app.flags.namespace))
}

/// Holds a Lease until `until` completes, and then deletes it.
pub async fn hold_lease(app: &App, until: impl Future<Output = ()>) {
    let mut holder = Holder { app, name: random_name(), held: None };
    tokio::select! {
        () = pin!(holder.keep_renewing()) => {}
        () = until => {}
    }
    app.with_member(|member, _| member.lease_lost());
    let (leases, any) = (leases(app), Preconditions::default());
    let deleted = within(GIVE_UP_DEADLINE, app.cluster.upkeep.delete(&leases, &holder.name, any));
    if let Err(error) = deleted.await {
        warn!(error = error.to_string(), "cannot delete the Lease; a peer will, once it is sure");
    }
}

struct Holder<'a> {
    app: &'a App,
    name: String,
    /// The stored Lease's metadata. Without its UID, an update would re-create a deleted Lease.
    held: Option<ObjectMeta>,
}

impl Holder<'_> {
    async fn keep_renewing(&mut self) {
        let lease_duration = self.app.settings.lease_duration;
        let mut outage = Outage::of("hold a Lease");
        loop {
            let began = self.app.moment();
            *lock(&self.app.last_lease_attempt) = began;
            let pause = match within(lease_duration / 2, self.renew(began)).await {
                Ok(()) => {
                    outage.worked();
                    lease_duration / RENEWALS_PER_LEASE
                }
                Err(error) => {
                    outage.failed(&error);
                    RETRY
                }
            };
            sleep((began + pause).saturating_sub(self.app.moment())).await;
        }
    }

    async fn renew(&mut self, began: Duration) -> Result<(), ApiError> {
        let (lane, leases) = (&self.app.cluster.upkeep, leases(self.app));
        let lease = self.lease()?;
        let written: Result<Lease, _> = if self.held.is_some() {
            lane.call(leases.replace(&self.name, &PostParams::default(), json(&lease)?)).await
        } else {
            lane.create(&leases, &lease).await
        };
        match written {
            Ok(lease) => {
                self.held = Some(lease.metadata);
                if self.app.lease_name.borrow().as_ref() == Some(&self.name) {
                    self.app.with_member(|member, _| member.lease_renewed(began));
                } else {
                    self.app
                        .with_member(|member, _| member.lease_created(self.name.clone(), began));
                    self.app.lease_name.send_replace(Some(self.name.clone()));
                    info!(lease = self.name, "joining");
                }
                Ok(())
            }
            // Either the Lease is gone, or a write of ours was stored after its call had failed.
            Err(error) if error.is_conflict() || error.is_not_found() => {
                let stored = lane.get::<Lease>(&leases, &self.name).await?.map(|l| l.metadata);
                match (&self.held, &stored) {
                    (Some(held), _) if stored.as_ref().is_none_or(|s| s.uid != held.uid) => {
                        self.lost();
                    }
                    _ => self.held = stored,
                }
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn lost(&mut self) {
        warn!(lease = self.name, "the Lease is gone; allowing nothing until joined again");
        self.app.with_member(|member, _| member.lease_lost());
        self.app.lease_name.send_replace(None);
        self.name = random_name();
        self.held = None;
    }

    fn lease(&self) -> Result<Lease, ApiError> {
        let info = serde_json::to_string(&describe(self.app)).map_err(ApiError::broken)?;
        let seconds = self.app.settings.lease_duration.as_millis().div_ceil(1000);
        Ok(Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                uid: self.held.as_ref().and_then(|held| held.uid.clone()),
                resource_version: self.held.as_ref().and_then(|held| held.resource_version.clone()),
                labels: Some([(MEMBER_LABEL.to_owned(), "true".to_owned())].into()),
                annotations: Some([(MEMBER_ANNOTATION.to_owned(), info)].into()),
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: self
                    .app
                    .flags
                    .pod_name
                    .clone()
                    .or_else(|| Some(self.name.clone())),
                lease_duration_seconds: seconds.try_into().ok(),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        })
    }
}

fn random_name() -> String {
    format!("lastcall-{:016x}", rand::random::<u64>())
}

fn describe(app: &App) -> MemberInfo {
    let millis = |d: Duration| u64::try_from(d.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
    let (warm, stuck_nodes) = app.with_member(|member, now| {
        let stuck = member.nodes.stuck(now.moment).take(STUCK_NODES_NAMED);
        (member.warmth.is_warm(now.moment), stuck.map(|(name, _)| name.to_owned()).collect())
    });
    MemberInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        lease_duration_millis: millis(app.settings.lease_duration),
        commit_bound_millis: millis(app.settings.commit_bound),
        max_taint_age_millis: millis(app.settings.max_taint_age),
        workload: app.settings.workload,
        taints: app.settings.taints.clone(),
        audit: app.flags.mode == Mode::Audit,
        canary_namespace: app.flags.canary_namespace.clone(),
        warm,
        leaving: app.shutdown.is_draining(),
        canary_error: lock(&app.canary_error).clone(),
        certificate: app.certificates.serving_pem(),
        certificate_error: app.certificates.problem(),
        stuck_nodes,
    }
}

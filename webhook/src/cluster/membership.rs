//! This process's Lease: joining, renewing, joining again, and giving it up.

use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{PostParams, Preconditions};
use kube::core::Request;
use lastcall_api::{MEMBER_ANNOTATION, MEMBER_LABEL, MemberInfo};
use lastcall_rules::Moment;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::SharedMember;
use super::api::{ApiError, Lane, Outage, json, resource, within};
use super::lease::{LeaseMeta, LeaseObject};
use crate::sync::lock;

const RENEWALS_PER_LEASE: u32 = 4;
const RETRY: Duration = Duration::from_millis(250);
const GIVE_UP_DEADLINE: Duration = Duration::from_secs(3);

/// The Lease that this process holds.
#[derive(Clone)]
pub struct OwnLease {
    pub name: String,
    pub created: Timestamp,
}

pub struct Membership {
    member: SharedMember,
    lane: Lane,
    leases: Request,
    pod_name: Option<String>,
    current: watch::Sender<Option<OwnLease>>,
    last_attempt: Mutex<Moment>,
}

impl Membership {
    pub fn new(
        member: SharedMember,
        lane: Lane,
        namespace: &str,
        pod_name: Option<String>,
    ) -> Self {
        let (leases, current) = (resource::<Lease>(Some(namespace)), watch::Sender::new(None));
        Self { member, lane, leases, pod_name, current, last_attempt: Mutex::default() }
    }

    pub fn leases(&self) -> watch::Receiver<Option<OwnLease>> {
        self.current.subscribe()
    }

    pub fn since_last_attempt(&self) -> Duration {
        self.member.moment().saturating_sub(*lock(&self.last_attempt))
    }

    /// Holds a Lease until `until` completes, and then deletes it.
    pub async fn hold(&self, describe: impl Fn() -> MemberInfo, until: impl Future<Output = ()>) {
        let mut holder = Holder { of: self, describe, name: random_name(), held: None };
        tokio::select! {
            () = pin!(holder.keep_renewing()) => {}
            () = until => {}
        }
        self.member.with(|member, _| member.lease_lost());
        let deleted = self.lane.delete(&self.leases, &holder.name, Preconditions::default());
        if let Err(error) = within(GIVE_UP_DEADLINE, deleted).await {
            warn!(
                error = error.to_string(),
                "cannot delete the Lease; a peer will, once it is sure"
            );
        }
    }
}

struct Holder<'a, F> {
    of: &'a Membership,
    describe: F,
    name: String,
    /// The stored Lease's metadata. Without its UID, an update would re-create a deleted Lease.
    held: Option<LeaseMeta>,
}

impl<F: Fn() -> MemberInfo> Holder<'_, F> {
    async fn keep_renewing(&mut self) {
        let lease_duration = self.of.member.config.lease_duration;
        let mut outage = Outage::of("hold a Lease");
        loop {
            let began = self.of.member.moment();
            *lock(&self.of.last_attempt) = began;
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
            sleep((began + pause).saturating_sub(self.of.member.moment())).await;
        }
    }

    async fn renew(&mut self, began: Duration) -> Result<(), ApiError> {
        let (lane, leases) = (&self.of.lane, &self.of.leases);
        let lease = self.lease()?;
        let written: Result<LeaseObject, _> = if self.held.is_some() {
            lane.call(leases.replace(&self.name, &PostParams::default(), json(&lease)?)).await
        } else {
            lane.create(leases, &lease).await
        };
        match written {
            Ok(lease) => {
                let created = lease.metadata.creation_timestamp;
                self.held = Some(lease.metadata);
                if self.of.current.borrow().as_ref().is_some_and(|held| held.name == self.name) {
                    self.of.member.with(|member, _| member.lease_renewed(began));
                } else {
                    self.of.member.with(|member, _| member.lease_created(self.name.clone(), began));
                    self.of
                        .current
                        .send_replace(Some(OwnLease { name: self.name.clone(), created }));
                    info!(lease = self.name, "joining");
                }
                Ok(())
            }
            // Either the Lease is gone, or a write of ours was stored after its call had failed.
            Err(error) if error.is_conflict() || error.is_not_found() => {
                let stored = lane.get::<LeaseObject>(leases, &self.name).await?.map(|l| l.metadata);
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
        self.of.member.with(|member, _| member.lease_lost());
        self.of.current.send_replace(None);
        self.name = random_name();
        self.held = None;
    }

    fn lease(&self) -> Result<Lease, ApiError> {
        let info = serde_json::to_string(&(self.describe)()).map_err(ApiError::broken)?;
        let seconds = self.of.member.config.lease_duration.as_millis().div_ceil(1000);
        Ok(Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                uid: self.held.as_ref().map(|held| held.uid.clone()),
                resource_version: self.held.as_ref().map(|held| held.resource_version.clone()),
                labels: Some([(MEMBER_LABEL.to_owned(), "true".to_owned())].into()),
                annotations: Some([(MEMBER_ANNOTATION.to_owned(), info)].into()),
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: self.of.pod_name.clone().or_else(|| Some(self.name.clone())),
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

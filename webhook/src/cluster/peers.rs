//! The members: watching their Leases, listing them for a verdict, and reaping the dead.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, Preconditions};
use kube::core::Request;
use lastcall_api::MEMBER_LABEL;
use lastcall_rules::protocol::peers::{Peer, Peers, Role, Writer, stated};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::SharedMember;
use super::api::{ApiError, Lane, Outage, resource};
use super::batch::SharedRead;
use super::lease::LeaseObject;
use super::membership::OwnLease;
use super::watch::{Store, Watcher};
use crate::sync::lock;

const REAP_INTERVAL: Duration = Duration::from_millis(500);

pub struct Roster {
    member: SharedMember,
    leases: Request,
    /// For [`Roster::list`].
    lane: Lane,
    listed: SharedRead<Vec<String>>,
    watched: Mutex<Peers>,
}

impl Roster {
    pub fn new(member: SharedMember, namespace: &str, lane: Lane) -> Self {
        Self {
            member,
            leases: resource::<Lease>(Some(namespace)),
            lane,
            listed: SharedRead::default(),
            watched: Mutex::default(),
        }
    }

    /// The members' names, as the watch has them.
    pub fn watched(&self) -> Vec<String> {
        lock(&self.watched).names()
    }

    pub fn role(&self) -> Role {
        let (own, now) = self.member.with(|member, now| (member.name().map(str::to_owned), now));
        lock(&self.watched).role(own.as_deref(), now.moment)
    }

    pub fn silent(&self) -> Option<String> {
        lock(&self.watched).silent(self.member.moment()).map(str::to_owned)
    }

    /// The members' names, from a consistent list.
    pub async fn list(&self) -> Result<Vec<String>, ApiError> {
        let list = async {
            let mut names = Vec::new();
            let params = ListParams::default().labels(MEMBER_LABEL);
            let each = |lease: LeaseObject| names.push(lease.metadata.name);
            self.lane.list(&self.leases, params, each).await.map(|_| names)
        };
        self.listed.get(list).await
    }

    pub async fn follow(self: Arc<Self>, watcher: Watcher) -> Infallible {
        let store = PeerStore { roster: &self, listed: None };
        watcher.keep(&self.leases, ListParams::default().labels(MEMBER_LABEL), store).await
    }

    pub async fn reap(
        self: Arc<Self>,
        lane: Lane,
        own: watch::Receiver<Option<OwnLease>>,
    ) -> Infallible {
        let mut outage = Outage::of("delete a dead replica's Lease");
        loop {
            sleep(REAP_INTERVAL).await;
            let own = own.borrow().clone().map(|held| held.name);
            let dead = lock(&self.watched)
                .dead(self.member.moment())
                .find(|(name, _)| Some(*name) != own.as_deref())
                .map(|(name, peer)| (name.to_owned(), peer.clone()));
            let Some((name, Peer { uid, resource_version, .. })) = dead else { continue };
            let unchanged =
                Preconditions { uid: Some(uid), resource_version: Some(resource_version) };
            match lane.delete(&self.leases, &name, unchanged).await {
                Ok(()) => {
                    outage.worked();
                    lock(&self.watched).retain(|known| known != name);
                    warn!(
                        lease = name,
                        "a replica fell silent, and verdicts no longer wait for it"
                    );
                }
                // It is alive, and the watch is behind.
                Err(error) if error.is_conflict() => {}
                Err(error) => outage.failed(&error),
            }
        }
    }
}

struct PeerStore<'a> {
    roster: &'a Roster,
    listed: Option<BTreeSet<String>>,
}

impl Store for PeerStore<'_> {
    type Object = LeaseObject;
    const WHAT: &'static str = "Leases";

    fn version(lease: &LeaseObject) -> &str {
        &lease.metadata.resource_version
    }

    fn begin_list(&mut self) {
        self.listed = Some(BTreeSet::new());
    }

    fn apply(&mut self, lease: LeaseObject) {
        let Roster { member, watched, .. } = self.roster;
        let info = lease.timings();
        let peer = Peer {
            uid: lease.metadata.uid.clone(),
            resource_version: Self::version(&lease).to_owned(),
            lease_duration: stated(info.lease_duration_millis, member.config.lease_duration),
            commit_bound: stated(info.commit_bound_millis, member.config.commit_bound),
            writer: lease.info().filter(|info| !info.leaving).map(|info| Writer {
                joined: lease.metadata.creation_timestamp,
                agrees: info.config.marks_nodes_like(&member.config),
            }),
        };
        let name = lease.metadata.name;
        lock(watched).observe(&name, peer, member.moment());
        if let Some(listed) = &mut self.listed {
            listed.insert(name);
        }
    }

    fn end_list(&mut self) {
        let listed = self.listed.take().unwrap_or_default();
        lock(&self.roster.watched).retain(|name| listed.contains(name));
    }

    fn delete(&mut self, lease: LeaseObject) {
        let deleted = lease.metadata.name;
        lock(&self.roster.watched).retain(|name| name != deleted);
    }
}

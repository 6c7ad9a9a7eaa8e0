//! The other members: watching their Leases, listing them for a verdict, and reaping the dead.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::{ListParams, Preconditions};
use lastcall_api::{MEMBER_LABEL, MemberInfo};
use lastcall_rules::peers::Peer;
use tokio::time::sleep;
use tracing::warn;

use super::api::{ApiError, Outage};
use super::membership::leases;
use super::watch::{Store, Watch};
use crate::app::{App, lock};

const REAP_INTERVAL: Duration = Duration::from_millis(500);

/// The members' names, from a consistent list.
pub async fn list(app: &App) -> Result<Vec<String>, ApiError> {
    let mut names = Vec::new();
    let params = ListParams::default().labels(MEMBER_LABEL);
    let each = |lease: Lease| names.push(lease.name_any());
    app.cluster.clearances.list(&leases(app), params, each).await?;
    Ok(names)
}

pub async fn follow(app: Arc<App>) -> Infallible {
    let labels = Some(MEMBER_LABEL.to_owned());
    let watch = Watch { app: &app, resource: leases(&app), labels, what: "Leases" };
    tokio::select! {
        never = watch.keep(PeerStore { app: &app, listed: None }) => never,
        never = reap(&app) => never,
    }
}

async fn reap(app: &App) -> Infallible {
    let mut outage = Outage::of("delete a dead member's Lease");
    loop {
        sleep(REAP_INTERVAL).await;
        let own = app.lease_name.borrow().clone();
        let dead = lock(&app.peers)
            .dead(app.moment())
            .find(|(name, _)| Some(*name) != own.as_deref())
            .map(|(name, peer)| (name.to_owned(), peer.clone()));
        let Some((name, peer)) = dead else { continue };
        let unchanged =
            Preconditions { uid: Some(peer.uid), resource_version: Some(peer.resource_version) };
        match app.cluster.upkeep.delete(&leases(app), &name, unchanged).await {
            Ok(()) => {
                outage.worked();
                lock(&app.peers).retain(|known| known != name);
                warn!(lease = name, "a member fell silent, and verdicts no longer wait for it");
            }
            // It is alive, and the watch is behind.
            Err(error) if error.is_conflict() => {}
            Err(error) => outage.failed(&error),
        }
    }
}

struct PeerStore<'a> {
    app: &'a App,
    listed: Option<BTreeSet<String>>,
}

impl Store for PeerStore<'_> {
    type Object = Lease;

    fn version(lease: &Lease) -> &str {
        lease.metadata.resource_version.as_deref().unwrap_or_default()
    }

    fn begin_list(&mut self) {
        self.listed = Some(BTreeSet::new());
    }

    fn apply(&mut self, lease: Lease) {
        let info = MemberInfo::of(&lease).unwrap_or_default();
        let stated = |millis, ours| if millis == 0 { ours } else { Duration::from_millis(millis) };
        let peer = Peer {
            uid: lease.uid().unwrap_or_default(),
            resource_version: Self::version(&lease).to_owned(),
            lease_duration: stated(info.lease_duration_millis, self.app.settings.lease_duration),
            commit_bound: stated(info.commit_bound_millis, self.app.settings.commit_bound),
        };
        let name = lease.name_any();
        lock(&self.app.peers).observe(&name, peer, self.app.moment());
        if let Some(listed) = &mut self.listed {
            listed.insert(name);
        }
    }

    fn end_list(&mut self) {
        let listed = self.listed.take().unwrap_or_default();
        lock(&self.app.peers).retain(|name| listed.contains(name));
    }

    fn delete(&mut self, lease: Lease) {
        let deleted = lease.name_any();
        lock(&self.app.peers).retain(|name| name != deleted);
    }
}

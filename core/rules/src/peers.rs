//! The members' Leases as one member has watched them, and when a silent one may be deleted.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Moment;

/// What a member's durations may be set to.
pub const DURATIONS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(1);

/// A duration as a Lease states it. No member can have written an absurd one, so `ours` will do.
pub fn stated(millis: u64, ours: Duration) -> Duration {
    Some(Duration::from_millis(millis)).filter(|stated| DURATIONS.contains(stated)).unwrap_or(ours)
}

/// One version of a Lease.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub uid: String,
    pub resource_version: String,
    /// As the Lease states it, which may differ from this member's setting.
    pub lease_duration: Duration,
    /// Likewise.
    pub commit_bound: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Peers {
    unchanged_since: BTreeMap<String, (Peer, Moment)>,
}

impl Peers {
    pub fn observe(&mut self, name: &str, peer: Peer, now: Moment) {
        if self.unchanged_since.get(name).is_none_or(|(known, _)| *known != peer) {
            self.unchanged_since.insert(name.to_owned(), (peer, now));
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.unchanged_since.retain(|name, _| keep(name));
    }

    pub fn names(&self) -> Vec<String> {
        self.unchanged_since.keys().cloned().collect()
    }

    /// A member that has missed its renewals, and so will not acknowledge either.
    pub fn silent(&self, now: Moment) -> Option<&str> {
        let mut peers = self.unchanged_since.iter();
        peers
            .find(|(_, (peer, since))| now > *since + peer.lease_duration)
            .map(|(name, _)| name.as_str())
    }

    /// The Leases whose owners stopped allowing so long ago that all they allowed is stored or
    /// lost. Delete them only with their version as a precondition: the watch may lag.
    pub fn dead(&self, now: Moment) -> impl Iterator<Item = (&str, &Peer)> {
        self.unchanged_since.iter().filter_map(move |(name, (peer, since))| {
            let wait = peer.lease_duration.saturating_add(peer.commit_bound);
            (now.saturating_sub(*since) >= wait).then_some((name.as_str(), peer))
        })
    }
}

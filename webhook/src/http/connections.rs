//! Counts open connections, in all and by peer.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use crate::sync::lock;

pub const MAX_CONNECTIONS: usize = 1024;
/// One peer can never take the last connections from the API server.
pub const MAX_PER_PEER: usize = 768;
/// Past a limit, this many more at a time are told so. The rest are closed without a word.
const MAX_BEING_REFUSED: usize = 64;

#[derive(Clone, Default)]
pub struct Connections(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    by_peer: HashMap<IpAddr, usize>,
    served: usize,
    being_refused: usize,
}

/// One open connection.
pub struct Slot {
    connections: Connections,
    /// `None` for a connection that is only told that there are too many.
    peer: Option<IpAddr>,
}

impl Connections {
    pub fn enter(&self, peer: IpAddr) -> Option<Slot> {
        let mut counts = lock(&self.0);
        let of_peer = counts.by_peer.get(&peer).copied().unwrap_or(0);
        let peer = if counts.served < MAX_CONNECTIONS && of_peer < MAX_PER_PEER {
            counts.served += 1;
            counts.by_peer.insert(peer, of_peer + 1);
            Some(peer)
        } else if counts.being_refused < MAX_BEING_REFUSED {
            counts.being_refused += 1;
            None
        } else {
            return None;
        };
        Some(Slot { connections: self.clone(), peer })
    }
}

impl Slot {
    pub fn is_over_the_limit(&self) -> bool {
        self.peer.is_none()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = lock(&self.connections.0);
        let Some(peer) = self.peer else {
            counts.being_refused -= 1;
            return;
        };
        counts.served -= 1;
        if let Some(of_peer @ 2..) = counts.by_peer.remove(&peer) {
            counts.by_peer.insert(peer, of_peer - 1);
        }
    }
}

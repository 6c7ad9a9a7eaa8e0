//! Everything that the server asks of the API server.

pub mod api;
pub mod canary;
pub mod membership;
pub mod nodes;
pub mod peers;
pub mod pods;
pub mod watch;

use std::time::Duration;

use http::HeaderValue;

use self::api::Lane;
use self::pods::PodLister;

pub const USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("lastcall/", env!("CARGO_PKG_VERSION")));

/// Each kind of call waits in a lane of its own, so a flood of one kind delays no other.
pub struct Cluster {
    /// Leases, canaries, watches, events and pruning: one call at a time for each task.
    pub upkeep: Lane,
    /// What a review needs to know.
    pub live_reads: Lane,
    /// Acks, looks and verdicts. It is narrow so that a burst of clearances queues here, and not
    /// in the API server in front of placements.
    pub clearances: Lane,
    /// Who is calling the HTTP callback.
    pub auth: Lane,
    /// Whole lists of nodes, to be sure that none has some provider ID.
    pub node_search: Lane,
    pub pods: PodLister,
    /// For the hooks, which ask for clearances as any other caller does.
    pub hook_client: lastcall_client::Client,
}

impl Cluster {
    pub fn new(client: &kube::Client) -> Self {
        let lane = |width, seconds| Lane::new(client.clone(), width, Duration::from_secs(seconds));
        Self {
            upkeep: lane(16, 15),
            live_reads: lane(16, 2),
            clearances: lane(8, 10),
            auth: lane(8, 5),
            node_search: lane(1, 15),
            pods: PodLister::new(lane(2, 30), lane(32, 5)),
            hook_client: lastcall_client::Client::new(client.clone()),
        }
    }
}

//! Each kind of API call waits in a lane of its own, so a flood of one kind delays no other.

use std::time::Duration;

use crate::cluster::api::Lane;

pub struct Lanes {
    /// Leases, canaries, watches, events and pruning: one call at a time for each task.
    pub upkeep: Lane,
    /// What a review needs to know.
    pub live_reads: Lane,
    /// The same for steering, whose reads anyone who creates pods can cause.
    pub volumes: Lane,
    /// The same for evictions, which a large drain sends by the hundred.
    pub evictions: Lane,
    /// What the departing nodes' tasks write. The eviction gate reads for their evictions, so they cannot share.
    pub departures: Lane,
    /// What is read and written before an eviction passes, or its pod is handed over.
    pub hand_overs: Lane,
    /// What brings a hand-over to its end.
    pub replacements: Lane,
    /// The first list of a draining node's pods.
    pub node_pods: Lane,
    /// Stamps and labels.
    pub marks: Lane,
    /// The clearances that the gates ask for.
    pub gate_requests: Lane,
    /// Acks, looks and verdicts. It is narrow so that a burst of clearances queues here, and not
    /// in the API server in front of placements.
    pub clearances: Lane,
    /// Who is calling the HTTP callback.
    pub auth: Lane,
    /// Whole lists of nodes, to be sure that none has some provider ID.
    pub node_search: Lane,
    pub pod_scans: Lane,
    pub pod_cache: Lane,
}

impl Lanes {
    pub fn new(client: &kube::Client) -> Self {
        let lane = |width, seconds| Lane::new(client.clone(), width, Duration::from_secs(seconds));
        Self {
            upkeep: lane(16, 15),
            live_reads: lane(16, 2),
            volumes: lane(16, 1),
            evictions: lane(16, 3),
            departures: lane(8, 10),
            hand_overs: lane(16, 5),
            replacements: lane(8, 10),
            node_pods: lane(16, 10),
            marks: lane(8, 5),
            gate_requests: lane(16, 10),
            clearances: lane(8, 10),
            auth: lane(8, 5),
            node_search: lane(1, 15),
            pod_scans: lane(2, 30),
            pod_cache: lane(32, 5),
        }
    }
}

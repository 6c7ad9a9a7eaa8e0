//! lastcall's decisions. Nothing here does I/O or reads a clock.

pub mod affinity;
mod checks;
pub mod config;
pub mod deletion_gate;
pub mod departure;
pub mod fate;
pub mod history;
pub mod identity;
pub mod ledger;
pub mod life;
pub mod loss;
pub mod marks;
mod member;
pub mod node;
pub mod node_claim;
pub mod node_pool;
mod nodes;
pub mod outlook;
pub mod peers;
pub mod placement;
pub mod pod;
pub mod removers;
pub mod schedule;
pub mod selector;
pub mod stamp;
pub mod steering;
pub mod taint_gate;
mod taints;
pub mod text;
pub mod verdict;
mod warmth;
mod workload;

use std::time::Duration;

pub use checks::Checks;
pub use config::Config;
pub use departure::Departure;
use jiff::Timestamp;
pub use member::{Closure, LedgerReading, Member, Signer};
pub use node::Node;
pub use nodes::{Departing, Nodes, Removed};
pub use outlook::{Outlook, outlook};
pub use pod::{Pod, PodId};
pub use removers::{DRAIN_TAINT, TaintKind};
pub use taints::{CORDON_TAINT, Taint, TaintKeys};
pub use warmth::Warmth;
pub use workload::WorkloadRule;

/// A reading of this process's monotonic clock: the time since it started.
pub type Moment = Duration;

/// The present. Every protocol duration uses `moment`; `wall` is for the ages of pods
/// and departures.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub moment: Moment,
    pub wall: Timestamp,
}

/// A time that stays in range, since users can store any time and any duration.
pub(crate) fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

//! lastcall's decisions. Nothing here does I/O or reads a clock.

mod checks;
pub mod deletion_gate;
pub mod history;
pub mod identity;
pub mod ledger;
pub mod life;
pub mod loss;
mod member;
mod nodes;
pub mod patience;
pub mod peers;
pub mod placement;
pub mod pod;
pub mod schedule;
pub mod steering;
pub mod taint_gate;
mod taints;
pub mod text;
pub mod verdict;
mod warmth;
mod workload;

use std::time::Duration;

pub use checks::Checks;
use jiff::Timestamp;
pub use member::{Closure, LedgerReading, Member, Settings, Signer};
pub use nodes::{KnownNode, Node, Nodes};
pub use pod::{Pod, PodId};
pub use taints::{DRAIN_TAINT, Taint, TaintKeys, TaintKind};
pub use warmth::Warmth;
pub use workload::WorkloadRule;

/// A reading of this process's monotonic clock: the time since it started.
pub type Moment = Duration;

/// The present. Every protocol duration uses `moment`; `wall` is only for a pod's age.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub moment: Moment,
    pub wall: Timestamp,
}

//! What lastcall stores in a cluster, and the words that its server and its clients share.
//!
//! Internal, with no stable API. Other programs get the stable part from `lastcall-client`.

mod canary;
mod clearance;
mod crd;
mod event;
pub mod list;
mod member;
mod outline;
mod record;

pub use canary::*;
pub use clearance::*;
pub use crd::*;
pub use event::*;
pub use member::*;
pub use outline::*;
pub use record::*;

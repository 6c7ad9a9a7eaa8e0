//! Ask lastcall whether a node may be terminated.

#![warn(missing_docs)]

#[doc(hidden)]
#[allow(missing_docs)]
pub mod internal;
mod resource;

pub use resource::{
    Ack, BlockingPod, NodeClearance, NodeClearanceSpec, NodeClearanceStatus, PodState, Reason,
    TaintGate, Verdict,
};

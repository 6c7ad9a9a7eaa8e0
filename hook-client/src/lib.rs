//! Ask lastcall whether a node may be terminated.
//!
//! Taint or cordon the node first, then ask. While the clearance stands with the verdict
//! [`Verdict::Safe`], no workload pod is on the node and none can land there.
//!
//! ```no_run
//! use lastcall_client::{Client, NodeClearanceSpec, Verdict};
//!
//! # async fn terminate(_node: &str) -> std::io::Result<()> { Ok(()) }
//! # async fn scale_down() -> Result<(), Box<dyn std::error::Error>> {
//! let lastcall = Client::new(kube::Client::try_default().await?);
//!
//! let mut request = NodeClearanceSpec::new("node-a");
//! request.requester = Some("my-autoscaler".into());
//! let outcome = lastcall.clear(request).await?;
//!
//! if outcome.verdict == Verdict::Safe {
//!     // The clearance ends by itself once the node is gone.
//!     terminate(&outcome.node_name).await?;
//! } else {
//!     println!("keeping {}: {}", outcome.node_name, outcome.message);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! The caller needs `create`, `list`, `watch` and `delete` on `nodeclearances.lastcall.internal`.

#![warn(missing_docs)]

mod client;
mod error;
mod follow;
mod outcome;

pub use client::Client;
pub use error::Error;
pub use lastcall_api::{
    Ack, BlockingPod, NodeClearance, NodeClearanceSpec, NodeClearanceStatus, PodState, Reason,
    TaintGate, Verdict,
};
pub use outcome::Outcome;

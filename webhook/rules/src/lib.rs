//! lastcall's decisions. Nothing here does I/O or reads a clock.

pub mod pod;
mod taints;
pub mod text;
mod workload;

pub use pod::Pod;
pub use taints::{Taint, TaintKeys, TaintKind};
pub use workload::WorkloadRule;

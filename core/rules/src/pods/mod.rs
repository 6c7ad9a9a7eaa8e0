//! What there is to know about a pod.

pub mod affinity;
pub mod annotations;
pub mod budget;
mod containers;
pub mod deployment;
pub mod hand_over;
mod job;
pub mod kinds;
mod labels;
pub mod pod;
pub mod volumes;
mod workload;

pub use self::labels::BEING_REPLACED_LABEL;
pub use self::pod::{Pod, PodId};
pub use self::workload::WorkloadRule;

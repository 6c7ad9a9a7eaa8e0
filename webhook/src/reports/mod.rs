//! What no request brings up: lost pods, stranded pods, finished jobs, and forgotten taints.

pub mod held;
pub mod lost;
pub mod stuck;
pub mod unplaced;

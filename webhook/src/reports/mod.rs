//! What no request brings up: lost pods, stranded pods, how drained pods end, and forgotten taints.

pub mod fates;
pub mod lost;
pub mod stuck;
pub mod unplaced;

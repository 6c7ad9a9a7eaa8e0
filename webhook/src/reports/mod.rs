//! Trouble that no request brings up: pods that were lost, and taints that were forgotten.

pub mod lost;
pub mod stuck;

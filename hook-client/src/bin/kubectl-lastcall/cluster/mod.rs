//! Reading and changing the cluster, for every command.

mod api;
pub mod caveats;
pub mod claim;
pub mod clearances;
mod connection;
pub mod home;
pub mod leases;
pub mod namespaces;
pub mod nodes;
mod outage;
pub mod pods;
pub mod removers;
pub mod services;
pub mod watched;
pub mod webhooks;
pub mod workload;

pub use self::api::{Cluster, Listing, code, explain, labelled, status};

//! Ways to ask for a clearance that need no Kubernetes client.

mod auth;
pub mod callback;
pub mod grpc;

//! Ways to ask for a clearance that need no Kubernetes client.

mod auth;
pub mod callback;
pub mod grpc;

use crate::cluster::nodes::NodeDirectory;
use crate::http::Shutdown;

/// What a hook needs to ask for clearances, as any other caller does.
#[derive(Clone)]
pub struct HookContext {
    pub client: lastcall_client::Client,
    pub nodes: NodeDirectory,
    pub shutdown: Shutdown,
}

//! `NodeGroupDeleteNodesRequest`, the one message that the proxy reads.

use lastcall_rules::text::plain;
use prost::Message;

use super::messages::PREFIX;
use crate::http::{Cause, Refusal};

/// As many as a cluster can have: a failed scale-up has all its instances deleted in one call.
const MAX_INSTANCES: usize = 5000;

#[derive(Message)]
pub struct Deletion {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Instance>,
    #[prost(string, tag = "2")]
    id: String,
}

/// A machine. If it never registered, Cluster Autoscaler puts its provider ID in both fields.
#[derive(Message)]
pub struct Instance {
    #[prost(string, tag = "1")]
    pub provider_id: String,
    #[prost(string, tag = "2")]
    pub name: String,
}

/// Counts the instances without storing them: two bytes on the wire take 48 in memory.
#[derive(Message)]
struct Count {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<()>,
}

impl Deletion {
    /// The node group's ID, fit for a log.
    pub fn group(&self) -> String {
        plain(&self.id, 200)
    }
}

pub fn decode(message: &[u8]) -> Result<Deletion, Refusal> {
    let Some(([0, ..], payload)) = message.split_first_chunk::<PREFIX>() else {
        return Err(Refusal::new(Cause::Malformed, "a deletion must not be compressed"));
    };
    let malformed = |error| Refusal::new(Cause::Malformed, format!("not a deletion: {error}"));
    if Count::decode(payload).map_err(malformed)?.nodes.len() > MAX_INSTANCES {
        let message = format!("a deletion may name at most {MAX_INSTANCES} instances");
        return Err(Refusal::new(Cause::BodyTooLarge, message));
    }
    let deletion = Deletion::decode(payload).map_err(malformed)?;
    if deletion.nodes.iter().any(|node| node.name.is_empty() && node.provider_id.is_empty()) {
        return Err(Refusal::new(Cause::Malformed, "a node has neither a name nor a provider ID"));
    }
    Ok(deletion)
}

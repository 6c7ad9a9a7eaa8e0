//! The deletion of a `NodeClaim`, as a review.

use lastcall_rules::text::is_object_name;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::cluster::nodes::NodeScope;
use crate::gates::review::{Request, Subject};
use crate::http::Refusal;

pub struct NodeClaim {
    pub node: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    node_name: String,
}

impl Subject for NodeClaim {
    type Object = Object;

    fn of(request: &mut Request<'_, Object>, _: &NodeScope) -> Result<Option<Self>, Refusal> {
        if !request.is("DELETE", ["karpenter.sh", "nodeclaims", ""]) {
            return Ok(None);
        }
        let Object { metadata, status } = request.old_object()?;
        let is_gated = metadata.deletion_timestamp.is_none() && is_object_name(&status.node_name);
        Ok(is_gated.then_some(Self { node: status.node_name }))
    }

    fn node(&self) -> &str {
        &self.node
    }
}

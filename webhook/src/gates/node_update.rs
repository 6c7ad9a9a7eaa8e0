//! An update of a node, as a review.

use lastcall_rules::Node;

use super::review::{Request, Subject};
use crate::cluster::nodes::{NodeObject, NodeScope};
use crate::http::Refusal;

#[derive(Debug)]
pub struct NodeUpdate {
    pub name: String,
    pub old: Node,
    pub new: Node,
}

impl Subject for NodeUpdate {
    type Object = NodeObject;

    fn of(
        request: &mut Request<'_, NodeObject>,
        scope: &NodeScope,
    ) -> Result<Option<Self>, Refusal> {
        if !request.is("UPDATE", ["", "nodes", ""]) {
            return Ok(None);
        }
        let (name, old) = request.old_object()?.into_named(scope);
        let (_, new) = request.object()?.into_named(scope);
        Ok(Some(Self { name, old, new }))
    }

    fn node(&self) -> &str {
        &self.name
    }
}

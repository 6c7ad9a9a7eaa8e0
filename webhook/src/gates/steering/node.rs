//! Labels a node in the very write that closes it, so lastcall needs no right to write nodes.

use lastcall_rules::Node;
use lastcall_rules::steering::{CLOSED_LABEL, Relabel, relabel};
use serde_json::json;

use super::{Reason, label_path, set_label};
use crate::cluster::nodes::{NodeObject, NodeScope};
use crate::gates::review::Request;
use crate::gates::{Answer, Gate, Review, Subject};
use crate::http::Refusal;

pub struct NodeLabelling {
    pub cordons: bool,
}

pub struct NodeWrite {
    name: String,
    old: Option<Node>,
    new: Node,
    has_labels: bool,
}

impl Subject for NodeWrite {
    type Object = NodeObject;

    fn of(
        request: &mut Request<'_, NodeObject>,
        scope: &NodeScope,
    ) -> Result<Option<Self>, Refusal> {
        let old = if request.is("UPDATE", ["", "nodes", ""]) {
            Some(request.old_object()?.into_named(scope).1)
        } else if request.is("CREATE", ["", "nodes", ""]) {
            None
        } else {
            return Ok(None);
        };
        let object = request.object()?;
        let has_labels = object.has_labels();
        let (name, new) = object.into_named(scope);
        Ok(Some(Self { name, old, new, has_labels }))
    }

    fn node(&self) -> &str {
        &self.name
    }
}

impl Gate for NodeLabelling {
    const NAME: &'static str = super::NAME;
    const PATH: &'static str = "/steer/node";
    const UNREADABLE: Option<Reason> = Some(Reason::Unreadable);
    type Subject = NodeWrite;
    type Reason = Reason;

    async fn decide(&self, review: &Review<NodeWrite>) -> Answer<Reason> {
        let NodeWrite { old, new, has_labels, .. } = &review.subject;
        let set = |value: &str| {
            let operation = set_label("/metadata", *has_labels, CLOSED_LABEL, value);
            Answer::patching(Reason::NodeLabelled, vec![operation])
        };
        match relabel(old.as_ref(), new, self.cordons) {
            Relabel::Keep => Reason::Unchanged.into(),
            Relabel::Restore(value) => set(&value),
            Relabel::NewValue => set(&format!("n{:016x}", rand::random::<u64>())),
            Relabel::Remove => {
                let operation =
                    json!({"op": "remove", "path": label_path("/metadata", CLOSED_LABEL)});
                Answer::patching(Reason::NodeUnlabelled, vec![operation])
            }
        }
    }
}

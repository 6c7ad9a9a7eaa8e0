//! The dry-run Binding that shows whether the API server asks lastcall.

use serde_json::{Value, json};

/// The pod name in a canary. The chart lets lastcall bind only this name.
pub const CANARY_POD: &str = "lastcall-canary";
/// lastcall's answer to a canary.
pub const CANARY_MESSAGE: &str = "lastcall canary: the placement gate is in the path";

/// The canary that every release answers. Post it to the `binding` subresource of [`CANARY_POD`]
/// as a dry run.
pub fn canary_binding() -> Value {
    canary_binding_to(CANARY_POD)
}

/// The node in the canaries that only the release behind this Service answers.
pub fn canary_node(namespace: &str, service: &str) -> String {
    format!("{CANARY_POD}.{namespace}.{service}")
}

pub fn canary_binding_to(node: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": CANARY_POD},
        "target": {"kind": "Node", "name": node},
    })
}

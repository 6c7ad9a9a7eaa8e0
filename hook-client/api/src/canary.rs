//! The dry-run Binding that shows whether the API server asks lastcall.

use serde_json::{Value, json};

/// The pod name in a canary. The chart lets lastcall bind only this name.
pub const CANARY_POD: &str = "lastcall-canary";
/// lastcall's answer to a canary.
pub const CANARY_MESSAGE: &str = "lastcall canary: the placement gate is in the path";

/// The canary. Post it to the `binding` subresource of [`CANARY_POD`] as a dry run.
pub fn canary_binding() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": CANARY_POD},
        "target": {"kind": "Node", "name": CANARY_POD},
    })
}

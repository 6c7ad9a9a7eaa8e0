//! lastcall's API calls, as the API server recorded them.

use std::path::Path;

use serde_json::{Value, json};

use crate::RELEASE;
use crate::machine::process::read_log;

/// One request from a replica.
#[derive(Clone, Debug)]
pub struct ApiCall {
    /// Such as `get`, `list`, `watch` or `create`.
    pub verb: String,
    /// Such as `nodes` or `pods/binding`.
    pub resource: String,
    /// The object's name, or empty.
    pub name: String,
    /// The path and query.
    pub uri: String,
}

pub fn policy() -> Value {
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete"],
        "rules": [{"level": "Metadata", "users": [format!("system:serviceaccount:{RELEASE}:{RELEASE}")]}],
    })
}

pub fn read(log: &Path) -> Vec<ApiCall> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let call = |event: Value| {
        let object = &event["objectRef"];
        let resource = format!("{}/{}", text(&object["resource"]), text(&object["subresource"]));
        ApiCall {
            verb: text(&event["verb"]),
            resource: resource.trim_end_matches('/').to_owned(),
            name: text(&object["name"]),
            uri: text(&event["requestURI"]),
        }
    };
    // The last line may be half written.
    read_log(log).lines().filter_map(|line| serde_json::from_str(line).ok()).map(call).collect()
}

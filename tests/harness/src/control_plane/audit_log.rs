//! lastcall's API calls and everyone's placements, as the API server recorded them.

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
        "rules": [
            {
                "level": "Metadata",
                "users": [format!("system:serviceaccount:{RELEASE}:{RELEASE}")],
                "omitStages": ["ResponseStarted", "ResponseComplete"],
            },
            {
                "level": "Metadata",
                "verbs": ["create"],
                "resources": [{"group": "", "resources": ["pods", "pods/binding", "bindings"]}],
                "omitStages": ["RequestReceived"],
            },
        ],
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
    events(log).filter(|event| event["stage"] == "RequestReceived").map(call).collect()
}

/// The names of the pods whose placement went on although lastcall gave no answer.
pub fn failed_open(log: &Path) -> Vec<String> {
    let is_ours = |(key, webhook): (&String, &Value)| {
        key.starts_with("failed-open.validating.")
            && webhook.as_str().is_some_and(|name| name.ends_with("placement.lastcall.internal"))
    };
    let has_failed_open =
        |event: &Value| event["annotations"].as_object().is_some_and(|all| all.iter().any(is_ours));
    let name = |event: Value| event["objectRef"]["name"].as_str().map(str::to_owned);
    events(log).filter(has_failed_open).filter_map(name).collect()
}

fn events(log: &Path) -> impl Iterator<Item = Value> {
    // The last line may be half written.
    let lines: Vec<String> = read_log(log).lines().map(str::to_owned).collect();
    lines.into_iter().filter_map(|line| serde_json::from_str(&line).ok())
}

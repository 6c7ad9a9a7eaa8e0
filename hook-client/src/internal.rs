//! What the server and `kubectl-lastcall` must agree on. Not for other programs: it may change.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;
use lastcall_rules::{TaintKeys, WorkloadRule};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::NodeClearance;

/// Every member's Lease has this label, with the value `true`.
pub const MEMBER_LABEL: &str = "lastcall.internal/member";
/// The Lease annotation that holds a [`MemberInfo`] as JSON.
pub const MEMBER_ANNOTATION: &str = "lastcall.internal/member-info";

/// Every event that lastcall writes has this label, with the value `true`.
pub const EVENT_LABEL: &str = "lastcall.internal/event";
/// The event annotation that names the node, also on events about a pod.
pub const EVENT_NODE_ANNOTATION: &str = "lastcall.internal/node";
/// The event annotation that names the clearance, on events about a verdict.
pub const EVENT_CLEARANCE_ANNOTATION: &str = "lastcall.internal/clearance";
/// The event annotation that is `true` when audit mode only recorded the decision.
pub const EVENT_ADVISORY_ANNOTATION: &str = "lastcall.internal/advisory";

/// The pod name in a canary. The chart lets lastcall bind only this name.
pub const CANARY_POD: &str = "lastcall-canary";
/// lastcall's answer to a canary.
pub const CANARY_MESSAGE: &str = "lastcall canary: the placement gate is in the path";

/// A duration in a clearance's spec. A negative one counts as none.
pub fn seconds(count: i32) -> Duration {
    Duration::from_secs(count.try_into().unwrap_or_default())
}

/// The canary. Post it to the `binding` subresource of [`CANARY_POD`] as a dry run.
pub fn canary_binding() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": CANARY_POD},
        "target": {"kind": "Node", "name": CANARY_POD},
    })
}

/// What a member says about itself on its Lease, as of its last renewal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MemberInfo {
    pub version: String,
    pub lease_duration_millis: u64,
    pub commit_bound_millis: u64,
    pub max_taint_age_millis: u64,
    pub workload: WorkloadRule,
    pub taints: TaintKeys,
    pub audit: bool,
    pub canary_namespace: String,
    pub warm: bool,
    pub leaving: bool,
    /// Why the last canary failed, if it did.
    pub canary_error: Option<String>,
    /// The certificate chain that it serves, as PEM.
    pub certificate: Option<String>,
    /// Why the newest certificate in the Secret is not in use, if it is not.
    pub certificate_error: Option<String>,
    /// Up to 20 nodes whose taint has outlived `maxTaintAge`.
    pub stuck_nodes: Vec<String>,
}

impl MemberInfo {
    pub fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.metadata.annotations.as_ref()?.get(MEMBER_ANNOTATION)?).ok()
    }
}

/// The CRD as the chart installs it.
pub fn crd() -> CustomResourceDefinition {
    let mut crd = NodeClearance::crd();
    let statuses = crd.spec.versions.iter_mut().filter_map(|version| {
        let schema = version.schema.as_mut()?.open_api_v3_schema.as_mut()?;
        schema.properties.as_mut()?.get_mut("status")
    });
    for status in statuses {
        // Members append to `status.acks` with a JSON patch, which needs the list to exist.
        status.default = Some(JSON(json!({"acks": []})));
    }
    crd
}

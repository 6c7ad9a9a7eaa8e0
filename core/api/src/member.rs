//! A member's Lease.

use k8s_openapi::api::coordination::v1::Lease;
use lastcall_rules::{TaintKeys, WorkloadRule};
use serde::{Deserialize, Serialize};

/// Every member's Lease has this label, with the value `true`.
pub const MEMBER_LABEL: &str = "lastcall.internal/member";
/// The Lease annotation that holds a [`MemberInfo`] as JSON.
pub const MEMBER_ANNOTATION: &str = "lastcall.internal/member-info";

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
    /// Why it cannot give verdicts, if it cannot.
    pub problem: Option<String>,
    /// Why the last canary failed, if it did.
    pub canary_error: Option<String>,
    /// The certificate chain that it serves, as PEM.
    pub certificate: Option<String>,
    /// Why the newest certificate in the Secret is not in use, if it is not.
    pub certificate_error: Option<String>,
    /// Up to 20 nodes whose taint has outlived `maxTaintAge`.
    pub stuck_nodes: Vec<String>,
    /// Up to 20 pods that it denied a node and that still have none, the longest waiting first.
    pub unplaced_pods: Vec<UnplacedPod>,
    /// Up to 20 jobs that its gates are waiting for.
    pub held_jobs: Vec<HeldJob>,
    pub gates: Gates,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldJob {
    pub node: String,
    /// As `namespace/name`.
    pub pod: String,
    pub until: jiff::Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct UnplacedPod {
    pub namespace: String,
    pub name: String,
    pub denied_node: String,
    /// Since its first denial.
    pub seconds: u64,
}

/// How a member's gates are set. All are off for a release that has none of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[expect(clippy::struct_excessive_bools, reason = "independent switches")]
pub struct Gates {
    pub autoscaler_looks_again: bool,
    pub deletion: bool,
    pub steering: bool,
    pub let_finish: bool,
    pub let_finish_jobs: bool,
    pub let_finish_limit_seconds: u64,
}

impl MemberInfo {
    pub fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.metadata.annotations.as_ref()?.get(MEMBER_ANNOTATION)?).ok()
    }
}

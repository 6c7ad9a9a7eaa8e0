//! A member's Lease.

use k8s_openapi::api::coordination::v1::Lease;
use lastcall_rules::Config;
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
    #[serde(flatten)]
    pub config: Config,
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
    /// How many jobs those are in all.
    pub held_job_count: usize,
    /// Up to 20 nodes that Karpenter terminated without the deletion gate being asked.
    pub unseen_terminations: Vec<String>,
    /// Up to 20 nodes that are parked because their stamp cannot be read.
    pub unreadable_nodes: Vec<String>,
    /// Why it cannot stamp or label nodes, if it cannot.
    pub marking_error: Option<String>,
    /// The name on its pages of the record.
    pub record_writer: String,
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

impl MemberInfo {
    pub fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.metadata.annotations.as_ref()?.get(MEMBER_ANNOTATION)?).ok()
    }
}

//! Whether an admission policy keeps the replicas to their own labels and annotations.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::ResourceExt;
use serde::de::IgnoredAny;

use super::finding::{Check, Finding};
use super::installation::Installation;
use crate::cluster::Cluster;

const CHECK: Check = Check("admission-policy");

pub async fn check(cluster: &Cluster, installation: &Installation) -> Option<Finding> {
    let name = installation.configuration.as_ref().ok()?.as_ref()?.name_any();
    if let Some(skew) = installation.other_release() {
        return Some(CHECK.skipped(skew));
    }
    let config = installation.config();
    let patches_pods = config.gates.holds_evictions() && !config.audit;
    Some(
        examine(cluster, &name, patches_pods)
            .await
            .unwrap_or_else(|error| CHECK.unreadable(&error)),
    )
}

async fn examine(cluster: &Cluster, name: &str, patches_pods: bool) -> Result<Finding> {
    let pods = if patches_pods { "a pod, its image included, " } else { "" };
    let unconfined = format!("the replicas may patch any field of {pods}a node or a NodeClaim");
    let version = cluster.call(cluster.kube.apiserver_version()).await?;
    if version.minor.trim_end_matches('+').parse().is_ok_and(|minor: u32| minor < 30) {
        let too_old = format!("it needs Kubernetes 1.30, so here {unconfined}");
        let fix =
            "upgrade the cluster. Until then, trust lastcall as you do whoever may edit every pod";
        return Ok(if patches_pods { CHECK.warning(too_old, fix) } else { CHECK.ok(too_old) });
    }
    let (policy, binding) = tokio::try_join!(
        cluster.get::<ValidatingAdmissionPolicy, IgnoredAny>(None, name),
        cluster.get::<ValidatingAdmissionPolicyBinding, IgnoredAny>(None, name),
    )?;
    Ok(if policy.and(binding).is_some() {
        CHECK.ok("the replicas can change only their own labels and annotations, and what a hand-over needs")
    } else {
        CHECK.warning(
            format!("the policy {name} or its binding is missing, so {unconfined}"),
            "run `helm upgrade` with admissionPolicy.enabled=true",
        )
    })
}

//! One call to the Eviction API.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::cluster::pods::NodePod;
use crate::cluster::{Cluster, code, explain, status};

pub enum Eviction {
    Accepted,
    AlreadyGone,
    /// For now, and for this reason.
    Refused(String),
}

/// The UID keeps a namesake on another node, such as a `StatefulSet`'s next pod, from being hit.
pub async fn evict(cluster: &Cluster, found: &NodePod, grace: Option<u32>) -> Result<Eviction> {
    let pod = &found.pod.metadata;
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace},
    });
    let (pods, params) =
        (Api::<Pod>::namespaced(cluster.without_retries()?, &pod.namespace), PostParams::default());
    let send = || async {
        let sent =
            pods.create_subresource::<_, IgnoredAny>("eviction", &pod.name, &params, &eviction);
        match cluster.call(sent).await {
            Err(error) if code(&error).is_none() => Err(error),
            Err(error)
                if code(&error) == Some(403)
                    && explain(&error).contains("cannot create resource") =>
            {
                Err(error.context("--drain needs the rights of the role lastcall-drainer"))
            }
            answer => Ok(answer.err()),
        }
    };
    let Some(error) = cluster.through_outage(send).await? else { return Ok(Eviction::Accepted) };
    if code(&error) == Some(404) {
        return Ok(Eviction::AlreadyGone);
    }
    // Only the cause names the budget.
    let cause = status(&error).and_then(|status| status.details.as_ref()?.causes.first());
    Ok(Eviction::Refused(cause.map_or_else(|| explain(&error), |cause| cause.message.clone())))
}

//! What removes nodes here, and what can delay a binding.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1 as admission;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use lastcall_rules::removers::{CLUSTER_AUTOSCALER, KARPENTER};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::cluster::autoscalers::{self, Seen};

const STATUS_MAP: &str = "cluster-autoscaler-status";

/// Also those that a cloud runs out of sight, by what they leave in the cluster.
pub async fn autoscalers(cluster: &Cluster) -> Result<Vec<Seen>> {
    let (deployed, status, groups) = tokio::join!(
        autoscalers::deployed(cluster),
        cluster.get::<ConfigMap, IgnoredAny>(Some("kube-system"), STATUS_MAP),
        cluster.call(cluster.kube.list_api_groups()),
    );
    let mut found = deployed?;
    let has_karpenter = groups.is_ok_and(|all| all.groups.iter().any(|g| g.name == "karpenter.sh"));
    for (remover, is_seen, source) in [
        (&CLUSTER_AUTOSCALER, matches!(status, Ok(Some(_))), "its ConfigMap in kube-system"),
        (&KARPENTER, has_karpenter, "its resources"),
    ] {
        if is_seen && found.iter().all(|known| known.remover != remover) {
            found.push(Seen { remover, program: None, source: source.into() });
        }
    }
    Ok(found)
}

/// Another webhook, which keeps a placement in flight for as long as it takes to answer.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Delayer {
    pub configuration: String,
    pub webhook: String,
    pub timeout_seconds: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Configuration {
    metadata: OddMeta,
    webhooks: Vec<Webhook>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Webhook {
    name: String,
    timeout_seconds: u32,
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    api_groups: Vec<String>,
    operations: Vec<String>,
    resources: Vec<String>,
}

impl Rule {
    fn covers_bindings(&self) -> bool {
        let any =
            |list: &[String], wanted: &[&str]| list.iter().any(|one| wanted.contains(&&**one));
        any(&self.api_groups, &["", "*"])
            && any(&self.operations, &["CREATE", "*"])
            && any(
                &self.resources,
                &["pods/binding", "pods/*", "*/binding", "*/*", "bindings", "*"],
            )
    }
}

pub async fn delayers(cluster: &Cluster) -> Result<Vec<Delayer>> {
    let (validating, mutating) = tokio::try_join!(
        cluster.list::<admission::ValidatingWebhookConfiguration, Configuration>(
            None,
            ListParams::default()
        ),
        cluster.list::<admission::MutatingWebhookConfiguration, Configuration>(
            None,
            ListParams::default()
        ),
    )?;
    let delayers =
        validating.into_iter().chain(mutating).flat_map(|Configuration { metadata, webhooks }| {
            let delays = |webhook: &Webhook| {
                !webhook.name.ends_with("placement.lastcall.internal")
                    && webhook.rules.iter().any(Rule::covers_bindings)
            };
            webhooks.into_iter().filter(delays).map(
                move |Webhook { name, timeout_seconds, .. }| Delayer {
                    configuration: metadata.name.clone(),
                    webhook: name,
                    timeout_seconds,
                },
            )
        });
    Ok(delayers.collect())
}

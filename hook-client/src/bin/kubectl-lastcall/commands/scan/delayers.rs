//! The other webhooks that can delay a binding.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1 as admission;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;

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

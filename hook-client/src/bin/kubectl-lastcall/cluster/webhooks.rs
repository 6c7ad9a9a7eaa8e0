//! Other people's webhooks.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1 as admission;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use serde::{Deserialize, Serialize};

use super::api::Cluster;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Other {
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
    fn covers(&self, subresource: &str) -> bool {
        let any =
            |list: &[String], wanted: &[&str]| list.iter().any(|one| wanted.contains(&&**one));
        let own = [format!("pods/{subresource}"), format!("*/{subresource}")];
        any(&self.api_groups, &["", "*"])
            && any(&self.operations, &["CREATE", "*"])
            && (any(&self.resources, &[&own[0], &own[1], "pods/*", "*/*"])
                || (subresource == "binding" && any(&self.resources, &["bindings", "*"])))
    }
}

/// Those that see a pod's `binding` or `eviction`.
pub async fn covering(cluster: &Cluster, subresource: &str) -> Result<Vec<Other>> {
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
    let others =
        validating.into_iter().chain(mutating).flat_map(|Configuration { metadata, webhooks }| {
            let sees_it = |webhook: &Webhook| {
                let is_lastcalls = ["placement", "eviction"]
                    .iter()
                    .any(|it| webhook.name.ends_with(&format!("{it}.lastcall.internal")));
                !is_lastcalls && webhook.rules.iter().any(|rule| rule.covers(subresource))
            };
            webhooks.into_iter().filter(sees_it).map(
                move |Webhook { name, timeout_seconds, .. }| Other {
                    configuration: metadata.name.clone(),
                    webhook: name,
                    timeout_seconds,
                },
            )
        });
    Ok(others.collect())
}

//! The autoscalers that can be seen from inside the cluster.

use anyhow::Result;
use k8s_openapi::api::apps::v1 as apps;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::api::Cluster;

/// Cluster Autoscaler has looked at a node again after its taint since this minor version.
const LOOKS_AGAIN_SINCE: u32 = 26;
const DELAY_FLAG: &str = "--node-delete-delay-after-taint";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Product {
    ClusterAutoscaler,
    Karpenter,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Autoscaler {
    pub product: Product,
    /// Where it was seen.
    pub source: String,
    pub version: Option<String>,
    /// Whether it looks at a node again after its taint. `None` if that cannot be told.
    pub looks_again: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Deployment {
    metadata: lastcall_api::list::OddMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
    command: Vec<String>,
    args: Vec<String>,
}

impl std::fmt::Display for Autoscaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = match self.product {
            Product::ClusterAutoscaler => "Cluster Autoscaler",
            Product::Karpenter => "Karpenter",
        };
        let version = self.version.as_ref().map(|version| format!(" {version}"));
        write!(f, "{name}{} ({})", version.unwrap_or_default(), self.source)
    }
}

/// Those that run as Deployments.
pub async fn deployed(cluster: &Cluster) -> Result<Vec<Autoscaler>> {
    let mut found = Vec::new();
    let recognise_in = |Deployment { metadata, spec }| {
        let source = format!("Deployment {}/{}", metadata.namespace, metadata.name);
        found.extend(spec.template.spec.containers.iter().find_map(|one| recognise(one, &source)));
        Ok(())
    };
    cluster.each::<apps::Deployment, _>(None, ListParams::default(), recognise_in).await?;
    Ok(found)
}

fn recognise(container: &Container, source: &str) -> Option<Autoscaler> {
    let image = container.image.split('@').next()?;
    let (path, tag) = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unzip();
    let path = path.unwrap_or(image);
    let (product, looks_again) = if path.rsplit('/').next()?.starts_with("cluster-autoscaler") {
        let minor =
            tag.and_then(|tag| tag.trim_start_matches('v').strip_prefix("1.")?.split('.').next());
        let is_new =
            minor.and_then(|minor| minor.parse().ok()).map(|minor: u32| minor >= LOOKS_AGAIN_SINCE);
        (Product::ClusterAutoscaler, if has_no_delay(container) { Some(false) } else { is_new })
    } else if path.split('/').any(|part| part.starts_with("karpenter")) {
        // It drains what it finds, but decides only once.
        (Product::Karpenter, Some(false))
    } else {
        return None;
    };
    Some(Autoscaler { product, source: source.into(), version: tag.map(String::from), looks_again })
}

/// With no pause after its taint, its cache has not heard of the last pods.
fn has_no_delay(container: &Container) -> bool {
    let line = [&container.command[..], &container.args].concat().join(" ");
    let value = line.rsplit_once(DELAY_FLAG).and_then(|(_, rest)| rest.get(1..)?.split(' ').next());
    value.is_some_and(|value| value.trim_end_matches(char::is_alphabetic) == "0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_autoscaler_is_known_by_its_image_and_flags() {
        use Product::{ClusterAutoscaler, Karpenter};
        let stock = "registry.example:5000/autoscaling/cluster-autoscaler";
        for (image, flags, expected) in [
            (format!("{stock}:v1.36.1"), "", Some((ClusterAutoscaler, Some(true)))),
            (
                format!("{stock}-arm64:v1.26.0@sha256:00"),
                "--node-delete-delay-after-taint=10s",
                Some((ClusterAutoscaler, Some(true))),
            ),
            (format!("{stock}:v1.25.3"), "", Some((ClusterAutoscaler, Some(false)))),
            (
                format!("{stock}:v1.30.0"),
                "--node-delete-delay-after-taint 0s",
                Some((ClusterAutoscaler, Some(false))),
            ),
            (stock.into(), "", Some((ClusterAutoscaler, None))),
            (
                "registry.example/karpenter/controller:1.14.1".into(),
                "",
                Some((Karpenter, Some(false))),
            ),
            ("registry.example/cluster-proportional-autoscaler:1.8".into(), "", None),
        ] {
            let args = flags.split(' ').map(String::from).collect();
            let found =
                recognise(&Container { image: image.clone(), args, command: Vec::new() }, "");

            assert_eq!(found.map(|found| (found.product, found.looks_again)), expected, "{image}");
        }
    }
}

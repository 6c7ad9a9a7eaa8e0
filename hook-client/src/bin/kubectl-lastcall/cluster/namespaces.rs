//! What the config says of each pod's namespace.

use std::collections::HashMap;

use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use lastcall_rules::config::Namespace;
use lastcall_rules::selector::Labels;
use lastcall_rules::{Config, Pod};
use serde::Deserialize;

use super::api::Cluster;

/// The labels of each, by its name.
#[derive(Clone, Debug, Default)]
pub struct Namespaces(HashMap<String, Labels>);

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    #[serde(default)]
    labels: Labels,
}

impl Namespaces {
    /// One that cannot be read is judged by the one label that is certain, its name.
    pub async fn read(cluster: &Cluster) -> Self {
        let all = cluster.list::<core::Namespace, Object>(None, ListParams::default()).await;
        Self(all.into_iter().flatten().map(|it| (it.metadata.name, it.metadata.labels)).collect())
    }

    pub fn labels(&self, name: &str) -> Labels {
        let by_name = || [("kubernetes.io/metadata.name".into(), name.into())].into();
        self.0.get(name).cloned().unwrap_or_else(by_name)
    }

    pub fn of(&self, config: &Config, pod: &Pod) -> Namespace {
        let name = &pod.metadata.namespace;
        config.namespace(name, &self.labels(name))
    }
}

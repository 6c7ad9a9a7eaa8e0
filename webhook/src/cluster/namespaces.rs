//! Which namespaces `letFinish` leaves out, going by their labels.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1;
use kube::api::ListParams;
use lastcall_rules::config::Namespace;
use lastcall_rules::selector::Labels;
use lastcall_rules::{Config, Pod};
use serde::Deserialize;

use super::api::resource;
use super::watch::{Store, Watcher};
use crate::sync::lock;

pub struct Namespaces {
    config: Arc<Config>,
    /// Only those that are not ordinary. So one that is not known yet has its jobs waited for.
    special: Mutex<HashMap<String, Namespace>>,
}

#[derive(Clone, Deserialize)]
pub struct Object {
    metadata: Metadata,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    labels: Labels,
}

impl Namespaces {
    pub fn new(config: Arc<Config>) -> Self {
        Self { config, special: Mutex::default() }
    }

    pub fn of(&self, pod: &Pod) -> Namespace {
        lock(&self.special).get(&pod.metadata.namespace).copied().unwrap_or_default()
    }

    pub fn of_each<'a>(&self, pods: &'a [Arc<Pod>]) -> Vec<(&'a Pod, Namespace)> {
        pods.iter().map(|pod| (&**pod, self.of(pod))).collect()
    }

    pub async fn follow(self: Arc<Self>, watcher: Watcher) -> Infallible {
        watcher.keep(&resource::<v1::Namespace>(None), ListParams::default(), &*self).await
    }
}

impl Store for &Namespaces {
    type Object = Object;
    const WHAT: &'static str = "namespaces";

    fn version(object: &Object) -> &str {
        &object.metadata.resource_version
    }

    fn begin_list(&mut self) {
        lock(&self.special).clear();
    }

    fn apply(&mut self, Object { metadata }: Object) {
        match self.config.namespace(&metadata.name, &metadata.labels) {
            ordinary if ordinary == Namespace::default() => {
                lock(&self.special).remove(&metadata.name)
            }
            special => lock(&self.special).insert(metadata.name, special),
        };
    }

    fn delete(&mut self, object: Object) {
        lock(&self.special).remove(&object.metadata.name);
    }
}

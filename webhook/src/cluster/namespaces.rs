//! Which namespaces are exempt, and which `letFinish` and `replaceFirst` leave out.

use std::collections::{HashMap, HashSet};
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
        let name = &pod.metadata.namespace;
        let exempt = self.config.exempt_namespaces.contains(name);
        lock(&self.special)
            .get(name)
            .copied()
            .unwrap_or(Namespace { exempt, ..Namespace::default() })
    }

    pub async fn follow(self: Arc<Self>, watcher: Watcher) -> Infallible {
        let store = NamespaceStore { of: &self, listed: HashSet::new() };
        watcher.keep(&resource::<v1::Namespace>(None), ListParams::default(), store).await
    }
}

struct NamespaceStore<'a> {
    of: &'a Namespaces,
    /// Those that are not ordinary, and are known to be there since the last list began.
    listed: HashSet<String>,
}

impl Store for NamespaceStore<'_> {
    type Object = Object;
    const WHAT: &'static str = "namespaces";

    fn version(object: &Object) -> &str {
        &object.metadata.resource_version
    }

    fn begin_list(&mut self) {
        self.listed.clear();
    }

    fn apply(&mut self, object: Object) {
        let Metadata { name, labels, .. } = &object.metadata;
        let namespace = self.of.config.namespace(name, labels);
        if namespace == Namespace::default() {
            return self.delete(object);
        }
        self.listed.insert(name.clone());
        lock(&self.of.special).insert(object.metadata.name, namespace);
    }

    fn end_list(&mut self) {
        lock(&self.of.special).retain(|name, _| self.listed.contains(name));
    }

    fn delete(&mut self, object: Object) {
        self.listed.remove(&object.metadata.name);
        lock(&self.of.special).remove(&object.metadata.name);
    }
}

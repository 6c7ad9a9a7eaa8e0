//! Watches that no object's oddity can stop, because they decode nothing but its version.

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use serde::Deserialize;
use serde_json::{Value, json};
use std::borrow::Cow;

use super::api::Cluster;

/// `None` stands for an error that the watch mends by itself. A missing right is an error.
pub type Events = BoxStream<'static, kube::Result<Option<Event<Value>>>>;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
struct Untyped {
    /// Only what a watch needs. Users can put unreadable times into the rest.
    meta: ObjectMeta,
    object: Value,
}

impl From<Value> for Untyped {
    fn from(mut object: Value) -> Self {
        let resource_version = object["metadata"]["resourceVersion"].as_str().map(String::from);
        // A page of these is in memory at once, so only what shows that a pod is pinned stays.
        if let Some(writers) = object.pointer_mut("/metadata/managedFields") {
            let pins = |writer: &Value| writer["fieldsV1"]["f:spec"]["f:nodeName"].is_object();
            let is_pinned = writers.as_array().is_some_and(|all| all.iter().any(pins));
            *writers = if is_pinned { json!([{"f:nodeName": {}}]) } else { Value::Null };
        }
        Self { meta: ObjectMeta { resource_version, ..ObjectMeta::default() }, object }
    }
}

impl Resource for Untyped {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(of: &ApiResource) -> Cow<'_, str> {
        of.kind.as_str().into()
    }

    fn group(of: &ApiResource) -> Cow<'_, str> {
        of.group.as_str().into()
    }

    fn version(of: &ApiResource) -> Cow<'_, str> {
        of.version.as_str().into()
    }

    fn plural(of: &ApiResource) -> Cow<'_, str> {
        of.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

pub fn all<K: Resource<DynamicType = ()>>(
    cluster: &Cluster,
    namespace: Option<&str>,
    fields: &str,
) -> Events {
    use watcher::Error::{InitialListFailed, WatchStartFailed};
    let (client, resource) = (cluster.kube.clone(), ApiResource::erase::<K>(&()));
    let api: Api<Untyped> = match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    };
    let events = watcher(api, watcher::Config::default().fields(fields)).default_backoff();
    let plain = |event| match event {
        Ok(Event::Init) => Ok(Some(Event::Init)),
        Ok(Event::InitDone) => Ok(Some(Event::InitDone)),
        Ok(Event::InitApply(Untyped { object, .. }) | Event::Apply(Untyped { object, .. })) => {
            Ok(Some(Event::Apply(object)))
        }
        Ok(Event::Delete(Untyped { object, .. })) => Ok(Some(Event::Delete(object))),
        Err(
            InitialListFailed(kube::Error::Api(status))
            | WatchStartFailed(kube::Error::Api(status)),
        ) if status.is_forbidden() => Err(kube::Error::Api(status)),
        Err(_) => Ok(None),
    };
    events.map(plain).boxed()
}

//! Making and reading the objects that tests are about.

mod custom;
mod karpenter;
mod nodes;
mod pods;
mod users;
mod volumes;

use k8s_openapi::api::core::v1::{Event, Namespace};
pub use karpenter::{Karpenter, Machine, Pass};
use kube::api::{ListParams, PostParams};
use kube::{Api, Resource};
pub use nodes::{CLUSTER_AUTOSCALER_TAINT, KARPENTER_TAINT, NodeBuilder};
pub use pods::{PodBuilder, Route, serves};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
pub use users::{User, service_account_token};

use crate::{Cluster, eventually};

/// On the nodes and namespaces of one test. Its value is that test's namespace.
pub const TENANT_LABEL: &str = "tests.lastcall.internal/tenant";

/// A name that no other test uses.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:010x}", rand::random::<u64>() >> 24)
}

/// A typed object from its JSON.
#[track_caller]
pub fn from_json<K: DeserializeOwned>(object: Value) -> K {
    serde_json::from_value(object).expect("a valid object")
}

/// The message with which the API server refused a request. Panics if it did anything else.
#[track_caller]
pub fn refusal<T>(result: kube::Result<T>) -> String {
    match result {
        Err(kube::Error::Api(status)) => status.message,
        Err(error) => panic!("expected a refusal, but the request failed: {error}"),
        Ok(_) => panic!("expected a refusal, but the request was allowed"),
    }
}

/// Merges objects key by key. Anything else is replaced.
pub fn merge(base: &mut Value, changes: Value) {
    match (base, changes) {
        (Value::Object(base), Value::Object(changes)) => {
            for (key, value) in changes {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, changes) => *base = changes,
    }
}

/// The name of a stored object.
pub trait Named {
    fn name(&self) -> &str;
}

impl<K: Resource> Named for K {
    fn name(&self) -> &str {
        self.meta().name.as_deref().expect("the object has a name")
    }
}

/// The names of the pods that stood in a verdict's way.
pub trait PodNames {
    fn pod_names(&self) -> Vec<&str>;
}

impl PodNames for lastcall_client::Outcome {
    fn pod_names(&self) -> Vec<&str> {
        self.pods.iter().map(|pod| pod.name.as_str()).collect()
    }
}

impl Cluster {
    /// Another namespace for this test.
    pub async fn add_namespace(&self) -> String {
        let name = unique("test");
        self.create_namespace(&name).await;
        name
    }

    /// A namespace for this test that no webhook sees. There is only one.
    pub async fn add_exempt_namespace(&self) -> String {
        let name = self.exempt_namespace();
        self.create_namespace(&name).await;
        self.kubectl(&["label", "namespace", &name, "lastcall.internal/ignore=true"])
            .await
            .success();
        name
    }

    pub(crate) fn exempt_namespace(&self) -> String {
        format!("{}-exempt", self.namespace())
    }

    pub async fn create_namespace(&self, name: &str) {
        let labels = json!({TENANT_LABEL: self.namespace()});
        let namespace: Namespace = from_json(json!({"metadata": {"name": name, "labels": labels}}));
        let created = Api::all(self.client()).create(&PostParams::default(), &namespace).await;
        created.expect("create a namespace");
    }

    /// The events about a pod or a node that have this reason.
    pub async fn events(&self, about: &impl Named, reason: &str) -> Vec<Event> {
        let fields = format!("involvedObject.name={},reason={reason}", about.name());
        let events = Api::all(self.client()).list(&ListParams::default().fields(&fields)).await;
        events.expect("list events").items
    }

    /// Waits for such an event.
    pub async fn event(&self, about: &impl Named, reason: &str) -> Event {
        let what = format!("{} has a {reason} event", about.name());
        eventually(&what, || async { self.events(about, reason).await.pop() }).await
    }
}

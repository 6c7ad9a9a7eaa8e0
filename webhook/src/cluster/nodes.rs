//! Decoding, reading and watching nodes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use k8s_openapi::api::core::v1;
use kube::api::ListParams;
use lastcall_rules::pod::Flag;
use lastcall_rules::{Node, Taint, TaintKeys};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::api::{ApiError, Lane, resource};
use super::watch::{PAGE_SIZE, Store, Watch};
use crate::app::App;
use crate::audit::lost;
use crate::flags::Flags;

/// A Node as the API server sends it, less everything that lastcall does not use.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: Box<str>,
    resource_version: Box<str>,
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: Annotations,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "lastcall.internal/ungated")]
    ungated: Option<Flag>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "providerID")]
    provider_id: Box<str>,
    unschedulable: bool,
    taints: Vec<Taint>,
}

impl NodeObject {
    pub fn into_named(self, flags: &Flags, keys: &TaintKeys) -> (String, Node) {
        let Self { metadata, spec } = self;
        let node = Node {
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            provider_id: spec.provider_id,
            taints: spec.taints.into_iter().filter(|t| keys.kind_of(t).is_some()).collect(),
            cordoned: spec.unschedulable,
            deleting: metadata.deletion_timestamp.is_some(),
            ungated: metadata.annotations.ungated == Some(Flag::True),
            enforced: flags.enforces(&metadata.labels),
        };
        (metadata.name, node)
    }
}

pub async fn read(app: &App, lane: &Lane, name: &str) -> Result<Option<Node>, ApiError> {
    let object: Option<NodeObject> = lane.get(&resource::<v1::Node>(None), name).await?;
    Ok(object.map(|object| object.into_named(&app.flags, &app.settings.taints).1))
}

/// What tells one node from another.
pub struct Identity {
    pub name: String,
    pub uid: String,
    pub provider_id: String,
}

/// The watched nodes whose name and provider ID pass the test.
pub fn cached(app: &App, wanted: impl Fn(&str, &str) -> bool) -> Vec<Identity> {
    app.with_member(|member, _| {
        let nodes = member.nodes.iter().filter(|(name, node)| wanted(name, &node.provider_id));
        let identities = nodes.map(|(name, node)| Identity {
            name: name.to_owned(),
            uid: node.uid.to_string(),
            provider_id: node.provider_id.to_string(),
        });
        identities.collect()
    })
}

/// Like [`cached`], from one consistent list.
pub async fn listed(
    app: &App,
    wanted: impl Fn(&str, &str) -> bool,
) -> Result<Vec<Identity>, ApiError> {
    let mut found = Vec::new();
    let each = |NodeObject { metadata, spec }| {
        if wanted(&metadata.name, &spec.provider_id) {
            let (uid, provider_id) = (metadata.uid.into(), spec.provider_id.into());
            found.push(Identity { name: metadata.name, uid, provider_id });
        }
    };
    let params = ListParams::default().limit(PAGE_SIZE);
    app.cluster.node_search.list(&resource::<v1::Node>(None), params, each).await?;
    Ok(found)
}

/// The name and UID of each node with this provider ID. Only a consistent list can say "none".
pub async fn with_provider_id(app: &App, id: &str) -> Result<Vec<(String, String)>, ApiError> {
    let has_id = |_: &str, provider_id: &str| provider_id == id;
    let mut found = cached(app, has_id);
    if found.is_empty() {
        found = listed(app, has_id).await?;
    }
    Ok(found.into_iter().map(|node| (node.name, node.uid)).collect())
}

pub async fn follow(app: Arc<App>) -> Infallible {
    let resource = resource::<v1::Node>(None);
    Watch { app: &app, resource, labels: None, what: "nodes" }.keep(NodeStore(&app)).await
}

struct NodeStore<'a>(&'a Arc<App>);

impl NodeStore<'_> {
    fn changed(&self, name: &str, removed: Option<Node>) {
        if let Some(node) = removed {
            lost::node_removed(self.0, name, node);
        }
        self.0.clearances.node_changed(name);
    }
}

impl Store for NodeStore<'_> {
    type Object = NodeObject;

    fn version(object: &NodeObject) -> &str {
        &object.metadata.resource_version
    }

    fn begin_list(&mut self) {
        self.0.with_member(|member, _| member.nodes.begin_relist());
    }

    fn apply(&mut self, object: NodeObject) {
        let (name, node) = object.into_named(&self.0.flags, &self.0.settings.taints);
        let replaced =
            self.0.with_member(|member, now| member.nodes.apply(&name, node, now.moment));
        self.changed(&name, replaced);
    }

    fn end_list(&mut self) {
        let gone = self.0.with_member(|member, _| {
            member.nodes_loaded();
            member.nodes.end_relist()
        });
        for (name, node) in gone {
            self.changed(&name, Some(node));
        }
    }

    fn delete(&mut self, object: NodeObject) {
        let name = object.metadata.name;
        self.changed(&name, self.0.with_member(|member, _| member.nodes.remove(&name)));
    }
}

//! Decoding, reading and watching nodes.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use k8s_openapi::api::core::v1;
use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};
use lastcall_rules::identity::{self, Index};
use lastcall_rules::pod::Flag;
use lastcall_rules::steering::CLOSED_LABEL;
use lastcall_rules::{Node, Taint, TaintKeys};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::SharedMember;
use super::api::{ApiError, Lane, resource};
use super::watch::{PAGE_SIZE, Store, Watcher};

/// What it takes to reduce a Node to its facts.
pub struct NodeScope {
    /// The nodes that are not in audit mode. `None` if all are.
    pub enforced: Option<Selector>,
    pub taints: TaintKeys,
}

impl NodeScope {
    pub fn enforces(&self, labels: &BTreeMap<String, String>) -> bool {
        self.enforced.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

/// A Node as the API server sends it, less everything that lastcall does not use.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    #[serde(rename = "type")]
    kind: Box<str>,
    status: Box<str>,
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
    pub fn has_labels(&self) -> bool {
        !self.metadata.labels.is_empty()
    }

    pub fn into_named(self, scope: &NodeScope) -> (String, Node) {
        let Self { metadata, spec, status } = self;
        let node = Node {
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            provider_id: spec.provider_id,
            taints: spec.taints.into_iter().filter(|t| scope.taints.kind_of(t).is_some()).collect(),
            closed_label: metadata.labels.get(CLOSED_LABEL).map(|value| value.as_str().into()),
            cordoned: spec.unschedulable,
            ready: status.conditions.iter().any(|c| &*c.kind == "Ready" && &*c.status == "True"),
            deleting: metadata.deletion_timestamp.is_some(),
            ungated: metadata.annotations.ungated == Some(Flag::True),
            enforced: scope.enforces(&metadata.labels),
        };
        (metadata.name, node)
    }
}

#[derive(Clone)]
pub struct NodeReader {
    pub lane: Lane,
    pub scope: Arc<NodeScope>,
}

impl NodeReader {
    /// A consistent read.
    pub async fn read(&self, name: &str) -> Result<Option<Node>, ApiError> {
        let object: Option<NodeObject> = self.lane.get(&resource::<v1::Node>(None), name).await?;
        Ok(object.map(|object| object.into_named(&self.scope).1))
    }
}

/// What tells one node from another.
#[derive(Clone)]
pub struct Identity {
    pub name: String,
    pub uid: String,
    pub provider_id: String,
}

/// Finds nodes by any spelling of their names and IDs.
#[derive(Clone)]
pub struct NodeDirectory {
    pub member: SharedMember,
    pub lane: Lane,
}

/// The names and IDs that a caller gave.
pub struct Wanted(HashSet<String>);

impl Wanted {
    pub fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        Self(texts.into_iter().filter_map(identity::key).collect())
    }

    fn may_mean(&self, node: &Identity) -> bool {
        identity::keys(&node.name, &node.provider_id).any(|key| self.0.contains(&key))
    }
}

fn index(nodes: &[Identity]) -> Index<Identity> {
    Index::new(nodes.iter().map(|node| (&*node.name, &*node.provider_id, node.clone())))
}

/// The watched nodes that may be meant.
pub fn cached(member: &SharedMember, wanted: &Wanted) -> Index<Identity> {
    let identify = |(name, node): (&str, &Node)| Identity {
        name: name.to_owned(),
        uid: node.uid.to_string(),
        provider_id: node.provider_id.to_string(),
    };
    // Matching takes far longer than copying, and placements wait for this lock.
    let mut nodes: Vec<Identity> =
        member.with(|member, _| member.nodes.iter().map(identify).collect());
    nodes.retain(|node| wanted.may_mean(node));
    index(&nodes)
}

impl NodeDirectory {
    pub fn cached(&self, wanted: &Wanted) -> Index<Identity> {
        cached(&self.member, wanted)
    }

    /// Like [`Self::cached`], from one consistent list. Only that can say "none".
    pub async fn listed(&self, wanted: &Wanted) -> Result<Index<Identity>, ApiError> {
        let mut found = Vec::new();
        let each = |NodeObject { metadata, spec, .. }| {
            let (uid, provider_id) = (metadata.uid.into(), spec.provider_id.into());
            found.extend(
                Some(Identity { name: metadata.name, uid, provider_id })
                    .filter(|node| wanted.may_mean(node)),
            );
        };
        let params = ListParams::default().limit(PAGE_SIZE);
        self.lane.list(&resource::<v1::Node>(None), params, each).await?;
        Ok(index(&found))
    }
}

/// `changed` gets each changed node's name, and the node that had it if that one is gone.
pub async fn follow(
    watcher: Watcher,
    member: SharedMember,
    scope: Arc<NodeScope>,
    changed: impl Fn(&str, Option<Node>),
) -> Infallible {
    let store = NodeStore { member, scope, changed };
    watcher.keep(&resource::<v1::Node>(None), ListParams::default(), store).await
}

struct NodeStore<F> {
    member: SharedMember,
    scope: Arc<NodeScope>,
    changed: F,
}

impl<F: Fn(&str, Option<Node>)> Store for NodeStore<F> {
    type Object = NodeObject;
    const WHAT: &'static str = "nodes";

    fn version(object: &NodeObject) -> &str {
        &object.metadata.resource_version
    }

    fn begin_list(&mut self) {
        self.member.with(|member, _| member.nodes.begin_relist());
    }

    fn apply(&mut self, object: NodeObject) {
        let (name, node) = object.into_named(&self.scope);
        let replaced = self.member.with(|member, now| member.nodes.apply(&name, node, now.moment));
        (self.changed)(&name, replaced);
    }

    fn end_list(&mut self) {
        let gone = self.member.with(|member, _| {
            member.nodes_loaded();
            member.nodes.end_relist()
        });
        for (name, node) in gone {
            (self.changed)(&name, Some(node));
        }
    }

    fn delete(&mut self, object: NodeObject) {
        let name = object.metadata.name;
        (self.changed)(&name, self.member.with(|member, _| member.nodes.remove(&name)));
    }
}

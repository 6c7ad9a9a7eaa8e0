//! Decodes an `AdmissionReview`. Refusing a real one would let its pod through in the default
//! mode, so whatever the gates do not need is skipped, at any depth and without recursion.

use std::borrow::Cow;

use lastcall_client::internal::CANARY_POD;
use lastcall_rules::placement::{Placement, Route};
use lastcall_rules::pod::Marks;
use lastcall_rules::{Node, Pod, PodId, TaintKeys};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::app::App;
use crate::audit::metrics::Gate;
use crate::cluster::nodes::NodeObject;
use crate::flags::Flags;
use crate::http::{Cause, Refusal};

/// An object is at most 3 MiB, and an update's review holds two.
pub const MAX_REVIEW_BYTES: usize = 8 << 20;
const MAX_NAME_BYTES: usize = 253;
const MAX_UID_BYTES: usize = 128;
const MAX_USER_BYTES: usize = 256;

#[derive(Debug)]
pub struct Review {
    pub uid: String,
    pub user: String,
    pub dry_run: bool,
    pub subject: Subject,
}

#[derive(Debug)]
pub enum Subject {
    Placement(Placement),
    NodeUpdate(Box<NodeUpdate>),
    Canary,
    /// Nothing that this gate judges, such as a pod that names no node.
    Other,
}

#[derive(Debug)]
pub struct NodeUpdate {
    pub name: String,
    pub old: Node,
    pub new: Node,
}

/// What it takes to reduce a Node to its facts.
#[derive(Clone, Copy)]
pub struct NodeContext<'a>(pub &'a Flags, pub &'a TaintKeys);

impl<'a> From<&'a App> for NodeContext<'a> {
    fn from(app: &'a App) -> Self {
        Self(&app.flags, &app.settings.taints)
    }
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: String,
    #[serde(borrow)]
    resource: Resource<'a>,
    #[serde(borrow, default)]
    sub_resource: Cow<'a, str>,
    #[serde(borrow)]
    operation: Cow<'a, str>,
    #[serde(default)]
    namespace: Box<str>,
    #[serde(default)]
    user_info: UserInfo,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
    dry_run: Option<bool>,
}

#[derive(Deserialize)]
struct Resource<'a> {
    #[serde(borrow, default)]
    group: Cow<'a, str>,
    #[serde(borrow)]
    resource: Cow<'a, str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
    extra: Option<Extra>,
}

/// Set by the API server for a token that is bound to a pod.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Extra {
    #[serde(rename = "authentication.kubernetes.io/pod-name")]
    pod_name: Option<Vec<Box<str>>>,
    #[serde(rename = "authentication.kubernetes.io/pod-uid")]
    pod_uid: Option<Vec<Box<str>>>,
}

#[derive(Deserialize)]
struct Binding {
    metadata: BindingMeta,
    target: Target,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BindingMeta {
    name: Box<str>,
    uid: Option<Box<str>>,
    annotations: Marks,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    name: Box<str>,
}

fn malformed(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Cause::Malformed, format!("not a valid AdmissionReview: {why}"))
}

fn object<T: DeserializeOwned>(raw: Option<&RawValue>, field: &str) -> Result<T, Refusal> {
    let raw = raw.ok_or_else(|| malformed(format!("request.{field} is missing")))?;
    serde_json::from_str(raw.get()).map_err(|error| malformed(format!("request.{field}: {error}")))
}

impl Review {
    pub fn decode(body: &[u8], gate: Gate, nodes: NodeContext<'_>) -> Result<Self, Refusal> {
        let Envelope { mut request } = serde_json::from_slice(body).map_err(malformed)?;
        if request.uid.is_empty() || request.uid.len() > MAX_UID_BYTES {
            return Err(malformed(format!("request.uid must have 1 to {MAX_UID_BYTES} bytes")));
        }
        let dry_run = request.dry_run == Some(true);
        let Resource { group, resource } = &request.resource;
        let subject =
            match (gate, &**group, &**resource, &*request.sub_resource, &*request.operation) {
                (Gate::Placement, "", "pods", "binding", "CREATE") => {
                    request.binding(true, dry_run)?
                }
                // This route drops the UID before storing, so it proves nothing.
                (Gate::Placement, "", "bindings", "", "CREATE") => {
                    request.binding(false, dry_run)?
                }
                (Gate::Placement, "", "pods", "", "CREATE") => request.pod(dry_run)?,
                (Gate::Taint, "", "nodes", "", "UPDATE") => request.node_update(nodes)?,
                _ => Subject::Other,
            };
        let mut user = request.user_info.username;
        user.truncate(user.floor_char_boundary(MAX_USER_BYTES));
        user.shrink_to_fit();
        Ok(Self { uid: request.uid, user, dry_run, subject })
    }
}

impl Request<'_> {
    fn binding(&mut self, uid_counts: bool, dry_run: bool) -> Result<Subject, Refusal> {
        let Binding { metadata, target } = object(self.object, "object")?;
        if dry_run && &*metadata.name == CANARY_POD {
            return Ok(Subject::Canary);
        }
        let pod = self.pod_id(metadata.name, metadata.uid.filter(|_| uid_counts));
        Ok(placement(target.name, pod, Route::Binding(metadata.annotations), dry_run))
    }

    fn pod(&mut self, dry_run: bool) -> Result<Subject, Refusal> {
        let pod: Box<Pod> = object(self.object, "object")?;
        let id =
            self.pod_id(pod.metadata.name.as_str().into(), Some(pod.metadata.uid.as_str().into()));
        let node = pod.spec.node_name.as_str().into();
        Ok(placement(node, id, Route::Create { pod, creator: self.creator() }, dry_run))
    }

    fn pod_id(&mut self, name: Box<str>, uid: Option<Box<str>>) -> PodId {
        let uid = uid.filter(|uid| (1..=MAX_UID_BYTES).contains(&uid.len()));
        PodId { namespace: std::mem::take(&mut self.namespace), name, uid }
    }

    fn creator(&mut self) -> Option<PodId> {
        let account = self.user_info.username.strip_prefix("system:serviceaccount:")?;
        let extra = self.user_info.extra.take()?;
        Some(PodId {
            namespace: account.split_once(':')?.0.into(),
            name: extra.pod_name?.pop()?,
            uid: Some(extra.pod_uid?.pop()?),
        })
    }

    fn node_update(&self, NodeContext(flags, keys): NodeContext<'_>) -> Result<Subject, Refusal> {
        let (name, old) =
            object::<NodeObject>(self.old_object, "oldObject")?.into_named(flags, keys);
        let (_, new) = object::<NodeObject>(self.object, "object")?.into_named(flags, keys);
        Ok(Subject::NodeUpdate(Box::new(NodeUpdate { name, old, new })))
    }
}

fn placement(node: Box<str>, pod: PodId, route: Route, dry_run: bool) -> Subject {
    // No node or pod has an empty or an overlong name, so such a request puts nothing on a node.
    let names = [&node, &pod.namespace, &pod.name];
    if names.iter().all(|name| (1..=MAX_NAME_BYTES).contains(&name.len())) {
        Subject::Placement(Placement { node, pod, route, dry_run })
    } else {
        Subject::Other
    }
}

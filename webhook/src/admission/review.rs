//! Decodes an `AdmissionReview`. Refusing a real one would let its pod through in the default
//! mode, so whatever the gates do not need is skipped, at any depth and without recursion.

use std::borrow::Cow;

use lastcall_api::CANARY_POD;
use lastcall_rules::placement::{Placement, Route};
use lastcall_rules::pod::{PodMeta, PodSpec, PodStatus};
use lastcall_rules::{Node, Pod, PodId, TaintKeys};
use serde::Deserialize;
use serde::de::DeserializeOwned;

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
struct Envelope<'a, Object> {
    #[serde(borrow)]
    request: Request<'a, Object>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a, Object> {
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
    object: Option<Box<Object>>,
    old_object: Option<Box<Object>>,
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

/// The fields of both, so that a review is read in one pass whichever it holds.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PodOrBinding {
    metadata: PodMeta,
    spec: PodSpec,
    status: PodStatus,
    target: Target,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    name: Box<str>,
}

fn malformed(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Cause::Malformed, format!("not a valid AdmissionReview: {why}"))
}

fn present<T>(object: &mut Option<Box<T>>, field: &str) -> Result<T, Refusal> {
    object
        .take()
        .map(|object| *object)
        .ok_or_else(|| malformed(format!("request.{field} is missing")))
}

impl Review {
    pub fn decode(body: &[u8], gate: Gate, nodes: NodeContext<'_>) -> Result<Self, Refusal> {
        match gate {
            Gate::Placement => Self::decode_with(body, Request::<PodOrBinding>::subject),
            Gate::Taint => Self::decode_with(body, |request| Request::node_update(request, nodes)),
        }
    }

    fn decode_with<'a, Object: DeserializeOwned>(
        body: &'a [u8],
        subject: impl FnOnce(&mut Request<'a, Object>) -> Result<Subject, Refusal>,
    ) -> Result<Self, Refusal> {
        // Checking the whole body at once is much quicker than checking each string in it.
        let body = str::from_utf8(body).map_err(malformed)?;
        let Envelope { mut request } = serde_json::from_str(body).map_err(malformed)?;
        if request.uid.is_empty() || request.uid.len() > MAX_UID_BYTES {
            return Err(malformed(format!("request.uid must have 1 to {MAX_UID_BYTES} bytes")));
        }
        let subject = subject(&mut request)?;
        let mut user = request.user_info.username;
        user.truncate(user.floor_char_boundary(MAX_USER_BYTES));
        user.shrink_to_fit();
        Ok(Self { uid: request.uid, user, dry_run: request.dry_run == Some(true), subject })
    }
}

impl<Object> Request<'_, Object> {
    fn is(&self, operation: &str, resource: &str, sub_resource: &str) -> bool {
        self.resource.group.is_empty()
            && (&*self.operation, &*self.resource.resource, &*self.sub_resource)
                == (operation, resource, sub_resource)
    }
}

impl Request<'_, NodeObject> {
    fn node_update(
        &mut self,
        NodeContext(flags, keys): NodeContext<'_>,
    ) -> Result<Subject, Refusal> {
        if !self.is("UPDATE", "nodes", "") {
            return Ok(Subject::Other);
        }
        let (name, old) = present(&mut self.old_object, "oldObject")?.into_named(flags, keys);
        let (_, new) = present(&mut self.object, "object")?.into_named(flags, keys);
        Ok(Subject::NodeUpdate(Box::new(NodeUpdate { name, old, new })))
    }
}

impl Request<'_, PodOrBinding> {
    fn subject(&mut self) -> Result<Subject, Refusal> {
        let is_create = self.is("CREATE", "pods", "");
        // The older route drops the UID before storing, so there it proves nothing.
        let drops_uid = self.is("CREATE", "bindings", "");
        if !(is_create || drops_uid || self.is("CREATE", "pods", "binding")) {
            return Ok(Subject::Other);
        }
        let PodOrBinding { metadata, spec, status, target } = present(&mut self.object, "object")?;
        let dry_run = self.dry_run == Some(true);
        if is_create {
            let id = self.pod_id(metadata.name.clone(), Some(metadata.uid.clone()));
            let (node, pod) =
                (spec.node_name.as_str().into(), Box::new(Pod { metadata, spec, status }));
            return Ok(placement(
                node,
                id,
                Route::Create { pod, creator: self.creator() },
                dry_run,
            ));
        }
        if dry_run && metadata.name == CANARY_POD {
            return Ok(Subject::Canary);
        }
        let id = self.pod_id(metadata.name, (!drops_uid).then_some(metadata.uid));
        Ok(placement(target.name, id, Route::Binding(metadata.annotations), dry_run))
    }

    fn pod_id(&mut self, name: String, uid: Option<String>) -> PodId {
        let uid = uid.filter(|uid| (1..=MAX_UID_BYTES).contains(&uid.len())).map(Into::into);
        PodId { namespace: std::mem::take(&mut self.namespace), name: name.into(), uid }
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

//! Decodes an `AdmissionReview`. Refusing a real one would let its pod through in the default
//! mode, so whatever the gates do not need is skipped, at any depth and without recursion.

use std::borrow::Cow;
use std::time::Duration;

use lastcall_rules::{Config, PodId};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::http::{Cause, Refusal};

/// An object is at most 3 MiB, and an update's review holds two.
pub const MAX_REVIEW_BYTES: usize = 8 << 20;
const MAX_UID_BYTES: usize = 128;
const MAX_USER_BYTES: usize = 256;

#[derive(Debug)]
pub struct Review<S> {
    pub uid: String,
    pub user: String,
    /// The pod whose token sent the request, if any.
    pub sender: Option<PodId>,
    /// For how long the API server will wait, if it has said so.
    pub time_left: Option<Duration>,
    pub dry_run: bool,
    pub subject: S,
}

/// What a gate judges.
pub trait Subject: Sized + Send + Sync {
    /// The fields of the reviewed object that it is made from.
    type Object: DeserializeOwned;

    /// `None` for a request that the gate does not judge.
    fn of(
        request: &mut Request<'_, Self::Object>,
        config: &Config,
    ) -> Result<Option<Self>, Refusal>;

    fn node(&self) -> &str;

    fn pod(&self) -> Option<&PodId> {
        None
    }

    /// For an object that asks for a dry run by itself.
    fn is_dry_run(&self) -> bool {
        false
    }
}

/// A review's envelope alone.
impl Subject for () {
    type Object = IgnoredAny;

    fn of(_: &mut Request<'_, IgnoredAny>, _: &Config) -> Result<Option<Self>, Refusal> {
        Ok(None)
    }

    fn node(&self) -> &'static str {
        ""
    }
}

#[derive(Deserialize)]
struct Envelope<'a, Object> {
    #[serde(borrow)]
    request: Request<'a, Object>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a, Object> {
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

fn malformed(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Cause::Malformed, format!("not a valid AdmissionReview: {why}"))
}

fn present<T>(object: &mut Option<Box<T>>, field: &str) -> Result<T, Refusal> {
    let object = object.take().map(|object| *object);
    object.ok_or_else(|| malformed(format!("request.{field} is missing")))
}

pub fn decode<S: Subject>(body: &[u8], config: &Config) -> Result<Review<Option<S>>, Refusal> {
    // Checking the whole body at once is much quicker than checking each string in it.
    let body = str::from_utf8(body).map_err(malformed)?;
    let Envelope { mut request } = serde_json::from_str(body).map_err(malformed)?;
    if request.uid.is_empty() || request.uid.len() > MAX_UID_BYTES {
        return Err(malformed(format!("request.uid must have 1 to {MAX_UID_BYTES} bytes")));
    }
    let subject = S::of(&mut request, config)?;
    let dry_run = request.is_dry_run() || subject.as_ref().is_some_and(S::is_dry_run);
    let sender = request.sender();
    let mut user = request.user_info.username;
    user.truncate(user.floor_char_boundary(MAX_USER_BYTES));
    user.shrink_to_fit();
    Ok(Review { uid: request.uid, user, sender, time_left: None, dry_run, subject })
}

impl<Object> Request<'_, Object> {
    /// Takes the resource as `[group, resource, subresource]`.
    pub fn is(&self, operation: &str, resource: [&str; 3]) -> bool {
        self.operation == operation
            && [&*self.resource.group, &*self.resource.resource, &*self.sub_resource] == resource
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run == Some(true)
    }

    pub fn object(&mut self) -> Result<Object, Refusal> {
        present(&mut self.object, "object")
    }

    pub fn old_object(&mut self) -> Result<Object, Refusal> {
        present(&mut self.old_object, "oldObject")
    }

    pub fn pod_id(&mut self, name: String, uid: Option<String>) -> PodId {
        let uid = uid.filter(|uid| (1..=MAX_UID_BYTES).contains(&uid.len())).map(Into::into);
        PodId { namespace: std::mem::take(&mut self.namespace), name: name.into(), uid }
    }

    /// The pod whose token sent the request, if any.
    pub fn sender(&self) -> Option<PodId> {
        let account = self.user_info.username.strip_prefix("system:serviceaccount:")?;
        let extra = self.user_info.extra.as_ref()?;
        let short = |text: &str| (text.len() <= MAX_USER_BYTES).then(|| text.into());
        Some(PodId {
            namespace: short(account.split_once(':')?.0)?,
            name: short(extra.pod_name.as_ref()?.last()?)?,
            uid: Some(short(extra.pod_uid.as_ref()?.last()?)?),
        })
    }
}

//! API calls with a deadline, a bound on how many run at once, and a bound on the answer's size.
//! Answers are decoded straight into types that keep only the fields in use.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use kube::Resource;
use kube::api::{
    DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::client::Body;
use kube::core::{Request, Status};
use lastcall_api::list::{self, Odd};
use lastcall_rules::text::{is_object_name, plain};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::sync::Semaphore;

pub const MAX_ANSWER_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 512;

pub type Call = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}", describe_status(.0))]
    Refused(Box<Status>),
    #[error("no answer from the API server within {0:?}")]
    Timeout(Duration),
    #[error("an answer from the API server is over {0} bytes")]
    TooLarge(usize),
    #[error("{0}")]
    Broken(String),
}

impl ApiError {
    /// A bare 404 may come from a proxy. Only the API server's own word means that a thing is gone.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(status) if status.reason == "NotFound")
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code == 409)
    }

    /// Whether asking again would get the same refusal.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Refused(status) if matches!(status.code, 400 | 403 | 422))
    }

    pub fn broken(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        Self::Broken(plain(&format!("API call failed: {}", error.root_cause()), MAX_ERROR_BYTES))
    }
}

fn describe_status(status: &Status) -> String {
    match status.message.trim() {
        "" => format!("the API server answered {} {}", status.code, plain(&status.reason, 64)),
        message => plain(message, MAX_ERROR_BYTES),
    }
}

/// The path of a resource, in one namespace or in all.
pub fn resource<K: Resource<DynamicType = ()>>(namespace: Option<&str>) -> Request {
    Request::new(K::url_path(&(), namespace))
}

/// Clones share the one width.
#[derive(Clone)]
pub struct Lane {
    pub client: kube::Client,
    width: Arc<Semaphore>,
    /// Includes the wait for a place in the lane.
    deadline: Duration,
}

impl Lane {
    pub fn new(client: kube::Client, width: usize, deadline: Duration) -> Self {
        Self { client, width: Arc::new(Semaphore::new(width)), deadline }
    }

    pub async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, ApiError> {
        self.call_within(call, MAX_ANSWER_BYTES).await
    }

    pub async fn call_within<T: DeserializeOwned>(
        &self,
        call: Call,
        max_bytes: usize,
    ) -> Result<T, ApiError> {
        let request = call.map_err(ApiError::broken)?.map(Body::from);
        let (code, body) = within(self.deadline, async {
            let _place = self.width.acquire().await.map_err(ApiError::broken)?;
            let response = self.client.send(request).await.map_err(ApiError::broken)?;
            Ok((response.status(), collect(response.into_body(), max_bytes).await?))
        })
        .await?;
        if code.is_success() {
            return serde_json::from_slice(&body).map_err(ApiError::broken);
        }
        let status = serde_json::from_slice(&body)
            .unwrap_or_else(|_| Status::failure(&format!("the API server answered {code}"), ""));
        Err(ApiError::Refused(Box::new(status.with_code(code.as_u16()))))
    }

    /// A consistent read. A name that no object can have is not sent, so it cannot alter the path.
    pub async fn get<T: DeserializeOwned>(
        &self,
        of: &Request,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        if !is_object_name(name) {
            return Ok(None);
        }
        match self.call(of.get(name, &GetParams::default())).await {
            Err(error) if error.is_not_found() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// A consistent list, a page at a time. Returns its resource version.
    pub async fn list<T: DeserializeOwned>(
        &self,
        of: &Request,
        params: ListParams,
        each: impl FnMut(T),
    ) -> Result<String, ApiError> {
        self.list_within(of, params, MAX_ANSWER_BYTES, each).await
    }

    pub async fn list_within<T: DeserializeOwned>(
        &self,
        of: &Request,
        params: ListParams,
        max_page_bytes: usize,
        mut each: impl FnMut(T),
    ) -> Result<String, ApiError> {
        self.list_items(of, params, max_page_bytes, |item| {
            item.map(&mut each).map_err(ApiError::broken)
        })
        .await
    }

    /// Leaves it to `each` what an object that cannot be read means.
    pub async fn list_items<T: DeserializeOwned>(
        &self,
        of: &Request,
        params: ListParams,
        max_page_bytes: usize,
        each: impl FnMut(Result<T, Box<Odd>>) -> Result<(), ApiError>,
    ) -> Result<String, ApiError> {
        list::each(params, |params| self.call_within(of.list(params), max_page_bytes), each).await
    }

    pub async fn create<T: DeserializeOwned>(
        &self,
        of: &Request,
        object: &impl Serialize,
    ) -> Result<T, ApiError> {
        self.call(of.create(&PostParams::default(), json(object)?)).await
    }

    pub async fn merge<T: DeserializeOwned>(
        &self,
        of: &Request,
        name: &str,
        patch: Value,
    ) -> Result<T, ApiError> {
        self.call(of.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await
    }

    /// Succeeds also if the object is gone already.
    pub async fn delete(
        &self,
        of: &Request,
        name: &str,
        only_if: Preconditions,
    ) -> Result<(), ApiError> {
        let params = DeleteParams::default().preconditions(only_if);
        match self.call::<IgnoredAny>(of.delete(name, &params)).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}

/// An error and its root cause, on one line.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    let error = error.into();
    let cause = error.chain().skip(1).last().map(|cause| format!(": {cause}"));
    plain(&format!("{error}{}", cause.unwrap_or_default()), MAX_ERROR_BYTES)
}

pub fn json(object: &impl Serialize) -> Result<Vec<u8>, ApiError> {
    serde_json::to_vec(object).map_err(ApiError::broken)
}

pub async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    tokio::time::timeout(deadline, call).await.unwrap_or(Err(ApiError::Timeout(deadline)))
}

async fn collect(mut body: Body, max_bytes: usize) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(ApiError::broken)?.data_ref() {
            if bytes.len() + data.len() > max_bytes {
                return Err(ApiError::TooLarge(max_bytes));
            }
            bytes.extend_from_slice(data);
        }
    }
    Ok(bytes)
}

/// Logs when a repeated call starts to fail and when it recovers, not on every try.
pub struct Outage {
    what: String,
    failing: bool,
}

impl Outage {
    pub fn of(what: impl Into<String>) -> Self {
        Self { what: what.into(), failing: false }
    }

    pub fn failed(&mut self, error: &ApiError) {
        if !std::mem::replace(&mut self.failing, true) {
            tracing::warn!(error = error.to_string(), "cannot {}; will keep trying", self.what);
        }
    }

    pub fn worked(&mut self) {
        if std::mem::take(&mut self.failing) {
            tracing::info!("can {} again", self.what);
        }
    }
}

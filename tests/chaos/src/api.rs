//! API calls that are expected to fail now and then. The harness's own helpers would panic.

use std::time::Duration;

use anyhow::{Context, Result};
use http::{Method, Request, header};
use kube::Client;
use lastcall_tests::PATIENCE;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

pub const NODES: &str = "/api/v1/nodes";
pub const CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
pub const CLEARANCES: &str = "/apis/lastcall.internal/v1alpha1/nodeclearances";

/// Longer than the API server's own timeout, so that a caller never cuts a held request short.
const DEADLINE: Duration = Duration::from_secs(8);
const RETRY: Duration = Duration::from_millis(250);

pub async fn get(client: &Client, path: &str) -> Result<Value> {
    call(client, Method::GET, path, &Value::Null).await
}

/// A `PATCH` is a merge patch.
pub async fn call(client: &Client, method: Method, path: &str, body: &Value) -> Result<Value> {
    send(client, Request::builder().method(method).uri(path), body).await
}

pub async fn send(client: &Client, request: http::request::Builder, body: &Value) -> Result<Value> {
    let is_patch = request.method_ref() == Some(&Method::PATCH);
    let kind = if is_patch { "application/merge-patch+json" } else { "application/json" };
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request = request.header(header::CONTENT_TYPE, kind).body(body)?;
    Ok(timeout(DEADLINE, client.request(request)).await??)
}

/// Makes sure that the object exists. An earlier try may have been stored with no answer.
pub async fn create(client: &Client, collection: &str, object: &Value) -> Result<()> {
    patiently(|| async { unless(409, call(client, Method::POST, collection, object).await) }).await
}

pub async fn patch_unless_gone(client: &Client, path: &str, change: &Value) -> Result<()> {
    unless(404, call(client, Method::PATCH, path, change).await)
}

/// Makes sure that the object is gone.
pub async fn delete(client: &Client, path: &str, options: &Value) -> Result<()> {
    unless(404, call(client, Method::DELETE, path, options).await)
}

fn unless(harmless: u16, answer: Result<Value>) -> Result<()> {
    match answer {
        Err(error) if !has_code(&error, harmless) => Err(error),
        _ => Ok(()),
    }
}

pub fn has_code(error: &anyhow::Error, code: u16) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code)
}

/// Tries until it works, for at most [`PATIENCE`].
pub async fn patiently<T, F: Future<Output = Result<T>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < PATIENCE => sleep(RETRY).await,
            result => return result,
        }
    }
}

pub fn revision(object: &Value) -> Result<u64> {
    Ok(object["metadata"]["resourceVersion"].as_str().context("no resource version")?.parse()?)
}

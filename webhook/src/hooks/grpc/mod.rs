//! The gRPC proxy between Cluster Autoscaler and its `externalgrpc` provider.

mod batch;
mod call;
mod credentials;
mod deletion;
mod messages;
mod options;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::response::Response;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Full};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};
use tonic::transport::Channel;
use tonic::{Code, Status, TimeoutExpired};
use tower::ServiceExt;

use self::batch::Batch;
use self::call::Kind;
use self::credentials::Credentials;
use self::messages::Messages;
pub use self::options::Options;
use crate::cluster::api::describe;
use crate::hooks::HookContext;
use crate::http::{Cause, Listener, Refusal, RefusalCounter, UnverifiedClient};

const MAX_CALLS: usize = 256;
const LONGEST_CLEARING: Duration = Duration::from_secs(60);

/// A proxy that has its port and its certificates, and does not answer yet.
pub struct Proxy {
    listener: Listener,
    credentials: Credentials,
}

impl Proxy {
    /// `None` unless a provider is configured.
    pub fn new(
        options: &Options,
        listen: impl FnOnce(u16) -> anyhow::Result<Listener>,
    ) -> anyhow::Result<Option<Self>> {
        let Some(credentials) = Credentials::load(options)? else { return Ok(None) };
        let listener = listen(options.port)?.with_changing_tls(credentials.server());
        Ok(Some(Self { listener, credentials }))
    }

    /// Returns once the server has closed and the last call is answered.
    pub async fn serve(self, context: HookContext, refusals: RefusalCounter) {
        let shutdown = context.shutdown.clone();
        let routes = Router::new().fallback(answer).with_state(Arc::new(Relay {
            context,
            provider: self.credentials.provider(),
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            message_bytes: Arc::new(Semaphore::new(messages::BUDGET)),
            clearances: Semaphore::new(batch::MAX_CLEARANCES),
        }));
        tokio::select! {
            () = self.listener.serve(routes, shutdown, refusals) => {}
            never = self.credentials.follow() => match never {},
        }
    }
}

struct Relay {
    context: HookContext,
    provider: watch::Receiver<Channel>,
    calls: Arc<Semaphore>,
    message_bytes: Arc<Semaphore>,
    clearances: Semaphore,
}

async fn answer(State(relay): State<Arc<Relay>>, request: Request) -> Response {
    relay.answer(request).await.unwrap_or_else(|refusal| {
        let code = match refusal.cause {
            Cause::Malformed => Code::InvalidArgument,
            Cause::Unauthenticated => Code::Unauthenticated,
            Cause::Forbidden => Code::PermissionDenied,
            Cause::NotFound => Code::Unimplemented,
            Cause::BodyTimeout => Code::DeadlineExceeded,
            Cause::BodyTooLarge | Cause::Busy => Code::ResourceExhausted,
            Cause::TooManyConnections | Cause::Unavailable => Code::Unavailable,
        };
        let mut response = failure(code, &refusal.message);
        response.extensions_mut().insert(refusal.cause);
        response
    })
}

/// The prefix tells the proxy's errors from the provider's in the autoscaler's log.
fn failure(code: Code, message: &str) -> Response {
    Status::new(code, format!("lastcall: {message}")).into_http()
}

impl Relay {
    async fn answer(&self, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        if head.extensions.get::<UnverifiedClient>().is_some() {
            let message = "send a client certificate from the CA of the proxy's server Secret";
            return Err(Refusal::new(Cause::Unauthenticated, message));
        }
        let kind = call::kind(&head)?;
        let deadline = Instant::now() + call::patience(&head.headers)?;
        let place = Arc::clone(&self.calls).try_acquire_owned().map_err(|_| {
            Refusal::new(Cause::Busy, format!("{MAX_CALLS} calls are under way; retry"))
        })?;
        let messages = Messages::new(body, Arc::clone(&self.message_bytes));
        let response = match kind {
            Kind::Deletion => Box::pin(self.delete(head, messages, deadline)).await,
            Kind::Other => self.pass(head, messages, deadline).await,
        };
        // The call keeps its place until the last of the answer is sent.
        Ok(response?.map(|body| {
            Body::new(body.map_err(move |error| {
                let _place = &place;
                error
            }))
        }))
    }

    async fn pass(
        &self,
        head: Parts,
        messages: Messages,
        deadline: Instant,
    ) -> Result<Response, Refusal> {
        // A bad message resets the provider's call, and that error does not say why.
        let fault = Arc::new(OnceLock::new());
        let found = Arc::clone(&fault);
        let messages = messages
            .into_stream()
            .map_err(move |refusal| Status::cancelled(&found.get_or_init(|| refusal).message));
        let answer = self.forward(head, Body::from_stream(messages), deadline).await;
        fault.get().cloned().map_or(answer, Err)
    }

    async fn delete(
        &self,
        mut head: Parts,
        messages: Messages,
        deadline: Instant,
    ) -> Result<Response, Refusal> {
        let started = Instant::now();
        let clearing = (deadline.duration_since(started) / 2).min(LONGEST_CLEARING);
        let message = timeout_at(started + clearing, messages.only()).await.map_err(|_| {
            Refusal::new(Cause::BodyTimeout, "the request did not end within half its deadline")
        })??;
        let deletion = deletion::decode(&message)?;

        let mut batch = Batch::new(&self.context, &self.clearances, &deletion, started + clearing);
        if let Err(status) = batch.clear().await {
            let (group, reason) = (deletion.group(), status.message());
            tracing::info!(group, reason, "refused a deletion");
            let _ = timeout_at(started + clearing + clearing / 2, batch.release()).await;
            return Ok(failure(status.code(), &format!("no node was deleted: {reason}")));
        }
        // Whatever becomes of the call now, the machines may be going, so their nodes stay closed.
        let clearances = batch.keep().join(",");
        let (group, nodes) = (deletion.group(), deletion.nodes.len());
        tracing::info!(group, nodes, clearances, "forwarding a deletion");
        call::set_patience(&mut head.headers, deadline.duration_since(Instant::now()));
        self.forward(head, Body::new(Full::new(message)), deadline).await
    }

    async fn forward(
        &self,
        head: Parts,
        body: Body,
        deadline: Instant,
    ) -> Result<Response, Refusal> {
        let provider = self.provider.borrow().clone();
        let request = Request::from_parts(head, tonic::body::Body::new(body));
        let late = || Ok(failure(Code::DeadlineExceeded, "the provider did not answer in time"));
        let error = match timeout_at(deadline, provider.oneshot(request)).await {
            Ok(Ok(response)) => return Ok(response.map(Body::new)),
            Ok(Err(error)) => anyhow::Error::new(error),
            Err(_) => return late(),
        };
        if error.chain().any(<dyn std::error::Error>::is::<TimeoutExpired>) {
            return late();
        }
        Err(Refusal::new(Cause::Unavailable, describe(error.context("the provider call failed"))))
    }
}

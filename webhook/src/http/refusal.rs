//! The one way in which a request is turned away before it gets a decision.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use lastcall_rules::text::plain;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde_json::json;

const MAX_MESSAGE_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Malformed,
    Unauthenticated,
    Forbidden,
    NotFound,
    BodyTimeout,
    BodyTooLarge,
    Busy,
    TooManyConnections,
    Unavailable,
}

impl Cause {
    const ALL: [Self; 9] = [
        Self::Malformed,
        Self::Unauthenticated,
        Self::Forbidden,
        Self::NotFound,
        Self::BodyTimeout,
        Self::BodyTooLarge,
        Self::Busy,
        Self::TooManyConnections,
        Self::Unavailable,
    ];

    fn status_and_label(self) -> (StatusCode, &'static str) {
        match self {
            Self::Malformed => (StatusCode::BAD_REQUEST, "malformed"),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::BodyTimeout => (StatusCode::REQUEST_TIMEOUT, "body_timeout"),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::Busy => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            Self::TooManyConnections => (StatusCode::SERVICE_UNAVAILABLE, "too_many_connections"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub cause: Cause,
    pub message: String,
}

impl Refusal {
    pub fn new(cause: Cause, message: impl AsRef<str>) -> Self {
        Self { cause, message: plain(message.as_ref(), MAX_MESSAGE_BYTES) }
    }
}

impl IntoResponse for Refusal {
    /// A Kubernetes `Status`, so that the API server passes the message on to its own caller.
    fn into_response(self) -> Response {
        let (status, _) = self.cause.status_and_label();
        let body = json!({
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "code": status.as_u16(),
            "message": self.message,
        });
        let mut response = (status, Json(body)).into_response();
        if self.cause == Cause::Unauthenticated {
            let scheme = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, scheme);
        }
        response.extensions_mut().insert(self.cause);
        response
    }
}

#[derive(Clone, Debug)]
pub struct RefusalCounter(pub Family<[(&'static str, &'static str); 1], Counter>);

impl RefusalCounter {
    pub fn count(&self, cause: Cause) {
        self.counter(cause).inc();
    }

    fn counter(&self, cause: Cause) -> Counter {
        self.0.get_or_create_owned(&[("cause", cause.status_and_label().1)])
    }
}

impl Default for RefusalCounter {
    fn default() -> Self {
        let counters = Self(Family::default());
        for cause in Cause::ALL {
            counters.counter(cause);
        }
        counters
    }
}

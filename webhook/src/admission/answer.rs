//! The one place where a gate's decision becomes an HTTP response.

use axum::Json;
use axum::response::{IntoResponse, Response};
use lastcall_api::CANARY_MESSAGE;
use lastcall_rules::text::plain;
use serde::Serialize;
use serde_json::{Value, json};

use crate::audit::metrics::Decision;
use crate::http::{Cause, Refusal};

const MAX_MESSAGE_BYTES: usize = 1024;
/// The API server may cut a warning that is longer.
const MAX_WARNING_BYTES: usize = 256;

#[derive(Debug)]
pub struct Answer {
    pub decision: Decision,
    pub reason: &'static str,
    /// A denial's text, or else a warning. Empty when there is nothing to say.
    pub message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: Body<'a>,
}

#[derive(Serialize)]
struct Body<'a> {
    uid: &'a str,
    allowed: bool,
    #[serde(flatten)]
    explanation: Option<Value>,
}

impl Answer {
    pub fn new(decision: Decision, reason: &'static str, message: &str) -> Self {
        Self { decision, reason, message: plain(message, MAX_MESSAGE_BYTES) }
    }

    pub fn allow(reason: &'static str) -> Self {
        Self::new(Decision::Allowed, reason, "")
    }

    pub fn canary() -> Self {
        Self::new(Decision::Denied, "Canary", CANARY_MESSAGE)
    }

    pub fn into_response(self, uid: &str, node: &str) -> Result<Response, Refusal> {
        let Self { decision, reason, message } = self;
        let annotations =
            || json!({"decision": decision.label(), "reason": reason, "node": plain(node, 253)});
        let explanation = match decision {
            Decision::Unavailable => return Err(Refusal::new(Cause::Unavailable, message)),
            Decision::Denied => Some(json!({
                "status": {"code": 403, "reason": "Forbidden", "message": message},
                "auditAnnotations": annotations(),
            })),
            _ if message.is_empty() => None,
            _ => Some(json!({
                "warnings": [plain(&message, MAX_WARNING_BYTES)],
                "auditAnnotations": annotations(),
            })),
        };
        let response = Body { uid, allowed: decision != Decision::Denied, explanation };
        let review =
            Envelope { api_version: "admission.k8s.io/v1", kind: "AdmissionReview", response };
        Ok(Json(review).into_response())
    }
}

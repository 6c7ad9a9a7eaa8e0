//! The one place where a gate's decision becomes an HTTP response.

use axum::Json;
use axum::response::{IntoResponse, Response};
use lastcall_rules::text::plain;
use serde::Serialize;
use serde_json::{Value, json};
use strum::IntoEnumIterator;

use crate::audit::metrics::Decision;
use crate::http::{Cause, Refusal};

const MAX_MESSAGE_BYTES: usize = 1024;
/// The API server may cut a warning that is longer.
const MAX_WARNING_BYTES: usize = 256;

/// Why a gate answers as it does. The text is the reason's label in metrics and logs.
pub trait Reason: Copy + Into<&'static str> + IntoEnumIterator + Send {
    fn effect(self) -> Effect;

    /// False for one that only dry runs get.
    fn is_counted(self) -> bool {
        true
    }
}

/// What a reason does to the request, where lastcall enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Allow,
    Deny,
    /// A conflict, which Cluster Autoscaler retries.
    AskAgain,
    /// Too many requests, which Karpenter and every drain retry.
    Hold,
    /// The webhook's failure policy decides.
    Unavailable,
}

impl Effect {
    pub fn decision(self, enforced: bool) -> Decision {
        match self {
            Self::Allow => Decision::Allowed,
            Self::Deny if enforced => Decision::Denied,
            Self::AskAgain | Self::Hold if enforced => Decision::Held,
            Self::Deny | Self::AskAgain | Self::Hold => Decision::WouldDeny,
            Self::Unavailable => Decision::Unavailable,
        }
    }
}

#[derive(Debug)]
pub struct Answer<R> {
    pub reason: R,
    /// False in audit mode, where the effect is only recorded.
    pub enforced: bool,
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

impl<R: Reason> From<R> for Answer<R> {
    fn from(reason: R) -> Self {
        Self { reason, enforced: true, message: String::new() }
    }
}

impl<R: Reason> Answer<R> {
    pub fn new(reason: R, message: &str) -> Self {
        Self { message: plain(message, MAX_MESSAGE_BYTES), ..Self::from(reason) }
    }

    pub fn audited(reason: R, message: &str) -> Self {
        Self { enforced: false, ..Self::new(reason, message) }
    }

    pub fn decision(&self) -> Decision {
        self.reason.effect().decision(self.enforced)
    }

    pub fn into_response(self, uid: &str, node: &str) -> Result<Response, Refusal> {
        let (decision, reason, message) = (self.decision(), self.reason.into(), self.message);
        let (code, status) = match self.reason.effect() {
            Effect::AskAgain => (409, "Conflict"),
            Effect::Hold => (429, "TooManyRequests"),
            _ => (403, "Forbidden"),
        };
        let allowed = !matches!(decision, Decision::Denied | Decision::Held);
        let annotations =
            || json!({"decision": decision.label(), "reason": reason, "node": plain(node, 253)});
        let explanation = match decision {
            Decision::Unavailable => return Err(Refusal::new(Cause::Unavailable, message)),
            _ if !allowed => Some(json!({
                "status": {"code": code, "reason": status, "message": message},
                "auditAnnotations": annotations(),
            })),
            _ if message.is_empty() => None,
            _ => Some(json!({
                "warnings": [plain(&message, MAX_WARNING_BYTES)],
                "auditAnnotations": annotations(),
            })),
        };
        Ok(respond(Body { uid, allowed, explanation }))
    }
}

/// For a review of nothing that the gate judges, such as a pod that names no node.
pub fn pass(uid: &str) -> Response {
    respond(Body { uid, allowed: true, explanation: None })
}

fn respond(response: Body<'_>) -> Response {
    let review = Envelope { api_version: "admission.k8s.io/v1", kind: "AdmissionReview", response };
    Json(review).into_response()
}

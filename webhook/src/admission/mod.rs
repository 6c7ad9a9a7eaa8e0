//! The two gates. A review takes one way through: decode, ask the rules, record, answer.

mod answer;
mod placement;
mod review;
#[cfg(test)]
mod review_tests;
mod taint_gate;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::post;

use self::answer::Answer;
use self::review::{MAX_REVIEW_BYTES, Review, Subject};
use crate::app::App;
use crate::audit::Admission;
use crate::audit::metrics::{Gate, GateMetrics};
use crate::http::{BodyBudget, Cause, Refusal, Stranger};

struct Gates {
    app: Arc<App>,
    bodies: BodyBudget,
    placement: GateMetrics,
    taint: GateMetrics,
}

pub fn routes(app: Arc<App>) -> Router {
    let placement = app.audit.metrics.of_gate(Gate::Placement, placement::ANSWERS);
    let taint = app.audit.metrics.of_gate(Gate::Taint, taint_gate::ANSWERS);
    Router::new()
        .route("/admit/placement", post(|state, request| admit(state, request, Gate::Placement)))
        .route("/admit/node", post(|state, request| admit(state, request, Gate::Taint)))
        .with_state(Arc::new(Gates { app, bodies: BodyBudget::default(), placement, taint }))
}

async fn admit(
    State(gates): State<Arc<Gates>>,
    request: Request,
    gate: Gate,
) -> Result<Response, Refusal> {
    if request.extensions().get::<Stranger>().is_some() {
        return Err(Refusal::new(
            Cause::Forbidden,
            "this route needs the API server's client certificate",
        ));
    }
    let app = &gates.app;
    let body = gates.bodies.read(request.into_body(), MAX_REVIEW_BYTES).await?;
    let started = Instant::now();
    let review = Review::decode(&body, gate, app.as_ref().into());
    // A decision may wait for the API server, and must not hold the body meanwhile.
    drop(body);
    let Review { uid, user, dry_run, subject } = review?;

    let (answer, node, pod) = match &subject {
        Subject::Canary => return Answer::canary().into_response(&uid, ""),
        Subject::Other => return Answer::allow("Ignored").into_response(&uid, ""),
        Subject::Placement(placement) => {
            (placement::decide(app, placement).await, &*placement.node, Some(&placement.pod))
        }
        Subject::NodeUpdate(update) => {
            (Box::pin(taint_gate::decide(app, update, &user, dry_run)).await, &*update.name, None)
        }
    };
    let admission = Admission {
        metrics: if gate == Gate::Placement { &gates.placement } else { &gates.taint },
        decision: answer.decision,
        reason: answer.reason,
        node,
        pod,
        user: &user,
        message: &answer.message,
        dry_run,
        took: started.elapsed(),
    };
    admission.record();
    answer.into_response(&uid, node)
}

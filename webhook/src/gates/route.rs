//! What every gate's route does around the gate's decision.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::post;
use lastcall_rules::Config;
use lastcall_rules::text::go_duration;
use strum::IntoEnumIterator;

use super::answer::{self, Reason};
use super::review::{self, MAX_REVIEW_BYTES, Review};
use super::{Gate, Subject};
use crate::http::{BodyBudget, Cause, Refusal, UnverifiedClient};
use crate::recorder::metrics::{Decision, GateMetrics};
use crate::recorder::{Admission, Recorder};

/// The API server waits 3 s for an answer, and some of that passes before a review gets here.
const SURELY_IN_TIME: Duration = Duration::from_millis(2500);

pub struct Gates {
    routes: Router,
    bodies: Arc<BodyBudget>,
    config: Arc<Config>,
    recorder: Arc<Recorder>,
}

struct Route<G> {
    gate: G,
    bodies: Arc<BodyBudget>,
    config: Arc<Config>,
    metrics: GateMetrics,
}

impl Gates {
    pub fn new(config: Arc<Config>, recorder: Arc<Recorder>) -> Self {
        Self { routes: Router::new(), bodies: Arc::default(), config, recorder }
    }

    pub fn with<G: Gate>(mut self, gate: G) -> Self {
        let answers = G::Reason::iter().filter(|reason| reason.is_counted()).flat_map(|reason| {
            [true, false].map(|enforced| (reason.effect().decision(enforced), reason.into()))
        });
        let route = Route {
            gate,
            bodies: Arc::clone(&self.bodies),
            config: Arc::clone(&self.config),
            metrics: self.recorder.metrics.of_gate(G::NAME, answers),
        };
        self.routes = self.routes.route(G::PATH, post(admit::<G>).with_state(Arc::new(route)));
        self
    }

    pub fn routes(self) -> Router {
        self.routes
    }
}

async fn admit<G: Gate>(
    State(route): State<Arc<Route<G>>>,
    request: Request,
) -> Result<Response, Refusal> {
    if request.extensions().get::<UnverifiedClient>().is_some() {
        let message = "this route needs the API server's client certificate";
        return Err(Refusal::new(Cause::Forbidden, message));
    }
    let mut unanswered = Unanswered { gate: Some(&route.gate), since: Instant::now() };
    let timeout = request.uri().query().and_then(|query| query.strip_prefix("timeout="));
    let time_left = timeout.and_then(go_duration);
    let body = route.bodies.read(request.into_body(), MAX_REVIEW_BYTES).await?;
    let started = Instant::now();
    let review = review::decode::<G::Subject>(&body, &route.config);
    if let (Err(_), Some(reason)) = (&review, G::UNREADABLE) {
        let uid = review::decode::<()>(&body, &route.config)?.uid;
        route.metrics.count(Decision::Allowed, reason.into(), started.elapsed());
        return Ok(answer::pass(&uid));
    }
    // A decision may wait for the API server, and must not hold the body meanwhile.
    drop(body);
    let Review { uid, user, sender, dry_run, subject, .. } = review?;
    let Some(subject) = subject else {
        unanswered.gate = None;
        return Ok(answer::pass(&uid));
    };
    let review = Review { uid, user, sender, time_left, dry_run, subject };

    let answer = route.gate.decide(&review).await;
    // An allowed placement is in the ledger. A denial that comes too late is in nothing.
    if dry_run
        || answer.decision() != Decision::Denied
        || unanswered.since.elapsed() < SURELY_IN_TIME
    {
        unanswered.gate = None;
    }
    let admission = Admission {
        metrics: &route.metrics,
        decision: answer.decision(),
        reason: answer.reason.into(),
        node: review.subject.node(),
        pod: review.subject.pod(),
        user: &review.user,
        message: &answer.message,
        dry_run,
        took: started.elapsed(),
    };
    admission.record();
    answer.into_response(&review.uid, review.subject.node())
}

/// Tells the gate however a review goes undecided: refused, or dropped with its connection.
struct Unanswered<'a, G: Gate> {
    gate: Option<&'a G>,
    since: Instant,
}

impl<G: Gate> Drop for Unanswered<'_, G> {
    fn drop(&mut self) {
        self.gate.inspect(|gate| gate.missed_one());
    }
}

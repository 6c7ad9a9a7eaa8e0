//! The routes on the metrics port.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;

use super::{Health, gauges};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes(health: Arc<Health>) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .with_state(health)
}

async fn metrics(State(health): State<Arc<Health>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPENMETRICS)], health.recorder.metrics.render(gauges::read(&health)))
}

/// Fails only when a restart would help. An unreachable API server is no reason to lose the ledger.
async fn healthz(State(health): State<Arc<Health>>) -> (StatusCode, &'static str) {
    let longest = Duration::from_secs(60) + health.member.config.lease_duration;
    let idle = health.membership.since_last_attempt();
    answer((idle > longest).then_some("the task that renews the Lease has stalled\n"))
}

async fn readyz(State(health): State<Arc<Health>>) -> (StatusCode, &'static str) {
    answer(if health.shutdown.is_draining() {
        Some("leaving\n")
    } else if health.certificates.expires_at().is_none() {
        Some("no serving certificate yet\n")
    } else if !health.member.with(|member, now| member.may_allow(now.moment)) {
        Some("not joined: the Lease is not held, or clearances and nodes are not loaded\n")
    } else {
        None
    })
}

fn answer(problem: Option<&'static str>) -> (StatusCode, &'static str) {
    problem.map_or((StatusCode::OK, "ok\n"), |why| (StatusCode::SERVICE_UNAVAILABLE, why))
}

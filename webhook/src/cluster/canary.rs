//! Proves, again and again, that the API server sends placements to lastcall.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1;
use kube::api::PostParams;
use lastcall_api::{CANARY_MESSAGE, CANARY_POD, canary_binding_to};
use serde::de::IgnoredAny;
use tokio::time::sleep;
use tracing::{info, warn};

use super::SharedMember;
use super::api::{ApiError, Lane, json, resource, within};
use crate::http::Shutdown;
use crate::sync::lock;

pub struct Canary {
    member: SharedMember,
    lane: Lane,
    pub namespace: String,
    node: String,
    error: Mutex<Option<String>>,
}

impl Canary {
    pub fn new(member: SharedMember, lane: Lane, namespace: &str, node: String) -> Self {
        Self { member, lane, namespace: namespace.to_owned(), node, error: Mutex::default() }
    }

    /// Why the last canary failed, if it did.
    pub fn error(&self) -> Option<String> {
        lock(&self.error).clone()
    }

    /// `is_asked` is told whenever a canary shows whether the API server calls lastcall.
    pub async fn run(self: Arc<Self>, shutdown: Shutdown, is_asked: impl Fn(bool)) -> Infallible {
        let (interval, longest_gap) =
            self.member.with(|member, _| (member.warmth.interval(), member.warmth.longest_gap()));
        // On a first install the Service has no ready replica yet, so early failures are no news.
        let quiet_until = self.member.moment() + self.member.config.commit_bound;
        let (mut was_warm, mut has_passed, mut reported) = (false, false, false);
        loop {
            let sent = self.member.moment();
            let failure = match within(longest_gap, self.send()).await.inspect(|it| is_asked(*it)) {
                Ok(true) => None,
                Ok(false) => Some(format!(
                    "the API server did not ask lastcall about a binding in namespace {}",
                    self.namespace
                )),
                Err(error) => Some(error.to_string()),
            };
            let warm = self.member.with(|member, now| {
                match failure {
                    None => member.warmth.canary_passed(sent, now.moment),
                    Some(_) => member.warmth.canary_failed(),
                }
                member.warmth.is_warm(now.moment)
            });
            match &failure {
                None => (has_passed, reported) = (true, false),
                Some(error)
                    if !reported
                        && (has_passed || sent > quiet_until)
                        && !shutdown.is_draining() =>
                {
                    reported = true;
                    warn!(
                        error,
                        "not protecting: the API server does not call lastcall about pods; run `kubectl lastcall doctor`"
                    );
                }
                Some(_) => {}
            }
            if warm && !was_warm {
                info!("protecting: the API server calls lastcall about pods");
            }
            was_warm = warm;
            *lock(&self.error) = failure;

            // Warming up starts with the first pass, so a new member does not dawdle.
            let pause = if has_passed || sent > quiet_until { interval } else { interval / 4 };
            sleep((sent + pause).saturating_sub(self.member.moment())).await;
        }
    }

    async fn send(&self) -> Result<bool, ApiError> {
        let pods = resource::<v1::Pod>(Some(&self.namespace));
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let call = pods.create_subresource(
            "binding",
            CANARY_POD,
            &dry_run,
            json(&canary_binding_to(&self.node))?,
        );
        match self.lane.call::<IgnoredAny>(call).await {
            Err(ApiError::Refused(status)) if status.message.contains(CANARY_MESSAGE) => Ok(true),
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(false),
        }
    }
}

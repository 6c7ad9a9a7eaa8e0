//! One member's work on one standing clearance: reach a verdict, then end it when it is due.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use lastcall_api::seconds;
use lastcall_client::{NodeClearance, Reason, Verdict};
use lastcall_rules::schedule::{Look, Schedule, Situation};
use lastcall_rules::verdict::{Ack, Finding, Quorum, Shortfall};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::look::{look, question};
use super::status::{self, Conclusion};
use super::{ack, clearances};
use crate::app::{App, lock};
use crate::cluster::api::ApiError;
use crate::cluster::{nodes, peers};

/// How often a pending clearance is reconsidered when nothing has woken its worker.
const TICK: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(250);
/// Kept back from the timeout, for writing `Unknown`.
const TIME_TO_WRITE: Duration = Duration::from_millis(100);

pub fn spawn(app: Arc<App>, updates: watch::Receiver<Arc<NodeClearance>>) {
    let latest = Arc::clone(&updates.borrow());
    let mut worker = Worker { app, updates, latest, seen: Instant::now(), failure: None };
    tokio::spawn(async move {
        worker.decide().await;
        worker.end_when_due().await;
    });
}

struct Worker {
    app: Arc<App>,
    updates: watch::Receiver<Arc<NodeClearance>>,
    /// From the watch, or from a write of this member's that the watch has not caught up with.
    latest: Arc<NodeClearance>,
    /// Later than the caller's request, so the TTL counted from here never ends early.
    seen: Instant,
    /// Why the last attempt at a verdict failed, if a call failed.
    failure: Option<ApiError>,
}

fn is_pending(clearance: &NodeClearance) -> bool {
    clearance.stands() && clearance.verdict().is_none()
}

impl Worker {
    async fn decide(&mut self) {
        let place = Arc::clone(&self.app.clearances.places).try_acquire_owned();
        let deadline = self.seen + self.timeout().saturating_sub(TIME_TO_WRITE);
        let mut decided = self.updates.clone();
        while self.catch_up() && is_pending(&self.latest) {
            let conclusion = if place.is_err() {
                let limit = self.app.flags.max_pending_clearances;
                let why = format!("more than {limit} clearances are pending");
                Conclusion::unknown(Reason::TooManyClearances, &why)
            } else if Instant::now() >= deadline {
                self.give_up()
            } else {
                tokio::select! {
                    found = timeout_at(deadline, self.pursue()) => match found {
                        Ok(conclusion) => conclusion,
                        Err(_) => continue,
                    },
                    () = async { drop(decided.wait_for(|c| !is_pending(c)).await) } => continue,
                }
            };
            self.write(&conclusion).await;
        }
    }

    /// Acknowledges and looks until there is something to write. It leaves `latest` as the
    /// version that the conclusion rests on.
    async fn pursue(&mut self) -> Conclusion {
        let mut schedule = Schedule::default();
        loop {
            if self.latest.metadata.generation > Some(1) {
                return Conclusion::unknown(Reason::SpecChanged, "the clearance's spec was edited");
            }
            // A failing ack must not keep this member from looking: `Abort` needs none.
            let acked = self.acknowledge().await;
            let looked = self.look_if_due(&mut schedule).await;
            if looked.is_err() {
                schedule = Schedule::default();
            }
            if let Ok(Some(conclusion)) = looked {
                return conclusion;
            }
            self.failure = acked.err().or(looked.err());
            if self.failure.is_some() {
                sleep(RETRY).await;
            } else {
                self.pause(TICK).await;
            }
            self.catch_up();
        }
    }

    async fn acknowledge(&mut self) -> Result<(), ApiError> {
        let me = self.me();
        let mut acks = self.latest.status.iter().flat_map(|status| &status.acks);
        if is_pending(&self.latest)
            && !acks.any(|ack| Some(&ack.member) == me.as_ref())
            && let Some(acked) = ack::acknowledge(&self.app, &self.latest).await?
        {
            self.latest = Arc::new(acked);
        }
        Ok(())
    }

    async fn look_if_due(&self, schedule: &mut Schedule) -> Result<Option<Conclusion>, ApiError> {
        let acks = status::acks(&self.latest);
        let likely = self.likely_quorum(&acks);
        let due = schedule.next(&Situation {
            age: self.seen.elapsed(),
            timeout: self.timeout(),
            me: self.me().as_deref(),
            acks: &acks,
            quorum_likely: likely.is_ok(),
            looks_moot: self.looks_moot(),
        });
        let Some(due) = due.filter(|_| is_pending(&self.latest)) else { return Ok(None) };

        let quorum = match likely {
            Err(shortfall) if due == Look::Early => Err(shortfall),
            _ => self.quorum(&acks, &peers::list(&self.app).await?),
        };
        if due == Look::Deciding && quorum.is_err() {
            return Ok(None);
        }
        let (finding, node_uid) =
            look(&self.app, &self.latest, self.seen.elapsed(), &acks, quorum).await?;
        let may_yet_change = matches!(&finding, Finding::Unproven(shortfall) if *shortfall != Shortfall::RulesDiffer);
        Ok((due == Look::Last || !may_yet_change)
            .then(|| Conclusion::of(&self.app, &self.latest, finding, node_uid)))
    }

    fn give_up(&self) -> Conclusion {
        match (&self.failure, self.likely_quorum(&status::acks(&self.latest))) {
            (Some(error), _) => Conclusion::unknown(Reason::ApiFailed, &error.to_string()),
            (None, Err(shortfall)) => Conclusion::unproven(&shortfall),
            (None, Ok(())) => Conclusion::unknown(
                Reason::ApiFailed,
                "the node and its pods were not read in time",
            ),
        }
    }

    /// Returns when the clearance has a verdict, or when `Safe` has to be shown afresh.
    async fn write(&mut self, conclusion: &Conclusion) {
        let advisory = self.latest.spec.taint_gate.as_ref().is_some_and(|gate| gate.advisory);
        let stands = conclusion.verdict == Verdict::Safe && !advisory;
        loop {
            let status = json!({
                "verdict": conclusion.verdict,
                "reason": conclusion.reason,
                "message": conclusion.message,
                "nodeUID": conclusion.node_uid,
                "pods": Some(&conclusion.pods).filter(|pods| !pods.is_empty()),
                "podCount": matches!(conclusion.verdict, Verdict::Safe | Verdict::Abort)
                    .then(|| status::count(conclusion.pod_count)),
                "endedAt": (!stands).then(|| Time(Timestamp::now())),
            });
            if self.patch(status).await {
                return self.app.audit.verdict_written(
                    &self.latest,
                    conclusion,
                    self.seen.elapsed(),
                );
            }
            if conclusion.verdict == Verdict::Safe || !self.catch_up() || !is_pending(&self.latest)
            {
                return;
            }
        }
    }

    async fn end_when_due(&mut self) {
        let ttl = seconds(self.latest.spec.ttl_seconds);
        while self.catch_up() && self.latest.stands() {
            let left = ttl.saturating_sub(self.seen.elapsed());
            if left.is_zero() || (self.looks_moot() && self.is_moot().await) {
                self.patch(json!({"endedAt": Time(Timestamp::now())})).await;
            } else {
                self.pause(left.min(Duration::from_secs(1))).await;
            }
        }
    }

    fn looks_moot(&self) -> bool {
        let question = question(&self.app, &self.latest);
        self.app.with_member(|member, _| {
            question
                .moot(member.nodes.get(&self.latest.spec.node_name), self.seen.elapsed())
                .is_some()
        })
    }

    async fn is_moot(&self) -> bool {
        // The age is taken first: a taint could be stored between the read and a later reading.
        let (age, question) = (self.seen.elapsed(), question(&self.app, &self.latest));
        let node =
            nodes::read(&self.app, &self.app.cluster.clearances, &self.latest.spec.node_name);
        node.await.is_ok_and(|node| question.moot(node.as_ref(), age).is_some())
    }

    /// Writes to the status if `latest` is still the stored version, and says whether it did.
    /// Either way `latest` is as new afterwards as can be had.
    async fn patch(&mut self, status: Value) -> bool {
        let (lane, name) = (&self.app.cluster.clearances, self.latest.name_any());
        let unchanged =
            json!({"uid": self.latest.uid(), "resourceVersion": self.latest.resource_version()});
        let patch = json!({"metadata": unchanged, "status": status});
        let params = PatchParams::default();
        let call = clearances().patch_subresource("status", &name, &params, &Patch::Merge(patch));
        match lane.call(call).await {
            Ok(written) => {
                self.latest = Arc::new(written);
                return true;
            }
            Err(error) if error.is_conflict() => {
                if let Ok(Some(stored)) = lane.get::<NodeClearance>(&clearances(), &name).await
                    && stored.uid() == self.latest.uid()
                {
                    self.latest = Arc::new(stored);
                    return false;
                }
            }
            Err(error) if error.is_not_found() => {}
            Err(error) => {
                if self.failure.is_none() {
                    let error = error.to_string();
                    tracing::warn!(clearance = name, error, "cannot write to a clearance");
                }
                self.failure = Some(error);
            }
        }
        self.pause(RETRY).await;
        false
    }

    /// Takes the watched version unless `latest` is ahead of it. False once the watch has seen
    /// the clearance end or go.
    fn catch_up(&mut self) -> bool {
        // Resource versions are opaque, but a clearance only ever moves one way.
        let progress = |clearance: &NodeClearance| {
            let acks = clearance.status.as_ref().map_or(0, |status| status.acks.len());
            (
                !clearance.stands(),
                clearance.verdict().is_some(),
                acks,
                clearance.metadata.generation,
            )
        };
        let watched = Arc::clone(&self.updates.borrow_and_update());
        if progress(&watched) > progress(&self.latest) {
            self.latest = watched;
        }
        self.updates.has_changed().is_ok()
    }

    /// Waits for news of the clearance or its node, but no longer than `longest`.
    async fn pause(&mut self, longest: Duration) {
        if let Ok(Err(_closed)) = timeout(longest, self.updates.changed()).await {
            // The clearance is gone. Let whoever waits for that run, or a caller's loop would spin.
            tokio::task::yield_now().await;
        }
    }

    fn timeout(&self) -> Duration {
        seconds(self.latest.spec.timeout_seconds.min(self.latest.spec.ttl_seconds))
    }

    fn me(&self) -> Option<String> {
        self.app.with_member(|member, _| member.name().map(str::to_owned))
    }

    /// By the watched Leases, which may be behind. It only says whether a real try is worthwhile.
    fn likely_quorum(&self, acks: &[Ack]) -> Result<(), Shortfall> {
        let watched = lock(&self.app.peers).names();
        self.quorum(acks, &watched).map(drop)
    }

    fn quorum(&self, acks: &[Ack], leases: &[String]) -> Result<Quorum, Shortfall> {
        self.app.with_member(|member, now| member.quorum(acks, leases, now.moment))
    }
}

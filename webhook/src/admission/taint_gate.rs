//! The taint gate: holds an autoscaler's scale-down taint until a clearance has a verdict.

use std::time::Duration;

use lastcall_client::{NodeClearanceSpec, Outcome, Reason, TaintGate, Verdict};
use lastcall_rules::Taint;
use lastcall_rules::taint_gate::gated_taint;
use lastcall_rules::text::plain;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::answer::Answer;
use super::review::NodeUpdate;
use crate::app::App;
use crate::audit::metrics::Decision::{self, Allowed, Denied, WouldDeny};
use crate::cluster::api::{ApiError, describe};
use crate::cluster::nodes;

const TIMEOUT_SECONDS: i32 = 2;
const DEADLINE: Duration = Duration::from_millis(1950);
const LONGEST_TTL: Duration = Duration::from_secs(600);
/// Updates being held. With more than this, the verdict is `Unknown` at once.
static HELD: Semaphore = Semaphore::const_new(256);

pub const ANSWERS: &[(Decision, &str)] = &[
    (Allowed, "NotGated"),
    (Allowed, "Stale"),
    (Allowed, "NoMissedPods"),
    (Allowed, "Unknown"),
    (Denied, "PodsPresent"),
    (Denied, "PlacementInFlight"),
    (Denied, "Unknown"),
    (WouldDeny, "PodsPresent"),
    (WouldDeny, "PlacementInFlight"),
    (WouldDeny, "Unknown"),
];

enum Finding {
    /// The update rests on an old version of the node, so the API server will not store it as it is.
    Stale,
    NoMissedPods,
    Missed(Outcome),
    /// `recorded` says whether a member wrote that as a verdict, and so reported it.
    Unknown {
        why: String,
        recorded: bool,
    },
}

fn unanswered(why: &impl ToString) -> Finding {
    Finding::Unknown { why: why.to_string(), recorded: false }
}

pub async fn decide(app: &App, update: &NodeUpdate, user: &str, dry_run: bool) -> Answer {
    let taint = gated_taint(&update.old, &update.new, &app.settings.taints);
    let Some(taint) = taint.filter(|_| !dry_run) else { return Answer::allow("NotGated") };

    let mut enforced = update.old.enforced;
    let finding = match HELD.try_acquire() {
        Ok(_place) => timeout(DEADLINE, investigate(app, update, taint, user, &mut enforced))
            .await
            .unwrap_or_else(|_| unanswered(&"no verdict came within 2 s")),
        Err(_) => unanswered(&"too many taints are being checked at once"),
    };

    let (node, key) = (&update.name, &taint.key);
    let refuse = |reason, why: &str| {
        if enforced {
            Answer::new(Denied, reason, &format!("taint {key} refused: {why}"))
        } else {
            let message =
                format!("lastcall would have refused taint {key}, but is in audit mode: {why}");
            Answer::new(WouldDeny, reason, &message)
        }
    };
    match finding {
        Finding::Stale => Answer::allow("Stale"),
        Finding::NoMissedPods => Answer::allow("NoMissedPods"),
        Finding::Missed(outcome) if outcome.reason == Reason::PlacementInFlight => {
            refuse("PlacementInFlight", &outcome.message)
        }
        Finding::Missed(outcome) => refuse("PodsPresent", &outcome.message),
        Finding::Unknown { why, recorded } => {
            let why = format!("lastcall could not check node {node} for new pods: {why}");
            let answer = if app.flags.taint_gate_strict {
                refuse("Unknown", &why)
            } else {
                Answer::new(Allowed, "Unknown", &format!("taint {key} allowed, but {why}"))
            };
            if !recorded && app.with_member(|member, _| member.nodes.get(node).is_some()) {
                let message =
                    format!("{}. If this lasts, run `kubectl lastcall doctor`", answer.message);
                app.audit.unanswered(node, &message, !enforced);
            }
            answer
        }
    }
}

async fn investigate(
    app: &App,
    update: &NodeUpdate,
    taint: &Taint,
    user: &str,
    enforced: &mut bool,
) -> Finding {
    // Anyone who can reach this port can make a review up. Only one that matches the stored node
    // may close it or learn its pods' names.
    let current = || async {
        let stored = nodes::read(app, &app.cluster.live_reads, &update.name).await?;
        let same = |node: &lastcall_rules::Node| {
            (&node.uid, &node.resource_version) == (&update.old.uid, &update.old.resource_version)
        };
        Ok::<_, ApiError>(stored.filter(same))
    };
    match current().await {
        Ok(Some(node)) => *enforced = node.enforced,
        Ok(None) => return Finding::Stale,
        Err(error) => return unanswered(&error),
    }
    let outcome =
        match app.cluster.hook_client.clear(spec(app, update, taint, user, *enforced)).await {
            Ok(outcome) => outcome,
            Err(error) => return unanswered(&describe(error)),
        };
    match (outcome.verdict, outcome.reason) {
        (Verdict::Safe, _) => Finding::NoMissedPods,
        (Verdict::Gone, _) | (Verdict::Abort, Reason::NodeOpen) => Finding::Stale,
        (Verdict::Abort, _) => Finding::Missed(outcome),
        // An advisory `Safe` ends as it is written. Another ends early if the node changes.
        (_, Reason::Ended) if !*enforced => Finding::NoMissedPods,
        (_, Reason::Ended) if matches!(current().await, Ok(None)) => Finding::Stale,
        (_, reason) => Finding::Unknown {
            why: outcome.message,
            recorded: !matches!(reason, Reason::NoAnswer | Reason::Ended),
        },
    }
}

fn spec(
    app: &App,
    update: &NodeUpdate,
    taint: &Taint,
    user: &str,
    enforced: bool,
) -> NodeClearanceSpec {
    let seconds = |d: Duration| i32::try_from(d.as_millis().div_ceil(1000)).unwrap_or(i32::MAX);
    let mut gate = TaintGate::default();
    gate.taint_key.clone_from(&taint.key);
    gate.taint_value = plain(&taint.value, 63);
    gate.node_resource_version = update.old.resource_version.to_string();
    gate.window_seconds = seconds(app.flags.taint_gate_window);
    gate.advisory = !enforced;

    // It must close the node until the taint does, but no longer than a taint left behind would.
    let ttl = app.settings.max_taint_age.min(LONGEST_TTL).max(app.settings.commit_bound);
    let mut spec = NodeClearanceSpec::new(&update.name);
    spec.node_uid = Some(update.old.uid.to_string());
    spec.requester = Some(plain(user, 256));
    spec.timeout_seconds = TIMEOUT_SECONDS;
    spec.ttl_seconds = seconds(ttl).max(TIMEOUT_SECONDS);
    spec.taint_gate = Some(gate);
    spec
}

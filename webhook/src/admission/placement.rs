//! The placement gate: makes the live reads that the rules ask for, and words their ruling.

use std::time::Duration;

use lastcall_rules::PodId;
use lastcall_rules::placement::{
    Allowed, ClosedBy, Denial, Evidence, Need, Objection, Placement, Read, Route, Ruling,
    Unavailable,
};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::answer::Answer;
use crate::app::App;
use crate::audit::metrics::Decision::{self, Allowed as Allow, Denied, WouldDeny};
use crate::cluster::api::ApiError;
use crate::cluster::{nodes, pods};

/// For all of a placement's reads together: half the webhook's timeout.
const READ_DEADLINE: Duration = Duration::from_millis(1500);
/// Reviews that wait for a read. With more than this, a read counts as failed at once.
static WAITING: Semaphore = Semaphore::const_new(512);

pub const ANSWERS: &[(Decision, &str)] = &[
    (Allow, "NodeOpen"),
    (Allow, "NotWorkload"),
    (Allow, "Companion"),
    (Denied, "Tainted"),
    (Denied, "Cleared"),
    (Denied, "NodeNotFound"),
    (Denied, "PodUnverified"),
    (WouldDeny, "Tainted"),
    (WouldDeny, "NodeNotFound"),
    (WouldDeny, "PodUnverified"),
    (Decision::Unavailable, "NotJoined"),
    (Decision::Unavailable, "NodeUnreadable"),
];

pub async fn decide(app: &App, placement: &Placement) -> Answer {
    match admit(app, placement, &Evidence::default()) {
        Ok(ruling @ Ruling::Allow(_)) => word(&ruling, placement),
        // Boxed, so that the usual placement does not carry the state of API calls around.
        first_try => Box::pin(investigate(app, placement, first_try)).await,
    }
}

fn admit(app: &App, placement: &Placement, evidence: &Evidence) -> Result<Ruling, Need> {
    app.with_member(|member, now| member.admit(placement, evidence, now))
}

async fn investigate(app: &App, placement: &Placement, mut tried: Result<Ruling, Need>) -> Answer {
    let deadline = Instant::now() + READ_DEADLINE;
    let mut evidence = Evidence::default();
    let ruling = loop {
        match tried {
            Ok(ruling) => break ruling,
            Err(need) => gather(app, placement, need, &mut evidence, deadline).await,
        }
        tried = admit(app, placement, &evidence);
    };
    let answer = word(&ruling, placement);
    if matches!(answer.decision, Denied | WouldDeny)
        && !placement.dry_run
        && let Some(pod) = rejected_pod(app, placement, evidence, deadline).await
    {
        let advisory = answer.decision == WouldDeny;
        app.audit.rejection(&pod, &placement.node, &answer.message, advisory, app.moment());
    }
    answer
}

async fn gather(
    app: &App,
    placement: &Placement,
    need: Need,
    evidence: &mut Evidence,
    deadline: Instant,
) {
    let lane = &app.cluster.live_reads;
    match need {
        Need::Node => {
            evidence.node = Some(read(nodes::read(app, lane, &placement.node), deadline).await);
        }
        Need::Pod => evidence.pod = Some(read(pods::read(lane, &placement.pod), deadline).await),
        Need::Creator(pod) => evidence.creator = Some(read(pods::read(lane, &pod), deadline).await),
    }
}

async fn read<T>(
    call: impl Future<Output = Result<Option<T>, ApiError>>,
    deadline: Instant,
) -> Read<T> {
    let Ok(_place) = WAITING.try_acquire() else { return Read::Failed };
    match timeout_at(deadline, call).await {
        Ok(Ok(Some(found))) => Read::Found(found),
        Ok(Ok(None)) => Read::Missing,
        _ => Read::Failed,
    }
}

/// The pod to put the event on. `kubectl describe` finds events by UID, which a Binding may lack.
async fn rejected_pod(
    app: &App,
    placement: &Placement,
    mut evidence: Evidence,
    deadline: Instant,
) -> Option<PodId> {
    if placement.pod.uid.is_none() && evidence.pod.is_none() {
        gather(app, placement, Need::Pod, &mut evidence, deadline).await;
    }
    match evidence.pod {
        Some(Read::Found(pod)) => Some(pod.id()),
        Some(Read::Missing) => None,
        Some(Read::Failed) | None => Some(placement.pod.clone()),
    }
}

fn word(ruling: &Ruling, placement: &Placement) -> Answer {
    let unavailable = |reason, message| Answer::new(Decision::Unavailable, reason, message);
    match ruling {
        Ruling::Allow(Allowed::NodeOpen) => Answer::allow("NodeOpen"),
        Ruling::Allow(Allowed::NotWorkload) => Answer::allow("NotWorkload"),
        Ruling::Allow(Allowed::Companion) => Answer::allow("Companion"),
        Ruling::Deny(denial) => {
            let (reason, why) = explain(denial, &placement.node);
            Answer::new(Denied, reason, &format!("{why}; {}", advice(denial, &placement.route)))
        }
        Ruling::WouldDeny(denial) => {
            let (reason, why) = explain(denial, &placement.node);
            let message =
                format!("lastcall would have denied this placement, but is in audit mode: {why}");
            Answer::new(WouldDeny, reason, &message)
        }
        Ruling::Unavailable(Unavailable::NotJoined) => {
            unavailable("NotJoined", "this lastcall replica does not hold its Lease; retry")
        }
        Ruling::Unavailable(Unavailable::NodeUnreadable) => {
            unavailable("NodeUnreadable", "lastcall could not read the node; retry")
        }
    }
}

fn explain(denial: &Denial, node: &str) -> (&'static str, String) {
    let Denial::Closed(closed_by, objection) = denial else {
        return ("NodeNotFound", format!("node {node} does not exist"));
    };
    let (reason, cause) = match closed_by {
        ClosedBy::Taint(key) => ("Tainted", format!("taint {key}")),
        ClosedBy::Clearance(closure) => ("Cleared", format!("clearance {}", closure.clearance)),
    };
    let (reason, doubt) = match objection {
        Objection::Workload => (reason, ""),
        Objection::UidUnverified => {
            ("PodUnverified", ", and the binding does not name the pod's UID")
        }
        Objection::PodMissing => ("PodUnverified", ", and the pod does not exist"),
        Objection::PodUnreadable => ("PodUnverified", ", and the pod could not be read in time"),
    };
    (reason, format!("node {node} is being removed ({cause}){doubt}"))
}

fn advice(denial: &Denial, route: &Route) -> String {
    const ANYWAY: &str = "To run here anyway, annotate the pod lastcall.internal/expendable=true";
    match (denial, route) {
        (Denial::Closed(_, Objection::Workload), Route::Binding(_)) => {
            format!("the scheduler will retry. {ANYWAY}")
        }
        (Denial::Closed(_, Objection::Workload), Route::Create { .. }) => {
            format!("choose another node. {ANYWAY}")
        }
        (Denial::Closed(_, Objection::UidUnverified), _) => {
            "post it to pods/binding with metadata.uid set".to_owned()
        }
        (Denial::Closed(..), _) => "retry".to_owned(),
        (Denial::NoSuchNode, _) => "the scheduler will retry".to_owned(),
    }
}

//! A consistent read of a node and its pods, and what a clearance asks of them.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use lastcall_client::NodeClearance;
use lastcall_rules::TaintKind;
use lastcall_rules::verdict::{Ack, Finding, GateQuestion, Question, Quorum, Shortfall};

use crate::app::App;
use crate::cluster::api::ApiError;
use crate::cluster::nodes;
use crate::cluster::pods::Phases;

pub fn question(app: &App, clearance: &NodeClearance) -> Question {
    let status = clearance.status.as_ref();
    let gate = clearance.spec.taint_gate.as_ref().map(|gate| GateQuestion {
        taint_key: gate.taint_key.clone(),
        taint_value: gate.taint_value.clone(),
        drains: app.settings.taints.kind_of_key(&gate.taint_key) == Some(TaintKind::Draining),
        node_resource_version: gate.node_resource_version.clone(),
        asked_at: clearance.creation_timestamp().map(|time| time.0).unwrap_or_default(),
        window: SignedDuration::from_secs(gate.window_seconds.into()),
        commit_bound: app.settings.commit_bound,
    });
    let node_uid =
        status.and_then(|s| s.node_uid.clone()).or_else(|| clearance.spec.node_uid.clone());
    Question { node_uid, gate }
}

/// The finding, and the UID of the node that was read.
pub async fn look(
    app: &App,
    clearance: &NodeClearance,
    age: Duration,
    acks: &[Ack],
    quorum: Result<Quorum, Shortfall>,
) -> Result<(Finding, Option<String>), ApiError> {
    let (name, question) = (&clearance.spec.node_name, question(app, clearance));
    let node = nodes::read(app, &app.cluster.clearances, name).await?;
    let node_uid = node.as_ref().map(|node| node.uid.to_string());
    if let Some(moot) = question.moot(node.as_ref(), age) {
        return Ok((Finding::Moot(moot), node_uid));
    }
    let (rule, now) = (app.settings.workload, Timestamp::now());
    let count = |tally: &mut _, pod: &_| question.count(tally, pod, rule, now);
    let tally = app.cluster.pods.fold(name, Phases::Unfinished, count).await?;
    Ok((question.conclude(tally, acks, quorum), node_uid))
}

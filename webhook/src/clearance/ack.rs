//! Settles the ledger for a node that a clearance has closed, and says so in the clearance.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use lastcall_client::{NodeClearance, PodState};
use lastcall_rules::ledger::Entry;
use lastcall_rules::verdict::PodList;
use serde_json::json;

use super::{clearances, status};
use crate::app::App;
use crate::cluster::api::{self, ApiError};
use crate::cluster::pods::{self, Phases};

/// With more entries than this, one list of the node's pods is cheaper than reading each.
const READS_AT_ONCE: usize = 8;

/// The placements that may still be stored.
#[derive(Default)]
struct InFlight {
    pods: PodList,
    resists_drain: bool,
}

/// The clearance with this member's ack in it, or `None` while the member must withhold that.
pub async fn acknowledge(
    app: &App,
    clearance: &NodeClearance,
) -> Result<Option<NodeClearance>, ApiError> {
    let node = &clearance.spec.node_name;
    let begun = app.with_member(|member, now| member.begin_ack(node, now.moment));
    let Some((member, entries)) = begun else { return Ok(None) };
    let in_flight = settle(app, clearance, entries).await?;

    let mut ack = lastcall_client::Ack::default();
    ack.member = member;
    ack.rule = app.settings.workload.fingerprint();
    ack.warm = app.with_member(|member, now| member.warmth.is_warm(now.moment));
    ack.in_flight = status::blocking(&in_flight.pods, PodState::InFlight).collect();
    ack.in_flight_count = status::count(in_flight.pods.count);
    ack.in_flight_resists_drain = in_flight.resists_drain;

    // An append needs no resource version, so members that acknowledge together do not conflict.
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": clearance.uid()},
        {"op": "add", "path": "/status/acks/-", "value": ack},
    ]);
    let call =
        http::Request::patch(format!("{}/{}/status", clearances().url_path, clearance.name_any()))
            .header(http::header::CONTENT_TYPE, "application/json-patch+json")
            .body(api::json(&patch)?)
            .map_err(ApiError::broken)?;
    app.cluster.clearances.call(Ok(call)).await.map(Some)
}

async fn settle(
    app: &App,
    clearance: &NodeClearance,
    mut entries: Vec<Entry>,
) -> Result<InFlight, ApiError> {
    // The scheduler may have sent the same Binding several times.
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry.clone()));
    drop(seen);

    if entries.len() > READS_AT_ONCE {
        let wanted: HashSet<Box<str>> = entries.iter().filter_map(|e| e.pod.uid.clone()).collect();
        let note = |bound: &mut HashSet<String>, pod: &lastcall_rules::Pod| {
            if wanted.contains(pod.metadata.uid.as_str()) {
                bound.insert(pod.metadata.uid.clone());
            }
        };
        let bound = app.cluster.pods.fold(&clearance.spec.node_name, Phases::All, note).await?;
        entries.retain(|entry| entry.pod.uid.as_deref().is_none_or(|uid| !bound.contains(uid)));
    }

    let gate = clearance.spec.taint_gate.as_ref();
    let read = |entry: Entry| async move {
        pods::read(&app.cluster.clearances, &entry.pod).await.map(|pod| (entry, pod))
    };
    let mut reads = stream::iter(entries).map(read).buffered(READS_AT_ONCE);
    let mut in_flight = InFlight::default();
    while let Some((entry, pod)) = reads.try_next().await? {
        if !entry.is_settled(pod.as_ref(), app.settings.workload, Timestamp::now()) {
            in_flight.resists_drain |= gate.is_some_and(|gate| {
                entry.resists_drain(pod.as_ref(), &gate.taint_key, &gate.taint_value)
            });
            in_flight.pods.push(entry.pod);
        }
    }
    Ok(in_flight)
}

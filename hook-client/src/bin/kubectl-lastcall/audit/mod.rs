//! `audit`: what lastcall stopped, and what was lost anyway.

mod timeline;

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use kube::{Resource, ResourceExt};
use lastcall_api::EVENT_LABEL;
use lastcall_client::NodeClearance;
use serde::Serialize;
use serde_json::json;

use self::timeline::Totals;
pub use self::timeline::{Entry, Kind};
use crate::args::{Audit, Format};
use crate::cluster::{Cluster, Listing, code, explain, labelled};
use crate::exit::Exit;
use crate::output::{self, counted, say, some_of};

/// How much one source could tell.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Source {
    readable: bool,
    /// Its oldest record, whatever the filters.
    #[serde(skip_serializing_if = "Option::is_none")]
    oldest: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    /// Records that were left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    unreadable: Option<String>,
}

impl Source {
    fn of<K: Resource>(records: Result<Listing<K>>, note: Option<String>) -> (Vec<K>, Self) {
        match records {
            Ok(records) => {
                let (unreadable, records) = (records.oddities(), records.items);
                let oldest = records.iter().filter_map(|r| Some(r.creation_timestamp()?.0)).min();
                (records, Self { readable: true, oldest, note, unreadable })
            }
            Err(error) => {
                let note = Some(explain(&error));
                (Vec::new(), Self { readable: false, oldest: None, note, unreadable: None })
            }
        }
    }

    fn print(&self, name: &str, retention: &str) {
        let note = self.note.as_deref().unwrap_or(retention);
        say(match (self.readable, self.oldest) {
            (false, _) => format!("  {name} not read, so the above is incomplete: {note}"),
            (true, None) => format!("  {name} none ({note})"),
            (true, Some(oldest)) => format!("  {name} back to {oldest} ({note})"),
        });
        if let Some(unreadable) = &self.unreadable {
            say(format!("    left out: {unreadable}"));
        }
    }
}

pub async fn run(cluster: &Cluster, filter: Audit, format: Format) -> Result<Exit> {
    let ((events, from_events), (clearances, from_clearances)) =
        tokio::join!(read_events(cluster, &filter), read_clearances(cluster));
    if !from_events.readable && !from_clearances.readable {
        let mut causes: Vec<_> = from_events.note.into_iter().chain(from_clearances.note).collect();
        causes.dedup();
        bail!("could read neither events nor clearances: {}", causes.join("; "));
    }
    let mut entries = timeline::merge(&events, &clearances, &filter);
    let totals = timeline::totals(&entries);
    // Routine scale-downs would bury the rest, but they complete the story of one node.
    entries.retain(|entry| entry.kind != Kind::ScaleDownCleared || filter.node.is_some());

    if format == Format::Json {
        let sources = json!({"events": from_events, "clearances": from_clearances});
        output::json(&json!({"entries": entries, "totals": totals, "sources": sources}));
        return Ok(Exit::Success);
    }
    if entries.is_empty() {
        say("No rejection, abort or loss is on record.");
    } else {
        output::table(["TIME", "WHAT", "NODE", "PODS", "DETAIL"], entries.iter().map(row));
    }
    print_totals(&totals);
    say("");
    say("Sources");
    from_events.print("events:    ", "Kubernetes keeps them for an hour by default");
    from_clearances.print("clearances:", "lastcall keeps 7 days and 1,000 by default");
    Ok(Exit::Success)
}

pub async fn events(cluster: &Cluster, namespace: Option<&str>) -> Result<Listing<Event>> {
    cluster.listing::<Event, _>(namespace, labelled(&format!("{EVENT_LABEL}=true"))).await
}

async fn read_events(cluster: &Cluster, filter: &Audit) -> (Vec<Event>, Source) {
    let wanted = events(cluster, filter.namespace.as_deref()).await;
    if filter.namespace.is_none() && wanted.as_ref().is_err_and(|error| code(error) == Some(403)) {
        let own = cluster.kube.default_namespace();
        if let Ok(events) = events(cluster, Some(own)).await {
            let note = format!("only namespace {own}: you may not list events in all of them");
            return Source::of(Ok(events), Some(note));
        }
    }
    Source::of(wanted, None)
}

pub async fn clearances(cluster: &Cluster) -> Result<Listing<NodeClearance>> {
    match cluster.listing::<NodeClearance, _>(None, ListParams::default()).await {
        Err(error) if code(&error) == Some(404) => bail!(lastcall_client::Error::NotInstalled),
        listed => listed,
    }
}

async fn read_clearances(cluster: &Cluster) -> (Vec<NodeClearance>, Source) {
    Source::of(clearances(cluster).await, None)
}

fn row(entry: &Entry) -> [String; 5] {
    let what = match (entry.kind, entry.advisory) {
        (Kind::BindingRejected, false) => "pod rejected",
        (Kind::BindingRejected, true) => "would have rejected pod",
        (Kind::ScaleDownAborted, false) => "scale-down aborted",
        (Kind::ScaleDownAborted, true) => "would have aborted scale-down",
        (Kind::ScaleDownUnverified, _) => "scale-down unverified",
        (Kind::ScaleDownCleared, _) => "scale-down cleared",
        (Kind::StuckTaint, _) => "taint stuck",
        (Kind::PodLost, _) => "POD LOST",
    };
    [
        entry.time.to_string(),
        if entry.count > 1 { format!("{what} (x{})", entry.count) } else { what.into() },
        entry.node.clone(),
        if entry.pods.is_empty() { "-".into() } else { some_of(&entry.pods, entry.pod_count) },
        detail(entry),
    ]
}

/// A verdict's message mostly repeats the other columns, so its reason stands in for it.
fn detail(entry: &Entry) -> String {
    let why = entry.reason.map_or_else(|| entry.message.clone(), |reason| reason.to_string());
    match &entry.requester {
        Some(requester) => format!("{why}, asked by {requester}"),
        None => why,
    }
}

fn print_totals(totals: &Totals) {
    let in_audit_mode = |count| match count {
        0 => String::new(),
        _ => format!(", and {count} that only audit mode let through"),
    };
    let rejected = match totals.pods_rejected {
        0 => "0".into(),
        pods => format!("{} ({})", totals.placements_rejected, counted(pods, "pod")),
    };
    let (aborted, advisory) = (totals.scale_downs_aborted, totals.scale_downs_would_be_aborted);
    say("");
    say("Totals");
    say(format!(
        "  placements rejected:    {rejected}{}",
        in_audit_mode(totals.placements_would_be_rejected)
    ));
    say(format!("  scale-downs aborted:    {aborted}{}", in_audit_mode(advisory)));
    say(format!("  scale-downs unverified: {}", totals.scale_downs_unverified));
    say(format!("  scale-downs cleared:    {}", totals.scale_downs_cleared));
    say(format!("  stuck taints:           {}", totals.stuck_taints));
    say(format!("  pods lost:              {}", totals.pods_lost));
}

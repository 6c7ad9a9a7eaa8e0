//! `audit`: what lastcall saved, and what was lost anyway.

mod summary;
mod text;

use anyhow::{Result, bail};
use serde_json::json;

use self::summary::{Fate, Summary};
use crate::args::{Audit, Format};
use crate::cluster::Cluster;
use crate::history::{Entry, History, Kind, timeline};
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, note};

pub async fn run(cluster: &Cluster, filter: Audit, format: Format) -> Result<Exit> {
    let History { mut entries, coverage, sources, .. } = History::read(cluster, &filter).await;
    if sources.all().iter().all(|(_, source)| !source.readable) {
        let mut causes: Vec<_> = sources.all().iter().filter_map(|(_, s)| s.note.clone()).collect();
        causes.dedup();
        bail!("could read neither events nor clearances nor the record: {}", causes.join("; "));
    }
    let (totals, summary) = (timeline::totals(&entries), Summary::of(&entries));
    // Routine scale-downs would bury the rest, but they complete the story of one node or pod.
    let is_routine =
        |kind| matches!(kind, Kind::ScaleDownCleared | Kind::NodeRemoved | Kind::PodEvicted);
    let wants_all = filter.node.is_some() || filter.pod.is_some() || format == Format::Csv;
    entries.retain(|entry| wants_all || !is_routine(entry.kind));

    match format {
        Format::Text => text::print(&entries, &summary, &totals, &coverage, &sources),
        Format::Csv => {
            print_csv(&entries);
            text::caveats(&coverage).into_iter().for_each(note);
        }
        Format::Json | Format::Yaml => {
            // Null stands for unknown.
            let known =
                |fate, complete: bool| Some(summary.pods(fate)).filter(|n| *n > 0 || complete);
            let summary = json!({
                "podsSaved": known(Fate::Saved, coverage.complete),
                "podsWouldBeSaved": known(Fate::WouldBeSaved, coverage.complete),
                "podsSteered": known(Fate::Steered, coverage.complete),
                "jobsHeld": known(Fate::JobHeld, coverage.complete),
                "jobsWouldBeHeld": known(Fate::JobWouldBeHeld, coverage.complete),
                "jobsFinished": known(Fate::JobFinished, coverage.complete),
                "podsEvicted": known(Fate::Evicted, coverage.evictions_complete),
                "podsLost": known(Fate::Lost, coverage.complete),
                "podsLostPreventably": known(Fate::LostPreventably, coverage.complete),
                "owners": summary.owners,
            });
            let report = json!({
                "summary": summary,
                "coverage": coverage,
                "entries": entries,
                "totals": totals,
                "sources": sources,
            });
            output::data(format, &report);
        }
    }
    Ok(Exit::Success)
}

/// A row for each pod, so that a spreadsheet can group them.
fn print_csv(entries: &[Entry]) {
    let rows = entries.iter().flat_map(|entry| {
        let pods = entry.pods.iter().map(Some).chain(entry.pods.is_empty().then_some(None));
        pods.map(move |pod| {
            [
                format!("{:.0}", entry.time),
                format!("{:?}", entry.kind),
                entry.advisory.to_string(),
                entry.count.to_string(),
                entry.node.clone(),
                pod.map(|pod| pod.namespace.clone()).unwrap_or_default(),
                pod.map(|pod| pod.name.clone()).unwrap_or_default(),
                pod.and_then(|pod| pod.owner.clone()).unwrap_or_default(),
                entry.requester.clone().unwrap_or_default(),
                entry.cause.map(|cause| cause.is_preventable().to_string()).unwrap_or_default(),
                entry.message.clone(),
            ]
        })
    });
    let header = [
        "time",
        "kind",
        "advisory",
        "count",
        "node",
        "namespace",
        "pod",
        "owner",
        "requester",
        "preventable",
        "message",
    ];
    output::csv(header, rows);
}

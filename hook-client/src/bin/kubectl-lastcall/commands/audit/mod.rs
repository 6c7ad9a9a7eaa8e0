//! `audit`: what lastcall saved, and what was lost anyway.

mod cost;
mod paragraph;
mod summary;
mod text;

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::{Result, bail};
use lastcall_api::Fate;
use serde::Serialize;

use self::cost::Cost;
use self::summary::{Count, Row, Summary, Totals};
use crate::args::{Audit, Format};
use crate::cluster::Cluster;
use crate::cluster::leases::Replicas;
use crate::cluster::namespaces::Namespaces;
use crate::history::coverage::Coverage;
use crate::history::sources::Sources;
use crate::history::{Entry, Filter, History, Kind};
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, note};

const FIELDS: [(&str, Count); 14] = [
    ("podsSaved", Count::Saved),
    ("podsWouldBeSaved", Count::WouldBeSaved),
    ("podsReplacedFirst", Count::ReplacedFirst),
    ("podsWouldBeReplacedFirst", Count::WouldBeReplacedFirst),
    ("podsSteered", Count::Steered),
    ("jobsHeld", Count::JobHeld),
    ("jobsWouldBeHeld", Count::JobWouldBeHeld),
    ("jobsFinished", Count::JobFinished),
    ("jobsEvictedAtLimit", Count::JobEvictedAtLimit),
    ("podsEvicted", Count::Evicted),
    ("podsDeleted", Count::Deleted),
    ("podsUnknown", Count::Unknown),
    ("podsLost", Count::Lost),
    ("podsLostPreventably", Count::LostPreventably),
];

#[derive(Serialize)]
struct Report<'a> {
    summary: Figures<'a>,
    coverage: &'a Coverage,
    entries: &'a [&'a Entry],
    totals: &'a Totals,
    sources: &'a Sources,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures<'a> {
    /// `None` stands for unknown.
    #[serde(flatten)]
    pods: BTreeMap<&'static str, Option<usize>>,
    job_seconds_saved: Option<u64>,
    node_seconds_held: Option<u64>,
    longest_wait_seconds: Option<u64>,
    evicted_often: Vec<&'a Row<'a>>,
    owners: &'a [Row<'a>],
}

pub async fn run(cluster: &Cluster, args: Audit, format: Format) -> Result<Exit> {
    let Audit { since, node, pod, namespace, .. } = args;
    let filter = Filter { since, node, namespace, pod, owner: None };
    let History { entries, mut coverage, sources, now } = History::read(cluster, &filter).await;
    if sources.all().iter().all(|(_, source)| !source.readable) {
        let mut causes: Vec<_> = sources.all().iter().filter_map(|(_, s)| s.note.clone()).collect();
        causes.dedup();
        bail!("could read neither events nor clearances nor the record: {}", causes.join("; "));
    }
    if is_exempt(cluster, filter.namespace.as_deref()).await {
        coverage.doubt();
    }
    let (summary, cost) = (Summary::of(&entries), Cost::of(&entries, coverage.since, now));
    // Routine scale-downs would bury the rest, but they complete the story of one node or pod.
    let is_routine = |entry: &Entry| match entry.kind {
        Kind::ScaleDownCleared | Kind::NodeRemoved => true,
        Kind::PodEvicted => entry.ended_by.is_none(),
        _ => false,
    };
    let wants_all = filter.node.is_some() || filter.pod.is_some() || format == Format::Csv;
    let shown: Vec<_> = entries.iter().filter(|entry| wants_all || !is_routine(entry)).collect();

    match format {
        Format::Text => {
            paragraph::sentences(&summary, &cost, &coverage).into_iter().for_each(output::say);
            text::print(&shown, &summary, &coverage, &sources);
        }
        Format::Csv => {
            print_csv(&shown);
            text::caveats(&coverage).into_iter().for_each(note);
        }
        Format::Json | Format::Yaml | Format::Values => {
            let figure = |(field, count): (_, Count)| {
                (
                    field,
                    Some(summary.pods.of(count)).filter(|n| *n > 0 || count.is_exact(&coverage)),
                )
            };
            let seconds =
                |seconds: u64| Some(seconds).filter(|it| *it > 0 || coverage.durations_complete);
            let report = Report {
                summary: Figures {
                    pods: FIELDS.map(figure).into(),
                    job_seconds_saved: seconds(summary.job_seconds_saved),
                    node_seconds_held: seconds(cost.node_seconds),
                    longest_wait_seconds: seconds(cost.longest_seconds),
                    evicted_often: summary.evicted_often(),
                    owners: &summary.owners,
                },
                coverage: &coverage,
                entries: &shown,
                totals: &summary.totals,
                sources: &sources,
            };
            output::data(format, &report);
        }
    }
    Ok(Exit::Success)
}

/// No replica is asked about such a namespace's pods, so none records them.
async fn is_exempt(cluster: &Cluster, namespace: Option<&str>) -> bool {
    let Some(name) = namespace else { return false };
    let (replicas, namespaces) =
        tokio::join!(Replicas::read(cluster, None), Namespaces::read(cluster));
    replicas.unwrap_or_default().config().namespace(name, &namespaces.labels(name)).exempt
}

/// A row for each pod, so that a spreadsheet can group them.
fn print_csv(entries: &[&Entry]) {
    fn word(value: Option<impl Debug>) -> String {
        value.map(|value| format!("{value:?}")).unwrap_or_default()
    }
    let rows = entries.iter().flat_map(|entry| {
        let unnamed = Fate { outcome: entry.outcome, cause: entry.cause, ..Fate::default() };
        let pods = entry.fates().map(|(pod, fate)| (Some(pod), fate));
        pods.chain(entry.pods.is_empty().then_some((None, unnamed))).map(move |(pod, fate)| {
            [
                format!("{:.0}", entry.time),
                format!("{:?}", entry.kind),
                entry.advisory.to_string(),
                entry.count.to_string(),
                entry.node.to_string(),
                pod.map(|pod| pod.namespace.clone()).unwrap_or_default(),
                pod.map(|pod| pod.name.clone()).unwrap_or_default(),
                pod.and_then(|pod| pod.owner.clone()).unwrap_or_default(),
                entry.requester.as_deref().unwrap_or_default().to_owned(),
                word(fate.cause.map(lastcall_rules::departures::loss::Cause::is_preventable)),
                entry.message.to_string(),
                word(fate.outcome),
                word(fate.ended_by),
                word(fate.cause),
                word(fate.prediction),
                word(pod.map(|_| fate.saved)),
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
        "outcome",
        "endedBy",
        "cause",
        "prediction",
        "saved",
    ];
    output::csv(header, rows);
}

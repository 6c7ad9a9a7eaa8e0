//! Reads the record and, for the times that it does not cover, the clearances and the events. A
//! source that cannot be read leaves a note.

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use kube::{Resource, ResourceExt};
use lastcall_api::EVENT_LABEL;
use lastcall_client::NodeClearance;
use lastcall_rules::departures::fate::PodOutcome;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::coverage::{Coverage, Gap};
use super::entry::Entry;
use super::filter::Filter;
use super::pages;
use super::timeline::Timeline;
use crate::cluster::{Cluster, Listing, code, explain, labelled};

/// Of events, and of clearances. What they tell is a lower bound in any case.
const MAX_OTHERS: usize = 20_000;

/// How much one source could tell.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    pub readable: bool,
    /// Its oldest object, whatever the filters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Objects that were left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreadable: Option<String>,
}

#[derive(Serialize)]
pub struct Sources {
    pub record: Source,
    pub events: Source,
    pub clearances: Source,
}

/// All that is known to have happened.
pub struct History {
    /// Oldest first.
    pub entries: Vec<Entry>,
    pub coverage: Coverage,
    pub sources: Sources,
    pub now: Timestamp,
}

impl Source {
    fn unread(error: &anyhow::Error) -> Self {
        Self { note: Some(explain(error)), ..Self::default() }
    }

    fn not_needed() -> Self {
        let note = Some("not needed, as the record covers the time".to_owned());
        Self { readable: true, note, ..Self::default() }
    }
}

impl Sources {
    pub fn all(&self) -> [(&'static str, &Source); 3] {
        [("record", &self.record), ("events", &self.events), ("clearances", &self.clearances)]
    }
}

/// News waits 2 s before a replica writes it, and that write can be slow.
const WRITTEN_WITHIN: jiff::SignedDuration = jiff::SignedDuration::from_secs(10);

impl History {
    pub async fn read(cluster: &Cluster, filter: &Filter) -> Self {
        let now = cluster.server_time().await.unwrap_or_else(|_| Timestamp::now());
        let mut timeline = Timeline::new(filter);
        let pages = pages::read(cluster, filter, now, |page, runs| timeline.add_page(page, runs));
        let (stretches, record) = match pages.await {
            Ok(pages::Pages { stretches, oldest }) => {
                let unreadable = stretches.oddities();
                (stretches.items, Source { readable: true, oldest, note: None, unreadable })
            }
            Err(error) => (Vec::new(), Source::unread(&error)),
        };
        let mut coverage = Coverage::of(stretches, filter.since, now);
        if record.unreadable.is_some() {
            coverage.doubt();
        }
        let gaps = Gaps { cluster, filter, coverage: &coverage, now };
        let (events, clearances) = if coverage.complete && filter.node.is_some() {
            // People ask about a node right after a refusal, which has yet to reach the record.
            let (newest, clearances) = gaps.clearances().await;
            timeline.add_others(newest, Vec::new());
            (Source::not_needed(), clearances)
        } else if coverage.complete {
            (Source::not_needed(), Source::not_needed())
        } else {
            let (events, clearances) = tokio::join!(gaps.events(), gaps.clearances());
            timeline.add_others(clearances.0, events.0);
            (events.1, clearances.1)
        };
        let mut entries = timeline.finish();
        entries.retain(|it| coverage.since.is_none_or(|at| it.time.as_second() >= at.as_second()));
        for untold in entries
            .iter()
            .filter(|it| it.outcome == Some(PodOutcome::Unknown) && it.was_waited_for())
        {
            coverage.add_gap(Gap { from: untold.first, until: untold.time });
        }
        Self { entries, coverage, sources: Sources { record, events, clearances }, now }
    }
}

/// Reads what other sources tell of the times that the record does not cover.
struct Gaps<'a> {
    cluster: &'a Cluster,
    filter: &'a Filter,
    coverage: &'a Coverage,
    now: Timestamp,
}

impl Gaps<'_> {
    async fn read<K: Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        params: ListParams,
        entry_of: fn(&K) -> Option<Entry>,
    ) -> Result<(Vec<Entry>, Source)> {
        let (mut items, mut oldest) = (Vec::new(), None);
        let keep = |object: K| {
            oldest = object.creation_timestamp().map(|time| time.0).into_iter().chain(oldest).min();
            let entry = entry_of(&object).filter(|entry| {
                self.coverage.lacks(entry.time)
                    || self.now.duration_since(entry.time) <= WRITTEN_WITHIN
            });
            let entry = entry.and_then(|entry| self.filter.narrow(entry));
            items.extend(entry.filter(|_| items.len() < MAX_OTHERS));
            Ok(())
        };
        let odd = self.cluster.each::<K, K>(namespace, params, keep).await?;
        let note = (items.len() == MAX_OTHERS).then(|| format!("only the first {MAX_OTHERS}"));
        let entries = Listing { items, odd };
        let source = Source { readable: true, oldest, note, unreadable: entries.oddities() };
        Ok((entries.items, source))
    }

    async fn events(&self) -> (Vec<Entry>, Source) {
        let read = |namespace| self.read(namespace, our_events(), Entry::of_event);
        let (wanted, own) =
            (self.filter.namespace.as_deref(), self.cluster.kube.default_namespace());
        let error = match read(wanted).await {
            Ok(read) => return read,
            Err(error) => error,
        };
        if wanted.is_none()
            && code(&error) == Some(403)
            && let Ok((entries, source)) = read(Some(own)).await
        {
            let note = format!("only namespace {own}: you may not list events in all of them");
            return (entries, Source { note: Some(note), ..source });
        }
        (Vec::new(), Source::unread(&error))
    }

    async fn clearances(&self) -> (Vec<Entry>, Source) {
        let read = self.read(None, ListParams::default(), Entry::of_clearance).await;
        installed(read).unwrap_or_else(|error| (Vec::new(), Source::unread(&error)))
    }
}

fn our_events() -> ListParams {
    labelled(&format!("{EVENT_LABEL}=true"))
}

pub async fn events(cluster: &Cluster, namespace: Option<&str>) -> Result<Listing<Event>> {
    cluster.listing::<Event, _>(namespace, our_events()).await
}

pub async fn clearances(cluster: &Cluster) -> Result<Listing<NodeClearance>> {
    installed(cluster.listing::<NodeClearance, _>(None, ListParams::default()).await)
}

fn installed<T>(clearances: Result<T>) -> Result<T> {
    match clearances {
        Err(error) if code(&error) == Some(404) => bail!(lastcall_client::Error::NotInstalled),
        listed => listed,
    }
}

//! Reads the record, the clearances and the events. A source that cannot be read leaves a note.

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use kube::{Resource, ResourceExt};
use lastcall_api::{EVENT_LABEL, ScaleDownRecord};
use lastcall_client::NodeClearance;
use serde::Serialize;

use super::coverage::Coverage;
use super::entry::Entry;
use super::timeline;
use crate::args::Audit;
use crate::cluster::{Cluster, Listing, code, explain, labelled};

/// How much one source could tell.
#[derive(Serialize)]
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
    pub entries: Vec<Entry>,
    pub clearances: Vec<NodeClearance>,
    pub coverage: Coverage,
    pub sources: Sources,
}

impl Source {
    fn of<K: Resource>(objects: Result<Listing<K>>, note: Option<String>) -> (Vec<K>, Self) {
        match objects {
            Ok(objects) => {
                let (unreadable, objects) = (objects.oddities(), objects.items);
                let oldest = objects.iter().filter_map(|r| Some(r.creation_timestamp()?.0)).min();
                (objects, Self { readable: true, oldest, note, unreadable })
            }
            Err(error) => {
                let note = Some(explain(&error));
                (Vec::new(), Self { readable: false, oldest: None, note, unreadable: None })
            }
        }
    }
}

impl Sources {
    pub fn all(&self) -> [(&'static str, &Source); 3] {
        [("record", &self.record), ("events", &self.events), ("clearances", &self.clearances)]
    }
}

impl History {
    pub async fn read(cluster: &Cluster, filter: &Audit) -> Self {
        let (pages, (events, from_events), clearances, now) = tokio::join!(
            records(cluster),
            read_events(cluster, filter),
            clearances(cluster),
            cluster.server_time(),
        );
        let (pages, record) = Source::of(pages, None);
        let pages: Vec<_> = pages.into_iter().map(|page| page.spec).collect();
        let (clearances, from_clearances) = Source::of(clearances, None);
        let mut coverage =
            Coverage::of(&pages, filter.since, now.unwrap_or_else(|_| Timestamp::now()));
        coverage.complete &= record.unreadable.is_none();
        coverage.evictions_complete &= coverage.complete;
        Self {
            entries: timeline::merge(&pages, &events, &clearances, filter),
            clearances,
            coverage,
            sources: Sources { record, events: from_events, clearances: from_clearances },
        }
    }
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

pub async fn records(cluster: &Cluster) -> Result<Listing<ScaleDownRecord>> {
    match cluster.listing::<ScaleDownRecord, _>(None, ListParams::default()).await {
        Err(error) if code(&error) == Some(404) => {
            bail!("the cluster has no ScaleDownRecord resource, which comes with lastcall 0.2")
        }
        listed => listed,
    }
}

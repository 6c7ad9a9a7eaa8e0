//! Reads the record: first the outline of every page, and then the pages that are wanted.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use kube::api::ListParams;
use kube::core::{PartialObjectMeta, Request};
use lastcall_api::list::Page;
use lastcall_api::{Outline, RecordPage, ScaleDownRecord};

use super::coverage::{FRESH_FOR, Stretch};
use super::filter::Filter;
use crate::cluster::leases::Replicas;
use crate::cluster::{Cluster, Listing, code};

const READS_AT_ONCE: usize = 4;

pub struct Pages {
    /// Of every page that reaches into the time that was asked about, wanted or not.
    pub stretches: Listing<Stretch>,
    pub oldest: Option<Timestamp>,
}

/// From the API server's cache, since otherwise it decodes every page to give its metadata.
async fn metadata(cluster: &Cluster) -> Result<Vec<ObjectMeta>> {
    let pages = Request::new(ScaleDownRecord::url_path(&(), None));
    let list = cluster.kube.request(pages.list_metadata(&ListParams::default().match_any())?);
    let listed: Page<PartialObjectMeta<ScaleDownRecord>> = match cluster.call(list).await {
        Err(error) if code(&error) == Some(404) => {
            bail!("the cluster has no ScaleDownRecord resource, which comes with lastcall 0.2")
        }
        listed => listed?,
    };
    Ok(listed.items.into_iter().flatten().filter_map(|item| Some(item.0.ok()?.metadata)).collect())
}

pub async fn last_written(cluster: &Cluster) -> Result<Option<Timestamp>> {
    Ok(metadata(cluster).await?.iter().filter_map(RecordPage::latest).max())
}

/// Shows `each` the wanted pages one at a time, with whether their replica is still running.
pub async fn read(
    cluster: &Cluster,
    filter: &Filter,
    now: Timestamp,
    mut each: impl FnMut(RecordPage, bool),
) -> Result<Pages> {
    let (all, replicas) = tokio::join!(metadata(cluster), Replicas::read(cluster, None));
    let all = all?;
    let writers: Option<BTreeSet<String>> = (replicas.ok())
        .map(|replicas| replicas.live.into_iter().map(|it| it.info.record_writer).collect());
    // A replica of 0.2 does not say which pages are its own.
    let may_run = |page: &RecordPage| {
        writers.as_ref().is_none_or(|live| live.contains(&page.writer) || live.contains(""))
    };
    let oldest = all.iter().filter_map(|page| Some(page.creation_timestamp.as_ref()?.0)).min();
    let (mut stretches, mut wanted) = (Listing::default(), Vec::new());
    let mut running = BTreeSet::new();
    for page in all {
        let is_since = |time: Timestamp| filter.since.is_none_or(|since| time >= since);
        let latest = RecordPage::latest(&page).unwrap_or(now);
        let is_fresh = now.duration_since(latest) <= FRESH_FOR;
        let outline = Outline::stored(&page);
        let open = outline.as_ref().map(|it| &it.page).filter(|it| is_fresh && !it.closed);
        running.extend(open.filter(|page| may_run(page)).map(|page| page.writer.clone()));
        match outline {
            _ if !is_fresh && !is_since(latest) => {}
            // The list may be behind on a page that is still being written.
            Some(outline) if !(filter.may_want(&outline) || is_fresh && !outline.page.closed) => {
                stretches.items.push(Stretch::of(&outline, may_run(&outline.page), now));
            }
            _ => wanted.push(page.name.unwrap_or_default()),
        }
    }
    let fetch = |name: String| {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        cluster.listing::<ScaleDownRecord, ScaleDownRecord>(None, named)
    };
    let mut fetched = stream::iter(wanted).map(fetch).buffer_unordered(READS_AT_ONCE);
    while let Some(listing) = fetched.next().await {
        let Listing { items, odd } = listing?;
        stretches.odd.extend(odd);
        for ScaleDownRecord { spec: page, .. } in items {
            stretches.items.push(Stretch::of(&Outline::of(&page), may_run(&page), now));
            let is_running = running.contains(&page.writer);
            each(page, is_running);
        }
    }
    Ok(Pages { stretches, oldest })
}

//! Finds out which of the ledger's placements on a node may still be stored.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use lastcall_rules::Pod;
use lastcall_rules::ledger::Entry;
use lastcall_rules::life::Terms;
use lastcall_rules::verdict::InFlight;

use super::Workshop;
use crate::cluster::api::ApiError;
use crate::cluster::pods::{self, Phases};

/// With more entries than this, one list of the node's pods is cheaper than reading each.
const READS_AT_ONCE: usize = 8;

pub async fn settle(
    shop: &Workshop,
    terms: &Terms,
    mut entries: Vec<Entry>,
) -> Result<InFlight, ApiError> {
    // The scheduler may have sent the same Binding several times.
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry.clone()));
    drop(seen);

    if entries.len() > READS_AT_ONCE {
        let wanted: HashSet<Box<str>> = entries.iter().filter_map(|e| e.pod.uid.clone()).collect();
        let note = move |bound: &mut HashSet<String>, pod: &Pod| {
            if wanted.contains(pod.metadata.uid.as_str()) {
                bound.insert(pod.metadata.uid.clone());
            }
        };
        let bound = shop.pods.fold(&terms.node, Phases::All, note).await?;
        entries.retain(|entry| entry.pod.uid.as_deref().is_none_or(|uid| !bound.contains(uid)));
    }

    let read = |entry: Entry| async move {
        pods::read(&shop.lane, &entry.pod).await.map(|pod| (entry, pod))
    };
    let mut reads = stream::iter(entries).map(read).buffered(READS_AT_ONCE);
    let (mut in_flight, rule) = (InFlight::default(), shop.member.settings.workload);
    while let Some((entry, pod)) = reads.try_next().await? {
        terms.question.settle(&mut in_flight, entry, pod.as_ref(), rule, Timestamp::now());
    }
    Ok(in_flight)
}

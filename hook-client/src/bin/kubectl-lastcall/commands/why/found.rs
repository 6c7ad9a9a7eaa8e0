//! Finds a pod or a workload by its name, in the cluster or on record.

use std::collections::BTreeSet;

use anyhow::Result;
use kube::Resource;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use serde::Deserialize;
use serde_json::Value;

use super::explanation::{Context, Explanation, hint};
use super::{ending, past};
use crate::history::{Entry, Filter, History};
use crate::terminal::exit::Usage;
use crate::terminal::output::some_of;

pub struct Found {
    pub namespace: String,
    pub object: Option<Value>,
    pub history: History,
}

/// `None` if it is neither stored nor on record, which has then been explained.
pub async fn find<K: Resource<DynamicType = ()>>(
    context: &Context<'_>,
    namespace: Option<&str>,
    name: &str,
    filter: Filter,
    into: &mut Explanation,
) -> Result<Option<Found>> {
    #[derive(Deserialize)]
    struct Named {
        metadata: OddMeta,
    }
    let (cluster, kind) = (context.cluster, K::kind(&()));
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let stored = into.noting(cluster.list::<K, Value>(namespace, named).await);
    into.exists = stored.as_ref().map(|stored| !stored.is_empty());
    let (stored, mut history) = (stored.unwrap_or_default(), into.history(cluster, filter).await);

    let place = |entry: &Entry| entry.pods.first().map(|pod| pod.namespace.clone());
    let elsewhere = history.entries.iter().find_map(place);
    history.entries.retain(|entry| namespace.is_none() || place(entry).as_deref() == namespace);
    into.entries.clone_from(&history.entries);
    let places =
        stored.iter().filter_map(|it| it["metadata"]["namespace"].as_str().map(String::from));
    let mut places: BTreeSet<_> = places.chain(history.entries.iter().filter_map(place)).collect();
    let noun = if kind == "Pod" { "pod" } else { &kind };
    if places.len() > 1 {
        let places = some_of(&places, places.len());
        return Err(
            Usage(format!("there is a {noun} {name} in {places}; choose one with -n")).into()
        );
    }
    if let Some(namespace) = places.pop_first() {
        return Ok(Some(Found { namespace, object: stored.into_iter().next(), history }));
    }

    let near = match (elsewhere, namespace) {
        (Some(other), _) => format!(" One in namespace {other} is on record: add -n {other}."),
        (None, Some(_)) => {
            let all = cluster
                .list::<K, Named>(namespace, ListParams::default())
                .await
                .unwrap_or_default();
            hint(name, all.iter().map(|it| &*it.metadata.name))
        }
        (None, None) => String::new(),
    };
    let ends = if kind == "Pod" {
        ending::by_events(context, namespace, |pod| pod == name, into).await
    } else {
        Vec::new()
    };
    let name = namespace.map_or(name.to_owned(), |namespace| format!("{namespace}/{name}"));
    if !ends.is_empty() {
        into.add(format!("Pod {name} is gone."));
        into.reasons.extend(ends);
        return Ok(None);
    }
    into.add(match into.exists {
        Some(_) => format!("There is no {noun} {name}.{near}"),
        None => format!("{kind} {name} could not be read.{near}"),
    });
    into.add(past::not_involved(&history));
    Ok(None)
}

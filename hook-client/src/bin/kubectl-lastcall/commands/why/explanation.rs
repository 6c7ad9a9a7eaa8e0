//! An explanation, and what it draws on.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use lastcall_rules::Config;
use lastcall_rules::nodes::identity::near_matches;
use serde::Serialize;

use crate::cluster::leases::Replicas;
use crate::cluster::namespaces::Namespaces;
use crate::cluster::{Cluster, explain};
use crate::history::{Entry, Filter, History};

#[derive(Default, Serialize)]
pub struct Explanation {
    /// `None` if it could not be read.
    pub exists: Option<bool>,
    /// Whether lastcall keeps workload off the node, or off the pod's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub closed: Option<bool>,
    /// Sentences, the answer first.
    pub reasons: Vec<String>,
    /// Those that a removal concerns.
    pub pods: Vec<PodOutlook>,
    pub entries: Vec<Entry>,
    /// What could not be read.
    pub notes: BTreeSet<String>,
    /// Someone else's event says what ended it.
    #[serde(skip)]
    pub has_events: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodOutlook {
    pub pod: String,
    pub outlook: &'static str,
    pub eviction_held: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// The disruption budgets that refuse its eviction now.
    pub budgets: Vec<String>,
}

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub replicas: Replicas,
    /// As it is in force.
    pub config: Config,
    pub namespaces: Namespaces,
    pub now: Timestamp,
}

impl Explanation {
    pub fn add(&mut self, sentence: impl Into<String>) {
        self.reasons.push(sentence.into());
    }

    pub fn noting<T>(&mut self, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.notes.insert(explain(&error))).ok()
    }

    pub async fn history(&mut self, cluster: &Cluster, filter: Filter) -> History {
        let history = History::read(cluster, &filter).await;
        let unread = history.sources.all().into_iter().filter(|(_, source)| !source.readable);
        self.notes.extend(unread.filter_map(|(_, source)| source.note.clone()));
        history
    }
}

/// " Did you mean a or b?", or nothing.
pub fn hint<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    match &near_matches(typed, known.into_iter().collect::<BTreeSet<_>>())[..] {
        [] => String::new(),
        near => format!(" Did you mean {}?", near.join(" or ")),
    }
}

//! `why`: what lastcall has to do with one node or pod, which need not exist any more.

mod holds;
mod node;
mod pod;

use anyhow::Result;
use jiff::Timestamp;
use lastcall_api::MemberInfo;
use serde::Serialize;

use crate::args::{Audit, Format, Subject, Why};
use crate::audit::{self, Entry, History};
use crate::cluster::{Cluster, explain};
use crate::exit::Exit;
use crate::output::{self, note, say};

const ENTRIES_SHOWN: usize = 20;

#[derive(Default, Serialize)]
struct Explanation {
    /// `None` if it could not be read.
    exists: Option<bool>,
    /// Sentences, the answer first.
    reasons: Vec<String>,
    entries: Vec<Entry>,
    /// What could not be read.
    notes: Vec<String>,
}

/// What every explanation draws on.
struct Context {
    history: History,
    members: Vec<MemberInfo>,
    settings: MemberInfo,
    now: Timestamp,
}

impl Explanation {
    fn add(&mut self, sentence: impl Into<String>) {
        self.reasons.push(sentence.into());
    }

    fn noting<T>(&mut self, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.notes.push(explain(&error))).ok()
    }
}

impl Context {
    fn of_node<'a>(&'a self, node: &'a str) -> impl DoubleEndedIterator<Item = &'a Entry> {
        self.history.entries.iter().filter(move |entry| entry.node == node)
    }

    /// "the scale-down of node a, which X began", for the last one before this time.
    fn scale_down(&self, node: &str, before: Timestamp) -> String {
        let earlier = || self.of_node(node).rev().filter(|entry| entry.time <= before);
        let who =
            earlier().filter(|entry| entry.is_verdict()).find_map(|entry| entry.requester.as_ref());
        match (who, earlier().find_map(|entry| entry.taint.as_ref())) {
            (Some(who), Some(taint)) => {
                format!("the scale-down of node {node}, which {who} began with taint {taint}")
            }
            (Some(who), None) => format!("the scale-down of node {node}, which {who} began"),
            (None, Some(taint)) => {
                format!("the removal of node {node}, which began with taint {taint}")
            }
            (None, None) => {
                format!("the removal of node {node}, about which nobody asked lastcall")
            }
        }
    }

    /// "lastcall has nothing to do with it", as far as that can be known.
    fn not_involved(&self) -> String {
        match self.history.coverage.since.filter(|_| self.history.coverage.complete) {
            Some(since) => format!("lastcall has nothing to do with it: its record, back to {since:.0}, does not name it."),
            None => "lastcall has nothing to do with it as far as is known, but there is no whole record.".into(),
        }
    }
}

pub async fn run(cluster: &Cluster, subject: Subject, args: &Why, format: Format) -> Result<Exit> {
    let (now, mut explanation) = (cluster.server_time().await?, Explanation::default());
    let everything = Audit::default();
    let (history, leases) =
        tokio::join!(History::read(cluster, &everything), cluster.member_leases(None));
    let leases = explanation.noting(leases).unwrap_or_default().warn();
    let unread = history.sources.all().into_iter().filter(|(_, source)| !source.readable);
    explanation.notes.extend(unread.filter_map(|(_, source)| source.note.clone()));
    let members = leases.iter().filter_map(MemberInfo::of).collect();
    let context = Context { history, members, settings: crate::cluster::settings_of(&leases), now };

    match subject {
        Subject::Node(name) => node::explain(cluster, &context, &name, &mut explanation).await,
        Subject::Pod(name) => {
            let own = || cluster.kube.default_namespace();
            let namespace =
                (!args.all_namespaces).then(|| args.namespace.as_deref().unwrap_or_else(own));
            pod::explain(cluster, &context, namespace, &name, &mut explanation).await?;
        }
    }
    let older = explanation.entries.len().saturating_sub(ENTRIES_SHOWN);
    explanation.entries.drain(..older);
    if format == Format::Text {
        explanation.reasons.iter().for_each(say);
        if !explanation.entries.is_empty() {
            say("");
            audit::print_timeline(&explanation.entries);
        }
        for unread in &explanation.notes {
            note(format!("note: this may be incomplete: {unread}"));
        }
    } else {
        output::data(format, &explanation);
    }
    Ok(match (explanation.exists, explanation.entries.is_empty()) {
        (Some(false), true) => Exit::Gone,
        (None, true) => Exit::Error,
        _ => Exit::Success,
    })
}

/// " Did you mean a or b?", or nothing.
fn hint<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: std::collections::BTreeSet<&str> = known.into_iter().collect();
    match &lastcall_rules::identity::near_matches(typed, known)[..] {
        [] => String::new(),
        near => format!(" Did you mean {}?", near.join(" or ")),
    }
}

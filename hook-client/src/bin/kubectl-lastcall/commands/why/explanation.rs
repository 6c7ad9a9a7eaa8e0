//! An explanation, and what it draws on.

use anyhow::Result;
use jiff::Timestamp;
use lastcall_api::MemberInfo;
use serde::Serialize;

use crate::cluster::explain;
use crate::history::{Entry, History};

#[derive(Default, Serialize)]
pub struct Explanation {
    /// `None` if it could not be read.
    pub exists: Option<bool>,
    /// Sentences, the answer first.
    pub reasons: Vec<String>,
    pub entries: Vec<Entry>,
    /// What could not be read.
    pub notes: Vec<String>,
}

/// What every explanation draws on.
pub struct Context {
    pub history: History,
    pub clearances: Vec<lastcall_client::NodeClearance>,
    pub members: Vec<MemberInfo>,
    pub settings: lastcall_rules::Config,
    pub namespaces: crate::cluster::namespaces::Namespaces,
    pub now: Timestamp,
}

impl Explanation {
    pub fn add(&mut self, sentence: impl Into<String>) {
        self.reasons.push(sentence.into());
    }

    pub fn noting<T>(&mut self, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.notes.push(explain(&error))).ok()
    }
}

impl Context {
    pub fn of_node<'a>(&'a self, node: &'a str) -> impl DoubleEndedIterator<Item = &'a Entry> {
        self.history.entries.iter().filter(move |entry| *entry.node == *node)
    }

    /// "the scale-down of node a, which X began", for the last one before this time.
    pub fn scale_down(&self, node: &str, before: Timestamp) -> String {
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
    pub fn not_involved(&self) -> String {
        match self.history.coverage.since.filter(|_| self.history.coverage.complete) {
            Some(since) => format!("lastcall has nothing to do with it: its record, back to {since:.0}, does not name it."),
            None => "lastcall has nothing to do with it as far as is known, but there is no whole record.".into(),
        }
    }
}

/// " Did you mean a or b?", or nothing.
pub fn hint<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: std::collections::BTreeSet<&str> = known.into_iter().collect();
    match &lastcall_rules::identity::near_matches(typed, known)[..] {
        [] => String::new(),
        near => format!(" Did you mean {}?", near.join(" or ")),
    }
}

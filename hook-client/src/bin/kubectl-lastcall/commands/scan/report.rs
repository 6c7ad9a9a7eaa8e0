//! What a scan has found.

use anyhow::Result;
use serde::Serialize;

use super::advice;
use super::removals::Removals;
use super::risks::AtRisk;
use super::surroundings::Delayer;
use crate::cluster::autoscalers::Seen;
use crate::cluster::explain;

/// A part that could not be read is `None`, and has a note.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub autoscalers: Option<Vec<Seen>>,
    pub pods: Option<usize>,
    pub at_risk: Option<Vec<AtRisk>>,
    pub webhooks: Option<Vec<Delayer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watched: Option<Removals>,
    /// For Helm's `--set`.
    pub values: Vec<advice::Value>,
    pub notes: Vec<String>,
}

impl Report {
    pub fn noting<T>(&mut self, read: Result<T>) -> Option<T> {
        read.map_err(|error| self.notes.push(explain(&error))).ok()
    }
}

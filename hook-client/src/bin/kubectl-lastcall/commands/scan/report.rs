//! What a scan has found.

use anyhow::Result;
use serde::Serialize;

use super::advice;
use super::outages::{Blocker, Exposed};
use super::removals::Removals;
use super::risks::AtRisk;
use crate::cluster::caveats::Caveat;
use crate::cluster::explain;
use crate::cluster::removers::Seen;
use crate::cluster::webhooks::Other;

/// A part that could not be read is `None`, and has a note.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub autoscalers: Option<Vec<Seen>>,
    /// The other removers, which nothing can turn back from a node.
    pub drainers: Option<Vec<Seen>>,
    pub pods: Option<usize>,
    pub at_risk: Option<Vec<AtRisk>>,
    /// Of running jobs that a drain would kill now.
    pub work_hours_at_risk: Option<f64>,
    /// Those that a drain would take down.
    pub services: Option<Vec<Exposed>>,
    /// Those that block drains.
    pub budgets: Option<Vec<Blocker>>,
    /// With the values below.
    pub caveats: Vec<Caveat>,
    /// The pools whose machines the cloud may take away.
    pub spot_pools: Vec<String>,
    pub webhooks: Option<Vec<Other>>,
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

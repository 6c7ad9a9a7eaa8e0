//! The Helm values that fit what was found. No I/O.

use serde::Serialize;

use super::risks::{AtRisk, Risk};
use crate::cluster::autoscalers::Seen;

#[derive(Debug, Serialize)]
pub struct Value {
    pub set: &'static str,
    pub why: &'static str,
}

pub fn values(autoscalers: &[Seen], at_risk: &[AtRisk]) -> Vec<Value> {
    let has = |risk| at_risk.iter().any(|owner| owner.risks.contains(&risk));
    let values = [
        (true, "mode=audit", "begin by recording what would be stopped"),
        (
            autoscalers.iter().any(Seen::is_hasty),
            "taintGate.autoscalerLooksAgain=false",
            "your Cluster Autoscaler does not look again",
        ),
        (has(Risk::UnprotectedJob), "letFinish.enabled=true", "hold evictions for jobs"),
        (has(Risk::UnprotectedJob), "letFinish.jobs=true", "for every job, with no annotation"),
    ];
    values.into_iter().filter_map(|(fits, set, why)| fits.then_some(Value { set, why })).collect()
}

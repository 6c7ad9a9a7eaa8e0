//! The Helm values that fit what was found. No I/O.

use lastcall_rules::Config;
use serde::Serialize;

use super::risks::{AtRisk, Risk};
use crate::cluster::caveats::{Caveat, Mend, as_value};
use crate::cluster::home::Home;
use crate::cluster::removers::Removers;

#[derive(Debug, Serialize)]
pub struct Value {
    pub set: String,
    pub why: &'static str,
}

pub struct Facts<'a> {
    pub is_installed: bool,
    pub removers: &'a Removers,
    pub at_risk: &'a [AtRisk],
    pub home: Option<Home>,
    pub would_gain_by_replacing: bool,
    /// An autoscaler was seen to remove a node with a pod that a second look would have found.
    pub saw_no_second_look: bool,
}

/// What to change in `config`, and where the removers' own settings defeat the result. Values of
/// one section come together.
pub fn advise(facts: &Facts<'_>, mut config: Config) -> (Vec<Value>, Vec<Caveat>) {
    let has_jobs = facts
        .at_risk
        .iter()
        .flat_map(|owner| &owner.risks)
        .any(|risk| matches!(risk, Risk::UnprotectedJob | Risk::OutlastsLimit));
    let has_plain_jobs = facts.at_risk.iter().any(|owner| owner.has_plain_jobs);
    let before = config.gates.clone();
    config.gates.let_finish |= has_jobs;
    let mut caveats = facts.removers.holes(&config);
    caveats.extend(facts.removers.deadlines(&config));
    caveats.extend(facts.home.iter().flat_map(|it| it.caveats(&config)));

    let (mut cordon_limit, mut cutoff, mut is_hasty) = (None, None, facts.saw_no_second_look);
    let (mut drops_budget, mut fails_open) = (false, false);
    for mend in caveats.iter().filter_map(|caveat| caveat.value) {
        match mend {
            Mend::CordonLimit(limit) => {
                cordon_limit = Some(limit.min(cordon_limit.unwrap_or(limit)));
            }
            Mend::PriorityCutoff(priority) => cutoff = cutoff.max(Some(priority)),
            Mend::NoSecondLook => is_hasty = true,
            Mend::NoOwnBudget => drops_budget = true,
            Mend::FailOpen => fails_open = true,
        }
    }
    let flag = |fits: bool, set: &str| fits.then(|| set.to_owned());
    let values = [
        (flag(!facts.is_installed, "mode=audit"), "Begin by recording what would be stopped."),
        (
            cutoff.map(|it| format!("priorityCutoff={it}")),
            "Your autoscaler treats pods below this as expendable.",
        ),
        (
            flag(is_hasty, "taintGate.autoscalerLooksAgain=false"),
            "Your autoscaler does not look at a node again after its taint.",
        ),
        (
            flag(has_jobs && !before.let_finish, "letFinish.enabled=true"),
            "Hold a job's eviction until it has finished.",
        ),
        (
            flag(has_plain_jobs && !before.let_finish_jobs, "letFinish.jobs=true"),
            "Do that for every job, with no annotation.",
        ),
        (
            cordon_limit.map(|it| format!("letFinish.cordonLimit={}", as_value(it))),
            "Stop waiting before your node upgrades give up.",
        ),
        (flag(fails_open, "letFinish.failOpen=true"), "Let lastcall's only node be drained."),
        (
            flag(drops_budget, "disruptionBudget.enabled=false"),
            "Let lastcall's last replica be evicted from its only node.",
        ),
        (
            flag(
                facts.would_gain_by_replacing && !before.replace_first,
                "replaceFirst.enabled=true",
            ),
            "Start a pod's replacement before it is evicted. First annotate any that must never run twice lastcall.internal/replace-first=false.",
        ),
    ];
    (values.into_iter().filter_map(|(set, why)| Some(Value { set: set?, why })).collect(), caveats)
}

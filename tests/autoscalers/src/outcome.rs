//! A run's result, as it is stored.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lastcall_tests::timeline::{Figures, Total};
use serde::{Deserialize, Serialize};

use crate::cell::{Cell, Scenario, Variant};

/// The gates and decisions of `lastcall_admissions_total` that slow something down.
pub const ANSWERS: [(&str, &str); 7] = [
    ("placement", "denied"),
    ("taint", "denied"),
    ("taint", "held"),
    ("deletion", "denied"),
    ("deletion", "held"),
    ("eviction", "denied"),
    ("eviction", "held"),
];

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub cell: Cell,
    pub seed: u64,
    pub figures: Figures,
    /// Empty without lastcall.
    pub audit: Vec<Total>,
    /// How often lastcall gave each of [`ANSWERS`], under keys such as `taint denied`.
    pub answers: BTreeMap<String, f64>,
    /// The share of the whole machine's CPU time that was used meanwhile.
    pub machine_busy: f64,
}

impl Outcome {
    pub fn read_all(directory: &Path) -> Result<Vec<Self>> {
        let mut outcomes: Vec<Self> = Vec::new();
        let entries = std::fs::read_dir(directory);
        for entry in entries.with_context(|| format!("read {}", directory.display()))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                let outcome = serde_json::from_slice(&std::fs::read(&path)?);
                outcomes.push(outcome.with_context(|| format!("read {}", path.display()))?);
            }
        }
        ensure!(!outcomes.is_empty(), "{} holds no result", directory.display());
        outcomes.sort_by_key(|outcome| outcome.seed);
        Ok(outcomes)
    }
}

pub type ByVariant<'a> = BTreeMap<Variant, Vec<&'a Outcome>>;

pub fn by_scenario(outcomes: &[Outcome]) -> BTreeMap<Scenario, ByVariant<'_>> {
    let mut groups = BTreeMap::<_, ByVariant>::new();
    for outcome in outcomes {
        let Cell { scenario, variant } = outcome.cell;
        groups.entry(scenario).or_default().entry(variant).or_default().push(outcome);
    }
    groups
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, n), value| (sum + value, n + 1.0));
    sum / count
}

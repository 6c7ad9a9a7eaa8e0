//! Which workloads a scale-down is likely to kill, by owner. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use lastcall_rules::Config;
use lastcall_rules::Pod;
use lastcall_rules::pod::Flag;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

/// Past this, a namespace's further owners are counted together.
const MAX_OWNERS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Risk {
    ToleratesTaint,
    NamesItsNode,
    OtherScheduler,
    UnprotectedJob,
}

impl Risk {
    pub fn words(self) -> &'static str {
        match self {
            Self::ToleratesTaint => "tolerates scale-down taints",
            Self::NamesItsNode => "sets spec.nodeName",
            Self::OtherScheduler => "uses another scheduler",
            Self::UnprotectedJob => "a drain would kill the job",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct AtRisk {
    pub namespace: String,
    pub owner: String,
    pub pods: usize,
    pub risks: BTreeSet<Risk>,
}

pub struct ScannedPod {
    pod: Pod,
    placing: Placing,
}

/// How the pod gets its node, which no gate needs to know.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Placing {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    scheduler_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    managed_fields: Vec<Writer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Writer {
    #[serde(rename = "fieldsV1")]
    fields: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:spec")]
    spec: SpecFields,
}

/// A Binding leaves no such mark, so this field has one only if the pod's author set it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct SpecFields {
    #[serde(rename = "f:nodeName")]
    node_name: Option<IgnoredAny>,
}

impl<'de> Deserialize<'de> for ScannedPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let pod = serde_json::from_str(json).map_err(D::Error::custom)?;
        Ok(Self { pod, placing: serde_json::from_str(json).unwrap_or_default() })
    }
}

impl ScannedPod {
    fn risks(&self, settings: &Config) -> BTreeSet<Risk> {
        let Self { pod, placing: Placing { metadata, spec } } = self;
        let mut keys = settings.taints.terminating.iter().chain(&settings.taints.draining);
        let marks = pod.metadata.annotations;
        let is_marked = pod.must_not_be_disrupted()
            || marks.let_finish.is_some()
            || matches!(marks.safe_to_evict, Some(Flag::False | Flag::OnCompletion));
        let risks = [
            (Risk::ToleratesTaint, keys.any(|key| pod.tolerates(key, None, "NoSchedule"))),
            (
                Risk::NamesItsNode,
                metadata.managed_fields.iter().any(|by| by.fields.spec.node_name.is_some()),
            ),
            (Risk::OtherScheduler, !matches!(&*spec.scheduler_name, "" | "default-scheduler")),
            (Risk::UnprotectedJob, pod.runs_to_completion() && !is_marked),
        ];
        risks.into_iter().filter_map(|(risk, applies)| applies.then_some(risk)).collect()
    }
}

#[derive(Default)]
pub struct Risks {
    pub pods: usize,
    owners: BTreeMap<(String, String), (usize, BTreeSet<Risk>)>,
}

impl Risks {
    pub fn count(&mut self, scanned: &ScannedPod, settings: &Config, now: Timestamp) {
        self.pods += 1;
        // A finished pod shows what its owner's next one will be like.
        let mut running = scanned.pod.clone();
        running.status.phase.clear();
        let risks = scanned.risks(settings);
        if risks.is_empty() || !settings.workload.is_workload(&running, now) {
            return;
        }
        let owner = running.owner().unwrap_or_else(|| "(none)".into());
        let mut key = (running.metadata.namespace, owner);
        if self.owners.len() >= MAX_OWNERS && !self.owners.contains_key(&key) {
            key.1 = "(others)".into();
        }
        let (pods, known) = self.owners.entry(key).or_default();
        *pods += 1;
        known.extend(risks);
    }

    /// Those with most pods come first.
    pub fn by_owner(self) -> Vec<AtRisk> {
        let row = |((namespace, owner), (pods, risks))| AtRisk { namespace, owner, pods, risks };
        let mut rows: Vec<_> = self.owners.into_iter().map(row).collect();
        rows.sort_by_key(|row| Reverse(row.pods));
        rows
    }
}

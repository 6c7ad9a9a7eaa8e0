//! Which workloads a scale-down is likely to kill, by owner. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::departures::outlook::Around;
use lastcall_rules::pods::annotations::{LET_FINISH_ANNOTATION, LONGEST_RUN, LetFinish};
use lastcall_rules::pods::pod::PodStatus;
use lastcall_rules::selector::Labels;
use lastcall_rules::{Config, Departure, Outlook, Pod, outlook};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::cluster::namespaces::Namespaces;

/// Past this, a namespace's further owners are counted together.
const MAX_OWNERS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Risk {
    ToleratesTaint,
    NamesItsNode,
    OtherScheduler,
    UnprotectedJob,
    OutlastsLimit,
    LooksEndless,
}

impl AtRisk {
    pub fn words(&self, risk: Risk) -> String {
        let annotate = |value: &str| format!("annotate it {LET_FINISH_ANNOTATION}={value}");
        match risk {
            Risk::ToleratesTaint => "tolerates scale-down taints".into(),
            Risk::NamesItsNode => "sets spec.nodeName".into(),
            Risk::OtherScheduler => "uses another scheduler".into(),
            Risk::UnprotectedJob => "a drain would kill the job".into(),
            Risk::OutlastsLimit => format!(
                "would outlast letFinish.limit, so {}",
                annotate(&format!("{}h", self.let_finish_hours.unwrap_or_default()))
            ),
            Risk::LooksEndless => {
                format!("has run for over a week and looks endless, so {}", annotate("false"))
            }
        }
    }
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AtRisk {
    pub namespace: String,
    pub owner: String,
    pub pods: usize,
    pub risks: BTreeSet<Risk>,
    /// What its running jobs have done so far, and a drain would throw away.
    pub work_hours: f64,
    /// Twice what its oldest job has run for, if that is past the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub let_finish_hours: Option<u64>,
    /// It has an unprotected job that is not annotated to be waited for.
    #[serde(skip)]
    pub has_plain_jobs: bool,
}

pub struct ScannedPod {
    pub pod: Pod,
    pub labels: Labels,
    has_other_scheduler: bool,
}

impl<'de> Deserialize<'de> for ScannedPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
            spec: Spec,
        }
        #[derive(Deserialize)]
        struct Metadata {
            #[serde(default)]
            labels: Labels,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec {
            scheduler_name: String,
        }
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let Object { metadata, spec } = serde_json::from_str(json).map_err(D::Error::custom)?;
        Ok(Self {
            pod: serde_json::from_str(json).map_err(D::Error::custom)?,
            labels: metadata.labels,
            has_other_scheduler: spec.scheduler_name != "default-scheduler",
        })
    }
}

/// What a pod's risks rest on besides the pod.
pub struct Setting<'a> {
    /// As it is in force.
    pub config: &'a Config,
    pub namespaces: &'a Namespaces,
    /// One for each way in which this cluster's nodes are drained.
    pub departures: Vec<Departure>,
    pub audited_nodes: HashSet<String>,
    /// The owners of Jobs, by the Job's namespace and `Job/name`.
    pub top_owners: HashMap<(String, String), String>,
    pub now: Timestamp,
}

impl Setting<'_> {
    pub fn is_enforced(&self, pod: &Pod) -> bool {
        !self.config.audit && !self.audited_nodes.contains(&pod.spec.node_name)
    }

    fn would_kill(&self, job: &Pod) -> bool {
        let enforced = self.is_enforced(job);
        let around =
            Around { namespace: self.namespaces.of(self.config, job), ..Around::default() };
        self.departures.iter().any(|departure| {
            let departure = departure.with_enforcement(enforced);
            matches!(
                outlook(self.config, &departure, job, around, self.now),
                Outlook::Evicted(_) | Outlook::Dies(_)
            )
        })
    }
}

#[derive(Default)]
pub struct Risks {
    pub pods: usize,
    owners: BTreeMap<(String, String), AtRisk>,
}

impl Risks {
    pub fn count(
        &mut self,
        ScannedPod { mut pod, has_other_scheduler, .. }: ScannedPod,
        setting: &Setting<'_>,
    ) {
        self.pods += 1;
        let Setting { config, now, .. } = setting;
        let start_time = pod.status.start_time.filter(|_| pod.is_at_work());
        let age = start_time.map(|start| now.duration_since(start).try_into().unwrap_or_default());
        let (age, is_finished): (Duration, _) = (age.unwrap_or_default(), pod.is_finished());
        // A pod that is not running shows what its owner's next one will be like.
        pod.status = PodStatus {
            phase: "Running".into(),
            start_time: start_time.or(Some(*now)),
            ..PodStatus::default()
        };
        pod.metadata.deletion_timestamp = None;
        let mut keys = config.taints.terminating.iter().chain(&config.taints.draining);
        let annotation = pod.metadata.annotations.let_finish;
        let is_job = pod.is_job() && annotation != Some(LetFinish::No);
        let is_endless = is_job && age > LONGEST_RUN;
        let limit = match annotation {
            Some(LetFinish::ForSeconds(run)) => Duration::from_secs(run.into()),
            _ => config.gates.let_finish_limit,
        };
        let outlasts = is_job && !is_endless && age > limit;
        let is_unprotected = is_job && !is_endless && setting.would_kill(&pod);
        let risks = [
            (Risk::ToleratesTaint, keys.any(|key| pod.tolerates(key, None, "NoSchedule"))),
            (Risk::NamesItsNode, pod.metadata.named_its_node),
            (Risk::OtherScheduler, has_other_scheduler),
            (Risk::UnprotectedJob, is_unprotected),
            (Risk::OutlastsLimit, outlasts),
            (Risk::LooksEndless, is_endless),
        ];
        if risks.iter().all(|(_, applies)| !applies) || !config.workload.is_workload(&pod, *now) {
            return;
        }
        let owner = pod.owner().unwrap_or_else(|| format!("Pod/{}", pod.metadata.name));
        let mut key = (pod.metadata.namespace, owner);
        match setting.top_owners.get(&key) {
            Some(top) => key.1.clone_from(top),
            // Nothing will run it again.
            None if is_finished => return,
            None => {}
        }
        if self.owners.len() >= MAX_OWNERS && !self.owners.contains_key(&key) {
            key.1 = "(others)".into();
        }
        let row = self.owners.entry(key).or_default();
        row.pods += usize::from(!is_finished);
        row.risks.extend(risks.into_iter().filter_map(|(risk, applies)| applies.then_some(risk)));
        row.has_plain_jobs |= is_unprotected && annotation.is_none();
        if is_unprotected || outlasts {
            row.work_hours += age.as_secs_f64() / 3600.0;
        }
        let hours = (2 * age).min(LONGEST_RUN).as_secs().saturating_add(1800) / 3600;
        row.let_finish_hours = row.let_finish_hours.max(outlasts.then_some(hours.max(1)));
    }

    /// Those with most work at risk come first, and then those with most pods.
    pub fn by_owner(self) -> Vec<AtRisk> {
        let row = |((namespace, owner), row)| AtRisk { namespace, owner, ..row };
        let mut rows: Vec<_> = self.owners.into_iter().map(row).collect();
        rows.sort_by(|a, b| b.work_hours.total_cmp(&a.work_hours).then(b.pods.cmp(&a.pods)));
        rows
    }
}

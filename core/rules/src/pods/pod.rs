//! The few fields of a Pod that decisions rest on. Everything else is skipped while decoding.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::affinity::{Affinity, HOSTNAME, Spread};
use super::annotations::{Annotations, DoNotDisrupt, Flag};
use super::containers::{ContainerStatus, RestartRules};
use super::kinds::Duty;
use super::labels::Labels;
use super::volumes::Volume;
use crate::selector;
use crate::time::later;

const DEFAULT_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: PodMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodMeta {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub creation_timestamp: Option<Timestamp>,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub deletion_timestamp: Option<Timestamp>,
    pub annotations: Annotations,
    pub labels: Labels,
    pub owner_references: Vec<Owner>,
    /// It was created with `spec.nodeName`. A Binding leaves no trace in the managed fields.
    #[serde(rename = "managedFields", deserialize_with = "names_a_node")]
    pub named_its_node: bool,
}

/// Which pod is meant. A placement may leave the UID out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PodId {
    pub namespace: Box<str>,
    pub name: Box<str>,
    pub uid: Option<Box<str>>,
}

impl PodId {
    /// Whether this names exactly that pod, and not just its namesake.
    pub fn is(&self, pod: &Pod) -> bool {
        self.uid.as_deref() == Some(&pod.metadata.uid)
    }
}

impl std::fmt::Display for PodId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: Box<str>,
    pub kind: String,
    pub name: String,
    pub uid: Box<str>,
    pub controller: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub priority: Option<i32>,
    pub restart_policy: String,
    pub termination_grace_period_seconds: Option<i64>,
    pub tolerations: Vec<Toleration>,
    pub node_selector: selector::Labels,
    pub affinity: Option<Box<Affinity>>,
    pub topology_spread_constraints: Box<[Spread]>,
    pub scheduling_gates: Box<[SchedulingGate]>,
    pub volumes: Box<[Volume]>,
    pub containers: RestartRules,
    pub init_containers: RestartRules,
    /// Stands for the selector and the affinity of a pod that was [slimmed](Pod::slimmed).
    #[serde(skip)]
    pub selects_one_node: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub start_time: Option<Timestamp>,
    pub phase: String,
    pub reason: Box<str>,
    pub conditions: Vec<Condition>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub container_statuses: Vec<ContainerStatus>,
    /// What its [supervisor](Pod::supervisor) says, if that has been read.
    #[serde(skip)]
    pub duty: Duty,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct SchedulingGate {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub last_transition_time: Option<Timestamp>,
}

/// Users can set these times to anything. One odd pod must not make a whole list unreadable, and
/// the far future is the cautious reading: not stuck yet, and recent.
pub(crate) fn far_future_if_unreadable<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Timestamp>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.map(|text| text.parse().unwrap_or(Timestamp::MAX)))
}

fn names_a_node<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(Box::<RawValue>::deserialize(deserializer)?.get().contains(r#""f:nodeName""#))
}

impl Pod {
    pub fn id(&self) -> PodId {
        PodId {
            namespace: self.metadata.namespace.as_str().into(),
            name: self.metadata.name.as_str().into(),
            uid: Some(self.metadata.uid.as_str().into()),
        }
    }

    /// The pod as it will be once a Binding with these annotations has been stored.
    pub fn with_annotations(&self, annotations: Annotations) -> Self {
        let mut pod = self.clone();
        pod.metadata.annotations = annotations.over(pod.metadata.annotations);
        pod
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    /// Its controller as people know it: `Deployment/web`, and not that one's `ReplicaSet`.
    pub fn owner(&self) -> Option<String> {
        let Owner { kind, name, .. } = self.controller()?;
        let hash = self.metadata.labels.template_hash.as_deref().filter(|_| kind == "ReplicaSet");
        let owner = match hash.and_then(|hash| name.strip_suffix(hash)?.strip_suffix('-')) {
            Some(deployment) => format!("Deployment/{deployment}"),
            None => format!("{kind}/{name}"),
        };
        Some(crate::text::plain(&owner, 320))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// A mirror pod or a daemon.
    pub fn is_part_of_its_node(&self) -> bool {
        let Annotations { mirror, daemon, .. } = self.metadata.annotations;
        mirror.is_some()
            || daemon == Some(Flag::True)
            || self.controller().is_some_and(|owner| owner.kind == "DaemonSet")
    }

    /// Whether its controller is one of Kubernetes' own.
    pub fn has_built_in_controller(&self) -> bool {
        self.controller()
            .is_some_and(|it| matches!(&*it.api_version, "v1" | "apps/v1" | "batch/v1"))
    }

    /// The names of its persistent volume claims.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.spec.volumes.iter().filter_map(|volume| volume.claim(&self.metadata.name))
    }

    /// The same, less those that are made for this pod alone.
    pub fn lasting_claims(&self) -> impl Iterator<Item = &str> {
        self.spec.volumes.iter().filter_map(Volume::lasting_claim)
    }

    /// Whether it keeps its like out of its zone, or of any other group of nodes.
    pub fn is_spread_over_zones(&self) -> bool {
        self.spec.affinity.as_deref().is_some_and(Affinity::repels_beyond_its_node)
            || self.spec.topology_spread_constraints.iter().any(Spread::binds_beyond_its_node)
    }

    /// `None` unless it is Ready, and is staying.
    pub fn ready_since(&self) -> Option<Timestamp> {
        let mut conditions = self.status.conditions.iter();
        let ready = conditions.find(|it| it.kind == "Ready" && it.status == "True");
        let ready = ready.filter(|_| !(self.is_terminating() || self.is_finished()))?;
        Some(ready.last_transition_time.unwrap_or_default())
    }

    /// Whether a required pod affinity ties it to one node.
    pub fn follows_a_pod(&self) -> bool {
        self.spec.affinity.as_deref().is_some_and(Affinity::follows_a_pod)
    }

    /// Whether that does, or one of its volumes could.
    pub fn may_be_tied(&self) -> bool {
        self.follows_a_pod() || self.claims().next().is_some()
    }

    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.metadata.owner_references.iter().any(|owner| owner.kind == kind)
    }

    /// When it has run for this long, if it has started.
    pub fn has_run_for(&self, seconds: u32) -> Option<Timestamp> {
        let start = self.status.start_time.or_else(|| self.arrived_at())?;
        Some(later(start, Duration::from_secs(seconds.into())))
    }

    /// Its author's, and never the one that a hand-over has set.
    fn do_not_disrupt(&self) -> Option<DoNotDisrupt> {
        let Annotations { do_not_disrupt, hand_over, .. } = self.metadata.annotations;
        let is_lastcalls = hand_over.is_some_and(|it| it.set_do_not_disrupt);
        do_not_disrupt.filter(|it| !(is_lastcalls && matches!(it, DoNotDisrupt::ForSeconds(_))))
    }

    /// When its `do-not-disrupt` annotation stops protecting it.
    pub fn undisrupted_until(&self) -> Option<Timestamp> {
        match self.do_not_disrupt()? {
            DoNotDisrupt::No => None,
            DoNotDisrupt::Yes => Some(Timestamp::MAX),
            DoNotDisrupt::ForSeconds(seconds) => self.has_run_for(seconds),
        }
    }

    /// The end of its wait, as lastcall has stored it.
    pub fn wait_ends(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.metadata.annotations.wait_ends?.get().into()).ok()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it can run on one node only.
    pub fn is_pinned(&self) -> bool {
        self.metadata.named_its_node
            || self.spec.selects_one_node
            || self.spec.node_selector.contains_key(HOSTNAME)
            || self.spec.affinity.as_ref().is_some_and(|affinity| affinity.names_one_node())
    }

    /// Pinned, and with no controller: a mount pod, a debug pod or a clean-up pod.
    pub fn is_helper(&self) -> bool {
        self.is_pinned() && self.controller().is_none()
    }

    /// A daemon or a helper, which a job on its node may depend on.
    pub fn serves_its_neighbours(&self) -> bool {
        (self.is_part_of_its_node() || self.is_helper())
            && self.metadata.annotations.mirror.is_none()
    }

    pub fn grace(&self) -> Duration {
        let seconds = self.spec.termination_grace_period_seconds;
        seconds.map_or(DEFAULT_GRACE, |seconds| Duration::from_secs(seconds.max(0).unsigned_abs()))
    }

    /// Drops what no decision about a bound pod needs, for one that is kept in memory.
    pub fn slimmed(mut self) -> Self {
        self.spec.selects_one_node = self.is_pinned();
        (self.spec.node_selector, self.spec.affinity, self.spec.volumes) = Default::default();
        self.spec.topology_spread_constraints = Box::default();
        self.spec.tolerations.retain(|toleration| toleration.effect != "NoExecute");
        self.spec.tolerations.shrink_to_fit();
        let (conditions, labels) = (&mut self.status.conditions, &self.metadata.labels);
        conditions.retain(|one| match &*one.kind {
            "Ready" => labels.template_hash.is_some(),
            kind => matches!(kind, "PodScheduled" | "DisruptionTarget"),
        });
        conditions.shrink_to_fit();
        self.status.container_statuses.shrink_to_fit();
        self.metadata.owner_references.shrink_to_fit();
        self
    }

    /// When the pod got its node.
    pub fn arrived_at(&self) -> Option<Timestamp> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.kind == "PodScheduled" && condition.status == "True")
            .and_then(|condition| condition.last_transition_time)
            .or(self.metadata.creation_timestamp)
    }

    /// Whether a drain that follows this `NoSchedule` taint would not simply evict the pod. With
    /// no value given, a toleration for any value counts.
    pub fn resists_drain(&self, key: &str, value: Option<&str>) -> bool {
        self.must_not_be_disrupted() || self.tolerates(key, value, "NoSchedule")
    }

    /// Whether it is marked `do-not-disrupt`, if only for a time.
    pub fn must_not_be_disrupted(&self) -> bool {
        self.do_not_disrupt().is_some_and(|value| value != DoNotDisrupt::No)
    }

    /// Whether a toleration names this key, and so is meant for it.
    pub fn names_taint(&self, key: &str) -> bool {
        self.spec.tolerations.iter().any(|one| one.key == key && one.effect != "NoExecute")
    }

    /// With no value given, a toleration for any value counts.
    pub fn tolerates(&self, key: &str, value: Option<&str>, effect: &str) -> bool {
        self.spec.tolerations.iter().any(|toleration| {
            (toleration.effect.is_empty() || toleration.effect == effect)
                && (toleration.key.is_empty() || toleration.key == key)
                && (toleration.operator == "Exists" || value.is_none_or(|v| v == toleration.value))
        })
    }

    /// Whether Karpenter would call a node with this pod occupied. It knows nothing of priorities
    /// or of lastcall's annotations.
    pub fn occupies_for_karpenter(&self) -> bool {
        let is_active = !self.is_finished() && self.metadata.deletion_timestamp.is_none();
        let comes_back =
            self.metadata.deletion_timestamp.is_some() && self.is_owned_by("StatefulSet");
        let is_static = self.is_owned_by("Node") || self.metadata.annotations.mirror.is_some();
        (is_active || comes_back) && !self.is_owned_by("DaemonSet") && !is_static
    }
}

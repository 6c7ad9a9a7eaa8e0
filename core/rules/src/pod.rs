//! The few fields of a Pod that decisions rest on. Everything else is skipped while decoding.

use jiff::Timestamp;
use serde::Deserialize;

use crate::patience::LetFinish;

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
    pub annotations: Marks,
    pub labels: Labels,
    pub owner_references: Vec<Owner>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Labels {
    #[serde(rename = "lastcall.internal/companion-of")]
    pub companion_of: Option<Box<str>>,
    #[serde(rename = "pod-template-hash")]
    pub template_hash: Option<Box<str>>,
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

/// The annotations that matter. `None` means that the key is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Marks {
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<Flag>,
    #[serde(rename = "cluster-autoscaler.kubernetes.io/daemonset-pod")]
    pub daemon: Option<Flag>,
    #[serde(rename = "lastcall.internal/expendable")]
    pub expendable: Option<Flag>,
    #[serde(rename = "cluster-autoscaler.kubernetes.io/safe-to-evict")]
    pub safe_to_evict: Option<Flag>,
    #[serde(rename = "karpenter.sh/do-not-disrupt")]
    pub do_not_disrupt: Option<Flag>,
    #[serde(rename = "lastcall.internal/let-finish")]
    pub let_finish: Option<LetFinish>,
}

/// An annotation's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
pub enum Flag {
    True,
    False,
    #[serde(rename = "on-completion")]
    OnCompletion,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub kind: String,
    pub name: String,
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
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    #[serde(deserialize_with = "far_future_if_unreadable")]
    pub last_transition_time: Option<Timestamp>,
}

/// Users can set these times to anything. One odd pod must not make a whole list unreadable, and
/// the far future is the cautious reading: not stuck yet, and recent.
fn far_future_if_unreadable<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Timestamp>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.map(|text| text.parse().unwrap_or(Timestamp::MAX)))
}

impl Marks {
    /// The pod's annotations once a Binding with these has been stored.
    pub fn over(self, pod: Self) -> Self {
        Self {
            mirror: self.mirror.or(pod.mirror),
            daemon: self.daemon.or(pod.daemon),
            expendable: self.expendable.or(pod.expendable),
            safe_to_evict: self.safe_to_evict.or(pod.safe_to_evict),
            do_not_disrupt: self.do_not_disrupt.or(pod.do_not_disrupt),
            let_finish: self.let_finish.or(pod.let_finish),
        }
    }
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
    pub fn with_marks(&self, marks: Marks) -> Self {
        let mut pod = self.clone();
        pod.metadata.annotations = marks.over(pod.metadata.annotations);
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
        let marks = self.metadata.annotations;
        marks.mirror.is_some()
            || marks.daemon == Some(Flag::True)
            || self.controller().is_some_and(|owner| owner.kind == "DaemonSet")
    }

    pub fn runs_to_completion(&self) -> bool {
        matches!(self.spec.restart_policy.as_str(), "Never" | "OnFailure")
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

    /// Karpenter also takes a duration here, so anything but "false" may hold its drain.
    pub fn must_not_be_disrupted(&self) -> bool {
        self.metadata.annotations.do_not_disrupt.is_some_and(|flag| flag != Flag::False)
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
        let is_owned_by =
            |kind: &str| self.metadata.owner_references.iter().any(|o| o.kind == kind);
        let is_active = !self.is_finished() && self.metadata.deletion_timestamp.is_none();
        let comes_back = self.metadata.deletion_timestamp.is_some() && is_owned_by("StatefulSet");
        let is_static = is_owned_by("Node") || self.metadata.annotations.mirror.is_some();
        (is_active || comes_back) && !is_owned_by("DaemonSet") && !is_static
    }
}

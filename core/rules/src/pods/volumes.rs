//! A pod's claims, and the volumes that tie it to one node.

use serde::Deserialize;

use super::affinity::Required;

/// One of a pod's volumes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    name: Box<str>,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<Ephemeral>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Ephemeral {}

impl Volume {
    /// The name of its claim, if it has one, in the pod with this name.
    pub(super) fn claim(&self, pod: &str) -> Option<String> {
        let own = || self.ephemeral.as_ref().map(|_| format!("{pod}-{}", self.name));
        self.lasting_claim().map(str::to_owned).or_else(own)
    }

    pub(super) fn lasting_claim(&self) -> Option<&str> {
        self.persistent_volume_claim.as_ref().map(|it| &*it.claim_name)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeClaim {
    pub spec: ClaimSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    /// Empty until it is bound.
    pub volume_name: String,
    access_modes: Vec<String>,
}

impl VolumeClaim {
    /// Whether two nodes can mount it at once.
    pub fn is_shared(&self) -> bool {
        self.spec.access_modes.iter().any(|it| matches!(&**it, "ReadWriteMany" | "ReadOnlyMany"))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PersistentVolume {
    spec: VolumeSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    node_affinity: Option<VolumeAffinity>,
}

#[derive(Debug, Deserialize)]
struct VolumeAffinity {
    required: Option<Required>,
}

impl PersistentVolume {
    /// Whether only one node can use it. A storage driver may give that node's name under a label
    /// of its own, so `is_node` says whether a value is one.
    pub fn is_on_one_node(&self, is_node: impl Fn(&str) -> bool) -> bool {
        let required = self.spec.node_affinity.as_ref().and_then(|it| it.required.as_ref());
        required.is_some_and(|required| required.names_one_node(is_node))
    }
}

//! Which taints close a node, and what their owners do next.

use serde::{Deserialize, Serialize};

use crate::removers::{DRAIN_TAINT, REMOVERS, Remover, TaintKind};

/// What a pod tolerates to land on a cordoned node.
pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

/// The keys of the closing taints.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct TaintKeys {
    pub terminating: Vec<String>,
    pub draining: Vec<String>,
    pub involuntary: Vec<String>,
}

impl Taint {
    pub fn no_schedule(key: &str, value: &str) -> Self {
        Self { key: key.into(), value: value.into(), effect: "NoSchedule".into(), time_added: None }
    }
}

impl Default for TaintKeys {
    fn default() -> Self {
        let keys = |kind: TaintKind| {
            let rows = REMOVERS.iter().filter(|row| row.kind == kind);
            let keys = rows.flat_map(|row| row.taints).filter(|key| **key != DRAIN_TAINT);
            keys.map(ToString::to_string).collect()
        };
        Self {
            terminating: keys(TaintKind::Terminating),
            draining: keys(TaintKind::Draining),
            involuntary: keys(TaintKind::Involuntary),
        }
    }
}

impl TaintKeys {
    pub fn kind_of_key(&self, key: &str) -> Option<TaintKind> {
        [
            (&self.involuntary, TaintKind::Involuntary),
            (&self.terminating, TaintKind::Terminating),
            (&self.draining, TaintKind::Draining),
        ]
        .into_iter()
        .find_map(|(keys, kind)| keys.iter().any(|known| known == key).then_some(kind))
        .or((key == DRAIN_TAINT).then_some(TaintKind::Draining))
    }

    /// The owner of a closing taint.
    pub fn remover(&self, key: &str) -> Option<&'static Remover> {
        self.kind_of_key(key).map(|kind| Remover::of_taint(key, kind))
    }

    /// `None` for a taint that does not close a node.
    pub fn kind_of(&self, taint: &Taint) -> Option<TaintKind> {
        self.kind_of_key(&taint.key).filter(|_| taint.effect != "PreferNoSchedule")
    }
}

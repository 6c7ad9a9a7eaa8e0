//! The labels on a pod that matter.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::kinds::Kind;

/// On a pod that is handed over to its Deployment, until its replacement is available.
pub const BEING_REPLACED_LABEL: &str = "lastcall.internal/being-replaced";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels {
    pub companion_of: Option<Box<str>>,
    pub template_hash: Option<Box<str>>,
    pub(super) being_replaced: bool,
    /// The row of the table of workloads that one of them gives away.
    pub(super) kind: Option<&'static Kind>,
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Labels {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of labels")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((key, value)) = map.next_entry::<Box<str>, Box<str>>()? {
            match &*key {
                "lastcall.internal/companion-of" => self.companion_of = Some(value),
                "pod-template-hash" => self.template_hash = Some(value),
                BEING_REPLACED_LABEL => self.being_replaced = true,
                key => self.kind = self.kind.or_else(|| Kind::labelled(key, &value)),
            }
        }
        Ok(self)
    }
}

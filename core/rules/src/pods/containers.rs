//! Which of a pod's containers have ended, and whether they may start again.

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub(super) name: Box<str>,
    pub(super) state: ContainerState,
    pub restart_count: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub(super) struct ContainerState {
    running: Option<Running>,
    pub(super) terminated: Option<Terminated>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Running {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Terminated {
    pub(super) exit_code: i64,
    pub(super) reason: Box<str>,
}

/// Whether any of a list of containers says for itself when it is restarted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RestartRules {
    pub(super) has_policy: bool,
    pub(super) has_rules: bool,
}

impl<'de> Deserialize<'de> for RestartRules {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Container {
            restart_policy: Option<IgnoredAny>,
            restart_policy_rules: Option<IgnoredAny>,
        }
        let all = Option::<Vec<Container>>::deserialize(deserializer)?.unwrap_or_default();
        Ok(Self {
            has_policy: all.iter().any(|it| it.restart_policy.is_some()),
            has_rules: all.iter().any(|it| it.restart_policy_rules.is_some()),
        })
    }
}

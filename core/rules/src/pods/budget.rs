//! A `PodDisruptionBudget`.

use std::fmt;

use serde::{Deserialize, Deserializer};

use super::deployment::{Amount, LabelSelector, Meta};
use crate::selector::{Labels, Selector};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(deserialize_with = "selector")]
    selector: Option<Selector>,
    max_unavailable: Option<Amount>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    disruptions_allowed: i32,
    desired_healthy: i32,
    expected_pods: i32,
}

fn selector<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Selector>, D::Error> {
    Ok(Option::<LabelSelector>::deserialize(from)?.and_then(|it| it.text().parse().ok()))
}

impl Budget {
    pub fn covers(&self, namespace: &str, labels: &Labels) -> bool {
        self.metadata.namespace == namespace
            && self.spec.selector.as_ref().is_some_and(|it| it.matches(labels))
    }

    /// Whether it has `maxUnavailable: 0`, by which an owner says "ask me first".
    pub fn asks_first(&self) -> bool {
        self.spec.max_unavailable.as_ref().is_some_and(Amount::is_zero)
    }

    pub fn keeps_any(&self) -> bool {
        self.status.desired_healthy > 0
    }

    pub fn allows_one_now(&self) -> bool {
        self.status.disruptions_allowed > 0
    }

    /// How many healthy pods it needs, and of how many, if it allows nothing even when all are.
    pub fn needs_every_pod(&self) -> Option<(i32, i32)> {
        let Status { observed_generation, desired_healthy: needed, expected_pods: pods, .. } =
            self.status;
        (observed_generation == self.metadata.generation && pods > 0 && needed >= pods)
            .then_some((needed, pods))
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.metadata.namespace, self.metadata.name)
    }
}

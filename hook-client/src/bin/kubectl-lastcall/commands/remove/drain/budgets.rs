//! Disruption budgets that allow no eviction until someone changes them. The API server enforces the others.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;

use crate::cluster::budgets::covering;
use crate::cluster::pods::NodePod;
use crate::terminal::output::some_of;

#[derive(Debug)]
pub struct Obstacle {
    /// As `namespace/name`.
    pub budgets: String,
    pub message: String,
}

pub fn obstacle(budgets: &[PodDisruptionBudget], pod: &NodePod) -> Option<Obstacle> {
    let covering = covering(budgets, pod);
    let names = covering.iter().map(|b| format!("{}/{}", pod.pod.metadata.namespace, b.name_any()));
    let budgets = some_of(names, covering.len());
    let message = match covering[..] {
        [] => return None,
        [budget] => format!(
            "disruption budget {budgets} can never allow evicting {pod}: it needs {}. \
                 Add a replica, or relax the budget",
            needs_every_pod(budget)?
        ),
        _ => format!(
            "Kubernetes never evicts {pod}, as several disruption budgets cover it: {budgets}"
        ),
    };
    Some(Obstacle { budgets, message })
}

fn needs_every_pod(budget: &PodDisruptionBudget) -> Option<String> {
    let status = budget.status.as_ref()?;
    let (needed, pods) = (status.desired_healthy, status.expected_pods);
    let is_current = status.observed_generation == budget.metadata.generation;
    (is_current && pods > 0 && needed >= pods).then(|| format!("{needed} healthy of {pods}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn budget(namespace: &str, app: &str, needed: i32) -> PodDisruptionBudget {
        from_value(json!({
            "metadata": {"namespace": namespace, "name": "b", "generation": 1},
            "spec": {"selector": {"matchLabels": {"app": app}}},
            "status": {"observedGeneration": 1, "desiredHealthy": needed, "expectedPods": 3,
                "currentHealthy": 1, "disruptionsAllowed": 0},
        }))
        .unwrap()
    }

    #[test]
    fn only_a_budget_that_waiting_cannot_satisfy_is_an_obstacle() {
        let pod = NodePod::from(json!({
            "metadata": {"namespace": "shop", "name": "web", "labels": {"app": "web"}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }));
        let mut edited = budget("shop", "web", 3);
        edited.metadata.generation = Some(2);
        for (budgets, expected) in [
            (vec![budget("shop", "web", 3)], Some("it needs 3 healthy of 3")),
            (vec![budget("shop", "web", 1), budget("shop", "web", 1)], Some("several")),
            (vec![budget("shop", "web", 2)], None),
            (vec![budget("shop", "db", 3), budget("ci", "web", 3)], None),
            (vec![edited], None),
        ] {
            let found = obstacle(&budgets, &pod);
            assert_eq!(found.is_some(), expected.is_some(), "{found:?}");
            assert!(found.zip(expected).is_none_or(|(found, text)| found.message.contains(text)));
        }
    }
}

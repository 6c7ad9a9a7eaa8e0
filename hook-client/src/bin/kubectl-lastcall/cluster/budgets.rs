//! Which disruption budgets have a say in a pod's eviction. No I/O.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};

use super::pods::NodePod;

/// None for a pod that is not ready, which the Eviction API may let go whatever its budget.
pub fn covering<'a>(
    budgets: &'a [PodDisruptionBudget],
    found: &NodePod,
) -> Vec<&'a PodDisruptionBudget> {
    let is_ready =
        found.pod.status.conditions.iter().any(|c| c.kind == "Ready" && c.status == "True");
    let covers = |budget: &&PodDisruptionBudget| {
        let selector = budget.spec.as_ref().and_then(|spec| spec.selector.clone());
        let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
        budget.metadata.namespace.as_ref() == Some(&found.pod.metadata.namespace)
            && selector.is_some_and(|selector| selector.matches(&found.labels))
    };
    budgets.iter().filter(|_| is_ready).filter(covers).collect()
}

/// Those because of which its eviction would be refused now. Several always refuse it.
pub fn refusing<'a>(
    budgets: &'a [PodDisruptionBudget],
    pod: &NodePod,
) -> Vec<&'a PodDisruptionBudget> {
    let allows = |budget: &PodDisruptionBudget| {
        budget.status.as_ref().is_some_and(|it| it.disruptions_allowed > 0)
    };
    match covering(budgets, pod)[..] {
        [budget] if allows(budget) => Vec::new(),
        ref all => all.to_vec(),
    }
}

//! What has a say in a pod's eviction: its disruption budgets, and its Deployment.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::{apps::v1 as apps, core::v1 as core};
use kube::api::ListParams;
use lastcall_rules::Pod;
use lastcall_rules::config::Namespace;
use lastcall_rules::departures::replacement::{LeftAlone, Ties, by_deployment, by_pod};
use lastcall_rules::pods::budget::Budget;
use lastcall_rules::pods::deployment::{Deployment, Meta};
use lastcall_rules::pods::volumes::VolumeClaim;
use lastcall_rules::selector::Labels;
use serde::Deserialize;

use super::api::Cluster;
use crate::terminal::output::some_of;

/// By namespace.
#[derive(Default)]
pub struct Budgets(HashMap<String, Vec<Budget>>);

/// By namespace and name.
#[derive(Default)]
pub struct Deployments {
    all: HashMap<(String, String), Deployment>,
    shared_claims: HashSet<(String, String)>,
}

/// Budgets that allow no eviction of a pod until someone changes them.
pub struct Obstacle {
    /// As `namespace/name`.
    pub budgets: String,
    /// To follow the budgets' names.
    pub how: String,
}

impl Budgets {
    pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<Self> {
        let all = cluster.list::<PodDisruptionBudget, Budget>(namespace, ListParams::default());
        Ok(all.await.context("could not list disruption budgets")?.into_iter().collect())
    }

    /// None for a pod that is not ready, which the Eviction API may let go whatever its budget.
    fn covering(&self, pod: &Pod, labels: &Labels) -> Vec<&Budget> {
        let namespace = &pod.metadata.namespace;
        let all = self.0.get(namespace).filter(|_| pod.ready_since().is_some());
        all.into_iter().flatten().filter(|it| it.covers(namespace, labels)).collect()
    }

    /// Those because of which its eviction would be refused now. Several always refuse it.
    pub fn refusing(&self, pod: &Pod, labels: &Labels) -> Vec<&Budget> {
        match self.covering(pod, labels)[..] {
            [budget] if budget.allows_one_now() => Vec::new(),
            ref all => all.to_vec(),
        }
    }

    /// Whether a budget keeps a drain from evicting all pods like this one at once.
    pub fn keeps_one_of(&self, pod: &Pod, labels: &Labels) -> bool {
        self.covering(pod, labels).iter().any(|it| it.keeps_any())
    }

    /// With `is_replaced`, one more pod is healthy by the time of the eviction.
    pub fn obstacle(&self, pod: &Pod, labels: &Labels, is_replaced: bool) -> Option<Obstacle> {
        let covering = self.covering(pod, labels);
        let how = match covering[..] {
            [] => return None,
            [budget] => {
                let (needed, pods) = budget
                    .needs_every_pod()
                    .filter(|(needed, pods)| !is_replaced || needed > pods)?;
                format!("allows no eviction, as it needs {needed} healthy of {pods}")
            }
            _ => "cover one pod together, and Kubernetes evicts no such pod".to_owned(),
        };
        Some(Obstacle { budgets: some_of(&covering, covering.len()), how })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.budgets.contains(',') { "s" } else { "" };
        write!(f, "disruption budget{plural} {} {}", self.budgets, self.how)
    }
}

impl FromIterator<Budget> for Budgets {
    fn from_iter<I: IntoIterator<Item = Budget>>(budgets: I) -> Self {
        let mut all = Self::default();
        for budget in budgets {
            all.0.entry(budget.metadata.namespace.clone()).or_default().push(budget);
        }
        all
    }
}

impl Deployments {
    pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Claim {
            metadata: Meta,
            #[serde(flatten)]
            claim: VolumeClaim,
        }
        let (key, mut shared_claims) =
            (|it: &Meta| (it.namespace.clone(), it.name.clone()), HashSet::new());
        let keep = |Claim { metadata, claim }| {
            shared_claims.extend(claim.is_shared().then(|| key(&metadata)));
            Ok(())
        };
        let (all, _) = tokio::try_join!(
            cluster.list::<apps::Deployment, Deployment>(namespace, ListParams::default()),
            cluster.each::<core::PersistentVolumeClaim, _>(namespace, ListParams::default(), keep),
        )
        .context("could not list Deployments and claims")?;
        Ok(Self { all: all.into_iter().map(|it| (key(&it.metadata), it)).collect(), shared_claims })
    }

    pub fn of(&self, pod: &Pod) -> Option<&Deployment> {
        self.all.get(&(pod.metadata.namespace.clone(), pod.deployment()?.to_owned()))
    }

    /// Whether `replaceFirst` covers the pod, on a node that can wait.
    pub fn replace_first(
        &self,
        budgets: &Budgets,
        (pod, labels): (&Pod, &Labels),
        namespace: Namespace,
        now: Timestamp,
    ) -> Result<(), LeftAlone> {
        by_pod(pod, namespace, now)?;
        let is_shared = |name: &str| {
            self.shared_claims.contains(&(pod.metadata.namespace.clone(), name.to_owned()))
        };
        let ties = Ties {
            claim: !pod.lasting_claims().all(is_shared),
            budget: budgets.covering(pod, labels).iter().any(|it| it.asks_first()),
        };
        by_deployment(pod, self.of(pod).ok_or(LeftAlone::NoDeployment)?, ties)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn budget(namespace: &str, app: &str, needed: i32, generation: i64) -> Budget {
        from_value(json!({
            "metadata": {"namespace": namespace, "name": "b", "generation": generation},
            "spec": {"selector": {"matchLabels": {"app": app}}},
            "status": {"observedGeneration": 1, "desiredHealthy": needed, "expectedPods": 3},
        }))
        .unwrap()
    }

    #[test]
    fn only_a_budget_that_waiting_cannot_satisfy_is_an_obstacle() {
        let pod = from_value(json!({
            "metadata": {"namespace": "shop", "name": "web"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }));
        let (pod, labels) = (pod.unwrap(), [("app".into(), "web".into())].into());
        let web = |needed| budget("shop", "web", needed, 1);
        for (budgets, is_replaced, expected) in [
            (vec![web(3)], false, Some("it needs 3 healthy of 3")),
            (vec![web(3)], true, None),
            (vec![web(4)], true, Some("it needs 4 healthy of 3")),
            (vec![web(1), web(1)], true, Some("together")),
            (vec![web(2)], false, None),
            (vec![budget("shop", "db", 3, 1), budget("ci", "web", 3, 1)], false, None),
            (vec![budget("shop", "web", 3, 2)], false, None),
        ] {
            let found =
                Budgets::from_iter(budgets).obstacle(&pod, &labels, is_replaced).map(|it| it.how);
            assert_eq!(found.is_some(), expected.is_some(), "{found:?}");
            assert!(found.zip(expected).is_none_or(|(found, text)| found.contains(text)));
        }
    }
}

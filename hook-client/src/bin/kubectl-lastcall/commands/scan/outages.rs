//! Which services a drain would take down, and which budgets would block it. No I/O.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use lastcall_rules::config::Namespace;
use lastcall_rules::departures::replacement::LeftAlone;
use lastcall_rules::selector::Labels;
use lastcall_rules::{Config, Pod};
use serde::Serialize;

use crate::cluster::services::{Budgets, Deployments, Obstacle};

/// Further owners are left out.
const MAX_OWNERS: usize = 50_000;

/// A service whose Ready pods are all on one node.
#[derive(Debug, Serialize)]
pub struct Exposed {
    pub namespace: String,
    pub owner: String,
    pub pods: usize,
    pub node: String,
    #[serde(flatten)]
    pub help: Help,
}

/// A disruption budget that allows no eviction even while all its pods are healthy.
#[derive(Debug, Serialize)]
pub struct Blocker {
    pub budget: String,
    pub problem: String,
    /// The pods that it covers, whose nodes no autoscaler consolidates.
    pub pods: usize,
    #[serde(flatten)]
    pub help: Help,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Help {
    pub replace_first_helps: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why_not: Option<&'static str>,
}

/// One owner's Ready pods. The first stands for them all.
struct Service {
    pods: usize,
    /// `None` if they are on several.
    node: Option<String>,
    /// `None` for pods that are no Deployment's or `StatefulSet`'s.
    covered: Option<Result<(), LeftAlone>>,
    /// lastcall replaces them first as it is set now.
    is_replaced: bool,
    has_budget: bool,
    obstacle: Option<(Obstacle, Help)>,
}

pub struct Outages {
    budgets: Budgets,
    deployments: Deployments,
    services: HashMap<(String, String), Service>,
}

impl From<Result<(), &'static str>> for Help {
    fn from(verdict: Result<(), &'static str>) -> Self {
        Self { replace_first_helps: verdict.is_ok(), why_not: verdict.err() }
    }
}

impl Outages {
    pub fn new(budgets: Budgets, deployments: Deployments) -> Self {
        Self { budgets, deployments, services: HashMap::new() }
    }

    /// `is_enforced` is for the pod's node.
    pub fn count(
        &mut self,
        config: &Config,
        (pod, labels): (&Pod, &Labels),
        (namespace, is_enforced): (Namespace, bool),
        now: Timestamp,
    ) {
        if pod.ready_since().is_none()
            || pod.is_being_replaced()
            || !config.workload.is_workload(pod, now)
        {
            return;
        }
        let key = (
            pod.metadata.namespace.clone(),
            pod.owner().unwrap_or_else(|| format!("Pod/{}", pod.metadata.name)),
        );
        if let Some(service) = self.services.get_mut(&key) {
            service.pods += 1;
            service.node.take_if(|node| *node != pod.spec.node_name);
            return;
        }
        let covered = self.deployments.replace_first(&self.budgets, (pod, labels), namespace, now);
        let obstacle = self.budgets.obstacle(pod, labels, false).map(|obstacle| {
            let is_lifted = self.budgets.obstacle(pod, labels, true).is_none();
            let verdict = covered
                .map_err(LeftAlone::why)
                .and(is_lifted.then_some(()).ok_or("one more healthy pod would not be enough"));
            (obstacle, verdict.into())
        });
        let is_service = pod.deployment().is_some() || pod.is_owned_by("StatefulSet");
        if (is_service || obstacle.is_some()) && self.services.len() < MAX_OWNERS {
            let service = Service {
                pods: 1,
                node: Some(pod.spec.node_name.clone()),
                covered: is_service.then_some(covered),
                is_replaced: covered.is_ok() && config.gates.replace_first && is_enforced,
                has_budget: self.budgets.keeps_one_of(pod, labels),
                obstacle,
            };
            self.services.insert(key, service);
        }
    }

    /// In each list, those that `replaceFirst` cannot help come first, and then the largest.
    pub fn conclude(self) -> (Vec<Exposed>, Vec<Blocker>) {
        let (mut exposed, mut blockers) = (Vec::new(), BTreeMap::new());
        for (
            (namespace, owner),
            Service { pods, node, covered, is_replaced, has_budget, obstacle },
        ) in self.services
        {
            if let Some((Obstacle { budgets, how }, help)) = obstacle {
                let blocker = blockers.entry(budgets.clone()).or_insert(Blocker {
                    budget: budgets,
                    problem: how,
                    pods: 0,
                    help,
                });
                blocker.pods += pods;
                blocker.help = if help.replace_first_helps { blocker.help } else { help };
            } else if let Some((node, covered)) =
                node.zip(covered).filter(|_| !is_replaced && !has_budget)
            {
                exposed.push(Exposed {
                    namespace,
                    owner,
                    pods,
                    node,
                    help: covered.map_err(LeftAlone::why).into(),
                });
            }
        }
        let rank = |help: Help, pods| (help.replace_first_helps, std::cmp::Reverse(pods));
        exposed.sort_by(|a, b| {
            (rank(a.help, a.pods), &a.namespace, &a.owner).cmp(&(
                rank(b.help, b.pods),
                &b.namespace,
                &b.owner,
            ))
        });
        let mut blockers: Vec<_> = blockers.into_values().collect();
        blockers.sort_by_key(|it| rank(it.help, it.pods));
        (exposed, blockers)
    }
}

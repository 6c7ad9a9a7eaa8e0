//! A node with everything that the gates would go by.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::ListParams;
use lastcall_api::ClearanceKind;
use lastcall_client::NodeClearance;
use lastcall_rules::config::Namespace;
use lastcall_rules::departure::Way;
use lastcall_rules::node_claim::{GROUP, NodeClaim, PLURAL};
use lastcall_rules::outlook::{Around, Neighbours};
use lastcall_rules::{Config, Departure, Outlook, Pod, outlook};

use super::explanation::{Context, Explanation};
use crate::cluster::nodes::{self, Node};
use crate::cluster::pods::{self, NodePod};
use crate::history;

pub struct Situation {
    pub node: Node,
    /// As it applies to this node.
    pub config: Config,
    pub departure: Option<Departure>,
    /// Those of callers, which close it.
    pub clearances: Vec<NodeClearance>,
    /// `None` if they could not be read.
    pub pods: Option<Vec<NodePod>>,
    pub budgets: Vec<PodDisruptionBudget>,
}

impl Situation {
    pub async fn read(context: &Context<'_>, node: Node, into: &mut Explanation) -> Self {
        let (Context { cluster, replicas, now, .. }, mut config) =
            (context, context.config.clone());
        let (name, facts) = (&node.metadata.name, node.facts(&config));
        let (pods, budgets, clearances) = tokio::join!(
            pods::on_node(cluster, name),
            cluster.list::<PodDisruptionBudget, _>(None, ListParams::default()),
            async {
                if replicas.live.is_empty() {
                    Ok(Vec::new())
                } else {
                    history::clearances(cluster).await.map(|it| it.items)
                }
            },
        );
        let mut clearances = into.noting(clearances).unwrap_or_default();
        clearances
            .retain(|it| it.node() == name && it.stands() && it.spec.kind() == ClearanceKind::Full);

        let mut departure = Departure::of(&config, &facts, true, *now);
        if departure.as_ref().is_some_and(|it| it.way == Way::Cordon) {
            let others =
                nodes::list(cluster, ListParams::default().fields("spec.unschedulable=false"))
                    .await;
            let has_others = into
                .noting(others)
                .is_none_or(|all| all.iter().any(|it| it.facts(&config).is_in_service()));
            departure = Departure::of(&config, &facts, has_others, *now);
        }
        if let Some(departure) = &mut departure {
            departure.cleared =
                !replicas.live.is_empty() && (departure.cleared || !clearances.is_empty());
            // In audit mode a node has no stamp, so only the replicas know its taint's age.
            departure.lapsed |= !departure.enforced
                && replicas.live.iter().any(|it| it.info.stuck_nodes.contains(name));
            if facts.deleting && departure.remover.held_at_termination.is_some() {
                let claims = into.noting(cluster.list_custom::<NodeClaim>(GROUP, PLURAL).await);
                let claim = claims.into_iter().flatten().find(|it| it.status.node_name == *name);
                departure.deadline = claim.as_ref().and_then(|it| it.metadata.annotations.deadline);
                departure.ungated |= claim.as_ref().is_some_and(NodeClaim::is_ungated);
                config.gates.deletion &= !claim.is_some_and(|it| it.is_past_the_gate());
            }
        }
        let (pods, budgets) = (into.noting(pods), into.noting(budgets).unwrap_or_default());
        Self { node, config, departure, clearances, pods, budgets }
    }

    pub fn is_closed(&self) -> bool {
        self.departure
            .as_ref()
            .is_some_and(|it| (it.enforced || it.cleared) && it.closes(&self.config))
    }

    pub fn with_namespaces(&self, context: &Context<'_>) -> Vec<(&Pod, Namespace)> {
        self.pods
            .iter()
            .flatten()
            .map(|it| (&it.pod, context.namespaces.of(&self.config, &it.pod)))
            .collect()
    }

    /// What becomes of each of its pods in this departure.
    pub fn outlooks(
        &self,
        context: &Context<'_>,
        departure: &Departure,
    ) -> Vec<(&NodePod, Outlook)> {
        let pods = self.with_namespaces(context);
        let neighbours = Neighbours::of(&self.config, departure, pods.iter().copied(), context.now);
        let outlooks = pods.into_iter().map(|(pod, namespace)| {
            outlook(
                &self.config,
                departure,
                pod,
                Around { arrival: None, namespace, neighbours },
                context.now,
            )
        });
        self.pods.iter().flatten().zip(outlooks).collect()
    }
}

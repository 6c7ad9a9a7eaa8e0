//! A node with everything that the gates would go by.

use std::collections::HashMap;

use kube::api::ListParams;
use lastcall_api::ClearanceKind;
use lastcall_client::NodeClearance;
use lastcall_rules::departures::plan::{Plan, Resident, plan};
use lastcall_rules::departures::replacement::{LeftAlone, by_departure};
use lastcall_rules::nodes::sighting::Sighting;
use lastcall_rules::removers::node_claim::{GROUP, NodeClaim, PLURAL};
use lastcall_rules::{Config, Departure, Outlook, Sources, Way};

use super::explanation::{Context, Explanation};
use crate::cluster::nodes::{self, Node};
use crate::cluster::pods::{self, NodePod};
use crate::cluster::services::{Budgets, Deployments};
use crate::history;

pub struct Situation {
    pub node: Node,
    pub config: Config,
    pub departure: Option<Departure>,
    /// Those of callers, which close it.
    pub clearances: Vec<NodeClearance>,
    /// `None` if they could not be read.
    pub pods: Option<Vec<NodePod>>,
    pub budgets: Budgets,
    /// For each pod of a Deployment, by UID. Empty unless `replaceFirst` is on.
    pub replaced_first: HashMap<String, Result<(), LeftAlone>>,
}

impl Situation {
    pub async fn read(context: &Context<'_>, node: Node, into: &mut Explanation) -> Self {
        let Context { cluster, replicas, config, .. } = context;
        let name = &node.metadata.name;
        let (pods, budgets, clearances) =
            tokio::join!(pods::on_node(cluster, name), Budgets::read(cluster, None), async {
                if replicas.live.is_empty() {
                    Ok(Vec::new())
                } else {
                    history::clearances(cluster).await.map(|it| it.items)
                }
            },);
        let mut clearances = into.noting(clearances).unwrap_or_default();
        clearances
            .retain(|it| it.node() == name && it.stands() && it.spec.kind() == ClearanceKind::Full);

        let departure = departure(context, &node, !clearances.is_empty(), into).await;
        let (pods, budgets) = (into.noting(pods), into.noting(budgets).unwrap_or_default());
        let mut replaced_first = HashMap::new();
        let of_deployments = || pods.iter().flatten().filter(|it| it.pod.deployment().is_some());
        if config.gates.replace_first
            && of_deployments().next().is_some()
            && let Some(deployments) = into.noting(Deployments::read(cluster, None).await)
        {
            for NodePod { pod, labels, .. } in of_deployments() {
                let (namespace, now) = (context.namespaces.of(config, pod), context.now);
                let by_node = departure
                    .as_ref()
                    .map_or(Ok(now), |it| by_departure(config, it, pod, namespace, now));
                let verdict = by_node.and_then(|_| {
                    deployments.replace_first(&budgets, (pod, labels), namespace, now)
                });
                replaced_first.insert(pod.metadata.uid.clone(), verdict);
            }
        }
        Self { node, config: config.clone(), departure, clearances, pods, budgets, replaced_first }
    }

    pub fn is_closed(&self) -> bool {
        self.departure.as_ref().is_some_and(|it| it.is_closed(&self.config))
    }

    pub fn plan(&self, context: &Context<'_>, departure: &Departure) -> Plan<'_> {
        // With no drain under way, it says what one that began now would meet.
        let asked = (!departure.is_draining()).then_some(context.now);
        let resident = |pod| Resident {
            asked,
            ..Resident::new(pod, context.namespaces.of(&self.config, pod))
        };
        let residents: Vec<_> = self.pods.iter().flatten().map(|it| resident(&it.pod)).collect();
        plan(&self.config, departure, &residents, context.now)
    }

    /// What becomes of each of its pods in this departure.
    pub fn outlooks(
        &self,
        context: &Context<'_>,
        departure: &Departure,
    ) -> Vec<(&NodePod, Outlook)> {
        let outlooks = self.plan(context, departure).pods.into_iter().map(|it| it.outlook);
        self.pods.iter().flatten().zip(outlooks).collect()
    }
}

/// Reads only what this node's departure rests on.
async fn departure(
    context: &Context<'_>,
    node: &Node,
    cleared: bool,
    into: &mut Explanation,
) -> Option<Departure> {
    let Context { cluster, replicas, config, now, .. } = context;
    let (name, mut facts) = (&node.metadata.name, node.facts(config));
    facts.removal_begun &= !replicas.live.is_empty();
    // In audit mode a node has no stamp, so only the replicas know its taint's age.
    let is_stuck =
        !facts.enforced && replicas.live.iter().any(|it| it.info.stuck_nodes.contains(name));
    let stamp = Sighting::of(&facts, None, config.max_taint_age, *now).stamp.filter(|_| !is_stuck);
    let sources = Sources::of(config, &facts, stamp.as_ref())?;
    let (mut has_others, mut claims) = (true, Vec::new());
    match &sources.way {
        Way::Cordon => {
            let uncordoned = ListParams::default().fields("spec.unschedulable=false");
            let others = into.noting(nodes::list(cluster, uncordoned).await);
            has_others =
                others.is_none_or(|all| all.iter().any(|it| it.facts(config).is_in_service()));
        }
        Way::Taint(taint) => {
            let owner = config.taints.remover(&taint.key);
            if facts.deleting && owner.is_some_and(|it| it.held_at_termination.is_some()) {
                let listed = cluster.list_custom::<NodeClaim>(GROUP, PLURAL).await;
                claims = into.noting(listed).unwrap_or_default();
            }
        }
        Way::Deletion => {}
    }
    let claim = claims.iter().find(|it| it.status.node_name == *name);
    Some(Departure::new(config, Sources { claim, cleared, has_others, ..sources }, *now))
}

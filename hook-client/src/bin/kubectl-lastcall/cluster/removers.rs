//! The removers that can be seen from inside the cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Resource;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use lastcall_rules::removers::node_claim::{GROUP, NodeClaim, PLURAL};
use lastcall_rules::removers::node_pool::{self, NodePool};
use lastcall_rules::removers::{Container, Deadline, GivingUp, Program, REMOVERS, Remover, Trace};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use super::api::Cluster;
use super::nodes::Node;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seen {
    pub remover: &'static Remover,
    /// `None` for one that runs out of sight.
    pub program: Option<Program>,
    /// Where it was seen.
    pub source: String,
}

impl Seen {
    /// Whether it looks at a node again after its taint. `None` if that cannot be told.
    pub fn looks_again(&self) -> Option<bool> {
        let by_row = self.remover.second_look.is_none().then_some(false);
        self.program.as_ref().map_or(by_row, Program::looks_again)
    }

    /// It could look again, and does not.
    pub fn is_hasty(&self) -> bool {
        self.remover.second_look.is_some() && self.looks_again() == Some(false)
    }

    pub fn deadline(&self) -> Option<Deadline> {
        self.program.as_ref().map_or(self.remover.deadline, Program::deadline)
    }

    /// Whether lastcall knows its evictions, and so ends a hold in time for a deadline that does harm.
    pub fn is_heeded(&self) -> bool {
        let is_known =
            self.remover.user.is_some() || (self.program.is_some() && !self.remover.delegates);
        is_known && self.deadline().is_some_and(|it| it.then != GivingUp::Reopens)
    }

    fn version(&self) -> Option<&String> {
        self.program.as_ref()?.tag.as_ref()
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.version().map(|version| format!(" {version}"));
        write!(f, "{}{} ({})", self.remover.name, version.unwrap_or_default(), self.source)
    }
}

impl Serialize for Seen {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        json!({
            "product": self.remover.name.replace(' ', ""),
            "source": self.source,
            "version": self.version(),
            "looksAgain": self.looks_again(),
        })
        .serialize(to)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Controller {
    metadata: OddMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodSpec {
    containers: Vec<Container>,
}

/// Whatever takes this cluster's nodes away.
#[derive(Default)]
pub struct Removers {
    pub seen: Vec<Seen>,
    pub pools: Vec<NodePool>,
    /// How many `NodeClaim`s each pool has with each `terminationGracePeriod`.
    pub graces: BTreeMap<(String, Duration), usize>,
}

impl Removers {
    /// Also those that a cloud runs out of sight, by what they leave on nodes and elsewhere.
    pub async fn find(cluster: &Cluster, nodes: &[Node]) -> Result<Self> {
        let (mut seen, daemons, groups) = tokio::try_join!(
            run_by::<apps::Deployment>(cluster),
            run_by::<apps::DaemonSet>(cluster),
            cluster.call(cluster.kube.list_api_groups()),
        )?;
        let mut others = daemons;
        for remover in REMOVERS {
            let is_on_a_node =
                |key: &&&str| nodes.iter().any(|it| it.metadata.labels.contains_key(**key));
            let by_label = remover.node_labels.iter().find(is_on_a_node);
            let by_trace = match remover.trace {
                Some(Trace::ApiGroup(group)) => {
                    groups.groups.iter().any(|it| it.name == group).then_some("its resources")
                }
                Some(Trace::ConfigMap(name)) => {
                    let map = cluster.get::<ConfigMap, IgnoredAny>(Some("kube-system"), name).await;
                    map.ok().flatten().map(|_| "its ConfigMap in kube-system")
                }
                None => None,
            };
            let source =
                by_trace.map(String::from).or(by_label.map(|key| format!("nodes labelled {key}")));
            others.extend(source.map(|source| Seen { remover, program: None, source }));
        }
        for other in others {
            if seen.iter().all(|known| known.remover != other.remover) {
                seen.push(other);
            }
        }
        let mut found = Self { seen, ..Self::default() };
        if found.seen.iter().any(|it| it.remover == node_pool::OWNER) {
            found.pools = cluster.list_custom(GROUP, node_pool::PLURAL).await?;
            for claim in cluster.list_custom::<NodeClaim>(GROUP, PLURAL).await? {
                let Some(grace) = claim.termination_grace() else { continue };
                *found
                    .graces
                    .entry((claim.pool().unwrap_or_default().to_owned(), grace))
                    .or_default() += 1;
            }
        }
        Ok(found)
    }
}

async fn run_by<K: Resource<DynamicType = ()>>(cluster: &Cluster) -> Result<Vec<Seen>> {
    let mut found = Vec::new();
    let recognise = |Controller { metadata, spec }| {
        found.extend(Program::among(&spec.template.spec.containers).map(|program| Seen {
            remover: program.remover,
            program: Some(program),
            source: format!("{} {}/{}", K::kind(&()), metadata.namespace, metadata.name),
        }));
        Ok(())
    };
    cluster.each::<K, _>(None, ListParams::default(), recognise).await?;
    Ok(found)
}

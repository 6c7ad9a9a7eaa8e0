//! What a Karpenter `NodePool` says about the end of its machines.

use serde::Deserialize;
use serde_json::Value;

use super::table::{Deadline, GivingUp, KARPENTER, Remover};
use crate::text::go_duration;

pub const PLURAL: &str = "nodepools";
/// Whose pools and claims these are.
pub const OWNER: &Remover = &KARPENTER;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Value")]
pub struct NodePool {
    pub name: String,
    pub deadline: Option<Deadline>,
    /// It asks for machines that the cloud may interrupt.
    pub has_spot: bool,
    /// It is static or is being deleted, so it deletes machines and gives no reason.
    pub deletes_unannounced: bool,
    /// The `nodes` of each disruption budget that always applies, such as `10%`.
    budgets: Vec<String>,
}

impl NodePool {
    /// How many of this many nodes may be disrupted at a time, if that is limited.
    pub fn may_disrupt(&self, nodes: usize) -> Option<usize> {
        let allowed = |budget: &String| match budget.strip_suffix('%') {
            Some(percent) => Some(nodes.saturating_mul(percent.parse().ok()?).div_ceil(100)),
            None => budget.parse().ok(),
        };
        self.budgets.iter().filter_map(allowed).min()
    }
}

impl From<Value> for NodePool {
    fn from(pool: Value) -> Self {
        let spec = &pool["spec"]["template"]["spec"];
        let grace = spec["terminationGracePeriod"].as_str().and_then(go_duration);
        let setting = Some("its terminationGracePeriod, which replaces every node of the pool,");
        let asks_for_spot = |term: &Value| {
            term["key"] == "karpenter.sh/capacity-type"
                && term["operator"] == "In"
                && term["values"].as_array().is_some_and(|all| all.contains(&"spot".into()))
        };
        let budgets = pool["spec"]["disruption"]["budgets"].as_array().into_iter().flatten();
        let always = budgets.filter(|it| it["schedule"].is_null() && it["reasons"].is_null());
        Self {
            budgets: always.filter_map(|it| it["nodes"].as_str().map(String::from)).collect(),
            name: pool["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
            deadline: grace.map(|after| Deadline { after, then: GivingUp::KillsPod, setting }),
            has_spot: spec["requirements"].as_array().into_iter().flatten().any(asks_for_spot),
            deletes_unannounced: !pool["spec"]["replicas"].is_null()
                || !pool["metadata"]["deletionTimestamp"].is_null(),
        }
    }
}

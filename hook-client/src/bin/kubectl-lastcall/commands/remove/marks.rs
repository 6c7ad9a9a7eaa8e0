//! The soft taint that sends evicted pods to nodes that are staying, and the run's name in it.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::cluster::Cluster;
use crate::cluster::claim::{CANDIDATE_TAINT, Claim, Stage};
use crate::cluster::nodes::{self, Node};

const WRITES_AT_ONCE: usize = 8;

/// A new run's name. It tells a run that carries on which nodes are replacements.
pub fn run_name(selector: Option<&str>, began: Timestamp) -> String {
    format!("{}{}-{:012x}", pool(selector), began.as_second(), rand::random::<u64>() >> 16)
}

fn pool(selector: Option<&str>) -> String {
    let mut hasher = DefaultHasher::new();
    selector.hash(&mut hasher);
    format!("{:08x}-", hasher.finish() >> 32)
}

/// When the first of the runs with this selector began that have not ended in good order.
pub fn unfinished_since(nodes: &[Node], selector: &str) -> Option<Timestamp> {
    let pool = pool(Some(selector));
    let is_open = |claim: &Claim| matches!(claim.stage, Stage::Claimed | Stage::Started);
    let cordoned = nodes.iter().filter(|node| node.spec.unschedulable);
    let claims = cordoned.filter_map(Claim::on).filter(is_open).map(|claim| claim.run);
    let marks = nodes.iter().filter_map(|node| Some(node.taint(CANDIDATE_TAINT)?.value.clone()));
    let began = |run: String| run.strip_prefix(&pool)?.split_once('-')?.0.parse().ok();
    Timestamp::from_second(claims.chain(marks).filter_map(began).min()?).ok()
}

/// Takes over any other run's mark, so that a dead run's marks are taken off too.
pub async fn put_on(cluster: &Cluster, candidates: &[&Node], run: &str) -> Result<()> {
    let mark = |node: &mut Node| node.set_taint(CANDIDATE_TAINT, run, "PreferNoSchedule");
    let writes = stream::iter(candidates).map(|node| nodes::update(cluster, node, mark));
    writes.buffer_unordered(WRITES_AT_ONCE).try_for_each(async |_| Ok(())).await
}

/// Gives up at the first error, since each further one could take a whole timeout.
pub async fn take_off(cluster: &Cluster, candidates: &[&Node], run: &str) -> Result<()> {
    let unmark = |node: &mut Node| {
        if node.taint(CANDIDATE_TAINT).is_some_and(|taint| taint.value == run) {
            node.untaint(CANDIDATE_TAINT);
        }
    };
    let writes = stream::iter(candidates).map(|node| nodes::update(cluster, node, unmark));
    writes.buffer_unordered(WRITES_AT_ONCE).try_for_each(async |_| Ok(())).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_finds_when_an_unfinished_run_on_the_same_pool_began() {
        let marked = |selector, second| {
            let mut node = Node::default();
            let run = run_name(selector, Timestamp::from_second(second).unwrap());
            node.set_taint(CANDIDATE_TAINT, &run, "PreferNoSchedule");
            node
        };
        let nodes =
            [marked(Some("a"), 30), marked(Some("a"), 20), marked(Some("b"), 10), marked(None, 5)];
        assert_eq!(unfinished_since(&nodes, "a").map(Timestamp::as_second), Some(20));
        assert_eq!(unfinished_since(&nodes, "c"), None);
    }
}

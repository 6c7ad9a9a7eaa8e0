//! The soft taint that sends evicted pods to nodes that are staying, and the run's name in it.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::cluster::Cluster;
use crate::cluster::claim::{CANDIDATE_TAINT, Claim, Stage};
use crate::cluster::nodes::{self, Node, Taints};

const WRITES_AT_ONCE: usize = 8;

/// A new run's name. It tells a run that carries on which nodes are replacements.
pub fn run_name(selector: Option<&str>, began: Timestamp) -> String {
    format!(
        "{}-{}-{:012x}",
        pool(selector.unwrap_or_default()),
        began.as_second(),
        rand::random::<u64>() >> 16
    )
}

/// FNV-1a of the selector, with its terms and their values in order.
fn pool(selector: &str) -> String {
    let selector = selector.split_whitespace().collect::<String>().replace("==", "=");
    let mut in_set = false;
    let terms = selector.split(|c| {
        in_set ^= matches!(c, '(' | ')');
        c == ',' && !in_set
    });
    let sorted = |term: &str| {
        let mut parts: Vec<_> = term.split(['(', ',', ')']).collect();
        parts[1..].sort_unstable();
        parts.join(" ")
    };
    let terms: Vec<_> = terms.map(sorted).collect::<BTreeSet<_>>().into_iter().collect();
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", terms.join(",").bytes().fold(0xcbf2_9ce4_8422_2325, mix))
}

/// When the first of the runs with this selector began that have not ended in good order.
pub fn unfinished_since(nodes: &[Node], selector: &str) -> Option<Timestamp> {
    let pool = pool(selector);
    let is_open = |claim: &Claim| matches!(claim.stage, Stage::Claimed | Stage::Started);
    let cordoned = nodes.iter().filter(|node| node.spec.unschedulable);
    let claims = cordoned.filter_map(Claim::on).filter(is_open).map(|claim| claim.run);
    let marks = nodes.iter().filter_map(|node| Some(node.taint(CANDIDATE_TAINT)?.value.clone()));
    let began = |run: String| {
        let (hash, rest) = run.split_once('-')?;
        // The shorter hashes of 0.2 depend on the build, so any of them may be this pool's.
        (hash == pool || hash.len() == 8).then(|| rest.split_once('-')?.0.parse().ok())?
    };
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

    #[test]
    fn a_run_of_0_2_is_found_whichever_build_named_it() {
        let mut node = Node::default();
        node.set_taint(CANDIDATE_TAINT, "bd60acb6-1798526703-1df493af67ff", "PreferNoSchedule");
        assert_eq!(unfinished_since(&[node], "a").map(Timestamp::as_second), Some(1_798_526_703));
    }

    #[test]
    fn the_stored_hash_depends_only_on_what_the_selector_means() {
        assert_eq!(pool("a"), "af63dc4c8601ec8c");
        assert_eq!(pool("a=1,b in (x,y),!c"), pool(" !c, b in ( y, x ), a == 1"));
        assert_ne!(pool("a in (x,y),b in (z)"), pool("a in (x),b in (y,z)"));
        assert_ne!(pool("a=1"), pool("a!=1"));
    }
}

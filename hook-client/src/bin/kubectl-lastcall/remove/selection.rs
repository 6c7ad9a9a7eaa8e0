//! Which node to try next, and how the run went. No I/O.

use std::collections::{HashSet, VecDeque};
use std::num::NonZeroUsize;

use anyhow::Result;
use serde::Serialize;

use super::list::Listed;
use crate::exit::{Exit, Usage};
use crate::nodes::{self, Node};
use crate::output::counted;

/// A node as it was when the run began. One that takes its name later is not a candidate.
#[derive(Clone, Debug)]
pub enum Candidate {
    Found(Node),
    Missing { given: String, why: String },
}

/// What became of a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Fate {
    Removed,
    WouldRemove,
    Busy,
    Gone,
    Unknown,
    /// The run cannot go on.
    Failed,
    NotTried,
}

/// The listed nodes in order, each once however it was written.
pub fn candidates(listed: &[Listed], nodes: &[Node]) -> Result<Vec<Candidate>> {
    let mut seen = HashSet::new();
    let mut candidates = Vec::new();
    for Listed { target, line } in listed {
        let found = nodes::find(nodes, target)?;
        let given = target.to_string();
        if !seen.insert(found.map_or(given.to_lowercase(), |node| node.metadata.name.clone())) {
            continue;
        }
        candidates.push(found.cloned().map_or_else(
            || {
                let place = line.map(|line| format!("line {line}: ")).unwrap_or_default();
                Candidate::Missing { given, why: place + &nodes::not_found(nodes, target) }
            },
            Candidate::Found,
        ));
    }
    Ok(candidates)
}

#[derive(Debug)]
pub struct Selection<T> {
    untried: VecDeque<T>,
    wanted: usize,
    fates: Vec<Fate>,
}

impl<T> Selection<T> {
    pub fn new(candidates: Vec<T>, count: Option<NonZeroUsize>) -> Result<Self, Usage> {
        let wanted = count.map_or(candidates.len(), NonZeroUsize::get);
        if candidates.is_empty() {
            return Err(Usage("the list has no nodes; nothing was changed".into()));
        }
        if wanted > candidates.len() {
            let listed = counted(candidates.len(), "node");
            return Err(Usage(format!(
                "--count is {wanted}, but the list has only {listed}; nothing was changed"
            )));
        }
        Ok(Self { untried: candidates.into(), wanted, fates: Vec::new() })
    }

    pub fn next(&mut self) -> Option<T> {
        if self.removed() == self.wanted || self.fates.contains(&Fate::Failed) {
            return None;
        }
        self.untried.pop_front()
    }

    pub fn record(&mut self, fate: Fate) {
        self.fates.push(fate);
    }

    pub fn wanted(&self) -> usize {
        self.wanted
    }

    pub fn removed(&self) -> usize {
        self.fates.iter().filter(|fate| matches!(fate, Fate::Removed | Fate::WouldRemove)).count()
    }

    pub fn untried(&self) -> impl Iterator<Item = &T> {
        self.untried.iter()
    }

    /// A shortfall takes the code of the cause that most needs attention.
    pub fn exit(&self) -> Exit {
        if self.removed() == self.wanted {
            return Exit::Success;
        }
        [(Fate::Failed, Exit::Error), (Fate::Unknown, Exit::Unknown), (Fate::Busy, Exit::Abort)]
            .into_iter()
            .find_map(|(fate, exit)| self.fates.contains(&fate).then_some(exit))
            .unwrap_or(Exit::Gone)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::remove::seeded;
    use crate::target::Target;

    #[test]
    fn a_node_is_a_candidate_once_however_it_is_written() {
        let mut node = Node::default();
        node.metadata.name = "node-a".into();
        node.spec.provider_id = "aws:///zone/i-1".into();
        let listed: Vec<_> = ["AWS:///ZONE/I-1", "node-a", "node-b", "NODE-B"]
            .into_iter()
            .zip(1..)
            .map(|(text, line)| Listed { target: Target::parse(text).unwrap(), line: Some(line) })
            .collect();

        let candidates = candidates(&listed, &[node]).unwrap();

        let [Candidate::Found(_), Candidate::Missing { why, .. }] = &candidates[..] else {
            panic!("{candidates:?}");
        };
        assert_eq!(why, "line 3: no node has the name node-b; did you mean node-a?");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_first_nodes_that_can_go_are_removed_and_no_others_are_touched(
            fates in prop::collection::vec(
                select(&[Fate::Removed, Fate::Removed, Fate::Removed, Fate::Busy, Fate::Gone, Fate::Unknown, Fate::Failed][..]),
                0..10,
            ),
            count in prop_oneof![8 => 0..11_usize, 1 => Just(usize::MAX)],
        ) {
            let wanted = if count == 0 { fates.len() } else { count };
            let selection = Selection::new((0..fates.len()).collect(), NonZeroUsize::new(count));
            prop_assert_eq!(selection.is_err(), fates.is_empty() || wanted > fates.len());
            let Ok(mut selection) = selection else { return Ok(()) };

            let mut tried = Vec::new();
            while let Some(index) = selection.next() {
                tried.push(index);
                selection.record(fates[index]);
            }

            let failure = fates.iter().position(|fate| *fate == Fate::Failed);
            let reachable = 0..failure.map_or(fates.len(), |index| index + 1);
            let can_go: Vec<_> = reachable.clone().filter(|i| fates[*i] == Fate::Removed).collect();
            let last_needed = can_go.get(wanted - 1);
            let end = last_needed.map_or(reachable.end, |index| index + 1);
            prop_assert_eq!(tried, (0..end).collect::<Vec<_>>());
            prop_assert_eq!(selection.untried().count(), fates.len() - end);
            prop_assert_eq!(selection.removed(), can_go.len().min(wanted));
            prop_assert_eq!(selection.exit() == Exit::Success, last_needed.is_some());
            prop_assert_eq!(selection.exit() == Exit::Error, last_needed.is_none() && failure.is_some());
        }
    }
}

//! The nodes that a run may remove, fixed when it begins.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, stdin};
use std::path::Path;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::list::{self, List, Row};
use super::marks;
use crate::args::target::Target;
use crate::cluster::claim::{Claim, Stage};
use crate::cluster::nodes::{self, Directory, Node};
use crate::cluster::{Cluster, code, explain, labelled};
use crate::terminal::exit::Usage;
use crate::terminal::output::{counted, note};

/// A node as it was when the run began. One that takes its name later is not a candidate.
#[derive(Clone, Debug)]
pub enum Candidate {
    Found(Box<Node>),
    Missing { given: String, why: String },
}

impl Candidate {
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Found(node) => Some(node),
            Self::Missing { .. } => None,
        }
    }

    /// Whether another run, alive or dead, had closed the node and was not done with it.
    pub fn is_in_hand(&self) -> bool {
        let claim = self.node().and_then(Claim::on);
        claim.is_some_and(|claim| matches!(claim.stage, Stage::Claimed | Stage::Started))
    }
}

pub fn read_list(path: &Path) -> Result<Vec<Row>> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
    let unreadable = |error| Usage(format!("could not read {name}: {error}"));
    let source: Box<dyn Read> =
        if is_stdin { Box::new(stdin()) } else { Box::new(File::open(path).map_err(unreadable)?) };
    list::read(source).context(name)
}

/// A selector's nodes, oldest first, and the time after which nodes count as replacements.
pub async fn selected(
    cluster: &Cluster,
    selector: &str,
    created_before: Option<Timestamp>,
) -> Result<(Vec<Candidate>, Option<Timestamp>)> {
    let mut nodes = match nodes::list(cluster, labelled(selector)).await {
        Err(error) if code(&error) == Some(400) => {
            bail!(Usage(format!("--selector: {}", explain(&error))))
        }
        listed => listed?,
    };
    let matching = nodes.len();
    let cutoff = created_before.or_else(|| marks::unfinished_since(&nodes, selector));
    nodes.retain(|node| {
        cutoff.is_none_or(|cutoff| node.metadata.creation_timestamp <= Some(cutoff))
    });
    if let Some(cutoff) = cutoff.filter(|_| nodes.len() < matching) {
        let newer = counted(matching - nodes.len(), "node");
        let when = if created_before.is_some() {
            ""
        } else {
            ", when an unfinished run began; --created-before=0s takes all"
        };
        note(format!("leaving out {newer} created after {cutoff:.0}{when}"));
    }
    if nodes.is_empty() {
        bail!(Usage(format!("no node matches the selector {selector}; nothing was changed")));
    }
    nodes.sort_by_key(|node| node.metadata.creation_timestamp);
    Ok((nodes.into_iter().map(|node| Candidate::Found(node.into())).collect(), cutoff))
}

/// The nodes given as arguments and then those of the list, each once however it was written.
pub fn found(arguments: &[Target], rows: &[Row], nodes: &[Node]) -> Result<Vec<Candidate>> {
    let directory = Directory::new(nodes);
    let List { listed, left_out } = list::nodes_in(rows, &directory)?;
    for row in left_out {
        note(format!("leaving out {row}, which names no node"));
    }
    let listed = listed.iter().map(|(row, target)| (format!("{}: ", row.place), target));
    let (mut seen, mut candidates) = (HashSet::new(), Vec::new());
    for (place, target) in arguments.iter().map(|target| (String::new(), target)).chain(listed) {
        let (found, given) = (directory.find(target)?, target.to_string());
        if seen.insert(found.map_or(given.to_lowercase(), |node| node.metadata.name.clone())) {
            candidates.push(match found {
                Some(node) => Candidate::Found(node.clone().into()),
                None => Candidate::Missing { given, why: place + &directory.not_found(target) },
            });
        }
    }
    Ok(candidates)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_a_candidate_once_however_it_is_written() {
        let mut node = Node::default();
        node.metadata.name = "node-a".into();
        node.spec.provider_id = "aws:///zone/i-1".into();
        let rows = list::read(&b"AWS:///ZONE/I-1\nnode-a\nnode-b\nnode/node-b"[..]).unwrap();

        let candidates = found(&[Target::parse("i-1").unwrap()], &rows, &[node]).unwrap();

        let [Candidate::Found(_), Candidate::Missing { why, .. }] = &candidates[..] else {
            panic!("{candidates:?}");
        };
        assert_eq!(why, "line 3: no node has the name node-b; did you mean node-a?");
    }
}

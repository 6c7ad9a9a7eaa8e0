//! The nodes that a run may remove, fixed when it begins.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, stdin};
use std::path::Path;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::list::{self, Listed};
use super::marks;
use crate::args::Remove;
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

/// The nodes that were given as arguments or in a file.
pub fn given(args: &Remove) -> Result<Vec<Listed>> {
    let listed = |target: &_| Listed { target: Clone::clone(target), line: None, doubt: None };
    let mut listed: Vec<_> = args.nodes.iter().map(listed).collect();
    if let Some(path) = &args.filename {
        listed.extend(read_list(path)?);
    }
    Ok(listed)
}

fn read_list(path: &Path) -> Result<Vec<Listed>> {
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
    nodes.retain(|node| cutoff.is_none_or(|cutoff| node.metadata.creation_timestamp <= cutoff));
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

/// The listed nodes in order, each once however it was written.
pub fn found(listed: &[Listed], nodes: &[Node]) -> Result<Vec<Candidate>> {
    let directory = Directory::new(nodes);
    let mut seen = HashSet::new();
    let mut candidates = Vec::new();
    for Listed { target, line, doubt } in listed {
        let found = directory.find(target)?;
        let given = target.to_string();
        if !seen.insert(found.map_or(given.to_lowercase(), |node| node.metadata.name.clone())) {
            continue;
        }
        candidates.push(if let Some(node) = found {
            Candidate::Found(node.clone().into())
        } else {
            let place = line.map(|line| format!("line {line}: ")).unwrap_or_default();
            let why = place + &directory.not_found(target);
            if let Some(doubt) = doubt {
                bail!(Usage(format!("{why} ({doubt}); nothing was changed")));
            }
            Candidate::Missing { given, why }
        });
    }
    Ok(candidates)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::target::Target;

    #[test]
    fn a_node_is_a_candidate_once_however_it_is_written() {
        let mut node = Node::default();
        node.metadata.name = "node-a".into();
        node.spec.provider_id = "aws:///zone/i-1".into();
        let listed: Vec<_> = ["AWS:///ZONE/I-1", "node-a", "node-b", "NODE-B"]
            .into_iter()
            .zip(1..)
            .map(|(text, line)| Listed {
                target: Target::parse(text).unwrap(),
                line: Some(line),
                doubt: None,
            })
            .collect();

        let candidates = found(&listed, &[node]).unwrap();

        let [Candidate::Found(_), Candidate::Missing { why, .. }] = &candidates[..] else {
            panic!("{candidates:?}");
        };
        assert_eq!(why, "line 3: no node has the name node-b; did you mean node-a?");
    }
}

//! The flags of `remove`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgGroup;
use jiff::Timestamp;

use super::clear::Terms;
use super::questions::since;
use super::target::Target;
use super::values::{wait, whole_seconds};

/// The most nodes that one run has closed and not finished with.
pub const MAX_IN_PROGRESS: usize = 100;

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("candidates").required(true).multiple(true),
    override_usage = "kubectl lastcall remove [OPTIONS] <NODE... | -l SELECTOR | -f FILE> -- <COMMAND>..."
)]
pub struct Remove {
    /// Names or provider IDs, in the order to try them
    #[arg(value_name = "NODE", group = "candidates", value_parser = Target::parse)]
    pub nodes: Vec<Target>,
    /// Take the nodes with these labels, oldest first
    #[arg(short = 'l', long, group = "candidates", conflicts_with_all = ["nodes", "filename"])]
    #[arg(value_parser = selector)]
    pub selector: Option<String>,
    /// Read nodes from a list, a table, JSON or YAML; - is standard input
    #[arg(short, long, value_name = "FILE", group = "candidates")]
    pub filename: Option<PathBuf>,
    /// Stop once this many are removed [default: all]
    #[arg(long, value_name = "K", value_parser = count, allow_negative_numbers = true)]
    pub count: Option<NonZeroUsize>,
    /// Work on this many nodes at once: a number, or a percentage of the candidates [default: 1]
    #[arg(long, value_name = "N|N%", value_parser = Parallel::parse, allow_negative_numbers = true)]
    pub parallel: Option<Parallel>,
    /// Take a node only while N others of the selector's nodes are Ready and open
    #[arg(long, value_name = "N", conflicts_with_all = ["nodes", "filename"])]
    pub min_ready: Option<usize>,
    /// Give up when --min-ready has held the run back for this long
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = wait)]
    #[arg(requires = "min_ready")]
    pub min_ready_timeout: Duration,
    /// Leave out the selector's nodes that are younger than DURATION, or than an RFC 3339 time
    #[arg(long, value_name = "DURATION|TIME", value_parser = since)]
    #[arg(conflicts_with_all = ["nodes", "filename"])]
    pub created_before: Option<Timestamp>,
    /// Also take nodes whose command failed, or whose run died while the command ran
    #[arg(long)]
    pub retry: bool,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub terms: Terms,
    /// The program that terminates one node, and its arguments
    #[arg(last = true, required_unless_present = "dry_run")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub drain: Drain,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Draining")]
#[group(id = "draining")]
#[expect(clippy::struct_excessive_bools, clippy::struct_field_names, reason = "these are flags")]
pub struct Drain {
    /// Evict each node's workload, within its disruption budgets, once its jobs are done
    #[arg(long)]
    pub drain: bool,
    /// Also evict pods that no controller would replace
    #[arg(long, requires = "drain")]
    pub force: bool,
    /// Also evict pods that have an emptyDir volume, whose data is then lost
    #[arg(long, requires = "drain")]
    #[allow(clippy::doc_markdown)]
    pub delete_emptydir_data: bool,
    /// Accepted as in kubectl drain; daemon sets' pods are always left alone
    #[arg(long, requires = "drain")]
    pub ignore_daemonsets: bool,
    /// Give each evicted pod this long to end; a negative number means the pod's own time
    #[arg(long, value_name = "SECONDS", requires = "drain", allow_negative_numbers = true)]
    pub grace_period: Option<i32>,
    /// Skip a node whose pods are not evicted and gone by then
    #[arg(long, value_name = "DURATION", requires = "drain", default_value = "10m")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 7 * 86_400).map(lastcall_api::seconds))]
    pub drain_timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum Parallel {
    Nodes(usize),
    Percent(usize),
}

impl Parallel {
    fn parse(text: &str) -> Result<Self, String> {
        let within = |text: &str, most| text.parse().ok().filter(|n| (1..=most).contains(n));
        match text.strip_suffix('%') {
            Some(percent) => within(percent, 100).map(Self::Percent),
            None => within(text, MAX_IN_PROGRESS).map(Self::Nodes),
        }
        .ok_or(format!("it must be from 1 to {MAX_IN_PROGRESS} nodes, or from 1% to 100%"))
    }

    /// Rounds up, so that it is never 0.
    pub fn of(self, candidates: usize) -> usize {
        match self {
            Self::Nodes(nodes) => nodes,
            Self::Percent(percent) => (candidates * percent).div_ceil(100),
        }
    }
}

fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "it must be 1 or more; leave it out to remove every node")
}

/// An unset shell variable must not select the whole cluster.
fn selector(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() {
        Err("an empty selector would match every node")
    } else {
        Ok(text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentage_of_the_candidates_is_rounded_up() {
        for (text, candidates, nodes) in [("5", 2, 5), ("20%", 30, 6), ("1%", 3, 1), ("50%", 5, 3)]
        {
            assert_eq!(Parallel::parse(text).unwrap().of(candidates), nodes, "{text}");
        }
    }
}

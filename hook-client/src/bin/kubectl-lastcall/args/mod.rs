//! The command line, with its help.

mod clear;
mod questions;
mod remove;
pub mod target;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};

pub use self::clear::{Clear, Release, Terms};
pub use self::questions::{Audit, Scan, Subject, Why};
pub use self::remove::{MAX_IN_PROGRESS, Remove};
use self::values::{namespace, request_timeout, wait};

/// Remove nodes without losing pods, and see what lastcall has stopped.
#[derive(Parser)]
#[command(
    name = "kubectl-lastcall",
    bin_name = "kubectl lastcall",
    version,
    max_term_width = 100,
    after_help = include_str!("help/main.txt")
)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: Connection,
    /// Output format
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text")]
    #[arg(help_heading = "Global options")]
    pub output: Format,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Global options")]
pub struct Connection {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    #[allow(clippy::doc_markdown)]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    pub as_user: Option<String>,
    /// Act as a member of this group too (repeatable)
    #[arg(long, global = true, value_name = "GROUP", requires = "as_user")]
    pub as_group: Vec<String>,
    /// How long to wait for one request. 0 means the longest, 1h
    #[arg(long, global = true, value_name = "DURATION", default_value = "15s")]
    #[arg(value_parser = request_timeout)]
    pub request_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Yaml,
    /// Only for audit
    Csv,
    /// Only for scan: a file for `helm install -f`
    Values,
}

#[derive(Subcommand)]
pub enum Command {
    /// Ask whether a cordoned or tainted node may be terminated
    #[command(after_long_help = include_str!("help/clear.txt"))]
    Clear(Clear),
    /// Give up a clearance, or all that clear and remove hold on a node
    #[command(after_long_help = include_str!("help/release.txt"))]
    Release(Release),
    /// Close, drain and clear nodes, and run a command once for each one that is Safe
    #[command(after_long_help = include_str!("help/remove.txt"))]
    Remove(Box<Remove>),
    /// Find out whether this cluster needs lastcall. It only reads, and needs nothing installed
    #[command(after_long_help = include_str!("help/scan.txt"))]
    Scan(Scan),
    /// Explain why a node will not go, or why a pod is Pending, held or gone
    #[command(after_long_help = include_str!("help/why.txt"))]
    Why(Why),
    /// Show what was saved and lost, as totals and as a timeline
    #[command(after_long_help = include_str!("help/audit.txt"))]
    Audit(Audit),
    /// Check that lastcall is protecting the cluster, and say what to fix if not
    #[command(after_long_help = include_str!("help/doctor.txt"))]
    Doctor(Doctor),
    /// Print the versions of this program and of the replicas
    Version {
        /// Only this program's
        #[arg(long)]
        client: bool,
    },
    /// Print a shell's completion script
    #[command(after_long_help = include_str!("help/completion.txt"))]
    Completion { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub struct Doctor {
    /// Where lastcall is installed [default: look for it]
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// Look for it in all namespaces, as is the default
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
    /// Check again until nothing fails, for up to this long
    #[arg(long, value_name = "DURATION", value_parser = wait)]
    pub wait: Option<Duration>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_usage_exits_2_and_names_the_cause() {
        let cases: [(&[&str], &str); 18] = [
            (&["scan", "--watch", "10"], "with its unit"),
            (&["doctor", "--as-group", "ops"], "--as <USER>"),
            (&["clear", "no_such"], "not a node's name or provider ID"),
            (&["clear", "a", "--timeout", "30"], "with its unit"),
            (&["clear", "a", "--timeout", "11m"], "from 1s to 600s"),
            (&["clear", "a", "--ttl", "1500ms"], "whole seconds"),
            (&["clear", "a", "--wait", "9999999y"], "at most 7d"),
            (&["remove", "a"], "<COMMAND>"),
            (&["remove", "--", "true"], "--selector"),
            (&["remove", "a", "--count", "0", "--", "true"], "1 or more"),
            (&["remove", "-l", " ", "--", "true"], "every node"),
            (&["remove", "a", "--parallel", "0", "--", "true"], "from 1 to 100 nodes"),
            (&["remove", "a", "--parallel", "101%", "--", "true"], "from 1% to 100%"),
            (&["remove", "a", "--force", "--", "true"], "--drain"),
            (&["remove", "a", "--drain", "--drain-timeout=0s", "--", "true"], "from 1s"),
            (&["remove", "a", "--min-ready=2", "--", "true"], "cannot be used with"),
            (&["audit", "-n", "../x"], "not a namespace"),
            (&["audit", "--since", "yesterday"], "such as 24h"),
        ];
        for (words, cause) in cases {
            let error =
                Args::try_parse_from(["kubectl-lastcall"].iter().chain(words)).err().unwrap();
            assert_eq!(error.exit_code(), 2, "{words:?}");
            assert!(error.to_string().contains(cause), "{words:?}: {error}");
        }
    }
}

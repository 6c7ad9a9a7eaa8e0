//! The arguments of `clear` and `release`.

use std::time::Duration;

use super::target::Target;
use super::values::{wait, whole_seconds};

#[derive(clap::Args)]
pub struct Clear {
    /// The node's name or provider ID
    #[arg(value_parser = Target::parse)]
    pub node: Target,
    /// Answer Gone if the node under that name has another UID
    #[arg(long, value_name = "UID")]
    pub uid: Option<String>,
    #[command(flatten)]
    pub terms: Terms,
}

/// How to ask for a clearance.
#[derive(clap::Args, Clone)]
pub struct Terms {
    /// First wait up to this long for the node's workload to finish (with remove --drain: for its
    /// jobs, 1h by default)
    #[arg(long, value_name = "DURATION", value_parser = wait)]
    pub wait: Option<Duration>,
    /// Answer Unknown if there is no verdict by then (1s to 10m)
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 600))]
    pub timeout: i32,
    /// How long Safe stands (1s to 24h)
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    #[arg(value_parser = |text: &str| whole_seconds(text, 86_400))]
    pub ttl: i32,
    /// Who is asking, for the record
    #[arg(long, value_name = "TEXT", default_value = "kubectl-lastcall")]
    pub requester: String,
}

#[derive(clap::Args)]
pub struct Release {
    /// The clearance's name, as `clear` printed it, or a node's name
    #[arg(value_name = "CLEARANCE|NODE")]
    pub clearance: String,
}

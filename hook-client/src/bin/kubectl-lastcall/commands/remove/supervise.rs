//! Lets the command run only for as long as no pod can land on its node.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep, sleep_until};

use super::command::Running;
use crate::cluster::nodes::{self, Node};
use crate::cluster::{Cluster, explain};
use crate::terminal::interrupt::Interrupt;
use crate::terminal::output::note;

/// From SIGTERM to SIGKILL.
pub const STOP_GRACE: Duration = Duration::from_secs(2);
const GONE_NODE_POLL: Duration = Duration::from_secs(1);

pub async fn supervise(
    name: impl std::fmt::Display,
    mut running: Running,
    permission_lost: impl Future<Output = String>,
    grace: Duration,
    interrupt: &Interrupt,
) -> Result<()> {
    let failure = tokio::select! {
        biased;
        status = running.finished() => {
            Some(status?).filter(|status| !status.success()).map(|status| format!("{name} failed ({status})"))
        }
        () = interrupt.arrived() => Some(format!("interrupted, so {name} was stopped")),
        why = permission_lost => Some(format!("{why}, so {name} was stopped")),
    };
    running.close(grace).await;
    failure.map_or(Ok(()), |why| bail!(why))
}

/// Returns, with the cause, once a pod could land on the node again.
pub async fn permission_lost(
    cluster: &Cluster,
    node: &Node,
    clearance: &str,
    expires: Instant,
) -> String {
    let why = tokio::select! {
        () = sleep_until(expires) => return "the clearance's --ttl ran out".into(),
        ended = cluster.through_outage(|| async { Ok(cluster.lastcall.ended(clearance).await?) }) => match ended {
            Ok(()) => "the clearance ended",
            Err(error) => return explain(&error),
        },
    };
    // A clearance also ends when its node is deleted, which is often the command's own doing.
    // The command may then finish, as long as the name stays free.
    let read = || tokio::time::timeout(STOP_GRACE, nodes::get(cluster, &node.metadata.name));
    if !matches!(read().await, Ok(Ok(None))) {
        return why.into();
    }
    note(format!("{}: its Node is deleted; letting the command finish", node.metadata.name));
    while !matches!(read().await, Ok(Ok(Some(_)))) {
        sleep(GONE_NODE_POLL).await;
    }
    "the node registered again".into()
}

//! Asking lastcall for a verdict on a node.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lastcall_api::seconds;
use lastcall_client::{NodeClearance, NodeClearanceSpec, Outcome, Reason};
use lastcall_rules::WorkloadRule;
use lastcall_rules::text::plain;
use tokio::time::{Instant, sleep};

use super::api::Cluster;
use super::{pods, workload};
use crate::args::Terms;
use crate::terminal::interrupt::{Interrupt, Interrupted};
use crate::terminal::output::{counted, note};
use crate::terminal::progress::Progress;

pub const MAX_REQUESTER_BYTES: usize = 256;
const PROGRESS_EVERY: Duration = Duration::from_millis(300);
/// The watch cannot show a placement in flight, so after such an Abort only time can help.
pub const FIRST_PAUSE: Duration = Duration::from_secs(1);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Answer {
    pub outcome: Outcome,
    /// When the TTL is up, by this process's clock.
    pub expires: Instant,
}

impl Answer {
    /// Whether pods are in the way, so that asking again later may help.
    pub fn is_busy(&self) -> bool {
        matches!(self.outcome.reason, Reason::PodsPresent | Reason::PlacementInFlight)
    }
}

/// Gets a verdict. With `--wait` and a rule to wait by, it asks only when the node looks empty or
/// the time is up. No clearance is left behind unless the answer is Safe.
pub async fn ask(
    cluster: &Cluster,
    node: &str,
    uid: Option<String>,
    terms: &Terms,
    wait_for: Option<WorkloadRule>,
    interrupt: &Interrupt,
) -> Result<Answer> {
    let mut spec = NodeClearanceSpec::new(node);
    spec.node_uid = uid;
    spec.requester = Some(plain(&terms.requester, MAX_REQUESTER_BYTES));
    spec.timeout_seconds = terms.timeout;
    spec.ttl_seconds = terms.ttl;
    let Some((wait, rule)) = terms.wait.zip(wait_for) else {
        return ask_once(cluster, spec, interrupt).await;
    };

    let mut watch = pods::Watch::new(cluster, node);
    let since = Instant::now();
    let (mut earliest, deadline) = (since, since + wait);
    let mut pause = FIRST_PAUSE;
    loop {
        interrupt
            .or(workload::until_empty(node, &mut watch, rule, since, earliest, deadline))
            .await??;
        let answer = ask_once(cluster, spec.clone(), interrupt).await?;
        if !answer.is_busy() || Instant::now() >= deadline {
            return Ok(answer);
        }
        note(format!("{node}: still waiting: {}", answer.outcome.message));
        earliest = Instant::now() + pause;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn ask_once(
    cluster: &Cluster,
    spec: NodeClearanceSpec,
    interrupt: &Interrupt,
) -> Result<Answer> {
    interrupt.check().await?;
    let expires = Instant::now() + seconds(spec.ttl_seconds);
    let node = spec.node_name.clone();
    let awaited = RefCell::new("waiting for the API server".to_owned());
    let keep_up = |clearance: &NodeClearance| drop(awaited.replace(waiting_for(clearance)));
    // On a timer, so that the usual quick verdict comes without a word.
    let show = async {
        let mut progress = Progress::default();
        loop {
            sleep(PROGRESS_EVERY).await;
            progress.show(format!("{node}: {}", awaited.borrow()));
        }
    };
    let result = tokio::select! {
        result = cluster.lastcall.clear_until(spec, keep_up, interrupt.arrived()) => result,
        never = show => never,
    };
    match result {
        Ok(outcome) => Ok(Answer { outcome, expires }),
        Err(lastcall_client::Error::Cancelled) => bail!(Interrupted),
        Err(error @ lastcall_client::Error::Create(_)) => Err(error).context(cluster.url.clone()),
        Err(error) => Err(error.into()),
    }
}

fn waiting_for(clearance: &NodeClearance) -> String {
    let acks = clearance.status.as_ref().map_or(&[][..], |status| &status.acks);
    if acks.is_empty() {
        "waiting for lastcall's replicas to close the node".into()
    } else if acks.iter().any(|ack| ack.warm) {
        format!("closed by {}; waiting for any others", counted(acks.len(), "replica"))
    } else {
        "waiting for lastcall to warm up".into()
    }
}

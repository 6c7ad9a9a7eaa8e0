//! `clear` and `release`.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::api::ListParams;
use lastcall_api::seconds;
use lastcall_client::{NodeClearance, NodeClearanceSpec, Outcome, PodState, Reason, Verdict};
use lastcall_rules::WorkloadRule;
use lastcall_rules::text::plain;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::args::{self, Format, Terms};
use crate::cluster::Cluster;
use crate::exit::Exit;
use crate::interrupt::{Interrupt, Interrupted};
use crate::output::{self, Progress, counted, note, say};
use crate::target::Target;
use crate::{nodes, workload};

const MAX_REQUESTER_BYTES: usize = 256;
const PROGRESS_EVERY: Duration = Duration::from_millis(300);
/// The watch cannot show a placement in flight, so after such an Abort only time can help.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Answer {
    pub outcome: Outcome,
    /// When the TTL is up, by this process's clock.
    pub expires: Instant,
}

pub async fn run(cluster: &Cluster, args: args::Clear, format: Format) -> Result<Exit> {
    let outcome = decide(cluster, &args, &Interrupt::catch()?).await?;
    match format {
        Format::Json => output::json(&outcome),
        Format::Text => print(&outcome, &args.terms),
    }
    Ok(outcome.verdict.into())
}

async fn decide(cluster: &Cluster, args: &args::Clear, interrupt: &Interrupt) -> Result<Outcome> {
    let look_up = timeout(seconds(args.terms.timeout), look_up(cluster, args));
    let looked_up = interrupt.or(look_up).await?;
    let found =
        looked_up.ok().with_context(|| format!("no answer from {} in time", cluster.url))??;
    match found {
        Found::Node { name, uid, wait_for } => {
            Ok(ask(cluster, &name, uid, &args.terms, wait_for, interrupt).await?.outcome)
        }
        Found::Nothing(message) => {
            Ok(Outcome::without_clearance("", Verdict::Gone, Reason::NodeNotFound, message))
        }
    }
}

enum Found {
    Node { name: String, uid: Option<String>, wait_for: Option<WorkloadRule> },
    Nothing(String),
}

/// A plain `clear NAME` reads nothing here, so it needs no rights beyond those on clearances.
async fn look_up(cluster: &Cluster, args: &args::Clear) -> Result<Found> {
    let (name, node) = match &args.node {
        Target::Name(name) if args.terms.wait.is_none() => (name.clone(), None),
        Target::Name(name) => (name.clone(), nodes::get(cluster, name).await?),
        target @ Target::ProviderId(_) => {
            let all = nodes::list(cluster, ListParams::default()).await?;
            let Some(node) = nodes::find(&all, target)? else {
                return Ok(Found::Nothing(nodes::not_found(&all, target)));
            };
            (node.metadata.name.clone(), Some(node.clone()))
        }
    };
    let uid = args.uid.clone().or(node.as_ref().map(|node| node.metadata.uid.clone()));
    let mut wait_for = None;
    let is_meant = |node: &nodes::Node| uid.as_ref() == Some(&node.metadata.uid);
    if let Some(node) = node.filter(is_meant).filter(|_| args.terms.wait.is_some()) {
        let settings = cluster.settings().await;
        if node.spec.unschedulable || node.closing_taint(&settings.taints).is_some() {
            wait_for = Some(settings.workload);
        } else {
            note(format!("{name}: not waiting, as it is neither cordoned nor tainted"));
        }
    }
    Ok(Found::Node { name, uid, wait_for })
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

    let mut watch = workload::Watch::new(cluster, node, rule);
    let (mut earliest, deadline) = (Instant::now(), Instant::now() + wait);
    let mut pause = FIRST_PAUSE;
    loop {
        interrupt.or(watch.until_empty(earliest, deadline)).await??;
        let answer = ask_once(cluster, spec.clone(), interrupt).await?;
        let busy = matches!(answer.outcome.reason, Reason::PodsPresent | Reason::PlacementInFlight);
        if !busy || Instant::now() >= deadline {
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

fn print(outcome: &Outcome, terms: &Terms) {
    say(format!("{} ({}): {}", outcome.verdict, outcome.reason, outcome.message));
    for pod in &outcome.pods {
        let state = if pod.state == PodState::InFlight { " (on its way)" } else { "" };
        say(format!("  {pod}{state}"));
    }
    let more = usize::try_from(outcome.pod_count).unwrap_or(0).saturating_sub(outcome.pods.len());
    if more > 0 {
        say(format!("  and {more} more"));
    }
    if let (Verdict::Safe, Some(name)) = (outcome.verdict, &outcome.name) {
        let ttl = humantime::format_duration(seconds(terms.ttl));
        say(format!(
            "This stands for {ttl}. To keep the node instead: kubectl lastcall release {name}"
        ));
    }
}

pub async fn release(cluster: &Cluster, clearance: &str, format: Format) -> Result<Exit> {
    let name = ["nodeclearance.lastcall.internal/", "nodeclearances/", "nodeclearance/"]
        .iter()
        .find_map(|prefix| clearance.strip_prefix(prefix))
        .unwrap_or(clearance);
    let released = cluster.lastcall.release(name).await?;
    match format {
        Format::Json => output::json(&json!({"name": name, "released": released})),
        Format::Text if released => say(format!("Released {name}. Any cordon or taint stays.")),
        Format::Text => {
            say(format!("There is no clearance {name}. `kubectl get nodeclearances` lists them."));
        }
    }
    Ok(if released { Exit::Success } else { Exit::Gone })
}

//! `clear` and `release`.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::api::ListParams;
use lastcall_api::seconds;
use lastcall_client::{NodeClearance, NodeClearanceSpec, Outcome, PodState, Reason, Verdict};
use lastcall_rules::WorkloadRule;
use lastcall_rules::identity::is_instance_id;
use lastcall_rules::text::plain;
use tokio::time::{Instant, sleep, timeout};

use crate::args::{self, Format, Terms};
use crate::cluster::{Cluster, code};
use crate::exit::Exit;
use crate::interrupt::{Interrupt, Interrupted};
use crate::nodes::Directory;
use crate::output::{self, counted, note, say};
use crate::progress::Progress;
use crate::target::Target;
use crate::{nodes, pods, workload};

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

pub async fn run(cluster: &Cluster, args: args::Clear, format: Format) -> Result<Exit> {
    let outcome = decide(cluster, &args, &Interrupt::catch()?).await?;
    match format {
        Format::Text => print(&outcome, &args.terms),
        _ => output::data(format, &outcome),
    }
    Ok(outcome.verdict.into())
}

async fn decide(cluster: &Cluster, args: &args::Clear, interrupt: &Interrupt) -> Result<Outcome> {
    let outcome = decide_for(cluster, &args.node, args, interrupt).await?;
    let (Target::Name(name), Reason::NodeNotFound | Reason::NodeMisnamed) =
        (&args.node, outcome.reason)
    else {
        return Ok(outcome);
    };
    // What looked like a name may be the ID of a node that is there.
    let all = match interrupt.or(nodes::list(cluster, ListParams::default())).await? {
        Err(error) if code(&error) == Some(403) && !is_instance_id(name) => return Ok(outcome),
        listed => listed?,
    };
    match Directory::new(&all).find(&args.node)? {
        Some(node) if node.metadata.name != *name => {
            decide_for(cluster, &Target::ProviderId(node.spec.provider_id.clone()), args, interrupt)
                .await
        }
        _ => Ok(outcome),
    }
}

async fn decide_for(
    cluster: &Cluster,
    target: &Target,
    args: &args::Clear,
    interrupt: &Interrupt,
) -> Result<Outcome> {
    let look_up = timeout(seconds(args.terms.timeout), look_up(cluster, target, args));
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
async fn look_up(cluster: &Cluster, target: &Target, args: &args::Clear) -> Result<Found> {
    let (name, node) = match target {
        Target::Name(name) if args.terms.wait.is_none() => (name.clone(), None),
        Target::Name(name) => (name.clone(), nodes::get(cluster, name).await?),
        Target::ProviderId(_) => {
            let all = nodes::list(cluster, ListParams::default()).await?;
            let directory = Directory::new(&all);
            let Some(node) = directory.find(target)? else {
                return Ok(Found::Nothing(directory.not_found(target)));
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

    let mut watch = pods::Watch::new(cluster, node);
    let (mut earliest, deadline) = (Instant::now(), Instant::now() + wait);
    let mut pause = FIRST_PAUSE;
    loop {
        interrupt.or(workload::until_empty(node, &mut watch, rule, earliest, deadline)).await??;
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

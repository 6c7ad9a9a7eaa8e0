//! Whether a node is closed, by what and until when, in words. No I/O.

use jiff::Timestamp;
use kube::ResourceExt;
use lastcall_api::seconds;
use lastcall_client::NodeClearance;
use lastcall_rules::Departure;
use lastcall_rules::Way;
use lastcall_rules::departures::plan::Termination;

use super::explanation::Context;
use super::situation::Situation;

pub fn describe(context: &Context<'_>, situation: &Situation) -> Vec<String> {
    let name = &situation.node.metadata.name;
    let Some(departure) = &situation.departure else {
        return vec![format!("Nothing is removing node {name}.")];
    };
    let clearances = situation.clearances.iter().map(|it| clearance(name, it, context.now));
    let mut sentences: Vec<_> =
        clearances.chain([closure(context, situation, departure)]).collect();
    sentences.extend(exception(context, departure).map(String::from));
    sentences.extend(termination(context, situation, departure));
    sentences.extend(crate::cluster::claim::describe(&situation.node));
    sentences
}

fn clearance(node: &str, clearance: &NodeClearance, now: Timestamp) -> String {
    let (id, spec) = (clearance.name_any(), &clearance.spec);
    let created = clearance.creation_timestamp().map_or(now, |time| time.0);
    let until = created.checked_add(seconds(spec.ttl_seconds)).unwrap_or(Timestamp::MAX);
    let who = spec.requester.as_deref().unwrap_or("an unnamed caller");
    format!(
        "Node {node} is closed by clearance {id}, which {who} asked for, until {until:.0}. To end it, run `kubectl lastcall release {id}`."
    )
}

fn closure(context: &Context<'_>, situation: &Situation, departure: &Departure) -> String {
    let (Situation { node, config, .. }, since) = (situation, departure.since());
    let name = &node.metadata.name;
    let (state, cause) = match departure.way() {
        Way::Taint(taint) => (format!("has taint {}", taint.key), format!("taint {}", taint.key)),
        Way::Cordon => ("is cordoned".into(), "its cordon".into()),
        Way::Deletion => {
            return format!(
                "Node {name} is being deleted with no taint or cordon, so pods can still land on it."
            );
        }
    };
    let rest = match (departure.taint(), departure.is_lapsed()) {
        _ if context.replicas.live.is_empty() => ", but no replica of lastcall is seen running, so lastcall keeps no pod off it.".into(),
        _ if !situation.clearances.is_empty() => ".".into(),
        _ if departure.is_cleared() => " and its machine may be going, so it stays closed until it is gone or released.".into(),
        (Some(taint), true) => format!(
            ", which is older than maxTaintAge and no longer keeps pods off it. If {} gave up, run `kubectl taint node {name} {}-`.",
            departure.remover().name, taint.key
        ),
        (None, _) if !config.gates.cordon => ", which closes nothing while cordonGate.enabled is false.".into(),
        _ if config.audit => ", but lastcall is in audit mode, so it holds nothing there.".into(),
        _ if !departure.is_enforced() => ", but it is outside enforceOn, so lastcall holds nothing there.".into(),
        (None, true) if !departure.has_others() => ", but no other node is open, so pods that tolerate the cordon may still land on it.".into(),
        (None, true) => ", but nobody has drained it for longer than maxTaintAge, so pods that tolerate the cordon may land on it again.".into(),
        _ if node.metadata.deletion_timestamp.is_some() => {
            return format!("Node {name} has been closed by {cause} since {since:.0}. It is being deleted, so it stays closed until it is gone.");
        }
        _ => {
            let renewed = node.metadata.annotations.stamp.readable(context.now).map_or(since, |it| it.renewed.max(since));
            let ends = renewed.checked_add(config.max_taint_age).unwrap_or(Timestamp::MAX);
            return format!(
                "Node {name} has been closed by {cause} since {since:.0}. If nothing is evicted from it before {ends:.0}, pods that tolerate the {} may land on it again.",
 if departure.taint().is_some() { "taint" } else { "cordon" }
            );
        }
    };
    format!("Node {name} {state}{rest}")
}

/// Why nothing is held where something might be expected, or the reverse.
fn exception(context: &Context<'_>, departure: &Departure) -> Option<&'static str> {
    let last_word = context.replicas.last_word().filter(|_| context.replicas.live.is_empty());
    if last_word
        .is_some_and(|it| it.config.holds_unchecked_evictions("") || it.config.gates.deletion)
    {
        Some(
            "If lastcall is still installed, evictions or terminations may be waiting for it. Run `kubectl lastcall doctor`.",
        )
    } else if departure.is_interrupted() {
        Some("Its machine is being taken away or is lost, so lastcall holds nothing there.")
    } else {
        departure.is_ungated().then_some(
            "It or its NodeClaim is annotated lastcall.internal/ungated, so lastcall holds nothing there.",
        )
    }
}

fn termination(
    context: &Context<'_>,
    situation: &Situation,
    departure: &Departure,
) -> Option<String> {
    let (config, who) = (&situation.config, departure.remover().name);
    if !departure.is_at_the_gate(config) || departure.is_let_go() {
        return None;
    }
    let plan = situation.plan(context, departure);
    let held = match plan.termination {
        Termination::JobsRunning(until) => {
            format!("until its jobs have finished, or until {until:.0} at the latest")
        }
        Termination::Draining => {
            format!("until its workload has gone, or until {:.0} at the latest", plan.hold_ends)
        }
        _ => return None,
    };
    let deadline = (departure.deadline()).map(|at| {
        format!(
            " Its terminationGracePeriod ends at {at:.0}, so pods are evicted in time for that."
        )
    });
    Some(format!(
        "lastcall keeps {who} from terminating its machine {held}.{}",
        deadline.unwrap_or_default()
    ))
}

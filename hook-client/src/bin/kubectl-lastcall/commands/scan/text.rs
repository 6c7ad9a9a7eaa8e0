//! The scan as people read it.

use super::removals::{Casualty, Remedy, Removals};
use super::report::Report;
use super::risks::AtRisk;
use crate::cluster::autoscalers::Seen;
use crate::terminal::output::{self, counted, note, say};

const OWNERS_SHOWN: usize = 20;
const UNKNOWN: &str = "  unknown: see the note below";

pub fn print_findings(report: &Report) {
    say("Autoscalers");
    match report.autoscalers.as_deref() {
        None => say(UNKNOWN),
        Some([]) => say(
            "  None can be seen. Your cloud may run one out of sight, and --watch shows what it does.",
        ),
        Some(all) => all.iter().for_each(|one| say(format!("  {one} {}.", habit(one)))),
    }
    say("");
    say("Workloads at risk");
    match (report.at_risk.as_deref(), report.pods) {
        (Some([]), Some(pods)) => say(format!("  None stands out among {}.", counted(pods, "pod"))),
        (Some(owners), Some(pods)) => print_owners(owners, pods),
        _ => say(UNKNOWN),
    }
    say("");
    say("Other webhooks that can delay a binding, and so hide a pod from an autoscaler");
    match report.webhooks.as_deref() {
        None => say(UNKNOWN),
        Some([]) => say("  None."),
        Some(all) => {
            for one in all {
                say(format!(
                    "  {} in {}, by up to {}s",
                    one.webhook, one.configuration, one.timeout_seconds
                ));
            }
        }
    }
    for unread in &report.notes {
        note(format!("note: {unread}"));
    }
}

fn habit(autoscaler: &Seen) -> &'static str {
    match (&autoscaler.remover.second_look, autoscaler.looks_again()) {
        (None, _) => {
            "does not look again. It drains what it finds, except pods that tolerate its taint"
        }
        (_, Some(true)) => "looks again after its taint, so it misses only pods that land later",
        (_, Some(false)) => {
            "does not look again after its taint, so any new pod can die with its node"
        }
        (_, None) => {
            "looks again after its taint if it is 1.26 or later, which cannot be seen from here"
        }
    }
}

fn print_owners(owners: &[AtRisk], pods: usize) {
    let at_risk: usize = owners.iter().map(|owner| owner.pods).sum();
    say(format!("  {at_risk} of {}:", counted(pods, "pod")));
    let rows = owners.iter().take(OWNERS_SHOWN).map(|row| {
        let risks: Vec<_> = row.risks.iter().map(|risk| risk.words()).collect();
        [format!("  {}", row.namespace), row.owner.clone(), row.pods.to_string(), risks.join("; ")]
    });
    output::table(["  NAMESPACE", "OWNER", "PODS", "WHY"], rows);
    if owners.len() > OWNERS_SHOWN {
        say(format!(
            "  and {}, which -o json lists",
            counted(owners.len() - OWNERS_SHOWN, "more owner")
        ));
    }
}

fn remedy(remedy: Remedy) -> &'static str {
    match remedy {
        Remedy::Installing => "lastcall would have saved",
        Remedy::LetFinish => "lastcall with letFinish.jobs would have saved",
        Remedy::Hook => "had the remover asked first, lastcall would have saved",
        Remedy::None => "lastcall would not have saved",
    }
}

pub fn casualty(one: &Casualty) -> String {
    let how = if one.evicted { "was evicted from" } else { "died with" };
    format!("{} {how} node {}; {} it", one.pod, one.node, remedy(one.saved_by))
}

pub fn print_conclusion(report: &Report) {
    if let Some(Removals { nodes_removed, pods_lost, pods_evicted, saved_by, .. }) = &report.watched
    {
        say("");
        say("While watching");
        say(format!("  nodes removed: {nodes_removed}"));
        say(format!("  pods lost:     {pods_lost}"));
        say(format!("  pods evicted:  {pods_evicted}"));
        for (how, count) in saved_by {
            say(format!("  {} {count}", remedy(*how)));
        }
    }
    say("");
    say("Helm values for this cluster");
    for value in &report.values {
        say(format!("  --set {:38} # {}", value.set, value.why));
    }
}

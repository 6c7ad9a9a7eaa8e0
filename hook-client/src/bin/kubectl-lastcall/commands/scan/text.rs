//! The scan as people read it.

use lastcall_rules::TaintKind;
use lastcall_rules::removers::Drain;

use super::outages::{Blocker, Exposed, Help};
use super::remedy::Remedy;
use super::removals::{Casualty, Removals};
use super::report::Report;
use super::risks::AtRisk;
use crate::cluster::removers::Seen;
use crate::terminal::output::{self, note, say};

const ROWS_SHOWN: usize = 4;
const UNKNOWN: &str = "  unknown: see the note below";

pub fn print_findings(report: &Report) {
    print_totals(report);
    if let Some(services) = report.services.as_deref().filter(|it| !it.is_empty()) {
        let row = |it: &Exposed| {
            [it.namespace.clone(), it.owner.clone(), it.pods.to_string(), help(it.help, "yes")]
        };
        print_worst(
            "Services that a drain would take down",
            ["NAMESPACE", "OWNER", "PODS", "WOULD replaceFirst HELP"],
            services,
            row,
        );
    }
    if let Some(budgets) = report.budgets.as_deref().filter(|it| !it.is_empty()) {
        let row = |it: &Blocker| {
            [
                it.budget.clone(),
                it.pods.to_string(),
                help(it.help, "yes, and then the budget can go"),
            ]
        };
        print_worst(
            "Disruption budgets that block drains and consolidation",
            ["BUDGET", "PODS", "WOULD replaceFirst HELP"],
            budgets,
            row,
        );
    }
    if let Some(owners) = report.at_risk.as_deref().filter(|it| !it.is_empty()) {
        let row = |it: &AtRisk| {
            let risks: Vec<_> = it.risks.iter().map(|risk| it.words(*risk)).collect();
            [
                it.namespace.clone(),
                it.owner.clone(),
                it.pods.to_string(),
                format!("{:.1}", it.work_hours),
                risks.join("; "),
            ]
        };
        print_worst(
            "Workloads at risk",
            ["NAMESPACE", "OWNER", "PODS", "HOURS", "WHY"],
            owners,
            row,
        );
    }
    say("");
    say("What removes nodes here");
    let seen: Vec<_> = report.autoscalers.iter().chain(&report.drainers).flatten().collect();
    match seen[..] {
        [] if report.autoscalers.is_none() => say(UNKNOWN),
        [] => say(
            "  Nothing can be seen. Your cloud may run an autoscaler out of sight, and --watch shows what it does.",
        ),
        _ => seen.iter().for_each(|one| say(format!("  {one} {}.", habit(one)))),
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

fn habit(seen: &Seen) -> String {
    let remover = seen.remover;
    match (&remover.second_look, seen.looks_again(), remover.drain) {
        _ if remover.kind == TaintKind::Involuntary => "drains machines that the cloud takes away, which nothing can hold",
        (Some(_), Some(true), _) => "looks again after its taint, so it misses only pods that land later",
        (Some(_), Some(false), _) => "does not look again after its taint, so any new pod can die with its node",
        (Some(look), None, _) => {
            let (major, minor) = look.since;
            return format!("looks again after its taint if it is {major}.{minor} or later, which cannot be seen from here");
        }
        (None, _, Drain::AllButTolerating) => "drains what it finds, except pods that tolerate its taint",
        (None, ..) if remover.taints.is_empty() => "cordons a node and evicts the pods that it finds, so a later one dies with the node",
        (None, ..) => "taints a node and evicts the pods that it finds, so a later one dies with the node",
    }
    .into()
}

fn print_totals(report: &Report) {
    let total = |name: &str, value: Option<String>| {
        say(format!(
            "{:42}{}",
            format!("{name}:"),
            value.as_deref().unwrap_or(UNKNOWN.trim_start())
        ));
    };
    let helped = |all: Vec<Help>| match all.iter().filter(|it| it.replace_first_helps).count() {
        0 => all.len().to_string(),
        helped => format!("{}, and replaceFirst would help {helped}", all.len()),
    };
    let at_risk = report.at_risk.as_ref().map(|all| all.iter().map(|it| it.pods).sum::<usize>());
    total(
        "Pods that a node's removal could kill",
        at_risk.zip(report.pods).map(|(some, all)| format!("{some} of {all}")),
    );
    total(
        "Services that a drain would take down",
        report.services.as_ref().map(|all| helped(all.iter().map(|it| it.help).collect())),
    );
    total(
        "Hours of work that drains would waste",
        report.work_hours_at_risk.map(|it| format!("{it:.1}")),
    );
    total(
        "Disruption budgets that block drains",
        report.budgets.as_ref().map(|all| helped(all.iter().map(|it| it.help).collect())),
    );
}

fn help(help: Help, yes: &str) -> String {
    help.why_not.map_or(yes.into(), |why| format!("no, because {why}"))
}

fn print_worst<T, const N: usize>(
    title: &str,
    header: [&str; N],
    all: &[T],
    row: impl Fn(&T) -> [String; N],
) {
    say("");
    say(match all.len() {
        0..=ROWS_SHOWN => title.into(),
        count => format!("{title}: {ROWS_SHOWN} of {count}, and -o json lists all"),
    });
    let indent = |mut cells: [String; N]| {
        cells.iter_mut().take(1).for_each(|first| first.insert_str(0, "  "));
        cells
    };
    let header = indent(header.map(String::from));
    output::table(
        header.each_ref().map(String::as_str),
        all.iter().take(ROWS_SHOWN).map(row).map(indent),
    );
}

fn remedy(remedy: Remedy) -> &'static str {
    match remedy {
        Remedy::Installing => "lastcall would have saved",
        Remedy::LetFinish => "lastcall with letFinish.jobs would have saved",
        Remedy::NoSecondLook => {
            "lastcall with taintGate.autoscalerLooksAgain=false would have saved"
        }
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
    if caveats(report).next().is_some() {
        say("");
        say("Settings that defeat lastcall");
        caveats(report).for_each(|caveat| say(format!("  {caveat}")));
    }
    say("");
    say("Helm values for this cluster, which -o values prints as a file");
    if report.values.is_empty() {
        say("  None needs to change.");
    }
    for value in &report.values {
        say(format!("  --set {:38} # {}", value.set, value.why));
    }
}

fn caveats(report: &Report) -> impl Iterator<Item = String> {
    let spot = report.spot_pools.iter().map(|pool| {
        format!(
            "NodePool {pool} asks for spot machines. Nothing is held when the cloud takes one away."
        )
    });
    report.caveats.iter().map(|it| format!("{}. To mend that, {}.", it.problem, it.fix)).chain(spot)
}

pub fn print_values_file(report: &Report) {
    say("# Values for lastcall's chart, from `kubectl lastcall scan`. Pass them to Helm with -f.");
    let unread = report.notes.iter().map(|note| format!("This may be incomplete: {note}"));
    caveats(report).chain(unread).for_each(|remark| say(format!("# {remark}")));
    let mut open_section = "";
    for value in &report.values {
        let (path, setting) = value.set.split_once('=').unwrap_or_default();
        let (section, key) = path.split_once('.').unwrap_or(("", path));
        if section.is_empty() || std::mem::replace(&mut open_section, section) != section {
            say("");
            if !section.is_empty() {
                say(format!("{section}:"));
            }
        }
        let indent = if section.is_empty() { "" } else { "  " };
        say(format!("{indent}# {}", value.why));
        say(format!("{indent}{key}: {setting}"));
    }
}

//! What each pod does to the removal of its node, in words. No I/O.

use jiff::Timestamp;
use lastcall_rules::departures::outlook::{Death, Eviction, Wait, WaitRule};
use lastcall_rules::pods::annotations::{LET_FINISH_ANNOTATION, REPLACE_FIRST_ANNOTATION};
use lastcall_rules::{Departure, Outlook};

use super::explanation::PodOutlook;
use super::situation::Situation;
use crate::cluster::pods::NodePod;

pub struct Obstacle {
    pub facts: PodOutlook,
    /// Whole sentences about "it".
    pub words: String,
    /// It stays only for as long as another pod does.
    is_needed: bool,
}

impl Obstacle {
    /// `None` for a pod that the removal does not concern.
    pub fn of(
        situation: &Situation,
        departure: &Departure,
        pod: &NodePod,
        outlook: Outlook,
    ) -> Option<Self> {
        let who = departure.remover().name;
        // Why a drain would leave it behind, if one does.
        let oddity =
            if pod.pod.is_owned_by("Node") { "belongs to a Node" } else { "tolerates the taint" };
        let has_begun = departure.is_draining() || departure.leaves_behind(&pod.pod);
        let (name, until, mut words) = match outlook {
            Outlook::NotWorkload | Outlook::KeptOff => return None,
            Outlook::Terminating => ("Terminating", None, "It is shutting down.".into()),
            Outlook::WaitedFor(wait) => {
                ("WaitedFor", Some(wait.until), waiting(wait, has_begun, who, oddity))
            }
            Outlook::Evicted(eviction) => ("Evicted", None, evicting(eviction, who, oddity)),
            Outlook::Spared(opt_out, until) => {
                let annotation = opt_out.annotation();
                let end = until
                    .map_or("for as long as it runs".into(), |until| format!("until {until:.0}"));
                (
                    "Spared",
                    until,
                    format!("It is annotated {annotation}, so {who} leaves it alone {end}."),
                )
            }
            Outlook::Dies(death) => ("Dies", None, dying(death, who, oddity)),
        };
        let is_to_be_evicted = matches!(outlook, Outlook::Evicted(_));
        let replacing =
            situation.replaced_first.get(&pod.pod.metadata.uid).filter(|_| is_to_be_evicted);
        // An autoscaler does not even choose a node under a budget that allows nothing.
        let is_replaced = replacing == Some(&Ok(())) && departure.is_enforced();
        let is_helped =
            is_replaced && situation.budgets.obstacle(&pod.pod, &pod.labels, true).is_none();
        let refusing = situation.budgets.refusing(&pod.pod, &pod.labels).into_iter();
        let budgets: Vec<_> =
            refusing.filter(|_| is_to_be_evicted && !is_helped).map(ToString::to_string).collect();
        match &budgets[..] {
            [] => {}
            [budget] => {
                words = format!(
                    "Disruption budget {budget} allows no eviction now, so it has to stay."
                );
            }
            several => {
                words = format!(
                    "Kubernetes never evicts it, as several disruption budgets cover it: {}.",
                    several.join(", ")
                );
            }
        }
        match replacing {
            Some(Ok(())) if is_helped => {
                words += " If its Deployment would be short of pods, lastcall starts its replacement first.";
            }
            Some(Err(why)) => {
                words = format!("{words} It is not replaced first, because {}.", why.why());
            }
            _ => {}
        }
        let eviction_held = outlook.holds_eviction().is_some();
        Some(Self {
            facts: PodOutlook {
                pod: pod.to_string(),
                outlook: name,
                eviction_held,
                until,
                budgets,
            },
            words,
            is_needed: matches!(
                outlook,
                Outlook::WaitedFor(Wait { rule: WaitRule::Dependency, .. })
            ),
        })
    }

    /// Whether it keeps the node from going.
    pub fn blocks(&self) -> bool {
        (matches!(self.facts.outlook, "WaitedFor" | "Spared") && !self.is_needed)
            || !self.facts.budgets.is_empty()
    }
}

fn waiting(Wait { until, rule }: Wait, has_begun: bool, who: &str, oddity: &str) -> String {
    let why = match rule {
        WaitRule::Annotation => format!("it is annotated {LET_FINISH_ANNOTATION}"),
        WaitRule::Jobs => "it runs to completion and letFinish.jobs is on".into(),
        WaitRule::LeftBehind => {
            format!("it {oddity}, so {who} would neither evict it nor wait for it")
        }
        WaitRule::Dependency => "another pod that its node waits for may need it".into(),
        WaitRule::Replacement => return being_replaced(until),
    };
    let when = if has_begun { "" } else { " if the drain begins now" };
    format!(
        "lastcall waits for it until {until:.0} at the latest{when}, because {why}. To stop that, annotate it {LET_FINISH_ANNOTATION}=false."
    )
}

pub fn being_replaced(until: Timestamp) -> String {
    format!(
        "It keeps serving until its replacement is available, or until {until:.0}. To stop that, annotate it {REPLACE_FIRST_ANNOTATION}=false."
    )
}

fn evicting(Eviction { by_lastcall, after }: Eviction, who: &str, oddity: &str) -> String {
    let after =
        after.map(|wait| format!("The wait for it reached its limit at {:.0}. ", wait.until));
    let how = if by_lastcall {
        format!("It {oddity}, so lastcall evicts it before {who} terminates the machine.")
    } else {
        format!("It is left to {who} to evict it.")
    };
    after.unwrap_or_default() + &how
}

fn dying(death: Death, who: &str, oddity: &str) -> String {
    let why = match death {
        Death::Interrupted => "Its machine is being taken away".into(),
        Death::NotDrained => "Nothing is known to drain its node".into(),
        Death::LeftBehind => format!("It {oddity}, so {who} does not evict it"),
        Death::Missed => "It came after the drain had begun".into(),
        Death::Insisted => "It insisted on this node after the evictions had begun".into(),
    };
    format!("{why}. It will die with the node unless it ends first.")
}

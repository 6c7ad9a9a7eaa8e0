//! What a run showed, and whether that is enough to pass.

use std::collections::BTreeMap;
use std::time::Duration;

use lastcall_tests::timeline::Total;

use crate::Args;
use crate::checker::{Asker, Excuse, Findings, Kind, Permission, Verdict, Violation};
use crate::faults::Fault;
use crate::hooks::Hook;
use crate::storm::Storm;

/// Of `Safe` and of `Abort`, however short the run.
pub const FEWEST_OF_EACH: usize = 30;
/// In a longer run, each must be one verdict in this many.
const RAREST_SHARE: usize = 20;
/// Without lastcall each of these must happen, or the checker could be blind to it.
pub const SHOWN_BY_CONTROL: [Kind; 4] =
    [Kind::PodUnderSafe, Kind::PodAtTermination, Kind::JobEvictedEarly, Kind::BelowFloor];
/// The two jobs that wait through the whole run on a cordoned node, and one of Karpenter's.
const FEWEST_HELD: usize = 3;
const VIOLATIONS_SHOWN: usize = 20;

pub struct Report {
    pub guarded: Findings,
    /// The pods under a `Safe` that the default mode allows. They are not among the violations.
    pub excused: Vec<Excuse>,
    /// About the pods of the drained nodes.
    pub audit: Vec<Total>,
    pub held_jobs: u32,
    pub control: Findings,
    pub storm: Storm,
    /// Why the faults were stopped early, if they were.
    pub stalled: Option<anyhow::Error>,
    pub permissions: Vec<Permission>,
    pub faults_stopped: u64,
    pub took: Duration,
}

/// The hooks that have permitted nothing since this revision.
pub fn silent_hooks(permissions: &[Permission], since: u64) -> Vec<&'static str> {
    let names = Hook::OF_LASTCALL.map(Hook::name).into_iter();
    names.filter(|name| !permissions.iter().any(|p| p.hook == *name && p.after > since)).collect()
}

impl Report {
    /// Prints the figures, and gives the reasons for which the run fails.
    pub fn conclude(&self, args: &Args, taint_gate_fails_open: bool) -> Vec<String> {
        // A cordon always passes. So may Karpenter's taint, since the deletion gate follows it.
        let may_pass = |p: &&Permission| {
            p.asker == Asker::CordonGate
                || p.hook == Hook::KarpenterTaint.name()
                || (taint_gate_fails_open && p.hook == Hook::AutoscalerTaint.name())
        };
        let groundless = self.guarded.groundless(&self.permissions).into_iter();
        let (unchecked, groundless): (Vec<_>, Vec<_>) = groundless.partition(may_pass);

        let mut violations = self.guarded.violations.clone();
        violations.extend(self.guarded.unrecovered(self.faults_stopped));
        violations.extend(groundless.into_iter().map(|permission| Violation {
            kind: Kind::GroundlessPermission,
            revision: permission.after,
            detail: format!("{} let {} go", permission.hook, permission.node),
            intrusion: None,
        }));

        self.print_figures();
        table(
            "Taints and cordons that passed without a verdict, as they may",
            unchecked.iter().map(|p| p.hook.to_owned()),
        );
        table(
            "Pods under Safe after a logged fail-open",
            self.excused.iter().map(|excuse| format!("{excuse:?}")),
        );
        table("Violations", violations.iter().map(|violation| format!("{:?}", violation.kind)));
        for Violation { kind, revision, detail, .. } in violations.iter().take(VIOLATIONS_SHOWN) {
            println!("  revision {revision}: {kind:?}: {detail}");
        }

        let mut failures = self.shortfalls(args);
        let untrue = self.audit.iter().filter(|total| total.is_false());
        failures.extend(untrue.map(|total| format!("audit counts {total}")));
        if !violations.is_empty() {
            failures.insert(0, format!("the checker found {} violations", violations.len()));
        }
        failures
    }

    /// The ways in which a run could have found nothing by doing too little.
    fn shortfalls(&self, args: &Args) -> Vec<String> {
        let mut failures: Vec<_> = self.stalled.iter().map(|error| format!("{error:#}")).collect();
        let decisions = || {
            let all = self.guarded.decisions.iter();
            all.filter(|d| matches!(d.clearance.asker(), Asker::Caller | Asker::TaintGate))
        };
        let verdicts = decisions().count();
        let count = |verdict| decisions().filter(|d| d.verdict == verdict).count();
        let fewest = FEWEST_OF_EACH.max(verdicts / RAREST_SHARE);
        let counts = [
            ("verdicts", verdicts, args.verdicts),
            ("Safe verdicts", count(Verdict::Safe), fewest),
            ("Abort verdicts", count(Verdict::Abort), fewest),
            ("faults", self.storm.confirmed.len(), args.faults),
            ("pods that landed during a clearance", self.guarded.close_calls, 1),
            ("jobs held", self.held_jobs as usize, FEWEST_HELD),
            ("pods replaced first", self.guarded.replaced, 2),
            ("terminations by Karpenter", self.guarded.terminations.len(), 2),
        ];
        let short = counts.into_iter().filter(|(_, count, wanted)| count < wanted);
        failures.extend(
            short.map(|(what, count, wanted)| format!("too few {what}: {count} of {wanted}")),
        );
        let unseen = SHOWN_BY_CONTROL.into_iter().filter(|kind| self.in_control(*kind) == 0);
        failures.extend(unseen.map(|kind| format!("the control run never showed {kind:?}")));
        let missing = self.storm.missing().into_iter().map(Fault::name);
        failures.extend(missing.map(|fault| format!("this fault never took effect: {fault}")));
        let silent = silent_hooks(&self.permissions, self.faults_stopped).into_iter();
        failures.extend(
            silent.map(|hook| format!("this hook let no node go after the faults: {hook}")),
        );
        failures
    }

    fn in_control(&self, kind: Kind) -> usize {
        self.control.violations.iter().filter(|v| v.kind == kind).count()
    }

    fn print_figures(&self) {
        let Findings { decisions, landings, close_calls, .. } = &self.guarded;
        table("Faults", self.storm.confirmed.iter().map(|fault| fault.name().to_owned()));
        table(
            "Verdicts",
            decisions.iter().map(|decision| {
                let asker = decision.clearance.asker();
                format!("{:?}, {asker:?}, {}", decision.verdict, decision.clearance.reason)
            }),
        );
        table("Permissions", self.permissions.iter().map(|permission| permission.hook.to_owned()));
        println!(
            "\nRan for {:.0?}. Faults without evidence, not counted: {}",
            self.took, self.storm.unconfirmed
        );
        println!(
            "Pods that landed: {landings}. Workload that landed during a clearance: {close_calls}"
        );
        let mut pauses = self.storm.crash_pauses.clone();
        pauses.sort();
        println!("No Safe after a lone crash, each time: {pauses:.1?}");
        let (held, terminations) = (self.held_jobs, self.guarded.terminations.len());
        println!(
            "Jobs held: {held}. Pods replaced first: {}. Terminations by Karpenter: {terminations}",
            self.guarded.replaced
        );
        let audit: Vec<_> = self.audit.iter().map(Total::to_string).collect();
        println!("audit, of the history's count: {}", audit.join(", "));
        let [lost, terminated, evicted, outages] =
            SHOWN_BY_CONTROL.map(|kind| self.in_control(kind));
        println!(
            "Control run without lastcall: {lost} pods lost under {} Safe verdicts, {terminated} \
             at Karpenter's terminations, {evicted} jobs evicted early, and {outages} outages",
            self.control.decisions.len()
        );
    }
}

fn table(title: &str, rows: impl Iterator<Item = String>) {
    let mut counts = BTreeMap::<_, usize>::new();
    rows.for_each(|row| *counts.entry(row).or_default() += 1);
    println!("\n{title}: {}", counts.values().sum::<usize>());
    for (row, count) in counts {
        println!("{count:8}  {row}");
    }
}

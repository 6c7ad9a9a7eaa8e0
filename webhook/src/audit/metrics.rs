//! Prometheus metrics. Every label value is a constant, so the number of series is fixed.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, UNIX_EPOCH};

use lastcall_client::{Reason, Verdict};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use crate::app::{App, lock};
use crate::http::RefusalCounter;

type Labels<const N: usize> = [(&'static str, &'static str); N];
pub type Counters<const N: usize> = Family<Labels<N>, Counter>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Placement,
    Taint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    Denied,
    WouldDeny,
    Unavailable,
}

impl Gate {
    pub fn label(self) -> &'static str {
        match self {
            Self::Placement => "placement",
            Self::Taint => "taint",
        }
    }
}

impl Decision {
    pub fn label(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Denied => "denied",
            Self::WouldDeny => "would_deny",
            Self::Unavailable => "unavailable",
        }
    }
}

/// The verdicts that a member can write.
const VERDICTS: [(Verdict, Reason); 13] = [
    (Verdict::Safe, Reason::NodeEmpty),
    (Verdict::Safe, Reason::NoMissedPods),
    (Verdict::Abort, Reason::PodsPresent),
    (Verdict::Abort, Reason::PlacementInFlight),
    (Verdict::Abort, Reason::NodeOpen),
    (Verdict::Gone, Reason::NodeNotFound),
    (Verdict::Gone, Reason::NodeReplaced),
    (Verdict::Unknown, Reason::AcksMissing),
    (Verdict::Unknown, Reason::NotWarm),
    (Verdict::Unknown, Reason::RulesDiffer),
    (Verdict::Unknown, Reason::ApiFailed),
    (Verdict::Unknown, Reason::TooManyClearances),
    (Verdict::Unknown, Reason::SpecChanged),
];

pub struct Metrics {
    pub refusals: RefusalCounter,
    pub events_written: Counter,
    pub events_dropped: Counters<1>,
    admissions: Counters<3>,
    admission_seconds: Family<Labels<1>, Histogram, fn() -> Histogram>,
    verdicts: Family<[(&'static str, String); 3], Counter>,
    verdict_seconds: Histogram,
    pods_lost: Counters<1>,
    nodes_removed: Counters<1>,
}

/// One gate's series, looked up once instead of for every review.
pub struct GateMetrics {
    pub gate: Gate,
    known: Vec<(Decision, &'static str, Counter)>,
    all: Counters<3>,
    seconds: Histogram,
}

impl GateMetrics {
    pub fn count(&self, decision: Decision, reason: &'static str, took: Duration) {
        match self.known.iter().find(|known| (known.0, known.1) == (decision, reason)) {
            Some((_, _, counter)) => counter.inc(),
            None => self.all.get_or_create(&admission_labels(self.gate, decision, reason)).inc(),
        };
        self.seconds.observe(took.as_secs_f64());
    }
}

fn cleared_label(cleared: bool) -> Labels<1> {
    [("cleared", if cleared { "true" } else { "false" })]
}

fn verdict_labels(kind: &str, verdict: Verdict, reason: Reason) -> [(&'static str, String); 3] {
    [("kind", kind.to_owned()), ("verdict", verdict.to_string()), ("reason", reason.to_string())]
}

impl Metrics {
    /// Counters are exported from zero, since Prometheus cannot see the rise of a new series.
    pub fn new() -> Self {
        let metrics = Self {
            refusals: RefusalCounter::default(),
            events_written: Counter::default(),
            events_dropped: Family::default(),
            admissions: Family::default(),
            admission_seconds: Family::new_with_constructor(|| {
                Histogram::new([
                    0.000_1, 0.000_5, 0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0,
                ])
            }),
            verdicts: Family::default(),
            verdict_seconds: Histogram::new([
                0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 10.0, 60.0,
            ]),
            pods_lost: Family::default(),
            nodes_removed: Family::default(),
        };
        for cleared in [true, false] {
            metrics.pods_lost(cleared);
            metrics.nodes_removed(cleared);
        }
        for kind in ["full", "taint_gate", "advisory"] {
            for (verdict, reason) in VERDICTS {
                metrics.verdicts.get_or_create_owned(&verdict_labels(kind, verdict, reason));
            }
        }
        metrics
    }

    /// Exports the answers that a gate can give, before it first does.
    pub fn of_gate(&self, gate: Gate, answers: &[(Decision, &'static str)]) -> GateMetrics {
        let series = |&(decision, reason): &(Decision, &'static str)| {
            let counter =
                self.admissions.get_or_create_owned(&admission_labels(gate, decision, reason));
            (decision, reason, counter)
        };
        GateMetrics {
            gate,
            known: answers.iter().map(series).collect(),
            all: self.admissions.clone(),
            seconds: self.admission_seconds.get_or_create_owned(&[("gate", gate.label())]),
        }
    }

    pub fn verdict(&self, kind: &str, verdict: Verdict, reason: Reason, took: Duration) {
        self.verdicts.get_or_create(&verdict_labels(kind, verdict, reason)).inc();
        self.verdict_seconds.observe(took.as_secs_f64());
    }

    pub fn pods_lost(&self, cleared: bool) -> Counter {
        self.pods_lost.get_or_create_owned(&cleared_label(cleared))
    }

    pub fn nodes_removed(&self, cleared: bool) -> Counter {
        self.nodes_removed.get_or_create_owned(&cleared_label(cleared))
    }

    pub fn render(&self, app: &App) -> String {
        let mut registry = Registry::with_prefix("lastcall");
        let r = &mut registry;
        add(r, "admissions", "Reviews answered", &self.admissions);
        add(r, "admission_duration_seconds", "Time to decide a review", &self.admission_seconds);
        add(r, "verdicts", "Verdicts that this member wrote", &self.verdicts);
        add(r, "verdict_duration_seconds", "Time to those verdicts", &self.verdict_seconds);
        add(
            r,
            "pods_lost",
            "Workload pods on deleted nodes; one member counts each",
            &self.pods_lost,
        );
        add(r, "nodes_removed", "Nodes deleted; every member counts each", &self.nodes_removed);
        add(r, "events_written", "Writes to the events API", &self.events_written);
        add(r, "events_dropped", "Occurrences that no event records", &self.events_dropped);
        add(r, "requests_refused", "Requests turned away undecided", &self.refusals.0);
        for (name, help, value) in gauges(app) {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        }
        let mut text = String::new();
        let _ = encode(&mut text, &registry);
        text
    }
}

fn admission_labels(gate: Gate, decision: Decision, reason: &'static str) -> Labels<3> {
    [("gate", gate.label()), ("decision", decision.label()), ("reason", reason)]
}

fn add(registry: &mut Registry, name: &str, help: &str, metric: &(impl Metric + Clone)) {
    registry.register(name, help, metric.clone());
}

/// Read at each scrape, so that none can be left at a stale value.
fn gauges(app: &App) -> Vec<(&'static str, &'static str, f64)> {
    let count = |count: usize| f64::from(u32::try_from(count).unwrap_or(u32::MAX));
    let mut gauges = app.with_member(|member, now| {
        let now = now.moment;
        let protecting = member.warmth.is_warm(now) && member.may_allow(now);
        vec![
            ("protecting", "1 while this member is warm and holds its Lease", protecting.into()),
            (
                "ledger_entries",
                "Placements that may still be stored",
                count(member.ledger.len(now)),
            ),
            (
                "ledger_overflowing",
                "1 while a placement is missing from the full ledger",
                (!member.ledger.is_complete(now)).into(),
            ),
            (
                "closed_nodes",
                "Nodes closed by a taint or a clearance",
                count(member.closed_node_count(now)),
            ),
            (
                "stuck_taints",
                "Nodes with a taint past its maximum age",
                count(member.nodes.stuck(now).count()),
            ),
        ]
    });
    let streaks = &app.audit.streaks;
    let members = lock(&app.peers).names().len();
    gauges.extend([
        ("members", "Members that hold a Lease", count(members)),
        (
            "pending_clearances",
            "Clearances without a verdict",
            count(app.clearances.pending_count()),
        ),
        (
            "longest_refusal_run",
            "Most scale-downs of one node aborted in a row",
            streaks.longest_refusal_run().into(),
        ),
        (
            "longest_denial_seconds",
            "Longest that one pod has been denied",
            streaks.longest_denial().as_secs_f64(),
        ),
        (
            "certificate_rejected",
            "1 while the Secret holds an unusable certificate",
            app.certificates.problem().is_some().into(),
        ),
    ]);
    if let Some(expiry) =
        app.certificates.expires_at().and_then(|at| at.duration_since(UNIX_EPOCH).ok())
    {
        gauges.push((
            "certificate_expiry_timestamp_seconds",
            "When the certificate in use expires",
            expiry.as_secs_f64(),
        ));
    }
    gauges
}

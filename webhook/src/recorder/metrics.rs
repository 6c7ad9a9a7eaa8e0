//! Prometheus metrics. Every label value is a constant, so the number of series is fixed.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use lastcall_api::{ClearanceKind, Reason, Verdict};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use crate::http::RefusalCounter;

type Labels<const N: usize> = [(&'static str, &'static str); N];
pub type Counters<const N: usize> = Family<Labels<N>, Counter>;

/// A gauge's name, help and value.
pub type Reading = (&'static str, &'static str, f64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    Allowed,
    Denied,
    /// Told to try again, which costs the caller nothing.
    Held,
    WouldDeny,
    Changed,
    WouldChange,
    Unavailable,
}

impl Decision {
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// How a hand-over has ended.
#[derive(Clone, Copy, Debug, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum HandOverEnd {
    Replaced,
    Evicted,
    HandedBack,
}

pub struct Metrics {
    pub refusals: RefusalCounter,
    pub clearances_revoked: Counter,
    pub pods_saved: Counter,
    pub jobs_finished: Counter,
    pub job_seconds_saved: Counter,
    pub jobs_evicted_at_limit: Counter,
    pub node_hold_seconds: Counter,
    pub events_written: Counter,
    pub events_dropped: Counters<1>,
    admissions: Counters<3>,
    admission_seconds: Family<Labels<1>, Histogram, fn() -> Histogram>,
    verdicts: Family<[(&'static str, String); 3], Counter>,
    verdict_seconds: Histogram,
    pods_lost: Counters<1>,
    nodes_removed: Counters<1>,
    scale_downs_aborted: Counters<1>,
    hand_overs: Counters<1>,
}

/// One gate's series, looked up once instead of for every review.
pub struct GateMetrics {
    pub gate: &'static str,
    known: Vec<(Decision, &'static str, Counter)>,
    seconds: Histogram,
}

impl GateMetrics {
    pub fn count(&self, decision: Decision, reason: &'static str, took: Duration) {
        let series = self.known.iter().find(|known| (known.0, known.1) == (decision, reason));
        if let Some((_, _, counter)) = series {
            counter.inc();
        }
        self.seconds.observe(took.as_secs_f64());
    }
}

fn flag(label: &'static str, value: bool) -> Labels<1> {
    [(label, if value { "true" } else { "false" })]
}

fn verdict_labels(
    kind: ClearanceKind,
    verdict: Verdict,
    reason: Reason,
) -> [(&'static str, String); 3] {
    let kind = <&str>::from(kind).to_owned();
    [("kind", kind), ("verdict", verdict.to_string()), ("reason", reason.to_string())]
}

impl Metrics {
    /// Counters are exported from zero, since Prometheus cannot see the rise of a new series.
    pub fn new() -> Self {
        let metrics = Self {
            refusals: RefusalCounter::default(),
            clearances_revoked: Counter::default(),
            pods_saved: Counter::default(),
            jobs_finished: Counter::default(),
            job_seconds_saved: Counter::default(),
            jobs_evicted_at_limit: Counter::default(),
            node_hold_seconds: Counter::default(),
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
            scale_downs_aborted: Family::default(),
            hand_overs: Family::default(),
        };
        HandOverEnd::iter().for_each(|end| drop(metrics.hand_overs(end)));
        for either in [true, false] {
            metrics.pods_lost(either);
            metrics.nodes_removed(either);
            metrics.scale_downs_aborted(either);
        }
        for kind in ClearanceKind::iter() {
            for (verdict, reason) in Reason::iter().filter_map(|r| Some((r.written_with()?, r))) {
                metrics.verdicts.get_or_create_owned(&verdict_labels(kind, verdict, reason));
            }
        }
        metrics
    }

    /// Exports the answers that a gate can give, before it first does.
    pub fn of_gate(
        &self,
        gate: &'static str,
        answers: impl Iterator<Item = (Decision, &'static str)>,
    ) -> GateMetrics {
        let series = |(decision, reason): (Decision, &'static str)| {
            let counter =
                self.admissions.get_or_create_owned(&admission_labels(gate, decision, reason));
            (decision, reason, counter)
        };
        GateMetrics {
            gate,
            known: answers.map(series).collect(),
            seconds: self.admission_seconds.get_or_create_owned(&[("gate", gate)]),
        }
    }

    pub fn verdict(&self, kind: ClearanceKind, verdict: Verdict, reason: Reason, took: Duration) {
        self.verdicts.get_or_create(&verdict_labels(kind, verdict, reason)).inc();
        self.verdict_seconds.observe(took.as_secs_f64());
    }

    pub fn pods_lost(&self, cleared: bool) -> Counter {
        self.pods_lost.get_or_create_owned(&flag("cleared", cleared))
    }

    pub fn nodes_removed(&self, cleared: bool) -> Counter {
        self.nodes_removed.get_or_create_owned(&flag("cleared", cleared))
    }

    pub fn scale_downs_aborted(&self, advisory: bool) -> Counter {
        self.scale_downs_aborted.get_or_create_owned(&flag("advisory", advisory))
    }

    pub fn hand_overs(&self, end: HandOverEnd) -> Counter {
        self.hand_overs.get_or_create_owned(&[("outcome", end.into())])
    }

    pub fn render(&self, gauges: Vec<Reading>) -> String {
        let mut registry = Registry::with_prefix("lastcall");
        let r = &mut registry;
        add(r, "admissions", "Reviews answered", &self.admissions);
        add(r, "admission_duration_seconds", "Time to decide a review", &self.admission_seconds);
        add(r, "verdicts", "Verdicts that this replica wrote", &self.verdicts);
        add(r, "verdict_duration_seconds", "Time to those verdicts", &self.verdict_seconds);
        add(
            r,
            "pods_lost",
            "Workload pods on deleted nodes; one replica counts each",
            &self.pods_lost,
        );
        add(r, "nodes_removed", "Nodes deleted; every replica counts each", &self.nodes_removed);
        add(
            r,
            "clearances_revoked",
            "Safe clearances that ended because a pod landed",
            &self.clearances_revoked,
        );
        add(r, "scale_downs_aborted", "Scale-downs that were stopped", &self.scale_downs_aborted);
        add(r, "pods_saved", "Pods that were kept from dying with a node", &self.pods_saved);
        add(
            r,
            "jobs_finished",
            "Jobs that finished while they were waited for",
            &self.jobs_finished,
        );
        add(
            r,
            "jobs_evicted_at_limit",
            "Jobs that were evicted because their wait ran out",
            &self.jobs_evicted_at_limit,
        );
        add(
            r,
            "node_hold_seconds",
            "Time for which nodes waited for jobs and replacements",
            &self.node_hold_seconds,
        );
        add(
            r,
            "job_seconds_saved",
            "How long the jobs that were saved had run by then",
            &self.job_seconds_saved,
        );
        add(
            r,
            "hand_overs",
            "Hand-overs that have ended; one replica counts each",
            &self.hand_overs,
        );
        add(r, "events_written", "Writes to the events API", &self.events_written);
        add(r, "events_dropped", "Occurrences that no event records", &self.events_dropped);
        add(r, "requests_refused", "Requests turned away undecided", &self.refusals.0);
        for (name, help, value) in gauges {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        }
        let mut text = String::new();
        let _ = encode(&mut text, &registry);
        text
    }
}

fn admission_labels(gate: &'static str, decision: Decision, reason: &'static str) -> Labels<3> {
    [("gate", gate), ("decision", decision.label()), ("reason", reason)]
}

fn add(registry: &mut Registry, name: &str, help: &str, metric: &(impl Metric + Clone)) {
    registry.register(name, help, metric.clone());
}

//! What is drawn for one run. All times are seconds from its start.

use std::ops::Range;
use std::time::Duration;

use lastcall_rules::Config;
use lastcall_rules::removers::{KARPENTER, REMOVERS};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

pub const LIMIT: i64 = 60;
/// When the node closes.
pub const CLOSES: i64 = 5;

/// What a replica is kept from knowing, to show that the rules can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blindfold {
    NodeOwners,
    DeadlineAtTheEvictionGate,
    Exemptions,
    HeldUntil,
    DrainersDeadline,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Service,
    Job,
    Helper,
    Daemon,
    OfANode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerates {
    Nothing,
    Everything,
    TheTaint,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Asks {
    Nothing,
    ToFinish,
    ForSeconds(i64),
    NoDisruption,
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub kind: Kind,
    pub tolerates: Tolerates,
    pub asks: Asks,
    pub exempt: bool,
    pub grace: i64,
    /// After this long a job finishes, and a pod that may not be disrupted ends. A replacement
    /// takes a quarter of it.
    pub runs_for: i64,
    /// Until then its disruption budget allows nothing.
    pub blocked_until: i64,
    /// It is not there at first, and its placement fails open then.
    pub lands_at: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    /// Its row in the table.
    pub remover: usize,
    pub let_finish: bool,
    pub replace_first: bool,
    pub workloads: Vec<Workload>,
    /// From its taint until Karpenter deletes the node.
    pub deletes_after: i64,
    pub retries_every: i64,
    /// Karpenter's, or the time after which any other remover that has a deadline gives up.
    pub termination_grace: Option<i64>,
    pub interrupted_at: Option<i64>,
    /// For each replica, by how much its watches lag and when it is down. It comes back empty.
    pub replicas: [(i64, Vec<Range<i64>>); 2],
    pub stamps_refused: Range<i64>,
    /// Which replica each review goes to, in turn.
    pub balancing: Vec<usize>,
}

fn span(likelihood: f64) -> impl Strategy<Value = Range<i64>> {
    let span = (0..150_i64, 1..120_i64).prop_map(|(from, length)| from..from + length);
    weighted(likelihood, span).prop_map(Option::unwrap_or_default)
}

impl Workload {
    fn any() -> impl Strategy<Value = Self> {
        use Asks::{ForSeconds, NoDisruption, ToFinish};
        use Kind::{Daemon, Helper, Job, OfANode, Service};
        let nothing = Asks::Nothing;
        (
            select(&[Service, Service, Job, Job, Helper, Daemon, OfANode]),
            select(&[
                Tolerates::Nothing,
                Tolerates::Everything,
                Tolerates::Everything,
                Tolerates::TheTaint,
            ]),
            select(vec![
                nothing,
                nothing,
                nothing,
                nothing,
                ToFinish,
                ForSeconds(30),
                ForSeconds(140),
                NoDisruption,
            ]),
            prop::bool::weighted(0.2),
            select(&[0, 5, 30]),
            10..250_i64,
            weighted(0.2, 0..200_i64),
            weighted(0.1, CLOSES + 1..100),
        )
            .prop_map(
                |(kind, tolerates, asks, exempt, grace, runs_for, blocked, lands_at)| Self {
                    kind,
                    tolerates,
                    asks: if kind == Daemon { Asks::Nothing } else { asks },
                    exempt,
                    grace,
                    runs_for,
                    blocked_until: blocked.unwrap_or(0),
                    lands_at,
                },
            )
    }
}

impl Scenario {
    pub fn any() -> impl Strategy<Value = Self> {
        let karpenter = REMOVERS.iter().position(|row| *row == KARPENTER).unwrap();
        let replica = || (0..2_i64, vec(span(0.2), 2));
        (
            prop_oneof![3 => Just(karpenter), 1 => 0..REMOVERS.len()],
            any::<(bool, bool)>(),
            vec(Workload::any(), 1..6),
            (select(&[0, 0, 8]), select(&[1, 5, 10])),
            (weighted(0.3, 45..200_i64), weighted(0.05, CLOSES..100)),
            [replica(), replica()],
            span(0.15),
            vec(0..2_usize, 7),
        )
            .prop_map(
                |(
                    remover,
                    (let_finish, replace_first),
                    workloads,
                    pace,
                    ends,
                    replicas,
                    stamps_refused,
                    balancing,
                )| Self {
                    remover,
                    let_finish,
                    replace_first,
                    workloads,
                    deletes_after: pace.0,
                    retries_every: pace.1,
                    termination_grace: ends.0,
                    interrupted_at: ends.1,
                    replicas,
                    stamps_refused,
                    balancing,
                },
            )
    }

    pub fn config(&self) -> Config {
        let mut config = Config::of_default_values();
        (config.gates.let_finish, config.gates.let_finish_jobs) =
            (self.let_finish, self.let_finish);
        config.gates.let_finish_limit = Duration::from_secs(LIMIT.unsigned_abs());
        (config.gates.replace_first, config.gates.replace_first_limit) =
            (self.replace_first, Duration::from_secs(40));
        config
    }
}

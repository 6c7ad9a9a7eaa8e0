//! Everything that an operator sets and that a decision rests on. Each replica publishes it whole
//! on its Lease, so the stored names here must not change.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::pods::WorkloadRule;
use crate::removers::TaintKeys;
use crate::selector::{Labels, Selector};

/// A namespace with this label is exempt.
pub const IGNORE_LABEL: &str = "lastcall.internal/ignore";

/// The default is what a Lease means by a field that it lacks: no optional gate is on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    pub audit: bool,
    /// Nodes outside it are in audit mode.
    pub enforce_on: Selector,
    pub exempt_namespaces: Vec<String>,
    /// Nothing in these waits for a lastcall that cannot answer.
    pub critical_namespaces: Vec<String>,
    pub workload: WorkloadRule,
    pub taints: TaintKeys,
    #[serde(rename = "commitBoundMillis", with = "millis")]
    pub commit_bound: Duration,
    #[serde(rename = "leaseDurationMillis", with = "millis")]
    pub lease_duration: Duration,
    #[serde(rename = "maxTaintAgeMillis", with = "millis")]
    pub max_taint_age: Duration,
    pub ledger_capacity: usize,
    /// An evicted pod gets the condition `DisruptionTarget`, as it does from Kubernetes 1.26.
    pub evictions_leave_a_trace: bool,
    pub gates: Gates,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "independent switches")]
pub struct Gates {
    pub taint: bool,
    pub taint_strict: bool,
    /// For how long after its arrival a remover may have missed a pod.
    #[serde(rename = "taintWindowMillis", with = "millis")]
    pub taint_window: Duration,
    /// What is assumed of an autoscaler whose own pod does not say.
    pub autoscaler_looks_again: bool,
    /// False if the operator has set the above, which then holds whatever the pod says.
    pub reads_autoscaler: bool,
    pub deletion: bool,
    pub cordon: bool,
    pub steering: bool,
    pub steering_cordoned: bool,
    pub let_finish: bool,
    pub let_finish_jobs: bool,
    pub let_finish_namespaces: Selector,
    #[serde(rename = "letFinishLimitSeconds", with = "seconds")]
    pub let_finish_limit: Duration,
    /// For a node that is only cordoned. `None` means the limit.
    pub let_finish_cordon_limit_seconds: Option<u64>,
    pub let_finish_fail_open: bool,
    pub replace_first: bool,
    pub replace_first_namespaces: Selector,
    #[serde(rename = "replaceFirstLimitSeconds", with = "seconds")]
    pub replace_first_limit: Duration,
}

/// What the config says of one namespace. The default is an ordinary one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    /// No webhook sees its pods.
    pub exempt: bool,
    /// It is outside `letFinish.namespaceSelector`.
    pub unselected: bool,
    /// It is outside `replaceFirst.namespaceSelector`.
    pub unreplaced: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            audit: false,
            enforce_on: Selector::default(),
            exempt_namespaces: Vec::new(),
            critical_namespaces: Vec::new(),
            workload: WorkloadRule::default(),
            taints: TaintKeys::default(),
            commit_bound: Duration::from_secs(40),
            lease_duration: Duration::from_secs(10),
            max_taint_age: Duration::from_mins(15),
            ledger_capacity: 50_000,
            evictions_leave_a_trace: false,
            gates: Gates::default(),
        }
    }
}

impl Default for Gates {
    fn default() -> Self {
        Self {
            taint: true,
            taint_strict: false,
            taint_window: Duration::from_secs(60),
            autoscaler_looks_again: false,
            reads_autoscaler: false,
            deletion: false,
            cordon: false,
            steering: false,
            steering_cordoned: false,
            let_finish: false,
            let_finish_jobs: false,
            let_finish_namespaces: Selector::default(),
            let_finish_limit: Duration::from_hours(1),
            let_finish_cordon_limit_seconds: None,
            let_finish_fail_open: false,
            replace_first: false,
            replace_first_namespaces: Selector::default(),
            replace_first_limit: Duration::from_mins(5),
        }
    }
}

impl Config {
    /// What the chart installs with its default values on a current cluster.
    pub fn of_default_values() -> Self {
        let gates = Gates {
            autoscaler_looks_again: true,
            reads_autoscaler: true,
            deletion: true,
            cordon: true,
            steering: true,
            steering_cordoned: true,
            ..Gates::default()
        };
        Self { gates, evictions_leave_a_trace: true, ..Self::default() }
    }

    /// A cluster where no replica runs: nothing is enforced.
    pub fn without_lastcall() -> Self {
        Self { audit: true, ..Self::default() }
    }

    pub fn enforces(&self, node_labels: &Labels) -> bool {
        !self.audit && self.enforce_on.matches(node_labels)
    }

    /// Whether a replica with that config would write the same stamps and labels.
    pub fn marks_nodes_like(&self, other: &Self) -> bool {
        let terms = |Self { audit, max_taint_age, gates, .. }: &Self| {
            (*audit, *max_taint_age, gates.steering, gates.steering_cordoned)
        };
        terms(self) == terms(other)
            && (&self.enforce_on, &self.taints) == (&other.enforce_on, &other.taints)
    }

    pub fn namespace(&self, name: &str, labels: &Labels) -> Namespace {
        Namespace {
            exempt: labels.contains_key(IGNORE_LABEL)
                || self.exempt_namespaces.iter().any(|exempt| exempt == name),
            unselected: !self.gates.let_finish_namespaces.matches(labels),
            unreplaced: !self.gates.replace_first_namespaces.matches(labels),
        }
    }

    /// Whether its replicas have the rights to hand a pod over, and back.
    pub fn replaces_first(&self) -> bool {
        self.gates.replace_first && !self.audit
    }

    /// Whether an eviction in this namespace has to wait while it cannot be checked.
    pub fn holds_unchecked_evictions(&self, namespace: &str) -> bool {
        let Gates { let_finish, let_finish_fail_open, .. } = self.gates;
        let_finish && !let_finish_fail_open && self.may_hold_unchecked(namespace)
    }

    /// Whether any gate may keep a request in this namespace waiting while it cannot be checked.
    pub fn may_hold_unchecked(&self, namespace: &str) -> bool {
        !self.audit && self.critical_namespaces.iter().all(|critical| critical != namespace)
    }
}

impl Gates {
    /// Whether the eviction webhook is registered.
    pub fn sees_evictions(&self) -> bool {
        self.holds_evictions() || self.deletion || self.cordon
    }

    /// Whether the eviction gate ever says no.
    pub fn holds_evictions(&self) -> bool {
        self.let_finish || self.replace_first
    }

    pub fn cordon_limit(&self) -> Duration {
        self.let_finish_cordon_limit_seconds.map_or(self.let_finish_limit, Duration::from_secs)
    }
}

macro_rules! whole_units {
    ($module:ident, $unit:path) => {
        mod $module {
            use std::time::Duration;

            use serde::{Deserialize, Deserializer, Serializer};

            /// Rounds up, since peers wait for as long as a Lease states.
            pub fn serialize<S: Serializer>(span: &Duration, to: S) -> Result<S::Ok, S::Error> {
                let units = span.as_nanos().div_ceil($unit(1).as_nanos());
                to.serialize_u64(units.try_into().unwrap_or(u64::MAX))
            }

            pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
                u64::deserialize(from).map($unit)
            }
        }
    };
}

whole_units!(millis, Duration::from_millis);
whole_units!(seconds, Duration::from_secs);

//! The server's settings. Each flag has a `LASTCALL_*` variable.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Parser, ValueEnum, value_parser};
use lastcall_api::canary_node;
use lastcall_rules::config::Gates;
use lastcall_rules::protocol::history::Retention;
use lastcall_rules::selector::{self, Selector};
use lastcall_rules::{Config, TaintKeys, WorkloadRule, text};
use tracing_subscriber::filter::LevelFilter;

/// Keeps Kubernetes scale-downs from killing pods.
///
/// This is the webhook server, which the Helm chart runs. To ask for a verdict, use
/// `kubectl lastcall`.
#[derive(Clone, Debug, Parser)]
#[command(name = "lastcall", version)]
#[expect(clippy::struct_excessive_bools, reason = "independent switches")]
pub struct Flags {
    /// lastcall's own namespace, which holds the members' Leases and the certificate
    #[arg(long, env = "LASTCALL_NAMESPACE", value_parser = object_name)]
    pub namespace: String,
    /// This pod's name, shown as the holder of its Lease
    #[arg(long, env = "LASTCALL_POD_NAME")]
    pub pod_name: Option<String>,
    /// The address of every listener [default: all addresses]
    #[arg(long, env = "LASTCALL_BIND_ADDRESS")]
    pub bind_address: Option<IpAddr>,
    /// The port of the webhooks and the HTTP callback
    #[arg(long, env = "LASTCALL_HTTPS_PORT", default_value_t = 10250)]
    pub https_port: u16,
    /// The port of /metrics, /healthz and /readyz
    #[arg(long, env = "LASTCALL_METRICS_PORT", default_value_t = 8080)]
    pub metrics_port: u16,

    /// Whether the gates deny, or only record what they would have denied
    #[arg(long, env = "LASTCALL_MODE", default_value = "enforce")]
    pub mode: Mode,
    /// A node label selector. Nodes outside it stay in audit mode
    #[arg(long, env = "LASTCALL_ENFORCE_ON", default_value = "")]
    pub enforce_on: Selector,
    /// The longest that the API server takes to store a write that it has admitted
    #[arg(long, env = "LASTCALL_COMMIT_BOUND", default_value = "40s", value_parser = protocol_duration)]
    pub commit_bound: Duration,
    /// How long a member may allow placements after it last renewed its Lease
    #[arg(long, env = "LASTCALL_LEASE_DURATION", default_value = "10s", value_parser = protocol_duration)]
    pub lease_duration: Duration,
    /// How long a taint closes a node before it counts as left behind
    #[arg(long, env = "LASTCALL_MAX_TAINT_AGE", default_value = "15m", value_parser = positive_duration)]
    pub max_taint_age: Duration,
    /// Pods with a priority below this are not workload
    #[arg(long, env = "LASTCALL_PRIORITY_CUTOFF", allow_negative_numbers = true,
          default_value_t = WorkloadRule::default().priority_cutoff)]
    pub priority_cutoff: i32,
    /// Taints whose owner may terminate the node without looking again
    #[arg(long, env = "LASTCALL_TERMINATING_TAINTS", value_parser = key_list,
          default_value = TaintKeys::default().terminating.join(","))]
    pub terminating_taints: KeyList,
    /// Taints whose owner drains the pods that it finds
    #[arg(long, env = "LASTCALL_DRAINING_TAINTS", value_parser = key_list,
          default_value = TaintKeys::default().draining.join(","))]
    pub draining_taints: KeyList,
    /// Taints that close a node and are never refused
    #[arg(long, env = "LASTCALL_INVOLUNTARY_TAINTS", value_parser = key_list,
          default_value = TaintKeys::default().involuntary.join(","))]
    pub involuntary_taints: KeyList,
    /// Namespaces that the webhooks leave out
    #[arg(long, env = "LASTCALL_EXEMPT_NAMESPACES", value_parser = key_list, default_value = "")]
    pub exempt_namespaces: KeyList,
    /// Namespaces whose evictions pass when they cannot be checked, as those in lastcall's own do
    #[arg(long, env = "LASTCALL_CRITICAL_NAMESPACES", value_parser = key_list, default_value = "kube-system")]
    pub critical_namespaces: KeyList,
    /// The taint gate's webhook is registered
    #[arg(long, env = "LASTCALL_TAINT_GATE", default_value_t = true, action = ArgAction::Set)]
    pub taint_gate: bool,
    /// Refuse a scale-down taint also when the verdict is Unknown
    #[arg(long, env = "LASTCALL_TAINT_GATE_STRICT", default_value_t = false, action = ArgAction::Set)]
    pub taint_gate_strict: bool,
    /// For how long after its arrival an autoscaler may have missed a pod
    #[arg(long, env = "LASTCALL_TAINT_GATE_WINDOW", default_value = "60s", value_parser = duration)]
    pub taint_gate_window: Duration,
    /// Cluster Autoscaler looks at a node again after its taint [default: as its own pod shows]
    #[arg(long, env = "LASTCALL_AUTOSCALER_LOOKS_AGAIN")]
    pub autoscaler_looks_again: Option<bool>,
    /// The cluster's minor version, which is also assumed of a Cluster Autoscaler that shows none
    #[arg(long, env = "LASTCALL_KUBERNETES_MINOR", default_value_t = 23)]
    pub kubernetes_minor: u16,
    /// A cordon closes a node, and the cordon gate's webhook is registered
    #[arg(long, env = "LASTCALL_CORDON_GATE", default_value_t = false, action = ArgAction::Set)]
    pub cordon_gate: bool,
    /// The deletion gate's webhook is registered
    #[arg(long, env = "LASTCALL_DELETION_GATE", default_value_t = false, action = ArgAction::Set)]
    pub deletion_gate: bool,
    /// Steering's webhooks are registered
    #[arg(long, env = "LASTCALL_STEERING", default_value_t = false, action = ArgAction::Set)]
    pub steering: bool,
    /// Steer pods that tolerate everything away from cordoned nodes too
    #[arg(long, env = "LASTCALL_STEERING_CORDONED", default_value_t = false, action = ArgAction::Set)]
    pub steering_cordoned: bool,
    /// Hold the evictions of jobs from nodes that are going
    #[arg(long, env = "LASTCALL_LET_FINISH", default_value_t = false, action = ArgAction::Set)]
    pub let_finish: bool,
    /// Wait for every pod that runs to completion, and not only for annotated ones
    #[arg(long, env = "LASTCALL_LET_FINISH_JOBS", default_value_t = false, action = ArgAction::Set)]
    pub let_finish_jobs: bool,
    /// A namespace label selector that narrows --let-finish-jobs
    #[arg(long, env = "LASTCALL_LET_FINISH_NAMESPACES", default_value = "")]
    pub let_finish_namespaces: Selector,
    /// For how long after the first attempt to evict it a job is waited for, unless its annotation says otherwise
    #[arg(long, env = "LASTCALL_LET_FINISH_LIMIT", default_value = "1h", value_parser = job_duration)]
    pub let_finish_limit: Duration,
    /// The same on a node that is only cordoned [default: --let-finish-limit]
    #[arg(long, env = "LASTCALL_LET_FINISH_CORDON_LIMIT", value_parser = job_duration)]
    pub let_finish_cordon_limit: Option<Duration>,
    /// Allow an eviction that cannot be checked
    #[arg(long, env = "LASTCALL_LET_FINISH_FAIL_OPEN", default_value_t = false, action = ArgAction::Set)]
    pub let_finish_fail_open: bool,
    /// Start the replacement of a Deployment's pod before that is evicted from a node that is going
    #[arg(long, env = "LASTCALL_REPLACE_FIRST", default_value_t = false, action = ArgAction::Set)]
    pub replace_first: bool,
    /// A namespace label selector that narrows --replace-first
    #[arg(long, env = "LASTCALL_REPLACE_FIRST_NAMESPACES", default_value = "")]
    pub replace_first_namespaces: Selector,
    /// For how long an eviction waits for the replacement
    #[arg(long, env = "LASTCALL_REPLACE_FIRST_LIMIT", default_value = "5m", value_parser = replacement_duration)]
    pub replace_first_limit: Duration,
    /// Where canaries are sent: a namespace that exists and is not exempt
    #[arg(long, env = "LASTCALL_CANARY_NAMESPACE", default_value = "default", value_parser = object_name)]
    pub canary_namespace: String,
    /// How long to keep admitting after SIGTERM, while the Service moves traffic away
    #[arg(long, env = "LASTCALL_DRAIN_DELAY", default_value = "5s", value_parser = duration)]
    pub drain_delay: Duration,

    /// How long ended clearances are kept
    #[arg(long, env = "LASTCALL_HISTORY_MAX_AGE", default_value = "7d", value_parser = positive_duration)]
    pub history_max_age: Duration,
    /// How many ended clearances are kept
    #[arg(long, env = "LASTCALL_HISTORY_MAX_COUNT", default_value_t = 1000)]
    pub history_max_count: u32,
    /// How many placements of the last commit bound fit in the ledger
    #[arg(long, env = "LASTCALL_LEDGER_CAPACITY", default_value_t = 50_000, value_parser = value_parser!(u32).range(1..))]
    pub ledger_capacity: u32,
    /// How many clearances may wait for a verdict. More get Unknown at once
    #[arg(long, env = "LASTCALL_MAX_PENDING_CLEARANCES", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    pub max_pending_clearances: u32,

    /// Require a client certificate from this CA (a PEM file) on the admission routes
    #[arg(long, env = "LASTCALL_CLIENT_CA_FILE")]
    pub client_ca_file: Option<PathBuf>,
    /// Also require this common name in that certificate
    #[arg(long, env = "LASTCALL_CLIENT_NAME", requires = "client_ca_file")]
    pub client_name: Option<String>,
    #[command(flatten)]
    pub certificates: lastcall_certs::Options,
    #[command(flatten)]
    pub grpc: crate::hooks::grpc::Options,

    /// How log lines are written
    #[arg(long, env = "LASTCALL_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// error, warn, info, or debug, which also logs allowed placements
    #[arg(long, env = "LASTCALL_LOG_LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug)]
pub struct KeyList(Vec<String>);

impl Flags {
    pub fn config(&self) -> Config {
        let own = std::slice::from_ref(&self.namespace);
        Config {
            audit: self.mode == Mode::Audit,
            enforce_on: self.enforce_on.clone(),
            exempt_namespaces: self.exempt_namespaces.0.clone(),
            critical_namespaces: [&self.critical_namespaces.0[..], own].concat(),
            workload: WorkloadRule { priority_cutoff: self.priority_cutoff },
            taints: TaintKeys {
                terminating: self.terminating_taints.0.clone(),
                draining: self.draining_taints.0.clone(),
                involuntary: self.involuntary_taints.0.clone(),
            },
            commit_bound: self.commit_bound,
            lease_duration: self.lease_duration,
            max_taint_age: self.max_taint_age,
            ledger_capacity: self.ledger_capacity as usize,
            evictions_leave_a_trace: self.kubernetes_minor >= 26,
            gates: self.gates(),
        }
    }

    pub fn canary_node(&self) -> String {
        canary_node(&self.namespace, self.certificates.service_name())
    }

    /// The user that its own requests come from. The chart gives the account the Service's name.
    pub fn account(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.certificates.service_name())
    }

    fn gates(&self) -> Gates {
        Gates {
            taint: self.taint_gate,
            taint_strict: self.taint_gate_strict,
            taint_window: self.taint_gate_window,
            autoscaler_looks_again: (self.autoscaler_looks_again)
                .unwrap_or(self.kubernetes_minor >= 26),
            reads_autoscaler: self.autoscaler_looks_again.is_none(),
            deletion: self.deletion_gate,
            cordon: self.cordon_gate,
            steering: self.steering,
            steering_cordoned: self.steering_cordoned,
            let_finish: self.let_finish,
            let_finish_jobs: self.let_finish && self.let_finish_jobs,
            let_finish_namespaces: self.let_finish_namespaces.clone(),
            let_finish_limit: self.let_finish_limit,
            let_finish_cordon_limit_seconds: self.let_finish_cordon_limit.map(|it| it.as_secs()),
            let_finish_fail_open: self.let_finish_fail_open,
            replace_first: self.replace_first,
            replace_first_namespaces: self.replace_first_namespaces.clone(),
            replace_first_limit: self.replace_first_limit,
        }
    }

    pub fn retention(&self) -> Retention {
        Retention { max_age: self.history_max_age, max_count: self.history_max_count as usize }
    }
}

fn object_name(name: &str) -> Result<String, &'static str> {
    let name = text::is_object_name(name).then(|| name.to_owned());
    name.ok_or("use lower-case letters, digits and hyphens")
}

fn key_list(list: &str) -> Result<KeyList, String> {
    let keys = list.split(',').map(str::trim).filter(|key| !key.is_empty());
    keys.map(selector::key).collect::<Result<_, _>>().map(KeyList)
}

fn duration_within(text: &str, least: &str, most: &str) -> Result<Duration, String> {
    let parse = |text: &str| {
        humantime::parse_duration(text).map_err(|error| format!("{error} (try 40s or 15m)"))
    };
    let duration = parse(text)?;
    if (parse(least)?..=parse(most)?).contains(&duration) {
        Ok(duration)
    } else {
        Err(format!("must be from {least} to {most}"))
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    duration_within(text, "0s", "24h")
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    duration_within(text, "1s", "3650d")
}

fn job_duration(text: &str) -> Result<Duration, String> {
    duration_within(text, "1s", "7d")
}

fn replacement_duration(text: &str) -> Result<Duration, String> {
    duration_within(text, "2s", "24h")
}

fn protocol_duration(text: &str) -> Result<Duration, String> {
    duration_within(text, "1s", "1h")
}

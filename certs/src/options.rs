//! The flags, and their checked form.

use std::time::Duration;

use clap::ArgAction;

/// Certificate times are whole seconds, and a rotation must fit into a third of the CA's life.
const SHORTEST_CERTIFICATE: Duration = Duration::from_secs(5);
const SHORTEST_CA: Duration = Duration::from_secs(15);
const LONGEST_VALIDITY: Duration = Duration::from_hours(100 * 366 * 24);
const LONGEST_SETTLE: Duration = Duration::from_secs(30);

/// Where the serving certificate comes from.
#[derive(clap::Args, Clone, Debug)]
#[group(id = "certificates")]
pub struct Options {
    /// Who issues the serving certificate
    #[arg(long, env = "LASTCALL_CERTIFICATE_MODE", value_enum, default_value = "self-managed")]
    certificate_mode: Mode,
    /// The Secret, in lastcall's namespace, that holds the certificate
    #[arg(long, env = "LASTCALL_CERTIFICATE_SECRET", default_value = "lastcall-tls")]
    #[arg(value_name = "NAME")]
    certificate_secret: String,
    /// The webhook configuration that points at lastcall
    #[arg(long, env = "LASTCALL_WEBHOOK_CONFIGURATION", default_value = "lastcall")]
    #[arg(value_name = "NAME")]
    webhook_configuration: String,
    /// The mutating webhook configuration that points at lastcall, if there is one
    #[arg(long, env = "LASTCALL_MUTATING_WEBHOOK_CONFIGURATION", value_name = "NAME")]
    mutating_webhook_configuration: Option<String>,
    /// The Service in front of lastcall; the certificate is for NAME.NAMESPACE.svc
    #[arg(long, env = "LASTCALL_SERVICE_NAME", default_value = "lastcall", value_name = "NAME")]
    service_name: String,
    /// Write the Secret's ca.crt to every webhook in those configurations
    #[arg(long, env = "LASTCALL_INJECT_CA_BUNDLE", default_value_t = true, action = ArgAction::Set)]
    inject_ca_bundle: bool,
    /// How long a self-managed certificate is valid; it is renewed after two thirds
    #[arg(long, env = "LASTCALL_CERTIFICATE_VALIDITY", default_value = "90d")]
    #[arg(value_name = "DURATION", value_parser = humantime::parse_duration)]
    certificate_validity: Duration,
    /// How long a self-managed CA is valid; it is rotated after two thirds
    #[arg(long, env = "LASTCALL_CA_VALIDITY", default_value = "1825d")]
    #[arg(value_name = "DURATION", value_parser = humantime::parse_duration)]
    ca_validity: Duration,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// lastcall issues and renews it
    SelfManaged,
    /// cert-manager or you; lastcall only reads the Secret
    External,
}

/// A flag whose value cannot work.
#[derive(Debug, thiserror::Error)]
#[error("{flag} {problem}")]
pub struct Error {
    flag: &'static str,
    problem: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub self_managed: bool,
    pub inject: bool,
    pub namespace: String,
    pub secret: String,
    pub configuration: String,
    pub mutating_configuration: Option<String>,
    pub service: String,
    pub certificate_validity: Duration,
    pub ca_validity: Duration,
}

impl Options {
    /// The Service in front of lastcall.
    pub fn service_name(&self) -> &str {
        &self.service_name
    }
}

impl Settings {
    pub fn new(options: Options, namespace: &str) -> Result<Self, Error> {
        check_name("--namespace", namespace, 1)?;
        check_name("--service-name", &options.service_name, 1)?;
        check_name("--certificate-secret", &options.certificate_secret, usize::MAX)?;
        check_name("--webhook-configuration", &options.webhook_configuration, usize::MAX)?;
        if let Some(name) = &options.mutating_webhook_configuration {
            check_name("--mutating-webhook-configuration", name, usize::MAX)?;
        }
        check_validity(
            "--certificate-validity",
            options.certificate_validity,
            SHORTEST_CERTIFICATE,
        )?;
        check_validity("--ca-validity", options.ca_validity, SHORTEST_CA)?;
        Ok(Self {
            self_managed: options.certificate_mode == Mode::SelfManaged,
            inject: options.inject_ca_bundle,
            namespace: namespace.to_owned(),
            secret: options.certificate_secret,
            configuration: options.webhook_configuration,
            mutating_configuration: options.mutating_webhook_configuration,
            service: options.service_name,
            certificate_validity: options.certificate_validity,
            ca_validity: options.ca_validity,
        })
    }

    /// The name that the API server checks.
    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.service, self.namespace)
    }

    /// Every name under which a caller in the cluster may know the Service.
    pub fn names(&self) -> Vec<String> {
        let Self { service, namespace, .. } = self;
        let host = self.host();
        let qualified = format!("{host}.cluster.local");
        vec![host, qualified, format!("{service}.{namespace}"), service.clone()]
    }

    /// How long a CA must have been in the bundle before every API server is taken to have it.
    /// It is shorter only where the outgoing certificate would not outlive the wait.
    pub fn settle(&self) -> Duration {
        LONGEST_SETTLE.min(self.certificate_validity.min(self.ca_validity / 3) / 3)
    }
}

fn check_name(flag: &'static str, name: &str, max_labels: usize) -> Result<(), Error> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let max_length = if max_labels == 1 { 63 } else { 253 };
    if name.len() <= max_length && name.splitn(max_labels, '.').all(is_label) {
        return Ok(());
    }
    Err(Error { flag, problem: format!("must be a valid Kubernetes name, not {name:?}") })
}

fn check_validity(flag: &'static str, value: Duration, shortest: Duration) -> Result<(), Error> {
    if (shortest..=LONGEST_VALIDITY).contains(&value) {
        return Ok(());
    }
    let (shortest, value) = (shortest.as_secs(), humantime::format_duration(value));
    Err(Error { flag, problem: format!("must be between {shortest}s and 100 years, not {value}") })
}

//! Issues, rotates and reloads lastcall's serving certificate. `docs/dev/certificates.md` gives the
//! order of a rotation and the Secret's format.
//!
//! `keeper` makes every decision from what was read and the time. `cluster` reads and writes.

mod bundle;
mod cluster;
mod issue;
mod keeper;
mod options;
mod plan;
mod secret;
#[cfg(test)]
mod tests;
mod x509;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use crate::cluster::{Cluster, Failure};
use crate::keeper::{Keeper, Now};
use crate::options::Settings;
pub use crate::options::{Error, Options};
use crate::x509::Leaf;

/// Bounds the rate of calls when something else keeps undoing lastcall's writes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The certificate that this replica serves. Clones share it.
#[derive(Clone, Debug)]
pub struct Certificates {
    settings: Arc<Settings>,
    status: watch::Sender<Status>,
}

#[derive(Debug, Default)]
struct Status {
    serving: Option<Leaf>,
    problem: Option<String>,
}

impl Certificates {
    /// Checks the options. Nothing is served until [`run`](Self::run) has loaded a certificate.
    pub fn new(options: Options, namespace: &str) -> Result<Self, Error> {
        let settings = Arc::new(Settings::new(options, namespace)?);
        Ok(Self { settings, status: watch::Sender::default() })
    }

    /// Keeps the certificate, its Secret and the CA bundle current.
    pub async fn run(self, client: kube::Client) -> Infallible {
        let cluster = Cluster::new(client, &self.settings);
        let changed = Notify::new();
        tokio::select! {
            never = cluster.watch(&changed) => never,
            never = self.keep(&cluster, &changed) => never,
        }
    }

    /// When the served certificate expires. `None` until one is loaded.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.status.borrow().serving.as_ref().map(|leaf| leaf.validity.not_after)
    }

    /// The served certificate and its chain as PEM, without the key.
    pub fn serving_pem(&self) -> Option<String> {
        self.status.borrow().serving.as_ref().map(|leaf| x509::to_pem(&leaf.key.cert))
    }

    /// Why the Secret's newest content is not in use, if it was refused.
    pub fn problem(&self) -> Option<String> {
        self.status.borrow().problem.clone()
    }

    async fn keep(&self, cluster: &Cluster, changed: &Notify) -> Infallible {
        let mut keeper = Keeper::new(Arc::clone(&self.settings));
        let mut pause = SHORTEST_PAUSE;
        let mut reported = None;
        loop {
            match self.pass(cluster, &mut keeper).await {
                Ok(wake_after) => {
                    (pause, reported) = (SHORTEST_PAUSE, None);
                    let _ = tokio::time::timeout(wake_after, changed.notified()).await;
                }
                Err(Failure::Overtaken) => {}
                Err(Failure::Failed(error)) => {
                    if reported.as_ref() != Some(&error) {
                        warn!(error, "cannot keep the certificate current; retrying");
                    }
                    if self.expires_at().is_none() {
                        self.status.send_modify(|status| status.problem = Some(error.clone()));
                    }
                    (pause, reported) = ((pause * 2).min(LONGEST_RETRY_PAUSE), Some(error));
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Reads, decides and writes once. Returns how long the result holds if nothing changes.
    async fn pass(&self, cluster: &Cluster, keeper: &mut Keeper) -> Result<Duration, Failure> {
        // In this order, a bundle is never replaced by one from an older Secret: whoever wrote
        // the configuration that we read had read the Secret before we do.
        let configuration = cluster.read_configuration().await;
        let secret = cluster.read_secret().await?;
        let bundles = configuration.as_ref().ok().map(cluster::Configuration::bundles);
        let now = Now { wall: SystemTime::now(), monotonic: Instant::now() };
        let decision = keeper
            .decide(cluster::data(secret.as_ref()).as_ref(), bundles.as_deref(), now)
            .map_err(|error| Failure::Failed(format!("cannot issue a certificate: {error}")))?;

        let bundle_written = match (configuration, decision.bundles) {
            (Ok(configuration), Some(new)) => cluster.write_bundles(configuration, new).await,
            (configuration, _) => configuration.map(drop),
        };
        let secret_written = match decision.secret {
            Some((change, data)) => cluster.write_secret(secret, data, change).await,
            None => Ok(()),
        };
        // After the bundle, so that a new replica turns ready only once it can be trusted.
        if !matches!(bundle_written, Err(Failure::Overtaken)) {
            self.publish(keeper.serving(), decision.problem);
        }
        secret_written.and(bundle_written).map(|()| decision.wake_after)
    }

    fn publish(&self, serving: Option<&Leaf>, problem: Option<String>) {
        let new = Status { serving: serving.cloned(), problem: problem.clone() };
        let old = self.status.send_replace(new);
        if let Some(leaf) = serving.filter(|leaf| old.serving.as_ref() != Some(leaf)) {
            let expires = humantime::format_rfc3339_seconds(leaf.validity.not_after);
            info!(%expires, "serving a new certificate");
        }
        if let Some(problem) = problem.filter(|problem| old.problem.as_ref() != Some(problem)) {
            warn!(problem, "the Secret holds no usable certificate");
        }
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.status.borrow().serving.as_ref().map(|leaf| Arc::clone(&leaf.key))
    }
}

//! Both sides' certificates, read from mounted Secrets and read again when those change.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::uri::Authority;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::sync::watch;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint, Identity};

use super::Options;
use crate::http::{ClientAuth, Tls, crypto, roots};

const POLL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// TCP's own probes, because gRPC servers hang up on a client that pings too often.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub struct Credentials {
    server: Mount<Arc<Tls>>,
    provider: Mount<Channel>,
}

impl Credentials {
    pub fn load(options: &Options) -> Result<Option<Self>> {
        let (Some(address), Some(server), Some(provider)) =
            (options.provider.clone(), &options.server_tls, &options.provider_tls)
        else {
            return Ok(None);
        };
        let connect = move |files: &Files| files.channel(&address);
        Ok(Some(Self {
            server: Mount::new("--grpc-server-tls", server, Box::new(Files::acceptor))?,
            provider: Mount::new("--grpc-provider-tls", provider, Box::new(connect))?,
        }))
    }

    pub fn server(&self) -> watch::Receiver<Arc<Tls>> {
        self.server.current.subscribe()
    }

    pub fn provider(&self) -> watch::Receiver<Channel> {
        self.provider.current.subscribe()
    }

    pub async fn follow(mut self) -> Infallible {
        loop {
            tokio::time::sleep(POLL).await;
            self.server.refresh();
            self.provider.refresh();
        }
    }
}

type Build<T> = Box<dyn Fn(&Files) -> Result<T> + Send + Sync>;

/// A directory, and what was built from its last usable content.
struct Mount<T> {
    flag: &'static str,
    directory: PathBuf,
    build: Build<T>,
    /// `None` while the files cannot be read.
    last_read: Option<Files>,
    current: watch::Sender<T>,
}

impl<T> Mount<T> {
    fn new(flag: &'static str, directory: &Path, build: Build<T>) -> Result<Self> {
        let origin = || format!("{flag} {}", directory.display());
        let files = Files::read(directory).with_context(origin)?;
        let current = watch::Sender::new(build(&files).with_context(origin)?);
        Ok(Self { flag, directory: directory.into(), build, last_read: Some(files), current })
    }

    fn refresh(&mut self) {
        let files = Files::read(&self.directory);
        if files.as_ref().ok() == self.last_read.as_ref() {
            return;
        }
        self.last_read = files.as_ref().ok().cloned();
        match files.and_then(|files| (self.build)(&files)) {
            Ok(built) => {
                self.current.send_replace(built);
                tracing::info!(flag = self.flag, "loaded the gRPC proxy's new certificates");
            }
            Err(error) => tracing::warn!(
                flag = self.flag,
                error = format!("{error:#}"),
                "the gRPC proxy's new certificates are unusable; keeping the old ones"
            ),
        }
    }
}

#[derive(Clone, PartialEq)]
struct Files {
    chain: Vec<u8>,
    key: Vec<u8>,
    ca: Vec<u8>,
}

impl Files {
    /// Blocks, but a mounted Secret is in memory and holds at most 1 MiB.
    fn read(directory: &Path) -> Result<Self> {
        let read = |name| {
            std::fs::read(directory.join(name)).with_context(|| format!("cannot read {name}"))
        };
        Ok(Self { chain: read("tls.crt")?, key: read("tls.key")?, ca: read("ca.crt")? })
    }

    fn pair(&self) -> Result<CertifiedKey> {
        let chain = CertificateDer::pem_slice_iter(&self.chain).collect::<Result<_, _>>();
        let key = PrivateKeyDer::from_pem_slice(&self.key).context("tls.key holds no PEM key")?;
        CertifiedKey::from_der(chain.context("tls.crt is not PEM")?, key, &crypto())
            .context("tls.crt is not a certificate for tls.key")
    }

    fn acceptor(&self) -> Result<Arc<Tls>> {
        let callers = ClientAuth::new(roots(&self.ca).context("ca.crt")?, None);
        Tls::new(Arc::new(SingleCertAndKey::from(self.pair()?)), Some(callers)).map(Arc::new)
    }

    fn channel(&self, provider: &Authority) -> Result<Channel> {
        // tonic would refuse a bad pair too, but without naming the file.
        self.pair()?;
        let tls = ClientTlsConfig::new()
            .domain_name(provider.host().trim_matches(['[', ']']))
            .trust_anchors(roots(&self.ca).context("ca.crt")?.roots)
            .identity(Identity::from_pem(&self.chain, &self.key))
            .timeout(CONNECT_TIMEOUT);
        let endpoint = Endpoint::from_shared(format!("https://{provider}"))?.tls_config(tls)?;
        Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).tcp_keepalive(Some(KEEPALIVE)).connect_lazy())
    }
}

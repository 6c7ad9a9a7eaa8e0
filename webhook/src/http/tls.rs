//! TLS, and the optional check of the caller's certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{ResolvesServerCert, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

/// Whose client certificates are accepted.
pub struct ClientAuth {
    roots: Arc<RootCertStore>,
    common_name: Option<String>,
}

/// On each request whose connection lacks the client certificate that the listener was told to
/// expect. The routes decide what that means, as callbacks use tokens on the same port.
#[derive(Clone, Copy)]
pub struct UnverifiedClient;

#[allow(deprecated, reason = "ring builds without CMake, and kube uses it too")]
pub fn crypto() -> CryptoProvider {
    let mut provider = rustls::crypto::ring::default_provider();
    // A client offers only the first, and P-384 costs both sides many times as much.
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    provider
}

/// The CAs in a PEM file's content.
pub fn roots(pem: &[u8]) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "the file holds no PEM certificate");
    Ok(roots)
}

impl ClientAuth {
    pub(crate) fn new(roots: RootCertStore, common_name: Option<String>) -> Self {
        Self { roots: Arc::new(roots), common_name }
    }

    pub fn load(ca_file: &Path, common_name: Option<String>) -> anyhow::Result<Self> {
        Ok(Self::new(roots(&std::fs::read(ca_file)?)?, common_name))
    }

    /// The handshake has verified the chain already, if there is one.
    fn recognises(&self, chain: Option<&[CertificateDer<'_>]>) -> bool {
        let Some(leaf) = chain.and_then(<[_]>::first) else { return false };
        self.common_name.as_deref().is_none_or(|expected| {
            x509_parser::parse_x509_certificate(leaf).is_ok_and(|(_, leaf)| {
                leaf.subject().iter_common_name().any(|name| name.as_str() == Ok(expected))
            })
        })
    }
}

pub struct Tls {
    acceptor: TlsAcceptor,
    client_auth: Option<ClientAuth>,
}

impl Tls {
    pub fn new(
        certificates: Arc<dyn ResolvesServerCert>,
        client_auth: Option<ClientAuth>,
    ) -> anyhow::Result<Self> {
        let provider = Arc::new(crypto());
        let verifier = match &client_auth {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(auth) => {
                WebPkiClientVerifier::builder_with_provider(auth.roots.clone(), provider.clone())
                    .allow_unauthenticated()
                    .build()?
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(certificates);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self { acceptor: TlsAcceptor::from(Arc::new(config)), client_auth })
    }

    pub async fn accept(
        &self,
        stream: TcpStream,
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<UnverifiedClient>)> {
        let stream = self.acceptor.accept(stream).await?;
        let chain = stream.get_ref().1.peer_certificates();
        let known = self.client_auth.as_ref().is_none_or(|auth| auth.recognises(chain));
        Ok((stream, (!known).then_some(UnverifiedClient)))
    }
}

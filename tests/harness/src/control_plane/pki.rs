//! The cluster's own CA, for the API server and the harness's servers.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

pub struct Pki {
    pub ca: String,
    /// Serves the control plane's address, and is the API server's client certificate too.
    pub certificate: String,
    pub key: String,
    pub acceptor: TlsAcceptor,
}

/// Handshakes and tokens cost a fraction of what they do with the default, P-384.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

impl Pki {
    pub fn new(address: Ipv4Addr) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "local cluster CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(params, new_key()?)?;

        let mut params = CertificateParams::new([address.to_string()])?;
        params.distinguished_name.push(DnType::CommonName, "kube-apiserver");
        let key = new_key()?;
        let certificate = params.signed_by(&key, &ca)?;

        let config = ServerConfig::builder_with_provider(crate::https::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        Ok(Self {
            ca: ca.pem(),
            certificate: certificate.pem(),
            key: key.serialize_pem(),
            acceptor: TlsAcceptor::from(Arc::new(config)),
        })
    }
}

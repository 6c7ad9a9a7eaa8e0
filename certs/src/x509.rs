//! Parsed certificates, and who trusts whom.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use humantime::format_rfc3339_seconds;
use rustls::RootCertStore;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;

/// The end of year 9999, the last time that a certificate can state.
const LAST_SECOND: i64 = 253_402_300_799;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Validity {
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Validity {
    fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let time = |time: x509_parser::time::ASN1Time| {
            UNIX_EPOCH + Duration::from_secs(time.timestamp().clamp(0, LAST_SECOND).unsigned_abs())
        };
        let validity = certificate.validity();
        Some(Self { not_before: time(validity.not_before), not_after: time(validity.not_after) })
    }

    pub fn covers(self, now: SystemTime) -> bool {
        (self.not_before..self.not_after).contains(&now)
    }
}

/// A serving certificate with its chain and its key.
#[derive(Clone, Debug)]
pub(crate) struct Leaf {
    pub key: Arc<CertifiedKey>,
    pub validity: Validity,
}

impl PartialEq for Leaf {
    fn eq(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
    }
}

impl Leaf {
    pub fn parse(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        const NO_CERTIFICATE: &str = "tls.crt is not a PEM certificate";
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .map_err(|_| NO_CERTIFICATE)?;
        let validity = chain.first().and_then(|der| Validity::of(der)).ok_or(NO_CERTIFICATE)?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "tls.key is not an unencrypted PEM private key")?;
        match CertifiedKey::from_der(chain, key, &provider()) {
            Ok(key) => Ok(Self { key: Arc::new(key), validity }),
            Err(rustls::Error::InconsistentKeys(_)) => Err("tls.key does not match tls.crt".into()),
            Err(error) => Err(format!("tls.crt and tls.key cannot be served: {error}")),
        }
    }

    /// Whether it may be served under this name now.
    pub fn check(&self, host: &str, now: SystemTime) -> Result<(), String> {
        let Validity { not_before, not_after } = self.validity;
        if now >= not_after {
            return Err(format!("tls.crt expired at {}", format_rfc3339_seconds(not_after)));
        }
        if now < not_before {
            let start = format_rfc3339_seconds(not_before);
            return Err(format!("tls.crt is not valid before {start}"));
        }
        let named = self.parsed().zip(ServerName::try_from(host).ok());
        if named.is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok()) {
            return Ok(());
        }
        Err(format!("tls.crt does not have the DNS name {host}"))
    }

    fn parsed(&self) -> Option<ParsedCertificate<'_>> {
        ParsedCertificate::try_from(self.key.cert.first()?).ok()
    }
}

/// One certificate of a CA bundle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Authority {
    pub der: CertificateDer<'static>,
    pub validity: Validity,
}

impl Authority {
    /// The distinct certificates in a PEM bundle. Like the API server, it skips what it cannot read.
    pub fn parse_all(pem: &[u8]) -> Vec<Self> {
        let mut all = Vec::new();
        for der in CertificateDer::pem_slice_iter(pem).flatten() {
            let authority = Validity::of(&der).map(|validity| Self { der, validity });
            all.extend(authority.filter(|authority| !all.contains(authority)));
        }
        all
    }

    pub fn to_pem<'a>(authorities: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        to_pem(authorities.into_iter().map(|authority| &authority.der)).into_bytes()
    }

    /// Whether a client that trusts only this CA accepts the leaf now, whatever its names.
    pub fn vouches_for(&self, leaf: &Leaf, now: SystemTime) -> bool {
        let (Some(parsed), [first, intermediates @ ..]) = (leaf.parsed(), &leaf.key.cert[..])
        else {
            return false;
        };
        if !self.validity.covers(now) {
            return false;
        }
        // The API server accepts a self-signed certificate that is its own bundle.
        if *first == self.der {
            return true;
        }
        let mut roots = RootCertStore::empty();
        let now = UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap_or_default());
        let algorithms = provider().signature_verification_algorithms.all;
        roots.add(self.der.clone()).is_ok()
            && verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots,
                intermediates,
                now,
                algorithms,
            )
            .is_ok()
    }

    pub fn has_public_key(&self, raw: &[u8]) -> bool {
        x509_parser::parse_x509_certificate(&self.der)
            .is_ok_and(|(_, ca)| ca.is_ca() && *ca.public_key().subject_public_key.data == *raw)
    }
}

pub(crate) fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a CertificateDer<'a>>) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let block = |der: &CertificateDer| pem::Pem::new("CERTIFICATE", der.to_vec());
    pem::encode_many_config(&certificates.into_iter().map(block).collect::<Vec<_>>(), config)
}

pub(crate) fn trusts(bundle: &[Authority], leaf: &Leaf, now: SystemTime) -> bool {
    bundle.iter().any(|authority| authority.vouches_for(leaf, now))
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which parsing does not use")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

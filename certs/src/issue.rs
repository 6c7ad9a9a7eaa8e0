//! Makes CAs and serving certificates, all with ECDSA P-256 keys.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, Error, ExtendedKeyUsagePurpose,
    IsCa, Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

use crate::x509::Authority;

/// Certificates start this long before they are issued, for clocks that are behind.
pub(crate) const BACKDATE: Duration = Duration::from_hours(1);

/// A CA with its key.
#[derive(Debug)]
pub(crate) struct Signer {
    pub authority: Authority,
    key: KeyPair,
}

impl Signer {
    pub fn generate(validity: Duration, now: SystemTime) -> Result<Self, Error> {
        let key = new_key()?;
        let name = format!("lastcall CA {}", humantime::format_rfc3339_seconds(now));
        let mut params = params(&name, Vec::new(), now, now + validity)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let pem = params.self_signed(&key)?.pem();
        let authority = Authority::parse_all(pem.as_bytes()).pop();
        Ok(Self { authority: authority.ok_or(Error::CouldNotParseCertificate)?, key })
    }

    /// The CA that this PEM key belongs to.
    pub fn find(key: &[u8], authorities: &[Authority]) -> Option<Self> {
        let key = KeyPair::from_pem(str::from_utf8(key).ok()?).ok()?;
        let authority = authorities.iter().find(|ca| ca.has_public_key(key.public_key_raw()))?;
        Some(Self { authority: authority.clone(), key })
    }

    pub fn key_pem(&self) -> Vec<u8> {
        self.key.serialize_pem().into_bytes()
    }

    /// A certificate and its new key, as PEM. It never outlives the CA.
    pub fn issue(
        &self,
        names: Vec<String>,
        validity: Duration,
        now: SystemTime,
    ) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let not_after = (now + validity).min(self.authority.validity.not_after);
        let mut params = params("lastcall", names, now, not_after)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        let issuer = Issuer::from_ca_cert_der(&self.authority.der, &self.key)?;
        let certificate = params.signed_by(&key, &issuer)?;
        Ok((certificate.pem().into_bytes(), key.serialize_pem().into_bytes()))
    }
}

/// The library's default is P-384, which makes each of the API server's handshakes far dearer.
fn new_key() -> Result<KeyPair, Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn params(
    common_name: &str,
    names: Vec<String>,
    now: SystemTime,
    not_after: SystemTime,
) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = (now - BACKDATE).into();
    params.not_after = not_after.into();
    Ok(params)
}

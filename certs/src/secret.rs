//! The Secret's keys. This format is stored: every later release must open it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::issue::Signer;
use crate::options::Settings;
use crate::plan::Change;
use crate::x509::{Authority, Leaf, trusts};

pub(crate) const TLS_CRT: &str = "tls.crt";
pub(crate) const TLS_KEY: &str = "tls.key";
/// Every CA that is trusted.
pub(crate) const CA_CRT: &str = "ca.crt";
/// The key of the CA that signs the next certificate.
pub(crate) const CA_KEY: &str = "ca.key";

pub(crate) type Data = BTreeMap<String, Vec<u8>>;

/// What can be read from a Secret.
pub(crate) struct Contents {
    pub data: Data,
    /// The certificate if it can be served now, or why not.
    pub leaf: Result<Leaf, String>,
    /// The start of a certificate that is not valid yet.
    pub starts_at: Option<SystemTime>,
    pub authorities: Vec<Authority>,
    /// The CA of `ca.key`, while it is valid.
    pub signer: Option<Signer>,
    /// Whether `ca.key` holds something other than the key of a CA in `ca.crt`.
    pub stray_key: bool,
}

impl Contents {
    pub fn read(data: Data, settings: &Settings, now: SystemTime) -> Self {
        let field = |key: &str| {
            data.get(key).filter(|value| !value.is_empty()).ok_or(format!("{key} is missing"))
        };
        let authorities = field(CA_CRT).map(|pem| Authority::parse_all(pem)).unwrap_or_default();
        let parsed = field(TLS_CRT).and_then(|chain| Leaf::parse(chain, field(TLS_KEY)?));
        let starts_at = parsed.as_ref().ok().map(|leaf| leaf.validity.not_before);
        let leaf = parsed.and_then(|leaf| {
            leaf.check(&settings.host(), now)?;
            // Otherwise ca.crt is not used: the API server learns whom to trust from elsewhere.
            if settings.self_managed || settings.inject {
                field(CA_CRT)?;
                if !trusts(&authorities, &leaf, now) {
                    return Err(
                        "tls.crt is not a server certificate of a valid CA in ca.crt".into()
                    );
                }
            }
            Ok(leaf)
        });
        let key = field(CA_KEY).ok().filter(|_| settings.self_managed);
        let signer = key.and_then(|key| Signer::find(key, &authorities));
        Self {
            stray_key: key.is_some() && signer.is_none(),
            signer: signer.filter(|signer| signer.authority.validity.covers(now)),
            starts_at: starts_at.filter(|start| *start > now),
            data,
            leaf,
            authorities,
        }
    }

    pub fn is_sound(&self) -> bool {
        self.leaf.is_ok() && !self.stray_key
    }

    /// The Secret's data after a change. Keys that lastcall does not know stay.
    pub fn changed(
        &self,
        change: Change,
        settings: &Settings,
        now: SystemTime,
    ) -> Result<Data, rcgen::Error> {
        let mut data = self.data.clone();
        let new_signer = match change {
            Change::Restore => return Ok(data),
            Change::Create | Change::AddCa => Some(Signer::generate(settings.ca_validity, now)?),
            Change::Renew | Change::Switch | Change::Retire => None,
        };
        // When a CA is added, the outgoing one signs once more, to cover the wait for the new one.
        let issuer = match change {
            Change::Create => new_signer.as_ref(),
            Change::Retire => None,
            _ => self.signer.as_ref(),
        };
        if let Some(issuer) = issuer {
            let (chain, key) =
                issuer.issue(settings.names(), settings.certificate_validity, now)?;
            data.extend([(TLS_CRT.to_owned(), chain), (TLS_KEY.to_owned(), key)]);
        }
        let newest = new_signer.as_ref().or(self.signer.as_ref()).map(|signer| &signer.authority);
        let others = self.authorities.iter().filter(|authority| {
            Some(*authority) != newest
                && change != Change::Retire
                && now < authority.validity.not_after
        });
        data.insert(CA_CRT.to_owned(), Authority::to_pem(newest.into_iter().chain(others)));
        data.extend(new_signer.map(|signer| (CA_KEY.to_owned(), signer.key_pem())));
        Ok(data)
    }
}

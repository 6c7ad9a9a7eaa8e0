//! What a self-managed Secret needs next.

use std::time::{Duration, SystemTime};

use crate::issue::BACKDATE;
use crate::options::Settings;
use crate::x509::Validity;

/// How long an unexpired CA stays trusted after its last use, for replicas that lag.
pub(crate) const OVERLAP: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Restore,
    Create,
    Renew,
    AddCa,
    Switch,
    Retire,
}

impl Change {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Restore => "restored the Secret from the last good copy",
            Self::Create => "issued a CA and a certificate",
            Self::Renew => "renewed the certificate",
            Self::AddCa => "added a new CA; it will sign once the API server trusts it",
            Self::Switch => "issued a certificate from the new CA",
            Self::Retire => "removed the old CA",
        }
    }
}

/// What the plan depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    /// The Secret is missing or damaged, and this replica has a copy that is still good.
    pub restorable: bool,
    /// The certificate, if it can be served.
    pub leaf: Option<Validity>,
    /// The CA whose key is in the Secret, if it is valid.
    pub signer: Option<Validity>,
    pub stage: Stage,
}

/// How far a rotation has come.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    /// There is one CA.
    Steady,
    /// The certificate is not from the newest CA.
    Introducing { settled: bool },
    /// It has been for this long, and `ca.crt` holds others, of which the last expires then.
    Overlapping { since: Duration, until: SystemTime },
}

pub(crate) fn plan(facts: Facts, settings: &Settings, now: SystemTime) -> Option<Change> {
    if facts.restorable {
        return Some(Change::Restore);
    }
    let (leaf, signer) = match (facts.leaf, facts.signer) {
        (None, None) => return Some(Change::Create),
        (None, Some(_)) => return Some(Change::Renew),
        (Some(_), None) => return Some(Change::AddCa),
        (Some(leaf), Some(signer)) => (leaf, signer),
    };
    // The second test is for a validity that the operator has shortened.
    let is_due = |validity: Validity, longest: Duration| {
        now >= renews_at(validity) || validity.not_after > now + longest + BACKDATE
    };
    match facts.stage {
        Stage::Introducing { settled } => settled.then_some(Change::Switch),
        _ if is_due(signer, settings.ca_validity) => Some(Change::AddCa),
        Stage::Overlapping { since, until } if since >= OVERLAP || now >= until => {
            Some(Change::Retire)
        }
        _ => is_due(leaf, settings.certificate_validity).then_some(Change::Renew),
    }
}

/// Two thirds into the certificate's own life, so replicas with different settings agree.
pub(crate) fn renews_at(validity: Validity) -> SystemTime {
    let life = validity.not_after.duration_since(validity.not_before + BACKDATE);
    validity.not_after - life.unwrap_or_default() / 3
}

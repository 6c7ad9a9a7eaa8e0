//! The taint gate's rulings as reasons and messages.

use lastcall_rules::removers::Retries;
use strum::{EnumIter, IntoStaticStr};

use crate::gates::answer::{self, Answer, Effect};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    NotGated,
    /// The update rests on an old version of the node, so the API server will not store it as it is.
    Stale,
    NoMissedPods,
    /// The taint passes without a verdict.
    Unknown,
    NoVerdictYet,
    #[strum(serialize = "NoVerdictYet")]
    ToldToRetry,
    PodsPresent,
    PlacementInFlight,
    #[strum(serialize = "Unknown")]
    UnknownAndRefused,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::NotGated | Self::Stale | Self::NoMissedPods | Self::Unknown => Effect::Allow,
            Self::NoVerdictYet => Effect::AskAgain,
            Self::ToldToRetry => Effect::RetryAfter,
            Self::PodsPresent | Self::PlacementInFlight | Self::UnknownAndRefused => Effect::Deny,
        }
    }
}

/// The taint that is being answered for.
pub struct Wording<'a> {
    pub node: &'a str,
    pub key: &'a str,
    pub enforced: bool,
}

impl Wording<'_> {
    pub fn refuse(&self, reason: Reason, why: &str) -> Answer<Reason> {
        let key = self.key;
        if self.enforced {
            return Answer::new(reason, &format!("taint {key} refused: {why}"));
        }
        let message =
            format!("lastcall would have refused taint {key}, but is in audit mode: {why}");
        Answer::audited(reason, &message)
    }

    pub fn blocked(&self, reason: Option<lastcall_api::Reason>, why: &str) -> Answer<Reason> {
        let in_flight = reason == Some(lastcall_api::Reason::PlacementInFlight);
        self.refuse(if in_flight { Reason::PlacementInFlight } else { Reason::PodsPresent }, why)
    }

    pub fn unknown(&self, refused: bool, why: &str) -> Answer<Reason> {
        let why = format!("lastcall could not check node {} for new pods: {why}", self.node);
        if refused {
            return self.refuse(Reason::UnknownAndRefused, &why);
        }
        Answer::new(Reason::Unknown, &format!("taint {} allowed, but {why}", self.key))
    }

    pub fn ask_again(&self, retries: Retries) -> Answer<Reason> {
        let Self { node, key, .. } = self;
        let message = format!(
            "taint {key} held: lastcall is still checking node {node} for new pods; try again"
        );
        let is_told = retries == Retries::WhenTold;
        Answer::new(if is_told { Reason::ToldToRetry } else { Reason::NoVerdictYet }, &message)
    }
}

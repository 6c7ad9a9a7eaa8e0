//! Exit codes. Scripts depend on them, so they never change.

use std::process::ExitCode;

use lastcall_client::Verdict;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Error = 1,
    Usage = 2,
    Abort = 3,
    Gone = 4,
    Unknown = 5,
}

/// Wrong usage that shows only after the arguments are parsed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl Exit {
    pub fn of_error(error: &anyhow::Error) -> Self {
        let invalid = matches!(error.downcast_ref(), Some(lastcall_client::Error::Invalid(_)));
        if invalid || error.is::<Usage>() { Self::Usage } else { Self::Error }
    }
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Safe => Self::Success,
            Verdict::Abort => Self::Abort,
            Verdict::Gone => Self::Gone,
            Verdict::Unknown => Self::Unknown,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

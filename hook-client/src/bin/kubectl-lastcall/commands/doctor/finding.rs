//! The result of one check.

use serde::Serialize;

use crate::cluster::{code, explain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

/// A check, by the name that users see.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, message: impl Into<String>) -> Finding {
        self.finding(Status::Ok, message.into(), None)
    }

    pub fn skipped(self, message: impl Into<String>) -> Finding {
        self.finding(Status::Skipped, message.into(), None)
    }

    pub fn warning(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Status::Warning, message.into(), Some(fix.into()))
    }

    pub fn failed(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Status::Failed, message.into(), Some(fix.into()))
    }

    /// A caller's missing right says nothing about lastcall; any other error is a failure.
    pub fn unreadable(self, error: &anyhow::Error) -> Finding {
        if code(error) == Some(403) {
            self.skipped(explain(error))
        } else {
            self.failed(explain(error), "check the API server, and try again")
        }
    }

    fn finding(self, status: Status, message: String, fix: Option<String>) -> Finding {
        Finding { check: self.0, status, message, fix }
    }
}

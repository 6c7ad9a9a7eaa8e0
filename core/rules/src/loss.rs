//! Why pods died with their node, and what would have saved them.

use serde::{Deserialize, Serialize};

use crate::{Node, TaintKeys};

/// What the node had when it was removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleared {
    Not,
    ByGate,
    Fully,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The machine was taken away, as a spot instance is.
    Interrupted,
    AuditMode,
    Unasked,
    /// A scale-down taint is there, and no verdict was.
    Unchecked,
    LeftToDrain,
    FailedOpen,
    /// From a later release.
    #[serde(other)]
    Other,
}

impl Cause {
    pub fn of(node: &Node, keys: &TaintKeys, cleared: Cleared) -> Self {
        match cleared {
            Cleared::Fully => Self::FailedOpen,
            _ if node.is_going_anyway(keys) => Self::Interrupted,
            Cleared::ByGate => Self::LeftToDrain,
            Cleared::Not if node.taints.is_empty() => Self::Unasked,
            Cleared::Not if node.enforced => Self::Unchecked,
            Cleared::Not => Self::AuditMode,
        }
    }

    pub fn is_preventable(self) -> bool {
        self != Self::Interrupted
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::Interrupted => {
                "The machine was interrupted, which nothing can stop. Run work that cannot be \
                 restarted on machines that are not interrupted"
            }
            Self::AuditMode => "The node was in audit mode. Set mode=enforce, or widen enforceOn",
            Self::Unasked => {
                "The node had no clearance. Have whatever removed it ask lastcall first"
            }
            Self::Unchecked => {
                "The node had no clearance, though it was tainted. It was ungated, was being \
                 deleted already, or got no verdict in time: run `kubectl lastcall doctor`"
            }
            Self::LeftToDrain => {
                "The node had a clearance from the taint gate, which leaves the pods that the \
                 autoscaler knew of to its drain. Check that drain"
            }
            Self::FailedOpen => {
                "The node had a clearance, so the pod was exempt or its placement failed open. Run \
                 `kubectl lastcall doctor`, and consider strict mode"
            }
            Self::Other => "Upgrade kubectl-lastcall to see why",
        }
    }
}

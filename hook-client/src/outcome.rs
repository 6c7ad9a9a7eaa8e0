//! The answer that a caller gets.

use std::time::Duration;

use serde::Serialize;

use crate::{BlockingPod, NodeClearance, Reason, Verdict};
use lastcall_api::seconds;

/// A verdict, with its grounds.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Outcome {
    /// The name of the clearance, unless none was created. Always set with [`Verdict::Safe`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The node that was asked about.
    pub node_name: String,
    /// The UID of the node that was judged.
    #[serde(rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// Only [`Verdict::Safe`] is permission to terminate the node.
    pub verdict: Verdict,
    /// Why, in one word.
    pub reason: Reason,
    /// Why, and what to do next, for people.
    pub message: String,
    /// The first 20 pods that stand in the way.
    pub pods: Vec<BlockingPod>,
    /// How many pods stand in the way.
    pub pod_count: i32,
}

impl Outcome {
    /// An answer that has no clearance behind it.
    #[doc(hidden)]
    pub fn without_clearance(
        node_name: &str,
        verdict: Verdict,
        reason: Reason,
        message: String,
    ) -> Self {
        Self {
            name: None,
            node_name: node_name.to_owned(),
            node_uid: None,
            verdict,
            reason,
            message,
            pods: Vec::new(),
            pod_count: 0,
        }
    }

    pub(crate) fn unknown(clearance: &NodeClearance, reason: Reason, message: String) -> Self {
        Self {
            name: clearance.metadata.name.clone(),
            ..Self::without_clearance(&clearance.spec.node_name, Verdict::Unknown, reason, message)
        }
    }

    /// What a caller who asked `elapsed` ago may be told, or `None` while the clearance is pending.
    pub(crate) fn of(clearance: &NodeClearance, elapsed: Duration) -> Option<Self> {
        let status = clearance.status.as_ref()?;
        let ended = |message: &str| Some(Self::unknown(clearance, Reason::Ended, message.into()));
        match status.verdict {
            None | Some(Verdict::Safe) if !clearance.stands() => {
                ended("the clearance ended before it could be used; ask again")
            }
            Some(Verdict::Safe) if elapsed >= seconds(clearance.spec.ttl_seconds) => {
                ended("the verdict came after the clearance's TTL; ask again with a longer one")
            }
            None => None,
            Some(verdict) => Some(Self {
                name: clearance.metadata.name.clone(),
                node_name: clearance.spec.node_name.clone(),
                node_uid: status.node_uid.clone(),
                verdict,
                reason: status.reason.unwrap_or(Reason::Other),
                message: status.message.clone().unwrap_or_default(),
                pods: status.pods.clone(),
                pod_count: status.pod_count.unwrap_or_default(),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn safe_is_passed_on_only_while_the_clearance_stands() {
        let ended_at = "2030-01-01T00:00:00Z";
        let ended = Some((Verdict::Unknown, Reason::Ended));
        let safe = json!({"verdict": "Safe", "reason": "NodeEmpty"});
        let cases: [(Value, u64, _); 6] = [
            (json!({"acks": []}), 0, None),
            (json!({"endedAt": ended_at}), 0, ended),
            (safe.clone(), 599, Some((Verdict::Safe, Reason::NodeEmpty))),
            (safe, 600, ended),
            (json!({"verdict": "Safe", "endedAt": ended_at}), 0, ended),
            (
                json!({"verdict": "Abort", "reason": "FromALaterRelease", "endedAt": ended_at}),
                900,
                Some((Verdict::Abort, Reason::Other)),
            ),
        ];
        for (status, elapsed, expected) in cases {
            let mut clearance = NodeClearance::new("c", crate::NodeClearanceSpec::new("node-a"));
            clearance.status = Some(serde_json::from_value(status.clone()).unwrap());

            let outcome = Outcome::of(&clearance, Duration::from_secs(elapsed));

            assert_eq!(outcome.map(|o| (o.verdict, o.reason)), expected, "{status} at {elapsed}s");
        }
    }
}

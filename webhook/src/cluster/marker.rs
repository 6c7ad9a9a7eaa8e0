//! Keeps each node's stamp and steering's label true to its state.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1;
use lastcall_rules::gates::steering::Marks;
use lastcall_rules::nodes::node::CLOSED_LABEL;
use lastcall_rules::nodes::stamp::{STAMP_ANNOTATION, Stamped};
use lastcall_rules::protocol::peers::Role;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::SharedMember;
use super::api::{ApiError, Lane, Outage, resource};
use super::peers::Roster;
use crate::sync::lock;

/// Nodes lapse with no event, so all are looked at this often.
const TICK: Duration = Duration::from_millis(250);
/// Changes that come together are looked at together.
const PAUSE: Duration = Duration::from_millis(10);
/// The first replica writes at once. The others give it this long, as only one write can win.
const STAND_IN_AFTER: Duration = Duration::from_millis(400);
/// Between two writes to one node.
const GAP: Duration = Duration::from_millis(200);
/// The same for taking marks off in audit mode, and after a write that was refused.
const LONG_GAP: Duration = Duration::from_secs(5);
const WRITES_A_ROUND: usize = 32;
const WRITES_AT_ONCE: usize = 8;

pub struct Marker {
    member: SharedMember,
    roster: Arc<Roster>,
    lane: Lane,
    changed: Notify,
    error: Mutex<Option<String>>,
}

impl Marker {
    pub fn new(member: SharedMember, roster: Arc<Roster>, lane: Lane) -> Self {
        Self { member, roster, lane, changed: Notify::new(), error: Mutex::default() }
    }

    pub fn node_changed(&self, name: &str) {
        let is_due = self.member.with(|member, now| {
            member
                .nodes
                .get(name)
                .and_then(|node| member.due_marks_of(name, node, now.wall))
                .is_some()
        });
        if is_due {
            self.changed.notify_one();
        }
    }

    /// Why the last write failed, while a node still needs one.
    pub fn error(&self) -> Option<String> {
        lock(&self.error).clone()
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        let mut outage = Outage::of("annotate and label nodes");
        let (mut noticed, mut not_before) = (HashMap::new(), HashMap::new());
        loop {
            let (now, role) = (Instant::now(), self.roster.role());
            let (mut due, is_first) = (Vec::new(), role == Role::First);
            if role != Role::Dissenter {
                self.member.with(|member, now| due.extend(member.due_marks(now.wall)));
            }
            let since = |it: &Marks| (it.name.clone(), *noticed.get(&it.name).unwrap_or(&now));
            noticed = due.iter().map(since).collect();
            not_before.retain(|_, until| *until > now);
            lock(&self.error).take_if(|_| due.is_empty());
            due.retain(|it| {
                !not_before.contains_key(&it.name)
                    && (is_first
                        || noticed.get(&it.name).is_some_and(|at| now >= *at + STAND_IN_AFTER))
            });
            // In a burst, the replicas begin at different ends.
            if !is_first {
                due.reverse();
            }
            let has_more = due.len() > WRITES_A_ROUND;
            let writes = stream::iter(due).take(WRITES_A_ROUND).map(|it| self.write(it));
            for (marks, result) in writes.buffer_unordered(WRITES_AT_ONCE).collect::<Vec<_>>().await
            {
                let error = result.err().filter(|it| !it.is_conflict() && !it.is_not_found());
                let was_refused = matches!(&error, Some(ApiError::Refused(it)) if it.code < 429);
                let gap = if marks.enforced && !was_refused { GAP } else { LONG_GAP };
                not_before.insert(marks.name, Instant::now() + gap);
                match &error {
                    Some(error) => outage.failed(error),
                    None => outage.worked(),
                }
                *lock(&self.error) = error.map(|error| error.to_string());
            }
            sleep(PAUSE).await;
            if !has_more {
                let _ = timeout(TICK, self.changed.notified()).await;
            }
        }
    }

    /// Only over the version that the marks were made for.
    async fn write(&self, marks: Marks) -> (Marks, Result<IgnoredAny, ApiError>) {
        let annotations = match &marks.stamp {
            Stamped::With(stamp) => json!({STAMP_ANNOTATION: json!(stamp).to_string()}),
            Stamped::No => json!({STAMP_ANNOTATION: null}),
            Stamped::Unreadable => json!({}),
        };
        let patch = json!({"metadata": {
            "resourceVersion": marks.resource_version,
            "annotations": annotations,
            "labels": {CLOSED_LABEL: marks.stamp.label()},
        }});
        let written = self.lane.merge(&resource::<v1::Node>(None), &marks.name, patch).await;
        (marks, written)
    }
}

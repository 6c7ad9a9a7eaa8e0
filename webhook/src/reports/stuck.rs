//! Reports each taint that has outlived its maximum age.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use lastcall_api::RecordEntry;
use tokio::time::sleep;
use tracing::warn;

use crate::cluster::SharedMember;
use crate::recorder::{About, Event, EventReason, Once, Recorder};

pub struct StuckTaints {
    pub member: SharedMember,
    pub recorder: Arc<Recorder>,
}

impl StuckTaints {
    pub async fn report(self) -> Infallible {
        let max_age = self.member.config.max_taint_age;
        let interval = (max_age / 10).min(Duration::from_secs(10));
        let max_age = humantime::format_duration(max_age);
        let mut reported = HashMap::new();
        loop {
            sleep(interval).await;
            let stuck: HashMap<String, (String, String)> = self.member.with(|member, now| {
                let stuck = member.stuck(now.wall).filter_map(|(name, taint)| {
                    let uid = &member.nodes.get(name)?.uid;
                    let identity = format!("stuck {uid} {}={}", taint.key, taint.value);
                    Some((identity, (name.to_owned(), taint.key.clone())))
                });
                stuck.collect()
            });
            for (identity, (node, taint)) in
                stuck.iter().filter(|(id, _)| !reported.contains_key(*id))
            {
                let message = format!(
                    "node {node} has had taint {taint} for over {max_age}, so lastcall no longer keeps \
                     pods off it. If its autoscaler gave up, run `kubectl taint node {node} {taint}-`"
                );
                let event = Event::new(EventReason::StuckTaint, About::Node, node, &message);
                let entry = event.entry(jiff::Timestamp::now());
                self.recorder.record.note(RecordEntry { taint: Some(taint.clone()), ..entry });
                let (node, taint) = (node.clone(), taint.clone());
                let report =
                    Box::new(move || warn!(reason = "StuckTaint", node, taint, "{message}"));
                self.recorder.events.push_once(event, Once { identity: identity.clone(), report });
            }
            reported = stuck;
        }
    }
}

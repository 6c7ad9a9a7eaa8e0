//! Reports each taint that has outlived its maximum age.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use crate::audit::{About, Audit, Event, EventReason, Once};
use crate::cluster::SharedMember;

pub async fn report(member: SharedMember, audit: Arc<Audit>) -> Infallible {
    let max_age = member.settings.max_taint_age;
    let interval = (max_age / 10).min(Duration::from_secs(10));
    let max_age = humantime::format_duration(max_age);
    let mut reported = HashMap::new();
    loop {
        sleep(interval).await;
        let stuck: HashMap<String, (String, String)> = member.with(|member, now| {
            let stuck = member.nodes.stuck(now.moment).filter_map(|(name, taint)| {
                let uid = &member.nodes.get(name)?.uid;
                let identity = format!("stuck {uid} {}={}", taint.key, taint.value);
                Some((identity, (name.to_owned(), taint.key.clone())))
            });
            stuck.collect()
        });
        for (identity, (node, taint)) in stuck.iter().filter(|(id, _)| !reported.contains_key(*id))
        {
            let message = format!(
                "node {node} has had taint {taint} for over {max_age}, so lastcall no longer keeps \
                 pods off it. If its autoscaler gave up, run `kubectl taint node {node} {taint}-`"
            );
            let event = Event::new(EventReason::StuckTaint, About::Node, node, &message);
            let (node, taint) = (node.clone(), taint.clone());
            let report = Box::new(move || warn!(reason = "StuckTaint", node, taint, "{message}"));
            audit.events.push_once(event, Once { identity: identity.clone(), report });
        }
        reported = stuck;
    }
}

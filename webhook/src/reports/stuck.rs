//! Reports each taint that has outlived its maximum age, unless its node still waits for a job.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use lastcall_api::RecordEntry;
use lastcall_rules::Pod;
use tokio::time::sleep;
use tracing::warn;

use crate::audit::{About, Audit, Event, EventReason, Once};
use crate::cluster::SharedMember;
use crate::cluster::jobs::Jobs;
use crate::cluster::pods::{Phases, PodLister};

const LISTS_AT_ONCE: usize = 16;
const JOBS_CONSIDERED: usize = 250;
/// A node stays closed for this many intervals after a job was seen on it.
const KEPT_INTERVALS: u32 = 12;
/// It is looked at when it has this many left.
const LEAD_INTERVALS: u32 = 4;

pub struct StuckTaints {
    pub member: SharedMember,
    pub pods: Arc<PodLister>,
    /// `None` unless the eviction gate is on.
    pub jobs: Option<Jobs>,
    pub audit: Arc<Audit>,
}

impl StuckTaints {
    pub async fn report(self) -> Infallible {
        let max_age = self.member.settings.max_taint_age;
        let interval = (max_age / 10).min(Duration::from_secs(10));
        let max_age = humantime::format_duration(max_age);
        let mut reported = HashMap::new();
        loop {
            sleep(interval).await;
            if let Some(jobs) = &self.jobs {
                self.keep_waiting_nodes_closed(jobs, interval).await;
            }
            let stuck: HashMap<String, (String, String)> = self.member.with(|member, now| {
                let stuck = member.stuck(now.moment).filter_map(|(name, taint)| {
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
                self.audit.record.note(RecordEntry { taint: Some(taint.clone()), ..entry });
                let (node, taint) = (node.clone(), taint.clone());
                let report =
                    Box::new(move || warn!(reason = "StuckTaint", node, taint, "{message}"));
                self.audit.events.push_once(event, Once { identity: identity.clone(), report });
            }
            reported = stuck;
        }
    }

    /// Only one replica sees a held eviction, so each goes by the pods.
    async fn keep_waiting_nodes_closed(&self, jobs: &Jobs, interval: Duration) {
        let lead = interval * LEAD_INTERVALS;
        let due = self.member.with(|member, now| member.nodes.reopening_within(lead, now.moment));
        let keep = |name: String| async move {
            if self.has_a_job(jobs, &name).await {
                let kept = interval * KEPT_INTERVALS;
                self.member.with(|member, now| member.nodes.keep_closed(&name, now.moment + kept));
            }
        };
        stream::iter(due).for_each_concurrent(LISTS_AT_ONCE, keep).await;
    }

    async fn has_a_job(&self, jobs: &Jobs, node: &str) -> bool {
        let rules = jobs.clone();
        let collect = move |found: &mut Vec<Pod>, pod: &Pod| {
            if found.len() < JOBS_CONSIDERED && rules.may_wait_until(pod).is_some() {
                found.push(pod.clone());
            }
        };
        for pod in self.pods.fold(node, Phases::Unfinished, collect).await.unwrap_or_default() {
            if matches!(jobs.waits_until(&pod).await, Ok(Some(_))) {
                return true;
            }
        }
        false
    }
}

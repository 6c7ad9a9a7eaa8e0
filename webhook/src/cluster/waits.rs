//! The jobs that are waited for now. Their nodes stay closed, however seldom the drainer asks.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use lastcall_api::HeldJob;
use lastcall_rules::outlook::Around;
use lastcall_rules::{Outlook, outlook};
use tokio::time::sleep;

use super::SharedMember;
use super::namespaces::Namespaces;
use super::node_pods::NodePods;
use crate::sync::lock;

const NAMED: usize = 20;

#[derive(Clone, Default)]
pub struct Waiting {
    pub jobs: usize,
    pub nodes: usize,
    /// Those that may take longest.
    pub longest: Vec<HeldJob>,
}

pub struct Waits {
    pub member: SharedMember,
    pub pods: Arc<NodePods>,
    pub namespaces: Arc<Namespaces>,
    pub waiting: Mutex<Waiting>,
}

impl Waits {
    pub fn now(&self) -> Waiting {
        lock(&self.waiting).clone()
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        let config = &self.member.config;
        loop {
            sleep((config.max_taint_age / 4).min(Duration::from_secs(1))).await;
            let (mut waiting, now) = (Waiting::default(), Timestamp::now());
            for (node, pods) in self.pods.all() {
                let departure = self.member.with(|member, _| member.nodes.departure(&node, now));
                let Some(departure) = departure else { continue };
                let before = waiting.jobs;
                for (pod, namespace) in self.namespaces.of_each(&pods) {
                    let around = Around { namespace, ..Around::default() };
                    if let Outlook::WaitedFor(wait) = outlook(config, &departure, pod, around, now)
                    {
                        let (node, pod) = (node.clone(), pod.id().to_string());
                        waiting.longest.push(HeldJob { node, pod, until: wait.until });
                        waiting.jobs += 1;
                    }
                }
                waiting.longest.sort_by(|a, b| b.until.cmp(&a.until).then_with(|| a.cmp(b)));
                waiting.longest.truncate(NAMED);
                if waiting.jobs > before {
                    waiting.nodes += 1;
                    self.member.with(|member, _| member.nodes.renew(&node, now));
                    self.pods.follow(&node);
                }
            }
            *lock(&self.waiting) = waiting;
        }
    }
}

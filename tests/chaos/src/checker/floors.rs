//! Whether a drain took a Deployment below its floor.

use std::collections::{HashMap, HashSet};

use super::case::Scene;
use super::objects::{Change, Event, Object, Pod};
use super::{Kind, Violation};

#[derive(Default)]
pub struct Floors {
    /// The UIDs of each Deployment's pods that serve.
    serving: HashMap<String, HashSet<String>>,
    /// Pods that were evicted after a hand-over.
    pub replaced: usize,
}

impl Floors {
    /// `scene` is the event's node, after the event.
    pub fn review(&mut self, event: &Event, scene: &Scene, violations: &mut Vec<Violation>) {
        let Object::Pod(Pod { service: Some(service), deleting, .. }) = &event.object else {
            return;
        };
        let serving = self.serving.entry(service.deployment.clone()).or_default();
        if service.is_ready && !deleting && event.change != Change::Deleted {
            serving.insert(event.uid.clone());
        } else if serving.remove(&event.uid) && scene.node.is_some_and(|(_, is_closed)| is_closed) {
            self.replaced += usize::from(service.is_handed_over);
            if serving.len() < service.floor {
                let detail = format!("pod {} left {} serving", event.name, serving.len());
                violations.push(Violation {
                    kind: Kind::BelowFloor,
                    revision: event.revision,
                    detail,
                    intrusion: None,
                });
            }
        }
    }
}

//! One list of every pod, for when many nodes would each need a scan of them all.

use std::collections::HashMap;
use std::sync::Mutex;

use k8s_openapi::api::core::v1;
use kube::api::ListParams;
use lastcall_rules::Pod;
use tokio::sync::oneshot;

use super::api::{ApiError, Lane, resource};
use crate::sync::lock;

/// A sweep sends the pods that a scan only reads, so it takes about ten times as long.
const WORTHWHILE_FROM: usize = 12;
const PAGE_SIZE: u32 = 500;

pub struct Waiter {
    node: String,
    each: Box<dyn FnMut(&Pod) + Send>,
    taken: Option<oneshot::Sender<()>>,
    done: oneshot::Sender<Result<(), String>>,
}

/// Dropping it leaves the queue.
pub struct Place {
    /// Completes when a sweep has taken this list on.
    pub taken: oneshot::Receiver<()>,
    pub done: oneshot::Receiver<Result<(), String>>,
}

/// The lists that wait for their turn to scan.
#[derive(Default)]
pub struct Queue(Mutex<Vec<Waiter>>);

impl Queue {
    pub fn join(&self, node: &str, each: impl FnMut(&Pod) + Send + 'static) -> Place {
        let (taken, done) = (oneshot::channel(), oneshot::channel());
        let mut waiters = lock(&self.0);
        waiters.retain(|waiter| !waiter.done.is_closed());
        waiters.push(Waiter {
            node: node.to_owned(),
            each: Box::new(each),
            taken: Some(taken.0),
            done: done.0,
        });
        Place { taken: taken.1, done: done.1 }
    }

    /// Everyone, if there are enough of them.
    pub fn take_crowd(&self) -> Option<Vec<Waiter>> {
        let mut waiters = lock(&self.0);
        waiters.retain(|waiter| !waiter.done.is_closed());
        (waiters.len() >= WORTHWHILE_FROM).then(|| std::mem::take(&mut *waiters))
    }
}

/// Shows each waiter the pods on its node.
pub async fn sweep(lane: Lane, params: ListParams, crowd: Vec<Waiter>) {
    let mut by_node = HashMap::<String, Vec<Waiter>>::new();
    for mut waiter in crowd {
        waiter.taken = None;
        by_node.entry(waiter.node.clone()).or_default().push(waiter);
    }
    let each = |pod: Pod| {
        for waiter in by_node.get_mut(&pod.spec.node_name).into_iter().flatten() {
            (waiter.each)(&pod);
        }
    };
    let listed: Result<_, ApiError> =
        lane.list(&resource::<v1::Pod>(None), params.limit(PAGE_SIZE), each).await;
    let result = listed.map(drop).map_err(|error| error.to_string());
    for waiter in by_node.into_values().flatten() {
        let _ = waiter.done.send(result.clone());
    }
}

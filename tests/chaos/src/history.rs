//! Records every write to a pod, a node, a claim or a clearance, from the cluster's first revision on.
//!
//! It reads from an API server without a watch cache, on an etcd that is never compacted. A watch
//! that breaks so resumes exactly where it stopped, or fails with 410.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{StreamExt, future};
use jiff::Timestamp;
use kube::Client;
use kube::api::WatchEvent;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::api::{CLAIMS, CLEARANCES, NODES, get, patiently};
use crate::checker::{Asker, Change, Event, Object, Verdict};

const RESOURCES: [&str; 4] = ["/api/v1/pods", NODES, CLAIMS, CLEARANCES];
const RETRY: Duration = Duration::from_millis(200);

pub struct History {
    client: Client,
    recorded: watch::Sender<Recorded>,
}

/// Its counts leave out the verdicts that only make a write wait, which come too easily.
#[derive(Default)]
pub struct Recorded {
    events: Vec<Event>,
    decided: BTreeSet<String>,
    /// When each `Safe` was seen.
    pub safe: Vec<Instant>,
    pub aborts: usize,
}

impl Recorded {
    pub fn verdicts(&self) -> usize {
        self.decided.len()
    }

    fn push(&mut self, event: Event) {
        if let Object::Clearance(clearance) = &event.object
            && let Some(verdict) = clearance.verdict
            && matches!(clearance.asker(), Asker::Caller | Asker::TaintGate)
            && self.decided.insert(event.uid.clone())
        {
            self.safe.extend((verdict == Verdict::Safe).then(Instant::now));
            self.aborts += usize::from(verdict == Verdict::Abort);
        }
        self.events.push(event);
    }
}

impl History {
    pub fn new(client: Client) -> Self {
        Self { client, recorded: watch::Sender::default() }
    }

    /// Returns only if the history would have a gap.
    pub async fn record(&self) -> anyhow::Error {
        future::select_all(RESOURCES.map(|path| Box::pin(self.follow(path)))).await.0
    }

    pub fn so_far(&self) -> watch::Ref<'_, Recorded> {
        self.recorded.borrow()
    }

    /// The recorded events that `wanted` picks, in etcd's order.
    pub fn events(&self, wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let mut events: Vec<_> =
            self.so_far().events.iter().filter(|e| wanted(e)).cloned().collect();
        events.sort_by_key(|event| event.revision);
        events
    }

    /// etcd's current revision.
    pub async fn revision(&self) -> Result<u64> {
        let list = patiently(|| get(&self.client, NODES)).await?;
        crate::api::revision(&list)
    }

    /// Waits until replaying the history gives exactly what the API server lists.
    pub async fn catch_up(&self) -> Result<()> {
        patiently(|| async {
            let mut listed = HashMap::new();
            for path in RESOURCES {
                let list = get(&self.client, path).await?;
                for item in list["items"].as_array().into_iter().flatten() {
                    let uid = item["metadata"]["uid"].as_str().unwrap_or_default();
                    listed.insert(uid.to_owned(), crate::api::revision(item)?);
                }
            }
            let mut replayed = HashMap::new();
            for event in &self.so_far().events {
                match event.change {
                    Change::Deleted => replayed.remove(&event.uid),
                    _ => replayed.insert(event.uid.clone(), event.revision),
                };
            }
            anyhow::ensure!(replayed == listed, "the history does not add up to what is stored");
            Ok(())
        })
        .await
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let mut lines = Vec::new();
        for event in self.events(|_| true) {
            serde_json::to_writer(&mut lines, &event)?;
            lines.push(b'\n');
        }
        Ok(std::fs::write(file, lines)?)
    }

    async fn follow(&self, path: &str) -> anyhow::Error {
        let mut revision = 1;
        loop {
            if let Err(error) = self.watch(path, &mut revision).await {
                return error.context(format!("the history of {path} has a gap after {revision}"));
            }
            sleep(RETRY).await;
        }
    }

    /// `Ok` means that it can be resumed.
    async fn watch(&self, path: &str, revision: &mut u64) -> Result<()> {
        let request = http::Request::get(format!("{path}?watch=true&resourceVersion={revision}"));
        let events = self.client.request_events::<Value>(request.body(Vec::new())?).await;
        let Ok(events) = events else { return Ok(()) };
        let mut events = pin!(events);
        loop {
            let (change, object) = match events.next().await {
                Some(Ok(WatchEvent::Added(object))) => (Change::Added, object),
                Some(Ok(WatchEvent::Modified(object))) => (Change::Modified, object),
                Some(Ok(WatchEvent::Deleted(object))) => (Change::Deleted, object),
                Some(Ok(WatchEvent::Error(status)) | Err(kube::Error::Api(status)))
                    if status.code == 410 =>
                {
                    bail!("{}", status.message)
                }
                _ => return Ok(()),
            };
            let event = Event::read(change, &object, Timestamp::now());
            let event = event.with_context(|| format!("cannot read {object}"))?;
            *revision = event.revision;
            self.recorded.send_modify(|recorded| recorded.push(event));
        }
    }
}

//! Reads the pods that stopped a scale-down, to tell their owners and whether that saved them.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use lastcall_api::{Fate, Happening, RecordEntry, RecordedPod};
use lastcall_rules::Way;
use lastcall_rules::departures::fate::{Harm, PodOutcome, Prediction};
use lastcall_rules::departures::landing::Arrival;
use lastcall_rules::{Config, Departure, Node, Pod, PodId, Sources, Taint};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::cluster::api::Lane;
use crate::cluster::pods;
use crate::sync::lock;

const MAX_WAITING: usize = 1000;
/// Further verdicts wait for the next round.
const READS_A_ROUND: usize = 40;
const READ_DEADLINE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_secs(1);

/// A verdict's entry, and for each of its pods whether the remover may have missed it.
pub struct Abort {
    pub entry: RecordEntry,
    pub missed: Vec<bool>,
}

#[derive(Default)]
pub struct Aborts {
    waiting: Mutex<Vec<Abort>>,
    pushed: Notify,
}

impl Aborts {
    /// False if there is no room for it.
    pub fn push(&self, abort: Abort) -> bool {
        let mut waiting = lock(&self.waiting);
        let has_room = waiting.len() < MAX_WAITING;
        waiting.extend(has_room.then_some(abort));
        self.pushed.notify_one();
        has_room
    }

    pub async fn keep(
        &self,
        lane: &Lane,
        config: &Config,
        done: impl Fn(RecordEntry),
    ) -> Infallible {
        loop {
            self.pushed.notified().await;
            self.judge(lane, config).await.into_iter().for_each(&done);
            sleep(PAUSE).await;
        }
    }

    /// Whether any has yet to be judged.
    pub fn has_any(&self) -> bool {
        !lock(&self.waiting).is_empty()
    }

    /// The entries of the first ones that are waiting. A pod that cannot be read was not saved.
    pub async fn judge(&self, lane: &Lane, config: &Config) -> Vec<RecordEntry> {
        let aborts: Vec<_> = {
            let (mut waiting, mut reads) = (lock(&self.waiting), 0);
            let fits = |abort: &&Abort| {
                let before = reads;
                reads += abort.entry.pods.len();
                before < READS_A_ROUND
            };
            let count = waiting.iter().take_while(fits).count();
            if count < waiting.len() {
                self.pushed.notify_one();
            }
            waiting.drain(..count).collect()
        };
        let named = aborts.iter().flat_map(|abort| &abort.entry.pods).map(PodId::from);
        let read = |id: PodId| async move {
            timeout(READ_DEADLINE, pods::read(lane, &id)).await.ok()?.ok()?
        };
        let reads: Vec<_> = named.map(read).collect();
        let mut read = join_all(reads).await.into_iter();
        let judge = |Abort { mut entry, missed }| {
            let taint = entry.taint.clone().map(|key| Taint {
                key,
                effect: "NoSchedule".to_owned(),
                ..Taint::default()
            });
            let (way, now) = (taint.map_or(Way::Cordon, Way::Taint), Timestamp::now());
            let departure = Departure::new(config, Sources::beginning(&Node::default(), way), now);
            for (named, is_missed) in entry.pods.iter_mut().zip(missed) {
                let pod = read.next().flatten();
                let harm =
                    |pod| Harm::foreseen(config, &departure, pod, Some(Arrival::Binding), now);
                let saved = pod
                    .as_ref()
                    .filter(|pod| is_missed && harm(pod).is_averted_by(PodOutcome::Stayed));
                let fate = (entry.kind == Happening::ScaleDownAborted).then(|| Fate {
                    outcome: (!entry.advisory).then_some(PodOutcome::Stayed),
                    prediction: entry.advisory.then_some(Prediction::Stays),
                    saved: saved.is_some(),
                    work_seconds: saved.and_then(|pod| pod.work_done_at(now)),
                    ..Fate::default()
                });
                *named =
                    RecordedPod { owner: pod.as_ref().and_then(Pod::owner), fate, ..named.clone() };
            }
            entry
        };
        aborts.into_iter().map(judge).collect()
    }
}

//! The cluster under test, and what the run's tasks share.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::Client;
use lastcall_tests::{Cluster, Karpenter};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::DropGuard;

use crate::checker::Permission;
use crate::history::History;
use crate::hooks::Hooks;
use crate::{Args, Mode};

pub const API_SERVERS: usize = 2;
pub const REPLICAS: usize = 3;
/// While no node is open, every cordon is parked.
pub const OPEN_NODE: &str = "open";

pub struct World {
    pub cluster: Cluster,
    pub history: History,
    pub hooks: Hooks,
    pub slow_webhook: Arc<SlowWebhook>,
    pub low_priority: String,
    pub karpenter: Karpenter,
    /// The pods of [`crate::drains`] have it to themselves, so that `audit` can count them.
    pub drained: Cluster,
    /// The same for those of [`crate::services`].
    pub served: Cluster,
    /// How many of the drained pods were jobs that lastcall said it waits for.
    pub held_jobs: AtomicU32,
    pub permissions: Mutex<Vec<Permission>>,
    pub nodes: usize,
    pub active_removers: AtomicUsize,
    pub began: Instant,
    clients: Vec<Client>,
    _slow_webhook: DropGuard,
}

impl World {
    pub async fn start(args: &Args) -> Arc<Self> {
        let mut builder = Cluster::builder()
            .unguarded()
            .api_servers(API_SERVERS)
            .api_links()
            .controllers("deployment,replicaset")
            .values(json!({"replaceFirst": {"enabled": true, "limit": "20m"}}))
            .api_server_flag("--etcd-compaction-interval=0")
            .values(json!({"replicaCount": REPLICAS, "strict": args.mode == Mode::Strict}))
            .values(json!({"letFinish": {"enabled": true, "jobs": true}}));
        if args.mode == Mode::Default {
            builder = builder.audit_log();
        }
        if let Some(directory) = &args.binaries {
            builder = builder.binaries(directory);
        }
        let cluster = builder.start().await;
        let hooks = Hooks::install(&cluster).await;
        let (karpenter, drained) = (cluster.karpenter().await, cluster.another_tenant().await);
        cluster.node().named(OPEN_NODE).create().await;
        let history = History::new(cluster.add_uncached_api_server().await);
        cluster.wait_until_protecting().await;
        let low_priority = cluster.priority_class(-100).await;

        let slow_webhook = Arc::new(SlowWebhook {
            dice: Mutex::new(StdRng::seed_from_u64(args.seed)),
            holding: watch::Sender::new(false),
            held: AtomicUsize::new(0),
        });
        let webhook = slow_webhook.clone();
        let guard = cluster.add_placement_webhook(move |request| webhook.clone().allows(request));
        Arc::new(Self {
            _slow_webhook: guard.await,
            clients: (0..API_SERVERS).map(|index| cluster.client_of(index)).collect(),
            permissions: Mutex::default(),
            nodes: args.nodes.into(),
            active_removers: AtomicUsize::new(crate::throttle::FEWEST_ACTIVE),
            began: Instant::now(),
            held_jobs: AtomicU32::new(0),
            served: cluster.another_tenant().await,
            cluster,
            karpenter,
            drained,
            history,
            hooks,
            slow_webhook,
            low_priority,
        })
    }

    pub fn any_client(&self, dice: &mut StdRng) -> &Client {
        &self.clients[dice.random_range(0..API_SERVERS)]
    }

    pub fn log(&self, text: &str) {
        println!("{:7.1}s  {text}", self.began.elapsed().as_secs_f64());
    }
}

/// Another webhook in the path of placements. It always delays some and denies a few, after
/// lastcall has admitted them, and holds them all during a fault.
pub struct SlowWebhook {
    dice: Mutex<StdRng>,
    holding: watch::Sender<bool>,
    held: AtomicUsize,
}

impl SlowWebhook {
    /// Gives the number of placements that it held.
    pub async fn hold_for(&self, duration: Duration) -> usize {
        self.holding.send_replace(true);
        sleep(duration).await;
        self.holding.send_replace(false);
        self.held.swap(0, Relaxed)
    }

    async fn allows(self: Arc<Self>, request: Value) -> bool {
        let object = &request["object"];
        if object["kind"] == "Pod" && object["spec"]["nodeName"].is_null() {
            return true;
        }
        if *self.holding.borrow() {
            self.held.fetch_add(1, Relaxed);
            return self.holding.subscribe().wait_for(|holding| !holding).await.is_ok();
        }
        let mut dice = StdRng::from_rng(&mut *self.dice.lock().expect("no holder panics"));
        match dice.random_range(0..100) {
            0..2 => sleep(millis(&mut dice, 1000..4800)).await,
            2..25 => sleep(millis(&mut dice, 0..600)).await,
            25 => return false,
            _ => {}
        }
        true
    }
}

pub fn millis(dice: &mut StdRng, range: Range<u64>) -> Duration {
    Duration::from_millis(dice.random_range(range))
}

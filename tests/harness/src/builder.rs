//! Choosing what kind of cluster a test gets.

use std::path::PathBuf;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::cluster::{Cluster, Running};
use crate::control_plane::{ControlPlane, Options};
use crate::machine::{build_directory, chart};
use crate::objects::merge;
use crate::stand_in::StandIns;

/// Each takes about 500 MB.
static PRIVATE_CLUSTERS: Semaphore = Semaphore::const_new(4);
/// Starting one takes seconds of CPU, and many at once would starve the ones that are running.
static STARTING_CLUSTERS: Semaphore = Semaphore::const_new(2);

/// Builds a cluster for one test alone. Only a few run at once, so a test should hold just one.
#[derive(Clone)]
pub struct ClusterBuilder {
    values: Value,
    options: Options,
    stage: Stage,
    fast: bool,
    api_links: bool,
    kubelets: bool,
    binaries: PathBuf,
    chart: PathBuf,
}

/// How far the installation has come when a test gets the cluster.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Unguarded,
    Ready,
    Protecting,
}

impl Cluster {
    /// A cluster for this test alone, where lastcall is already protecting.
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    pub fn builder() -> ClusterBuilder {
        ClusterBuilder {
            values: json!({}),
            options: Options { api_servers: 1, ..Options::default() },
            stage: Stage::Protecting,
            fast: true,
            api_links: false,
            kubelets: false,
            binaries: build_directory(),
            chart: chart(),
        }
    }
}

impl ClusterBuilder {
    /// Helm values, merged over those given so far.
    pub fn values(mut self, values: Value) -> Self {
        merge(&mut self.values, values);
        self
    }

    /// Does not install lastcall. [`Cluster::install`] does so later, with this builder's values.
    pub fn unguarded(mut self) -> Self {
        self.stage = Stage::Unguarded;
        self
    }

    /// Returns once the replicas are ready, without waiting a commit bound until they are warm.
    pub fn cold(mut self) -> Self {
        self.stage = Stage::Ready;
        self
    }

    /// Keeps the chart's timings. Otherwise the API server gives up on a request after 5 s, which
    /// makes a `commitBound` of 6 s honest, `leaseDuration` is 4 s, and `drainDelay` 1 s.
    pub fn production_timings(mut self) -> Self {
        self.fast = false;
        self
    }

    /// Runs this many API servers on the one etcd. The replicas take turns among them.
    pub fn api_servers(mut self, count: usize) -> Self {
        self.options.api_servers = count;
        self
    }

    pub fn api_server_flag(mut self, flag: &str) -> Self {
        self.options.flags.push(flag.to_owned());
        self
    }

    /// Records lastcall's requests, for [`Cluster::api_calls`].
    pub fn audit_log(mut self) -> Self {
        self.options.audit_log = true;
        self
    }

    /// Puts a proxy between each replica and the API server, which [`crate::Replica::cut_off`] and
    /// [`crate::Replica::stall_watch`] need.
    pub fn api_links(mut self) -> Self {
        self.api_links = true;
        self
    }

    /// Puts a proxy between the API server and etcd, which [`Cluster::freeze_pod_cache`] needs.
    pub fn etcd_link(mut self) -> Self {
        self.options.etcd_link = true;
        self
    }

    /// Runs the real controllers of workloads and disruption budgets, and both garbage collectors.
    /// Those delete a pod whose owner or node does not exist.
    pub fn controller_manager(self) -> Self {
        self.controllers(
            "deployment,replicaset,statefulset,job,daemonset,disruption,garbagecollector,podgc",
        )
    }

    /// Runs only these controllers.
    pub fn controllers(mut self, names: &'static str) -> Self {
        self.options.controllers = Some(names);
        self
    }

    /// Runs bound pods as kubelets would: they become `Running` and ready, finish after
    /// [`crate::PodBuilder::running_for`], and go when they are deleted.
    pub fn kubelets(mut self) -> Self {
        self.kubelets = true;
        self
    }

    /// Takes `lastcall` and `kubectl-lastcall` from this directory.
    pub fn binaries(mut self, directory: impl Into<PathBuf>) -> Self {
        self.binaries = directory.into();
        self
    }

    /// Installs this chart directory or archive.
    pub fn chart(mut self, chart: impl Into<PathBuf>) -> Self {
        self.chart = chart.into();
        self
    }

    pub async fn start(self) -> Cluster {
        let name = std::thread::current().name().unwrap_or("cluster").to_owned();
        let permit = PRIVATE_CLUSTERS.acquire().await.expect("the semaphore is never closed");
        self.launch(&name, Some(permit)).await
    }

    /// Starts a cluster for a [`crate::Shared`] to keep, which does not count as a private one.
    pub async fn start_to_share(self, name: &str) -> Cluster {
        // No test waits for a Lease here to run out, and a long one rides out a busy machine.
        self.values(json!({"leaseDuration": "20s"})).launch(name, None).await
    }

    async fn launch(
        mut self,
        name: &str,
        permit: Option<tokio::sync::SemaphorePermit<'static>>,
    ) -> Cluster {
        let mut values = json!({});
        if self.fast {
            self.options.flags.insert(0, "--request-timeout=5s".into());
            // With an etcd as old as the tests', Kubernetes 1.34 cannot count pods that have been
            // idle for minutes. It then takes any list of them for a huge one, and throttles.
            self.options.flags.insert(0, "--etcd-count-metric-poll-period=0".into());
            values = json!({"commitBound": "6s", "leaseDuration": "4s", "drainDelay": "1s"});
        }
        let starting = STARTING_CLUSTERS.acquire().await;
        let plane = ControlPlane::start(name, self.options).await;
        let plane = plane.unwrap_or_else(|error| panic!("cannot start a cluster: {error:#}"));

        // 443 needs root, and something else may hold the other ports on every address.
        let port = || plane.sandbox.subnet.free_address().port();
        let ports = json!({"https": port(), "metrics": port()});
        merge(&mut values, json!({"service": {"port": port()}, "ports": ports}));
        merge(&mut values, self.values);

        let stand_ins = StandIns::start(plane, self.binaries, self.api_links);
        if self.kubelets {
            stand_ins.start_kubelets();
        }
        let cluster = Cluster::join(Running::new(stand_ins, self.chart, values, permit)).await;
        if self.stage >= Stage::Ready {
            cluster.install().await;
        }
        drop(starting);
        if self.stage == Stage::Protecting {
            cluster.wait_until_protecting().await;
        }
        cluster
    }
}

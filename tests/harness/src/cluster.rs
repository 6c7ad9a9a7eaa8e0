//! A test's handle on a cluster.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use kube::Client;
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::sync::SemaphorePermit;

use crate::control_plane::{ApiCall, ControlPlane};
use crate::machine::tools::kubernetes_minor;
use crate::stand_in::StandIns;
use crate::unique;

/// A local cluster, as one test sees it: with a client, a namespace and nodes of its own.
/// The cluster stops when the last clone is dropped.
#[derive(Clone)]
pub struct Cluster {
    pub(crate) running: Arc<Running>,
    client: Client,
    namespace: String,
}

pub struct Running {
    pub stand_ins: Arc<StandIns>,
    pub chart: PathBuf,
    pub values: Mutex<Value>,
    /// A shared cluster has none.
    permit: Option<SemaphorePermit<'static>>,
}

impl Running {
    pub fn new(
        stand_ins: Arc<StandIns>,
        chart: PathBuf,
        values: Value,
        permit: Option<SemaphorePermit<'static>>,
    ) -> Arc<Self> {
        Arc::new(Self { stand_ins, chart, values: Mutex::new(values), permit })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stand_ins.stopped.cancel();
        // Any of the tests that shared it may have failed.
        if self.permit.is_some() && !std::thread::panicking() {
            let _ = std::fs::remove_dir_all(&self.stand_ins.plane.sandbox.logs);
        }
    }
}

impl Cluster {
    pub(crate) async fn join(running: Arc<Running>) -> Self {
        let client = running.stand_ins.plane.admin_client(0);
        let cluster = Self { running, client, namespace: unique("test") };
        if std::thread::current().name().is_some_and(|name| name.contains("::")) {
            // The test runner shows this only if the test fails.
            eprintln!("the cluster's logs are in {}", cluster.logs().display());
        }
        cluster.create_namespace(&cluster.namespace).await;
        cluster
    }

    pub(crate) fn running(&self) -> Arc<Running> {
        self.running.clone()
    }

    pub(crate) fn plane(&self) -> &ControlPlane {
        &self.running.stand_ins.plane
    }

    /// The same cluster, with another namespace and other nodes.
    pub async fn another_tenant(&self) -> Self {
        Self::join(self.running()).await
    }

    /// An administrator's client. It never retries.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// An administrator's client for one of several API servers.
    pub fn client_of(&self, api_server: usize) -> Client {
        self.plane().admin_client(api_server)
    }

    /// The namespace of this test's pods.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.plane().admin_kubeconfig
    }

    /// An administrator's bearer token.
    pub fn admin_token(&self) -> &str {
        &self.plane().admin_token
    }

    /// The PEM of the CA behind the API server, and behind its client certificate for webhooks,
    /// whose common name is `kube-apiserver`.
    pub fn ca(&self) -> &str {
        &self.plane().pki.ca
    }

    /// 34 for Kubernetes 1.34.
    pub fn minor_version(&self) -> u32 {
        kubernetes_minor().expect("the version was checked at the start")
    }

    /// The directory with every process's log.
    pub fn logs(&self) -> &Path {
        &self.plane().sandbox.logs
    }

    /// A new directory that goes with the cluster.
    pub fn temp_dir(&self) -> PathBuf {
        let directory = self.plane().sandbox.files.join(unique("temp"));
        std::fs::create_dir(&directory).expect("create a directory");
        directory
    }

    /// A loopback address that nothing listens on, for a server of the test's own.
    pub fn free_address(&self) -> SocketAddr {
        self.plane().sandbox.subnet.free_address()
    }

    /// Every request that a replica has sent. Needs [`crate::ClusterBuilder::audit_log`], which
    /// [`Cluster::shared`] has.
    pub fn api_calls(&self) -> Vec<ApiCall> {
        self.plane().api_calls()
    }

    /// The names of the pods whose placement failed open, by the same log.
    pub fn failed_open(&self) -> Vec<String> {
        self.plane().failed_open()
    }

    pub async fn kill_api_server(&self, index: usize) {
        self.plane().api_server(index).kill().await;
    }

    /// Kills the API server if it runs, starts it again, and waits until it is ready.
    pub async fn restart_api_server(&self, index: usize) {
        self.kill_api_server(index).await;
        self.plane().start_api_server(index).await.expect("restart the API server");
    }

    /// Starts one more API server, which nothing else uses, and gives an administrator's client.
    /// It has no watch cache, so it can watch from any revision that etcd has not compacted.
    pub async fn add_uncached_api_server(&self) -> Client {
        self.plane().start_uncached_api_server().await.expect("start an API server")
    }

    pub fn api_server_pid(&self, index: usize) -> u32 {
        self.plane().api_server(index).pid
    }

    pub fn etcd_pid(&self) -> u32 {
        self.plane().etcd.pid
    }

    /// While frozen, the API server's watch cache hears of no change to a pod, and a consistent
    /// list of all pods takes this long. `None` thaws it. Needs [`crate::ClusterBuilder::etcd_link`].
    pub fn freeze_pod_cache(&self, frozen: Option<std::time::Duration>) {
        let link = self.plane().etcd_link.as_ref().expect("build the cluster with `etcd_link()`");
        link.frozen.send_replace(frozen);
    }

    pub fn pause_etcd(&self) {
        self.plane().etcd.signal(Signal::SIGSTOP);
    }

    pub fn resume_etcd(&self) {
        self.plane().etcd.signal(Signal::SIGCONT);
    }
}

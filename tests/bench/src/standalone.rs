//! A replica outside the Service, so that all its work is the benchmark's own.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, ListParams};
use lastcall_tests::{Cluster, Endpoint, Named, PATIENCE, RELEASE, binary, get};
use tokio::process::Child;
use tokio::time::sleep;

const POD_NAME: &str = "standalone";

pub struct Standalone {
    process: Child,
    pub https: SocketAddr,
    log: PathBuf,
}

impl Standalone {
    /// Returns as soon as it is ready.
    pub async fn start(cluster: &Cluster, flags: &[&str]) -> Self {
        let (https, metrics) = (cluster.free_address(), cluster.free_address());
        let log = cluster.logs().join("standalone.log");
        let mut command = cluster.command(binary("lastcall"));
        command.args(["--namespace", RELEASE, "--pod-name", POD_NAME]).args(flags).args([
            format!("--bind-address={}", https.ip()),
            format!("--https-port={}", https.port()),
            format!("--metrics-port={}", metrics.port()),
        ]);
        command.stderr(std::fs::File::create(&log).expect("create a log"));
        let process = command.kill_on_drop(true).spawn().expect("start lastcall");

        let deadline = Instant::now() + PATIENCE;
        while !get(metrics, "/readyz").await.is_ok_and(|answer| answer.status == 200) {
            assert!(Instant::now() < deadline, "lastcall is not ready; see {}", log.display());
            sleep(Duration::from_millis(5)).await;
        }
        Self { process, https, log }
    }

    pub fn pid(&self) -> u32 {
        self.process.id().expect("it runs")
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).expect("read the log")
    }

    pub async fn endpoint(&self, cluster: &Cluster) -> Endpoint {
        Endpoint { address: self.https, ..cluster.https().await }
    }

    /// Its ledger holds only made-up placements, so nobody needs to wait for its Lease.
    pub async fn discard(mut self, cluster: &Cluster) {
        self.process.kill().await.expect("end lastcall");
        let leases = cluster.release_api::<Lease>();
        for lease in leases.list(&ListParams::default()).await.expect("list Leases") {
            if lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref())
                == Some(POD_NAME)
            {
                leases
                    .delete(lease.name(), &DeleteParams::default())
                    .await
                    .expect("delete its Lease");
            }
        }
    }
}

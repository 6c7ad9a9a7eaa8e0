//! One of the Deployment's pods, as a local process.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::api_link::ApiLink;
use super::container::Container;
use super::{StandIns, TICK};
use crate::machine::lock;
use crate::machine::process::{Process, log_tail, read_log};
use crate::{Metrics, RELEASE, https, unique, until};

const RESTART_DELAY: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// A pod of lastcall's Deployment. Like a pod, it keeps its name and address when it restarts.
#[derive(Clone)]
pub struct Replica(Arc<State>);

struct State {
    name: String,
    ip: Ipv4Addr,
    template: PodTemplateSpec,
    log: PathBuf,
    api_server: SocketAddr,
    link: Option<Arc<ApiLink>>,
    process: Mutex<Option<Process>>,
    starts: AtomicUsize,
    ready: AtomicBool,
    kept_down: AtomicBool,
    deleted: CancellationToken,
}

impl Replica {
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The address of the container port with this name, such as `https` or `metrics`.
    pub fn address(&self, port: &str) -> SocketAddr {
        let address = self.resolve(&IntOrString::String(port.to_owned()));
        address.unwrap_or_else(|| panic!("the container has no port named {port}"))
    }

    /// The ID of the newest process.
    pub fn pid(&self) -> u32 {
        self.process().pid
    }

    /// How many processes it has started. More than one means that it restarted.
    pub fn starts(&self) -> usize {
        self.0.starts.load(Relaxed)
    }

    pub fn is_running(&self) -> bool {
        lock(&self.0.process).as_ref().is_some_and(Process::is_running)
    }

    /// Whether its last readiness probe passed, so that the Service sends to it.
    pub fn is_ready(&self) -> bool {
        self.0.ready.load(Relaxed) && self.is_running() && !self.is_deleted()
    }

    pub async fn is_protecting(&self) -> bool {
        let metrics = self.try_metrics().await;
        metrics.is_some_and(|metrics| metrics.count("lastcall_protecting", &[]) == 1)
    }

    /// All that it has written, across restarts.
    pub fn logs(&self) -> String {
        read_log(&self.0.log)
    }

    /// A line is written after what it reports, so a test that has seen the effect must still wait.
    pub async fn wait_for_log(&self, text: &str) {
        until(&format!("{} logs {text:?}", self.name()), || async { self.logs().contains(text) })
            .await;
    }

    pub async fn metrics(&self) -> Metrics {
        crate::eventually("the replica serves its metrics", || self.try_metrics()).await
    }

    /// `None` if it does not answer.
    pub async fn try_metrics(&self) -> Option<Metrics> {
        let response =
            timeout(PROBE_TIMEOUT, https::get(self.address("metrics"), "/metrics")).await;
        Some(Metrics { text: response.ok()?.ok()?.body })
    }

    /// Sends SIGKILL and waits for the end. It restarts soon after, unless it is kept down.
    pub async fn kill(&self) {
        self.process().kill().await;
    }

    /// Sends SIGTERM at once. The future gives the exit status of that process.
    pub fn terminate(&self) -> tokio::task::JoinHandle<ExitStatus> {
        let process = self.process();
        process.signal(Signal::SIGTERM);
        tokio::spawn(async move { process.exited().await })
    }

    /// Does not restart it once it has ended, until [`Replica::bring_back`].
    pub fn keep_down(&self) {
        self.0.kept_down.store(true, Relaxed);
    }

    /// Lets it restart, and waits until it is ready.
    pub async fn bring_back(&self) {
        self.0.kept_down.store(false, Relaxed);
        until("the replica is ready again", || async { self.is_ready() }).await;
    }

    pub fn pause(&self) {
        self.process().signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.process().signal(Signal::SIGCONT);
    }

    /// Lets nothing pass between it and the API server, and closes no connection.
    pub fn cut_off(&self) {
        self.link().faults.send_modify(|faults| faults.cut_off = true);
    }

    /// Holds back its watches of one resource, such as `nodes`, and leaves them open.
    pub fn stall_watch(&self, resource: &str) {
        self.link().faults.send_modify(|faults| {
            faults.stalled_watches.insert(resource.to_owned());
        });
    }

    /// Answers its next canary with an error, and returns once it has.
    pub async fn fail_one_canary(&self) {
        let pending = &self.link().fails_next_canary;
        pending.store(true, Relaxed);
        until("the replica sends a canary", || async { !pending.load(Relaxed) }).await;
    }

    /// Ends [`Replica::cut_off`] and [`Replica::stall_watch`], and delivers what was held back.
    pub fn reconnect(&self) {
        self.link().faults.send_replace(super::api_link::Faults::default());
    }

    /// How many requests and responses those faults have held back, which shows that they bit.
    pub fn held_back(&self) -> u64 {
        self.link().held_back.load(Relaxed)
    }

    fn link(&self) -> &ApiLink {
        self.0.link.as_deref().expect("build the cluster with `api_links()`")
    }

    fn process(&self) -> Process {
        lock(&self.0.process).clone().expect("the replica has not started yet")
    }
}

/// What the kubelet does with a pod.
impl Replica {
    pub(super) fn start(
        stand_ins: &Arc<StandIns>,
        template: PodTemplateSpec,
        index: usize,
    ) -> Self {
        let plane = &stand_ins.plane;
        let name = unique(RELEASE);
        let api_server = plane.addresses[index % plane.addresses.len()];
        let link = stand_ins.api_links.then(|| ApiLink::start(stand_ins, api_server));
        let replica = Self(Arc::new(State {
            ip: plane.sandbox.subnet.next_pod(),
            log: plane.sandbox.logs.join(format!("{name}.log")),
            api_server: link.as_ref().map_or(api_server, |link| link.address),
            process: Mutex::default(),
            starts: AtomicUsize::new(0),
            ready: AtomicBool::new(false),
            kept_down: AtomicBool::new(false),
            deleted: CancellationToken::new(),
            name,
            template,
            link,
        }));
        stand_ins.spawn(replica.clone().live(stand_ins.clone()));
        replica
    }

    pub(crate) fn template(&self) -> &PodTemplateSpec {
        &self.0.template
    }

    pub(crate) fn log_tail(&self) -> String {
        log_tail(&self.0.log)
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.0.deleted.is_cancelled()
    }

    pub(super) fn delete(&self) {
        self.0.deleted.cancel();
    }

    pub(super) fn resolve(&self, port: &IntOrString) -> Option<SocketAddr> {
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => {
                let mut ports = self.spec().containers[0].ports.iter().flatten();
                ports.find(|port| port.name.as_ref() == Some(name))?.container_port
            }
        };
        Some(SocketAddr::from((self.0.ip, u16::try_from(number).ok()?)))
    }

    fn spec(&self) -> &PodSpec {
        self.0.template.spec.as_ref().expect("a Deployment has a pod spec")
    }

    async fn live(self, stand_ins: Arc<StandIns>) {
        self.0.deleted.run_until_cancelled(self.keep_running(&stand_ins)).await;
        if self.is_running() {
            let process = self.process();
            let grace = self.spec().termination_grace_period_seconds.unwrap_or(30);
            process.signal(Signal::SIGTERM);
            if timeout(Duration::from_secs(grace.unsigned_abs()), process.exited()).await.is_err() {
                self.note("killed, because the grace period is over");
                process.kill().await;
            }
        }
        lock(&stand_ins.replicas).retain(|replica| replica.name() != self.name());
    }

    async fn keep_running(&self, stand_ins: &StandIns) {
        let State { name, ip, api_server, log, .. } = &*self.0;
        let container =
            Container { pod_name: name, spec: self.spec(), address: *ip, api_server: *api_server };
        loop {
            let command = container.command(stand_ins).await;
            match command.and_then(|command| Process::spawn(command, log)) {
                Ok(process) => {
                    *lock(&self.0.process) = Some(process.clone());
                    self.0.starts.fetch_add(1, Relaxed);
                    tokio::select! {
                        status = process.exited() => self.note(&format!("ended with {status}")),
                        () = self.follow_readiness() => {}
                    }
                    self.0.ready.store(false, Relaxed);
                }
                Err(error) => self.note(&format!("cannot start: {error:#}")),
            }
            sleep(RESTART_DELAY).await;
            while self.0.kept_down.load(Relaxed) {
                sleep(TICK).await;
            }
        }
    }

    async fn follow_readiness(&self) {
        let probe = self.spec().containers[0].readiness_probe.as_ref();
        let probe = probe.and_then(|probe| probe.http_get.as_ref()).expect("an HTTP probe");
        let address = self.resolve(&probe.port).expect("the probe names a container port");
        loop {
            let answer = https::get(address, probe.path.as_deref().unwrap_or("/"));
            let answer = timeout(PROBE_TIMEOUT, answer).await;
            let ready = matches!(answer, Ok(Ok(response)) if response.status.is_success());
            self.0.ready.store(ready, Relaxed);
            sleep(if ready { 5 * TICK } else { TICK }).await;
        }
    }

    /// Goes in a log of its own, so that the replica's log holds only what it wrote.
    fn note(&self, text: &str) {
        let log = self.0.log.with_file_name("kubelet.log");
        if let Ok(mut log) = File::options().create(true).append(true).open(log) {
            let _ = writeln!(log, "{} {}: {text}", jiff::Timestamp::now(), self.name());
        }
    }
}

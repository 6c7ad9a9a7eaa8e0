//! One replica's own costs, with reviews sent straight to it: start-up, CPU and memory.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use futures::{AsyncReadExt, io};
use lastcall_tests::{Cluster, Connection, Endpoint, Protocol, Usage};
use serde_json::json;
use tokio::time::{interval, sleep, timeout};

use crate::ROUNDS;
use crate::contenders::Contenders;
use crate::population::Population;
use crate::report::{Report, Target};
use crate::samples::{Samples, figure, float};
use crate::standalone::Standalone;

const CONNECTIONS: usize = 8;
const REVIEWS_PER_CONNECTION: usize = 2500;
/// A shared machine's speed changes from second to second, so the servers take short turns.
const REVIEWS_PER_TURN: usize = 250;
const PLACEMENTS_PER_SECOND: u32 = 500;
const PLACEMENT: &str = "/admit/placement";
/// Below this size a start is mostly fixed costs, such as joining, so it is not judged.
const LARGEST: usize = 5000;

/// A binding's review with every field that the API server sends.
fn review(population: &Population, n: usize) -> Bytes {
    let (name, uid) =
        (format!("web-7d4b9c6f5d-{n:05x}"), format!("3f6c1d52-8a0e-4b7c-9d21-{n:012x}"));
    let kind = json!({"group": "", "version": "v1", "kind": "Binding"});
    let resource = json!({"group": "", "version": "v1", "resource": "pods"});
    let node = &population.open_nodes[n * 7919 % population.open_nodes.len()];
    let review = json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
        "uid": uid, "kind": kind, "resource": resource, "subResource": "binding",
        "requestKind": kind, "requestResource": resource, "requestSubResource": "binding",
        "name": name, "namespace": "shop", "operation": "CREATE",
        "userInfo": {"username": "system:kube-scheduler", "groups": ["system:authenticated"]},
        "object": {
            "kind": "Binding", "apiVersion": "v1",
            "metadata": {"name": name, "namespace": "shop", "uid": uid},
            "target": {"kind": "Node", "name": node},
        },
        "oldObject": null, "dryRun": false,
        "options": {"kind": "CreateOptions", "apiVersion": "meta.k8s.io/v1"},
    }});
    review.to_string().into()
}

pub async fn start_up(population: &Population, report: &mut Report) {
    let cluster = &population.cluster;
    let (mut lists, mut starts, mut bytes) = (Samples::default(), Samples::default(), 0);
    for _ in 0..ROUNDS {
        let list = async {
            let request = http::Request::get("/api/v1/nodes").body(Vec::new()).expect("a request");
            let body = cluster.client().request_stream(request).await.expect("list nodes");
            io::copy(Box::pin(body).take(u64::MAX), &mut io::sink()).await.expect("read the list")
        };
        bytes = lists.time(list).await;
        starts.time(Standalone::start(cluster, &[])).await.discard(cluster).await;
    }
    let bytes = usize::try_from(bytes).expect("a list that fits");
    report.note("a node as JSON, KB", figure(float(bytes / population.size()) / 1000.0));
    report.note("bare list of the nodes, ms", lists.with_range());
    report.note("start to ready, ms", starts.with_range());
    if population.size() >= LARGEST {
        report.judge(
            "start to ready ÷ bare list",
            starts.median() / lists.median(),
            Target::AtMost(1.5),
        );
    }
}

pub async fn throughput(population: &Population, contenders: &Contenders, report: &mut Report) {
    let cluster = &population.cluster;
    // As in real use, the ledger neither fills, which would spare it the writes, nor keeps growing.
    let flags = ["--ledger-capacity=1000000", "--commit-bound=2s"];
    let replica = Standalone::start(cluster, &flags).await;
    let endpoint = replica.endpoint(cluster).await;
    let baseline = contenders.baseline.id().expect("the baseline runs");
    let reviews: Vec<Bytes> = (0..REVIEWS_PER_CONNECTION).map(|n| review(population, n)).collect();

    for (protocol, name) in [(Protocol::Http1, "HTTP/1.1"), (Protocol::Http2, "HTTP/2")] {
        let mut servers = [
            Server::connect(&contenders.endpoint, "/null", protocol, baseline).await,
            Server::connect(&endpoint, PLACEMENT, protocol, replica.pid()).await,
        ];
        let mut rates = <[Samples; 2]>::default();
        for _ in 0..ROUNDS {
            let mut cpu = [Duration::ZERO; 2];
            for turn in reviews.chunks(REVIEWS_PER_TURN) {
                for (server, cpu) in servers.iter_mut().zip(&mut cpu) {
                    *cpu += server.cpu_for(turn).await;
                }
            }
            for (rate, cpu) in rates.iter_mut().zip(cpu) {
                rate.0.push(float(CONNECTIONS * reviews.len()) / cpu.as_secs_f64() / 1000.0);
            }
        }
        let [null, lastcall] = rates;
        let ratios: Samples =
            lastcall.0.iter().zip(&null.0).map(|(ours, null)| ours / null).collect();
        report.note(
            &format!("{name}, 1,000 reviews per CPU second: null webhook"),
            null.with_range(),
        );
        report.note(
            &format!("{name}, 1,000 reviews per CPU second: lastcall"),
            lastcall.with_range(),
        );
        report.judge(
            &format!("{name}, lastcall ÷ null webhook"),
            ratios.median(),
            Target::AtLeast(0.8),
        );
    }
    replica.discard(cluster).await;
}

struct Server {
    connections: Vec<Connection>,
    path: &'static str,
    pid: u32,
}

impl Server {
    async fn connect(
        endpoint: &Endpoint,
        path: &'static str,
        protocol: Protocol,
        pid: u32,
    ) -> Self {
        let connections =
            join_all((0..CONNECTIONS).map(|_| Connection::open(endpoint, protocol))).await;
        Self { connections, path, pid }
    }

    /// Sends the reviews over every connection.
    async fn cpu_for(&mut self, reviews: &[Bytes]) -> Duration {
        let (path, before) = (self.path, Usage::of(self.pid).cpu);
        join_all(self.connections.iter_mut().map(|connection| async move {
            for review in reviews {
                let (status, answer) =
                    connection.post(path, None, review.clone()).await.expect("an answer");
                assert!(status == 200 && answer.contains(r#""allowed":true"#), "{answer}");
            }
        }))
        .await;
        Usage::of(self.pid).cpu.saturating_sub(before)
    }
}

/// A watch cannot resume on a restarted API server, unless its last event was etcd's last write.
async fn force_relist(cluster: &Cluster, replica: &Standalone) {
    for _ in 0..ROUNDS {
        cluster.add_namespace().await;
        cluster.restart_api_server(0).await;
        let relisted = async {
            while !replica.log().contains("listed nodes again") {
                sleep(Duration::from_millis(100)).await;
            }
        };
        if timeout(Duration::from_secs(25), relisted).await.is_ok() {
            return;
        }
    }
    panic!("the replica never listed the nodes again");
}

/// The relist comes after the first minute, when the ledger is as full as it gets.
pub async fn memory(population: &Population, length: Duration, report: &mut Report) {
    const MINUTE: Duration = Duration::from_secs(60);
    let cluster = &population.cluster;
    let replica = Standalone::start(cluster, &[]).await;
    let mut connection = Connection::open(&replica.endpoint(cluster).await, Protocol::Http1).await;
    let (began, mut sent) = (Instant::now(), 0);

    let placements = async {
        let mut ticks = interval(Duration::from_secs(1) / PLACEMENTS_PER_SECOND);
        loop {
            ticks.tick().await;
            // A 503, while the API server is away, is written to the ledger all the same.
            connection.post(PLACEMENT, None, review(population, sent)).await.expect("an answer");
            sent += 1;
        }
    };
    let mut resident = Vec::new();
    let observe = async {
        let (calls, cpu) = (cluster.api_calls().len(), Usage::of(replica.pid()).cpu);
        sleep(MINUTE).await;
        let idle_calls = float(cluster.api_calls().len() - calls) / float(cluster.replicas().len());
        let cpu = Usage::of(replica.pid()).cpu.saturating_sub(cpu);
        force_relist(cluster, &replica).await;
        while began.elapsed() < length || resident.is_empty() {
            sleep(Duration::from_secs(10)).await;
            resident.push(Usage::of(replica.pid()).resident_mib);
        }
        (idle_calls, cpu)
    };
    let (idle_calls, cpu) = tokio::select! {
        () = placements => unreachable!("the placements never end"),
        observed = observe => observed,
    };

    report.note("API calls by an idle replica in a minute", figure(idle_calls));
    report.note(
        "placements a second in the memory run",
        figure(float(sent) / began.elapsed().as_secs_f64()),
    );
    report.note(
        "CPU meanwhile, millicores",
        figure(cpu.as_secs_f64() / MINUTE.as_secs_f64() * 1000.0),
    );
    report.judge(
        "peak memory, through a relist, MiB",
        Usage::of(replica.pid()).peak_mib,
        Target::AtMost(30.0),
    );
    if length >= 10 * MINUTE {
        let each_minute: Vec<String> =
            resident.iter().skip(5).step_by(6).map(|mib| figure(*mib)).collect();
        report.note("memory each minute after the relist, MiB", each_minute.join(" "));
        report.judge(
            "growth over those minutes, MiB",
            resident[resident.len() - 1] - resident[5],
            Target::AtMost(1.0),
        );
    }
    replica.discard(cluster).await;
}

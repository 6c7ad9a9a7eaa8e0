//! The bounds in docs/dev/bounds.md.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use kube::Api;
use kube::api::PostParams;
use lastcall_client::{NodeClearance, NodeClearanceSpec, Reason};
use lastcall_tests::{
    Cluster, Connection, Endpoint, Named, PATIENCE, Protocol, Route, Shared, refusal, run, unique,
    until,
};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::clearances::{cleared, cordoned_node};
use crate::members::clear_briefly;
use crate::reviews::{binding_review, create_review, post_placement, review};

const PLACEMENT: &str = "/admit/placement";

/// A replica gives no `Safe` for a while after it has refused a review, so these tests keep apart.
async fn cluster_to_upset() -> Cluster {
    static CLUSTER: Shared = Shared::new();
    let builder = Cluster::builder().values(json!({"replicaCount": 1})).cold();
    builder.share("shared-upset", &CLUSTER).await
}

/// What the replica says to these bytes before it closes the connection.
async fn answer_to(replica: &Endpoint, bytes: &[u8]) -> String {
    let mut stream = replica.connect_patiently().await;
    let _ = stream.write_all(bytes).await;
    let _ = stream.flush().await;
    let mut answer = Vec::new();
    let _ =
        tokio::time::timeout(PATIENCE, stream.read_to_end(&mut answer)).await.expect("it closes");
    String::from_utf8_lossy(&answer).into_owned()
}

fn head(length: usize) -> String {
    format!(
        "POST {PLACEMENT} HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
    )
}

#[tokio::test]
async fn a_malformed_review_is_refused_with_its_cause() {
    let cluster = cluster_to_upset().await;
    let https = cluster.https().await;
    let mut objectless = review("pods", "CREATE", "a", &json!(null));
    objectless["request"]["object"].take();

    for (body, why) in [
        (String::new(), "EOF while parsing"),
        ("{}".into(), "missing field `request`"),
        ("[".repeat(100_000), "not a valid AdmissionReview"),
        (format!("{{\"a\":{}", "[".repeat(100_000)), "EOF while parsing"),
        (objectless.to_string(), "request.object is missing"),
        (
            review("pods", "CREATE", "a", &json!({"spec": {"nodeName": 7}})).to_string(),
            "invalid type: integer `7`",
        ),
    ] {
        let answer = https.post(PLACEMENT, None, body).await;
        assert!(answer.status == 400 && answer.body.contains(why), "{why}: {answer:?}");
    }
    assert_eq!(https.post("/admit", None, "").await.status, 404);
}

#[tokio::test]
async fn a_pod_cannot_get_past_the_gate_by_being_huge_or_deeply_nested() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;
    cleared(&cluster, &node).await;

    let container = json!({"name": "app", "image": "app", "args": ["x".repeat(2_500_000)]});
    let huge = cluster.pod().with(json!({"spec": {"containers": [container]}}));
    assert!(refusal(huge.place(&node, Route::NodeName).await).contains("(clearance "));

    let nest = format!("\"managedFields\":{}{},\"uid\"", "[".repeat(20_000), "]".repeat(20_000));
    let deep =
        create_review(cluster.namespace(), "deep", &node).to_string().replacen("\"uid\"", &nest, 1);
    assert!(cluster.https().await.post(PLACEMENT, None, deep).await.body.contains("(clearance "));
}

#[tokio::test]
async fn a_request_that_is_too_large_or_too_slow_is_ended() {
    let cluster = cluster_to_upset().await;
    let https = cluster.https_of(&cluster.replicas()[0]).await;
    let (oversized, unfinished) = (head((8 << 20) + 1), head(10) + "{");
    let long_header = format!("POST {PLACEMENT} HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(65 << 10));
    let no_handshake = async {
        let mut stream = tokio::net::TcpStream::connect(https.address).await.unwrap();
        tokio::time::timeout(PATIENCE, stream.read(&mut [0])).await.expect("it closes").unwrap()
    };

    let (oversized, unfinished, long_header, half_a_header, no_handshake) = tokio::join!(
        answer_to(&https, oversized.as_bytes()),
        answer_to(&https, unfinished.as_bytes()),
        answer_to(&https, long_header.as_bytes()),
        answer_to(&https, b"POST /admit/placement HTTP/1.1\r\nhost"),
        no_handshake,
    );

    assert!(
        oversized.contains(" 413 ") && oversized.contains("larger than 8388608 bytes"),
        "{oversized}"
    );
    assert!(unfinished.contains(" 408 ") && unfinished.contains("took over 5s"), "{unfinished}");
    assert!(long_header.contains(" 431 "), "{long_header}");
    assert_eq!((half_a_header.as_str(), no_handshake), ("", 0));
}

#[tokio::test]
async fn a_full_ledger_or_too_many_clearances_give_unknown_and_then_recover() {
    let limits = [("LASTCALL_LEDGER_CAPACITY", "5"), ("LASTCALL_MAX_PENDING_CLEARANCES", "3")];
    let env = limits.map(|(name, value)| json!({"name": name, "value": value}));
    let cluster =
        Cluster::builder().values(json!({"replicaCount": 1, "extraEnv": env})).start().await;
    let replica = &cluster.replicas()[0];
    let (https, busy, empty) =
        (cluster.https_of(replica).await, cluster.add_node().await, cordoned_node(&cluster).await);
    let review = binding_review(&cluster.pod().tolerating_the_cordon().create().await, busy.name());
    let overflow = async {
        loop {
            assert_eq!(post_placement(&https, &review).await.json()["response"]["allowed"], true);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let while_overflowing = async {
        until("the ledger overflows at its capacity", || async {
            let metrics = replica.metrics().await;
            metrics.count("lastcall_ledger_overflowing", &[]) == 1
                && metrics.count("lastcall_ledger_entries", &[]) == 5
        })
        .await;
        assert_eq!(clear_briefly(&cluster, &empty).await.reason, Reason::AcksMissing);

        for _ in 0..3 {
            let waiting =
                NodeClearance::new(&unique("waiting"), NodeClearanceSpec::new(empty.name()));
            Api::all(cluster.client()).create(&PostParams::default(), &waiting).await.unwrap();
        }
        until("three wait", || async {
            replica.metrics().await.count("lastcall_pending_clearances", &[]) == 3
        })
        .await;
        assert_eq!(cluster.clear(&empty).await.reason, Reason::TooManyClearances);
    };
    tokio::select! {
        () = overflow => {}
        () = while_overflowing => {}
    }

    until("none waits", || async {
        replica.metrics().await.count("lastcall_pending_clearances", &[]) == 0
    })
    .await;
    cleared(&cluster, &empty).await;
}

#[tokio::test]
async fn a_burst_of_clearances_reaches_the_api_server_eight_calls_at_a_time() {
    let cluster = Cluster::builder().values(json!({"replicaCount": 1})).start().await;
    let node = cordoned_node(&cluster).await;
    let (held, peak) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let slowly = {
        let peak = peak.clone();
        move |_| {
            let (held, peak) = (held.clone(), peak.clone());
            async move {
                peak.fetch_max(held.fetch_add(1, SeqCst) + 1, SeqCst);
                tokio::time::sleep(Duration::from_millis(300)).await;
                held.fetch_sub(1, SeqCst);
                true
            }
        }
    };
    let status_writes = json!({
        "apiGroups": ["lastcall.internal"],
        "apiVersions": ["*"],
        "operations": ["UPDATE"],
        "resources": ["nodeclearances/status"],
    });
    let _webhook = cluster.add_webhook(status_writes, slowly).await;
    until("the API server calls the slow webhook", || async {
        cleared(&cluster, &node).await;
        peak.load(SeqCst) > 0
    })
    .await;

    join_all((0..24).map(|_| cleared(&cluster, &node))).await;
    assert!((2..=8).contains(&peak.load(SeqCst)), "{peak:?} writes at once");
}

/// Sends `body` over many connections until the future is dropped, and notes each status.
async fn flood(
    https: &Endpoint,
    path: &str,
    token: &str,
    body: Bytes,
    connections: usize,
    seen: &std::sync::Mutex<Vec<u16>>,
) {
    join_all((0..connections).map(|_| async {
        loop {
            let mut connection = Connection::open(https, Protocol::Http1).await;
            while let Some((status, _)) = connection.post(path, Some(token), body.clone()).await {
                let mut seen = seen.lock().unwrap();
                if !seen.contains(&status) {
                    seen.push(status);
                }
            }
        }
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn floods_under_the_charts_memory_limit_starve_neither_placements_nor_the_lease() {
    nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| {
            nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, most, most)
        })
        .unwrap();
    // Cold for good, so that callbacks wait. In strict mode a placement that lastcall misses fails.
    let values =
        json!({"replicaCount": 1, "strict": true, "commitBound": "10m", "leaseDuration": "10s"});
    let cluster = Cluster::builder().values(values).cold().start().await;
    let replica = &cluster.replicas()[0];
    let (https, node, empty) =
        (cluster.https_of(replica).await, cluster.add_node().await, cordoned_node(&cluster).await);
    until("placements pass", || async {
        cluster.pod().tolerating_the_cordon().place(&node, Route::Binding).await.is_ok()
    })
    .await;
    let cap = format!("--data={}", 256 << 20);
    run(cluster.command("prlimit").args([&cap, "--pid", &replica.pid().to_string()]))
        .await
        .success();
    let refused = |cause: &'static str| async move {
        replica.metrics().await.count("lastcall_requests_refused_total", &[("cause", cause)])
    };

    let mut idle = Vec::new();
    let refusal = loop {
        let mut connection = Connection::open(&https, Protocol::Http1).await;
        match connection.post("/nowhere", None, "").await.unwrap() {
            (404, _) if idle.len() < 800 => idle.push(connection),
            other => break other,
        }
    };
    assert!(refusal.0 == 503 && refusal.1.contains("768 from one address"), "{refusal:?}");
    drop(idle);

    // Bodies that never finish hold their memory until the budget is spent.
    let most_of_a_body = head(8 << 20) + &" ".repeat(7 << 20);
    join_all((0..48).map(|_| answer_to(&https, most_of_a_body.as_bytes()))).await;
    assert!(refused("busy").await >= 40, "{}", replica.metrics().await.text);

    let (callbacks, reviews) = (std::sync::Mutex::default(), std::sync::Mutex::default());
    let ask = json!({"nodeName": empty.name(), "timeoutSeconds": 600}).to_string();
    let made_up = binding_review(&cluster.pod().create().await, "no-such-node").to_string();
    let floods = async {
        tokio::join!(
            flood(&https, "/v1/clearances", cluster.admin_token(), ask.into(), 260, &callbacks),
            flood(&https, PLACEMENT, "", made_up.into(), 32, &reviews),
        )
    };
    let meanwhile = async {
        until("callbacks are refused", || async { callbacks.lock().unwrap().contains(&429) }).await;
        let began = std::time::Instant::now();
        while began.elapsed() < Duration::from_secs(11) {
            cluster.delete_pod(&cluster.bind_new_pod(&node).await).await;
        }
    };
    tokio::select! {
        _ = floods => {}
        () = meanwhile => {}
    }

    let metrics = replica.metrics().await;
    assert!(reviews.lock().unwrap().contains(&200));
    assert_eq!(metrics.count("lastcall_admissions_total", &[("reason", "NotJoined")]), 0);
    assert!(metrics.count("lastcall_pending_clearances", &[]) <= 256);
    assert_eq!(replica.starts(), 1);
}

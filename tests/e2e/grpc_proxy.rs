//! The gRPC proxy, installed by the chart, between a client and a provider of the test's own.

mod limits;

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use lastcall_client::NodeClearance;
use lastcall_tests::grpc::{
    BEHAVE, Ca, Caller, DELETE, DeleteNodes, Instance, Keys, PROXY_NAME, Provider, SERVICE, framed,
    proxy_values,
};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, Named, RELEASE, Replica, Shared, eventually, unique, until,
};
use prost::Message;
use serde_json::json;
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

/// The proxy with its provider.
struct Installation {
    cluster: Cluster,
    /// Of the autoscaler and the proxy's port.
    front_ca: Ca,
    /// Of the provider and the proxy as its client.
    back_ca: Ca,
    provider: Provider,
    provider_address: SocketAddr,
}

impl Installation {
    async fn on(cluster: Cluster) -> Self {
        let (front_ca, back_ca, provider_address) = (Ca::new(), Ca::new(), cluster.free_address());
        let keys = back_ca.issue(&provider_address.ip().to_string());
        let provider = Provider::start(&cluster, provider_address, &keys);
        let proxy = proxy_values(&cluster, &front_ca, &back_ca, provider_address).await;
        let policy = json!({"enabled": true, "grpcFrom": [{"ipBlock": {"cidr": "127.0.0.0/8"}}]});
        cluster.upgrade(json!({"grpcProxy": proxy, "networkPolicy": policy})).await;
        Self { cluster, front_ca, back_ca, provider, provider_address }
    }
}

/// One test's turn at the shared installation. Tests take turns, because each one counts the
/// provider's calls, and some hold a replica back.
struct Scene {
    cluster: Cluster,
    installation: Arc<Installation>,
    /// Calls through the Service.
    autoscaler: Caller,
    _turn: MutexGuard<'static, ()>,
}

impl Deref for Scene {
    type Target = Installation;

    fn deref(&self) -> &Installation {
        &self.installation
    }
}

impl Scene {
    async fn start() -> Self {
        static INSTALLATION: Shared<Installation> = Shared::new();
        static TURNS: Mutex<()> = Mutex::const_new(());
        let install = Box::pin(async {
            let builder = Cluster::builder().unguarded().api_links().audit_log();
            Arc::new(Installation::on(builder.start_to_share("shared-grpc").await).await)
        });
        let installation = INSTALLATION.get(install).await;
        let Installation { cluster, front_ca, provider, .. } = &*installation;
        let turn = TURNS.lock().await;

        // A test that failed may have left either behind.
        provider.take_calls();
        cluster.replicas().iter().for_each(Replica::reconnect);
        let cluster = cluster.another_tenant().await;
        cluster.wait_until_protecting().await;
        let autoscaler = caller(cluster.service_address("grpc").await, front_ca);
        Self { cluster, installation, autoscaler, _turn: turn }
    }

    /// A new connection to the first replica.
    fn pinned(&self) -> Caller {
        caller(self.cluster.replicas()[0].address("grpc"), &self.front_ca)
    }

    async fn empty_node(&self) -> Node {
        self.cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await
    }

    async fn occupy(&self, node: &Node) -> String {
        let pod = self.cluster.bind_new_pod(node).await;
        self.cluster.cordon(node).await;
        pod.name().to_owned()
    }

    async fn is_closed(&self, node: &Node) -> bool {
        self.cluster.clearances_of(node).await.iter().any(NodeClearance::stands)
    }

    #[track_caller]
    fn assert_refused<T>(&self, answer: Result<T, Status>, code: Code, reason: &str) {
        let status = answer.err().unwrap_or_else(|| panic!("not refused for: {reason}"));
        assert!(status.code() == code && status.message().contains(reason), "{reason}: {status}");
        assert_eq!(self.provider.take_calls().len(), 0, "the provider was called: {reason}");
    }
}

fn caller(address: SocketAddr, ca: &Ca) -> Caller {
    Caller::new(address, ca.trusted(PROXY_NAME).identity(ca.issue("autoscaler").identity()))
}

fn id_of(node: &Node) -> String {
    format!("local:///{}", node.name())
}

fn named(name: &str, provider_id: &str) -> Instance {
    let labels = [("pool".into(), "a".into())].into();
    Instance { name: name.into(), provider_id: provider_id.into(), labels }
}

fn instance(node: &Node) -> Instance {
    named(node.name(), &id_of(node))
}

fn payload(nodes: Vec<Instance>) -> Vec<u8> {
    DeleteNodes { nodes, id: "pool".into() }.encode_to_vec()
}

#[tokio::test]
async fn the_chart_opens_the_port_and_refuses_half_a_setup() {
    let cluster = Scene::start().await.cluster;
    let policy = json!(cluster.release_api::<NetworkPolicy>().get(RELEASE).await.unwrap());
    let rule = &policy["spec"]["ingress"][2];
    assert_eq!(rule["ports"][0]["port"], "grpc");
    assert_eq!(rule["from"][0]["ipBlock"]["cidr"], "127.0.0.0/8");

    let taken = cluster.service_address("https").await.port();
    for (values, reason) in [
        (json!({"providerSecret": ""}), "needs grpcProxy.providerSecret"),
        (json!({"port": taken}), "grpcProxy.port must differ"),
    ] {
        let output = cluster.try_upgrade(json!({"grpcProxy": values})).await;
        assert!(output.stderr.contains(reason), "{output:?}");
    }
}

#[tokio::test]
async fn a_pod_is_lost_without_the_proxy_and_kept_with_it() {
    let scene = Scene::start().await;
    let (empty, busy) = (scene.empty_node().await, scene.cluster.add_node().await);
    let pod = scene.occupy(&busy).await;
    let batch = vec![instance(&empty), instance(&busy)];

    let answer = scene.autoscaler.delete(batch.clone()).await;

    scene.assert_refused(answer, Code::FailedPrecondition, &pod);
    assert_eq!(scene.cluster.pods_on(&busy).await.len(), 1);
    assert!(!scene.is_closed(&empty).await, "the other node is released");

    let tls = scene.back_ca.trusted(&scene.provider_address.ip().to_string());
    let tls = tls.identity(scene.back_ca.issue("autoscaler").identity());
    Caller::new(scene.provider_address, tls).delete(batch).await.unwrap();

    assert_eq!(scene.cluster.pods_on(&busy).await.len(), 0);
    assert_eq!(scene.provider.take_calls().len(), 1);
}

#[tokio::test]
async fn a_safe_deletion_goes_on_unchanged_with_the_time_that_is_left() {
    let scene = Scene::start().await;
    let nodes = [scene.empty_node().await, scene.empty_node().await];
    let field_from_a_later_release = b"\x7a\x03new".to_vec();
    let known = payload(vec![instance(&nodes[0]), instance(&nodes[1]), instance(&nodes[0])]);
    let bytes = framed(&[field_from_a_later_release, known].concat());

    let metadata = [("grpc-timeout", "80S"), ("x-trace", "7")];
    scene.autoscaler.send(DELETE, &metadata, bytes.clone()).await.unwrap();

    let call = scene.provider.take_calls().pop().unwrap();
    assert_eq!(call.bytes, bytes);
    assert_eq!(call.metadata["x-trace"], "7");
    let left = call.metadata["grpc-timeout"].to_str().unwrap();
    let micros: u64 = left.strip_suffix('u').unwrap().parse().unwrap();
    assert!((40_000_000..80_000_000).contains(&micros), "{left}");
    for node in &nodes {
        let clearances = scene.cluster.clearances_of(node).await;
        assert!(matches!(&clearances[..], [only] if only.stands()), "{clearances:?}");
    }
}

#[tokio::test]
async fn either_the_name_or_the_provider_id_protects_a_node() {
    let scene = Scene::start().await;
    let (empty, busy) = (scene.empty_node().await, scene.cluster.add_node().await);
    let pod = scene.occupy(&busy).await;
    let twin = scene.cluster.node().provider_id(&id_of(&busy)).tainted(CLUSTER_AUTOSCALER_TAINT);
    let twin = twin.create().await;

    for instance in [
        named(&id_of(&busy), &id_of(&busy)),
        named("no-such-node", &id_of(&busy)),
        named("", &id_of(&busy)),
        named("", &id_of(&busy).to_uppercase()),
        named("", busy.name()),
        named(busy.name(), ""),
        named(busy.name(), "local:///no-such-node"),
        named(busy.name(), &id_of(&empty)),
        named(empty.name(), &id_of(&busy)),
        named(twin.name(), &id_of(&busy)),
    ] {
        let answer = scene.autoscaler.delete(vec![instance]).await;
        scene.assert_refused(answer, Code::FailedPrecondition, &pod);
    }
    let open = scene.cluster.add_node().await;
    let answer = scene.autoscaler.delete(vec![instance(&open)]).await;
    scene.assert_refused(answer, Code::FailedPrecondition, "NodeOpen");
    assert!(!scene.is_closed(&empty).await && !scene.is_closed(&twin).await);
}

#[tokio::test]
async fn instances_that_never_registered_cost_one_list() {
    let scene = Scene::start().await;
    let lists = || {
        let calls = scene.cluster.api_calls();
        calls.iter().filter(|call| call.verb == "list" && call.resource == "nodes").count()
    };
    let _open_and_without_an_id = scene.cluster.node().provider_id("").create().await;
    let empty = scene.empty_node().await;
    let made_up = (0..4998).map(|n| format!("aws:///eu-west-1a/i-{n}")).map(|id| named(&id, &id));
    let batch = made_up.chain([named("no-such-node", ""), instance(&empty)]).collect();
    let before = lists();

    scene.autoscaler.delete(batch).await.unwrap();

    assert_eq!(scene.provider.take_calls().len(), 1);
    assert!(scene.is_closed(&empty).await);
    until("the list is in the audit log", || async { lists() > before }).await;
    assert_eq!(lists(), before + 1);
}

#[tokio::test]
async fn a_stale_cache_decides_nothing() {
    let scene = Scene::start().await;
    let (cluster, autoscaler) = (&scene.cluster, scene.pinned());
    let (removed, renamed) = (scene.empty_node().await, scene.empty_node().await);
    let lagging = &cluster.replicas()[0];
    // The watch is in order, so a replica that counts a later node's removal has both of these.
    let removals = || async { lagging.metrics().await.count("lastcall_nodes_removed_total", &[]) };
    let before = removals().await;
    cluster.delete_node(&cluster.add_node().await).await;
    until("the replica knows both nodes", || async { removals().await > before }).await;
    lagging.stall_watch("nodes");
    cluster.delete_node(&removed).await;
    cluster.delete_node(&renamed).await;
    let successor = cluster.node().provider_id(&id_of(&renamed)).create().await;
    let pod = scene.occupy(&successor).await;

    for instance in [instance(&renamed), named(successor.name(), "")] {
        let answer = autoscaler.delete(vec![instance]).await;
        scene.assert_refused(answer, Code::FailedPrecondition, &pod);
    }
    autoscaler.delete(vec![instance(&removed)]).await.unwrap();

    assert_eq!(scene.provider.take_calls().len(), 1);
    assert_eq!(cluster.clearances_of(&removed).await.len(), 1, "the cache still had the node");
    lagging.reconnect();
}

#[tokio::test]
async fn nodes_stay_closed_once_the_provider_has_the_call() {
    let scene = Scene::start().await;
    let (abandoned, failed) = (scene.empty_node().await, scene.empty_node().await);
    let bytes = |node| framed(&payload(vec![instance(node)]));

    tokio::select! {
        _ = scene.autoscaler.send(DELETE, &[(BEHAVE, "hang")], bytes(&abandoned)) => unreachable!(),
        _ = eventually("the provider is called", || async { scene.provider.take_calls().pop() }) => {}
    }
    let answer = scene.autoscaler.send(DELETE, &[(BEHAVE, "fail")], bytes(&failed)).await;

    assert_eq!(answer.unwrap_err().message(), "quota: 100%");
    assert_eq!(scene.provider.take_calls().len(), 1);
    for node in [&abandoned, &failed] {
        assert!(scene.is_closed(node).await);
        scene.cluster.untaint(node, CLUSTER_AUTOSCALER_TAINT).await;
        until("the untainted node reopens", || async { !scene.is_closed(node).await }).await;
    }
}

#[tokio::test]
async fn without_a_verdict_nothing_is_deleted_or_left_closed() {
    let scene = Scene::start().await;
    let (node, autoscaler) = (scene.empty_node().await, scene.pinned());
    let silent = &scene.cluster.replicas()[1];
    silent.stall_watch("nodeclearances");

    let answer = autoscaler.delete_within(Duration::from_secs(8), vec![instance(&node)]).await;
    scene.assert_refused(answer, Code::Unavailable, &format!("{}: Unknown", node.name()));

    let node = scene.empty_node().await;
    tokio::select! {
        answer = autoscaler.delete(vec![instance(&node)]) => panic!("answered: {answer:?}"),
        () = until("the clearance is pending", || scene.is_closed(&node)) => {}
    }
    let released = || async { scene.cluster.clearances_of(&node).await.is_empty() };
    until("hanging up deletes the clearance", released).await;
    silent.reconnect();
    assert_eq!(scene.provider.take_calls().len(), 0);
}

#[tokio::test]
async fn other_calls_pass_untouched() {
    let scene = Scene::start().await;
    let metadata = [("grpc-timeout", "80S"), ("x-id-bin", "AAEC"), ("x-two", "a"), ("x-two", "b")];
    let compressed = b"\x01\0\0\0\x02\xff\xff".to_vec();
    for (path, bytes) in [
        (format!("{SERVICE}/Refresh"), framed(b"")),
        (format!("{SERVICE}/FromALaterRelease"), [compressed, framed(b"\xff")].concat()),
        ("/other.Service/Largest".to_owned(), framed(&vec![7; 4 << 20])),
    ] {
        let answer = scene.autoscaler.send(&path, &metadata, bytes.clone()).await.unwrap();

        assert_eq!(answer.headers()["x-header"], "first");
        let body = answer.into_body().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["x-trailer"], "last");
        assert!(body.to_bytes() == bytes, "the answer to {path} changed");
        let call = scene.provider.take_calls().pop().unwrap();
        assert_eq!(call.path, path);
        for (name, value) in metadata {
            assert!(call.metadata.get_all(name).iter().any(|seen| seen == value), "{name}");
        }
    }

    let failed = scene.autoscaler.send("/a.B/C", &[(BEHAVE, "fail")], framed(b"")).await;
    let status = failed.unwrap_err();
    let seen = (status.code(), status.message(), status.details());
    assert_eq!(seen, (Code::Aborted, "quota: 100%", &b"\0details"[..]));
    assert_eq!(scene.provider.take_calls().len(), 1);

    let end = CancellationToken::new();
    let stream = limits::unfinished(framed(b"ping"), &end);
    let mut answer = scene.autoscaler.open("/a.B/C", &[(BEHAVE, "stream")], stream).await.unwrap();
    let echo = answer.body_mut().frame().await.unwrap().unwrap().into_data().unwrap();
    assert_eq!(echo, framed(b"ping"), "a stream is answered while it is still open");
    end.cancel();
    answer.into_body().collect().await.unwrap();
}

#[tokio::test]
async fn certificates_are_renewed_without_a_restart() {
    let builder = Cluster::builder().unguarded().values(json!({"replicaCount": 1}));
    let scene = Box::pin(Installation::on(builder.start().await)).await;
    let replica = &scene.cluster.replicas()[0];
    // The kubelet stand-in fills a volume only once, so the test does the renewing.
    let volumes = scene.cluster.temp_dir().with_file_name(replica.name());
    let mount = |volume: &str, keys: &Keys| {
        for (name, content) in keys.files() {
            let draft = volumes.join(unique("draft"));
            std::fs::write(&draft, content).unwrap();
            std::fs::rename(draft, volumes.join(volume).join(name)).unwrap();
        }
    };
    let ping = |caller: Caller| async move { caller.send("/a.B/C", &[], framed(b"")).await };

    std::fs::write(volumes.join("grpc-server/tls.key"), "half a key").unwrap();
    replica.wait_for_log("tls.key holds no PEM key").await;
    ping(caller(replica.address("grpc"), &scene.front_ca))
        .await
        .expect("the old certificate stays in use");

    let (new_ca, new_client) = (Ca::new(), scene.back_ca.issue(PROXY_NAME));
    mount("grpc-server", &new_ca.issue(PROXY_NAME));
    mount("grpc-provider", &new_client);
    let renewed = || ping(caller(replica.address("grpc"), &new_ca));
    until("both sides use the new certificates", || async {
        let call = renewed().await.ok().and_then(|_| scene.provider.take_calls().pop());
        call.is_some_and(|call| call.client_certificate == **new_client.certificate.der())
    })
    .await;

    mount("grpc-provider", &new_ca.issue(PROXY_NAME));
    let distrust = eventually("the provider is distrusted", || async { renewed().await.err() });
    let status = distrust.await;
    assert!(status.code() == Code::Unavailable && status.message().contains("UnknownIssuer"));
    assert_eq!(replica.starts(), 1);
}

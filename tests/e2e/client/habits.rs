//! What people expect of any kubectl command.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures::StreamExt;
use lastcall_tests::{Cluster, Output, User, run};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::assert_exit;

#[tokio::test]
async fn impersonation_yaml_versions_and_a_kubeconfig_list_work_as_in_kubectl() {
    let cluster = Cluster::shared().await;
    let version = env!("CARGO_PKG_VERSION");

    assert_exit(&cluster.lastcall(&["audit", "--as=nobody"]).await, 1, &["User \"nobody\" cannot"]);
    assert_exit(
        &cluster.lastcall(&["audit", "-A", "--as=nobody", "--as-group=system:masters"]).await,
        0,
        &[],
    );
    assert_exit(&cluster.lastcall(&["doctor", "-ocsv"]).await, 2, &["only audit writes csv"]);

    let list = std::env::join_paths(["/no/such/file".as_ref(), cluster.kubeconfig()]).unwrap();
    let yaml = run(cluster.lastcall_command().args(["version", "-oyaml"]).env("KUBECONFIG", list))
        .await
        .success();
    assert_eq!(
        serde_saphyr::from_str::<Value>(&yaml).unwrap(),
        json!({"client": version, "servers": [version]})
    );
    let missing =
        run(cluster.lastcall_command().arg("version").env("KUBECONFIG", "/no/such/file")).await;
    assert_exit(&missing, 1, &[&format!("Client: {version}"), "/no/such/file"]);
}

/// Runs `audit` with a copy of the user's kubeconfig, in which one section is changed.
async fn audit_with(
    cluster: &Cluster,
    user: &User,
    section: &str,
    change: impl FnOnce(&mut Value),
) -> Output {
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(&user.kubeconfig).unwrap()).unwrap();
    change(config.pointer_mut(section).unwrap());
    let file = cluster.temp_dir().join("config");
    std::fs::write(&file, config.to_string()).unwrap();
    run(cluster.lastcall_command().arg("audit").env("KUBECONFIG", file)).await
}

#[tokio::test]
async fn a_token_from_oidc_or_a_credential_program_reaches_the_api_server() {
    let cluster = Cluster::shared().await;
    let user = cluster.user(json!([])).await;
    let version = "client.authentication.k8s.io/v1";
    let printed =
        json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": user.token}});
    let program = json!({
        "apiVersion": version,
        "command": "echo",
        "args": [printed.to_string()],
        "interactiveMode": "Never",
    });

    for login in [
        json!({"auth-provider": {"name": "oidc", "config": {"id-token": user.token}}}),
        json!({"exec": program}),
    ] {
        let output = audit_with(&cluster, &user, "/users/0/user", |it| *it = login).await;

        // The refusal shows whom the API server took the caller for.
        assert_exit(&output, 1, &[&format!("User \"{}\" cannot", user.name)]);
    }
}

/// Serves one SOCKS 5 client that needs no password, and connects it only to `server`.
async fn relay_socks(mut client: TcpStream, server: SocketAddr) {
    let mut greeting = [0; 3];
    client.read_exact(&mut greeting).await.unwrap();
    assert_eq!(greeting, [5, 1, 0]);
    client.write_all(&[5, 0]).await.unwrap();
    assert_eq!(client.read_u32().await.unwrap().to_be_bytes(), [5, 1, 0, 1], "connect over IPv4");
    let address = Ipv4Addr::from(client.read_u32().await.unwrap());
    assert_eq!(SocketAddr::from((address, client.read_u16().await.unwrap())), server);
    let mut server = TcpStream::connect(server).await.unwrap();
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
    drop(copy_bidirectional(&mut client, &mut server).await);
}

#[tokio::test]
async fn a_kubeconfigs_socks_proxy_is_used() {
    let cluster = Cluster::shared().await;
    let user = cluster.user_with_role("lastcall-auditor").await;
    let listener = TcpListener::bind(cluster.free_address()).await.unwrap();
    let proxy = format!("socks5://{}", listener.local_addr().unwrap());
    let config = kube::config::Kubeconfig::read_from(&user.kubeconfig).unwrap();
    let server = config.clusters[0].cluster.clone().unwrap().server.unwrap();
    let server = server.trim_start_matches("https://").parse().unwrap();
    let mut clients = 0;
    let serve = futures::stream::repeat(()).then(|()| listener.accept()).for_each_concurrent(
        None,
        |accepted| {
            clients += 1;
            relay_socks(accepted.unwrap().0, server)
        },
    );

    let use_proxy = |it: &mut Value| it["proxy-url"] = json!(proxy);
    tokio::select! {
        () = serve => {}
        output = audit_with(&cluster, &user, "/clusters/0/cluster", use_proxy) => assert_exit(&output, 0, &[]),
    }
    assert!(clients > 0);
}

/// A kubeconfig for a server of the test's own.
fn kubeconfig(cluster: &Cluster, listener: &TcpListener, ca: &str) -> String {
    let (server, file) =
        (format!("https://{}", listener.local_addr().unwrap()), cluster.temp_dir().join("config"));
    let ca = k8s_openapi::ByteString(ca.into());
    let config = json!({
        "clusters": [{"name": "a", "cluster": {"server": server, "certificate-authority-data": ca}}],
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "current-context": "a",
    });
    std::fs::write(&file, config.to_string()).unwrap();
    format!("--kubeconfig={}", file.display())
}

#[tokio::test]
async fn a_server_that_hangs_or_serves_its_cas_certificate_gets_a_message_that_helps() {
    let cluster = Cluster::shared_unguarded().await;
    let listener = TcpListener::bind(cluster.free_address()).await.unwrap();
    let mut params =
        rcgen::CertificateParams::new([listener.local_addr().unwrap().ip().to_string()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let key = rcgen::KeyPair::generate().unwrap();
    let ca = params.self_signed(&key).unwrap();
    let flag = kubeconfig(&cluster, &listener, &ca.pem());

    let hung = cluster.lastcall(&["scan", &flag, "--request-timeout=1"]).await;
    assert_exit(&hung, 1, &["no answer from", "within 1s"]);

    let config = rustls::ServerConfig::builder_with_provider(lastcall_tests::crypto())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(
        config.with_single_cert(vec![ca.der().clone()], key).unwrap(),
    ));
    let serve = async {
        loop {
            drop(acceptor.accept(listener.accept().await.unwrap().0).await);
        }
    };
    let arguments = ["scan", &flag];
    tokio::select! {
        () = serve => {}
        output = cluster.lastcall(&arguments) => assert_exit(&output, 1, &["a CA's certificate as its own", "kubectl proxy"]),
    }
}

//! What people expect of any kubectl command.

use std::sync::Arc;

use lastcall_tests::{Cluster, run};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::net::TcpListener;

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

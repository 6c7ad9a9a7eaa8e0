//! The real etcd, API servers, scheduler and controller manager.

mod audit_log;
mod controller_manager;
mod etcd_link;
mod pki;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
pub use audit_log::ApiCall;
use etcd_link::EtcdLink;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::PostParams;
use kube::{Api, Client};
use pki::Pki;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use crate::machine::lock;
use crate::machine::process::{Process, log_tail};
use crate::machine::sandbox::Sandbox;
use crate::{RELEASE, Tool, from_json, unique, until};

#[derive(Clone, Default)]
pub struct Options {
    pub api_servers: usize,
    pub flags: Vec<String>,
    pub audit_log: bool,
    /// Those that the controller manager runs, if there is one.
    pub controllers: Option<&'static str>,
    pub etcd_link: bool,
}

pub struct ControlPlane {
    pub sandbox: Sandbox,
    pub pki: Pki,
    pub admin_token: String,
    pub admin_kubeconfig: PathBuf,
    pub etcd: Process,
    pub etcd_link: Option<EtcdLink>,
    pub addresses: Vec<SocketAddr>,
    api_servers: Vec<Mutex<Option<Process>>>,
    flags: Vec<String>,
    audited: bool,
}

impl ControlPlane {
    pub async fn start(name: &str, options: Options) -> Result<Self> {
        let sandbox = Sandbox::new(name)?;
        let pki = Pki::new(sandbox.subnet.control_plane())?;
        let admin_token = format!("{:032x}", rand::random::<u128>());
        let (etcd, etcd_address) = start_etcd(&sandbox)?;
        let mut flags = api_server_flags(&sandbox, &pki, &admin_token)?;
        flags.push(format!("--etcd-servers=http://{etcd_address}"));
        let etcd_link = options.etcd_link.then(|| {
            let address = sandbox.subnet.free_address();
            flags.push(format!("--etcd-servers-overrides=/pods#http://{address}"));
            EtcdLink::start(address, etcd_address)
        });
        flags.extend(options.flags);
        sandbox.write("audit-policy.json", audit_log::policy().to_string());

        let mut plane = Self {
            addresses: (0..options.api_servers).map(|_| sandbox.subnet.free_address()).collect(),
            api_servers: (0..options.api_servers).map(|_| Mutex::default()).collect(),
            admin_kubeconfig: PathBuf::new(),
            audited: options.audit_log,
            sandbox,
            pki,
            admin_token,
            etcd,
            etcd_link,
            flags,
        };
        plane.admin_kubeconfig =
            plane.kubeconfig(plane.addresses[0], &plane.admin_token, "default");
        for index in 0..options.api_servers {
            plane.start_api_server(index).await?;
        }
        plane.start_scheduler()?;
        if let Some(controllers) = options.controllers {
            controller_manager::start(&plane, controllers).await?;
        }
        Ok(plane)
    }

    pub async fn ensure_release_namespace(&self) {
        let namespaces = Api::<Namespace>::all(self.admin_client(0));
        if namespaces.get_opt(RELEASE).await.expect("read a namespace").is_none() {
            let namespace = from_json(json!({"metadata": {"name": RELEASE}}));
            namespaces
                .create(&PostParams::default(), &namespace)
                .await
                .expect("create a namespace");
        }
    }

    /// A client that never retries, so that a test sees each answer. Use it on one runtime only.
    pub fn client(&self, server: SocketAddr, token: Option<&str>) -> Client {
        let _ = crate::crypto().as_ref().clone().install_default();
        let mut config = kube::Config::new(format!("https://{server}").parse().expect("a URL"));
        let ca = CertificateDer::from_pem_slice(self.pki.ca.as_bytes()).expect("parse the CA");
        config.root_cert = Some(vec![ca.to_vec()]);
        config.auth_info.token = token.map(Into::into);
        config.default_retry = false;
        Client::try_from(config).expect("build a client")
    }

    pub fn admin_client(&self, api_server: usize) -> Client {
        self.client(self.addresses[api_server], Some(&self.admin_token))
    }

    pub fn kubeconfig(&self, server: SocketAddr, token: &str, namespace: &str) -> PathBuf {
        let ca = k8s_openapi::ByteString(self.pki.ca.clone().into_bytes());
        let cluster =
            json!({"server": format!("https://{server}"), "certificate-authority-data": ca});
        let context = json!({"cluster": "local", "user": "local", "namespace": namespace});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": context}],
            "current-context": "local",
        });
        let path = self.sandbox.write(&unique("kubeconfig"), config.to_string());
        // Helm warns of a kubeconfig that others can read.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
        std::fs::set_permissions(&path, private).expect("protect the kubeconfig");
        path
    }

    pub async fn start_api_server(&self, index: usize) -> Result<()> {
        let mut command = self.api_server_command(self.addresses[index])?;
        if self.audited {
            command.arg("--audit-policy-file").arg(self.sandbox.files.join("audit-policy.json"));
            command.arg("--audit-log-path").arg(self.audit_log(index));
        }
        let log = self.sandbox.logs.join(format!("kube-apiserver-{index}.log"));
        let process = Process::spawn(command, &log)?;
        *lock(&self.api_servers[index]) = Some(process.clone());
        self.wait_until_ready(&process, &log, &self.admin_client(index)).await;
        Ok(())
    }

    pub async fn start_uncached_api_server(&self) -> Result<Client> {
        let address = self.sandbox.subnet.free_address();
        let mut command = self.api_server_command(address)?;
        command.arg("--watch-cache=false");
        let log = self.sandbox.logs.join("kube-apiserver-uncached.log");
        let client = self.client(address, Some(&self.admin_token));
        self.wait_until_ready(&Process::spawn(command, &log)?, &log, &client).await;
        Ok(client)
    }

    fn api_server_command(&self, address: SocketAddr) -> Result<tokio::process::Command> {
        let mut command = self.sandbox.command(Tool::KubeApiserver.find()?);
        command.args(&self.flags).arg(format!("--secure-port={}", address.port()));
        Ok(command)
    }

    async fn wait_until_ready(&self, process: &Process, log: &Path, client: &Client) {
        let answers = |path| {
            client.request_text(http::Request::get(path).body(Vec::new()).expect("a request"))
        };
        until("the API server is ready", || async {
            assert!(self.etcd.is_running(), "{}", log_tail(&self.sandbox.logs.join("etcd.log")));
            assert!(process.is_running(), "the API server stopped; {}", log_tail(log));
            answers("/readyz").await.is_ok() && answers("/api/v1/namespaces/default").await.is_ok()
        })
        .await;
    }

    pub fn api_server(&self, index: usize) -> Process {
        lock(&self.api_servers[index]).clone().expect("the API server was started")
    }

    pub fn api_calls(&self) -> Vec<ApiCall> {
        assert!(self.audited, "build the cluster with `audit_log()`");
        (0..self.addresses.len())
            .flat_map(|index| audit_log::read(&self.audit_log(index)))
            .collect()
    }

    pub fn failed_open(&self) -> Vec<String> {
        assert!(self.audited, "build the cluster with `audit_log()`");
        (0..self.addresses.len())
            .flat_map(|index| audit_log::failed_open(&self.audit_log(index)))
            .collect()
    }

    fn audit_log(&self, index: usize) -> PathBuf {
        self.sandbox.logs.join(format!("audit-{index}.log"))
    }

    fn start_scheduler(&self) -> Result<Process> {
        let mut command = self.sandbox.command(Tool::KubeScheduler.find()?);
        command.arg("--kubeconfig").arg(&self.admin_kubeconfig);
        command.args(["--secure-port=0", "--leader-elect=false"]);
        command.args(["--kube-api-qps=1000", "--kube-api-burst=1000"]);
        Process::spawn(command, &self.sandbox.logs.join("kube-scheduler.log"))
    }
}

fn start_etcd(sandbox: &Sandbox) -> Result<(Process, SocketAddr)> {
    let address = sandbox.subnet.free_address();
    let url = format!("http://{address}");
    let peer = format!("http://{}", sandbox.subnet.free_address());
    let mut command = sandbox.command(Tool::Etcd.find()?);
    command.arg("--data-dir").arg(sandbox.files.join("etcd")).args([
        format!("--listen-client-urls={url}"),
        format!("--advertise-client-urls={url}"),
        format!("--listen-peer-urls={peer}"),
        format!("--initial-advertise-peer-urls={peer}"),
        format!("--initial-cluster=default={peer}"),
    ]);
    command.args(["--unsafe-no-fsync", "--heartbeat-interval=20", "--election-timeout=200"]);
    Ok((Process::spawn(command, &sandbox.logs.join("etcd.log"))?, address))
}

fn api_server_flags(sandbox: &Sandbox, pki: &Pki, admin_token: &str) -> Result<Vec<String>> {
    let file = |name: &str, contents: &str| sandbox.write(name, contents).display().to_string();
    let (certificate, key) = (file("tls.crt", &pki.certificate), file("tls.key", &pki.key));
    let signer = pki::new_key()?;
    // The API server shows its certificate to a webhook that asks for one.
    let webhook_credentials = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "users": [{"name": "*", "user": {"client-certificate": certificate, "client-key": key}}],
    });
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ValidatingAdmissionWebhook", "configuration": {
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "WebhookAdmissionConfiguration",
            "kubeConfigFile": file("webhook-credentials.json", &webhook_credentials.to_string()),
        }}],
    });
    let tokens = format!("{admin_token},admin,admin,system:masters\n");
    let address = sandbox.subnet.control_plane();
    Ok(vec![
        format!("--bind-address={address}"),
        format!("--advertise-address={address}"),
        "--endpoint-reconciler-type=none".into(),
        format!("--service-cluster-ip-range={}", sandbox.subnet.service_range()),
        format!("--tls-cert-file={certificate}"),
        format!("--tls-private-key-file={key}"),
        format!("--token-auth-file={}", file("tokens.csv", &tokens)),
        "--authorization-mode=RBAC".into(),
        "--service-account-issuer=https://kubernetes.default.svc".into(),
        format!("--service-account-key-file={}", file("sa.pub", &signer.public_key_pem())),
        format!("--service-account-signing-key-file={}", file("sa.key", &signer.serialize_pem())),
        format!(
            "--admission-control-config-file={}",
            file("admission.json", &admission.to_string())
        ),
        // These wait for work that only a controller manager does.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition".into(),
    ])
}

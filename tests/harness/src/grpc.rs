//! What stands on either side of the proxy: an autoscaler's client, a provider, and their CAs.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tonic::body::Body;
use tonic::transport::server::{TcpConnectInfo, TcpIncoming, TlsConnectInfo};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, Server, ServerTlsConfig};
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::{Cluster, from_json, unique};

pub const SERVICE: &str = "/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider";
pub const DELETE: &str =
    "/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider/NodeGroupDeleteNodes";
pub const PROXY_NAME: &str = "lastcall.lastcall.svc";
/// Metadata that tells the provider to `fail`, `hang` or `stream`.
pub const BEHAVE: &str = "x-behave";

#[derive(Clone, PartialEq, Message)]
pub struct DeleteNodes {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Instance>,
    #[prost(string, tag = "2")]
    pub id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Instance {
    #[prost(string, tag = "1")]
    pub provider_id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub labels: BTreeMap<String, String>,
}

pub fn framed(payload: &[u8]) -> Vec<u8> {
    [&[0], &u32::try_from(payload.len()).unwrap().to_be_bytes()[..], payload].concat()
}

/// Before lastcall is installed: stores the proxy's two Secrets, and gives the chart's `grpcProxy`.
pub async fn proxy_values(cluster: &Cluster, front: &Ca, back: &Ca, provider: SocketAddr) -> Value {
    cluster.plane().ensure_release_namespace().await;
    for (name, ca) in [("front", front), ("back", back)] {
        let keys = ca.issue(PROXY_NAME);
        let secret = from_json(json!({"metadata": {"name": name}, "stringData": keys.files()}));
        cluster.release_api::<Secret>().create(&PostParams::default(), &secret).await.unwrap();
    }
    json!({
        "enabled": true,
        "provider": provider.to_string(),
        "port": cluster.free_address().port(),
        "serverSecret": "front",
        "providerSecret": "back",
    })
}

pub struct Ca(CertifiedIssuer<'static, KeyPair>);

/// What a Secret holds.
pub struct Keys {
    pub certificate: rcgen::Certificate,
    key: String,
    ca: String,
}

impl Ca {
    #[expect(clippy::new_without_default, reason = "each one is different")]
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, unique("ca"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn issue(&self, name: &str) -> Keys {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.0);
        Keys { certificate: certificate.unwrap(), key: key.serialize_pem(), ca: self.0.pem() }
    }

    pub fn trusted(&self, server_name: &str) -> ClientTlsConfig {
        let ca = Certificate::from_pem(self.0.pem());
        ClientTlsConfig::new().domain_name(server_name).ca_certificate(ca)
    }
}

impl Keys {
    pub fn files(&self) -> BTreeMap<&str, String> {
        let (chain, key, ca) = (self.certificate.pem(), self.key.clone(), self.ca.clone());
        [("tls.crt", chain), ("tls.key", key), ("ca.crt", ca)].into()
    }

    pub fn identity(&self) -> Identity {
        Identity::from_pem(self.certificate.pem(), &self.key)
    }
}

#[derive(Clone)]
pub struct Caller(pub Channel);

impl Caller {
    pub fn new(address: SocketAddr, tls: ClientTlsConfig) -> Self {
        let endpoint = Channel::from_shared(format!("https://{address}")).unwrap();
        Self(endpoint.tls_config(tls).unwrap().connect_lazy())
    }

    pub async fn delete(&self, nodes: Vec<Instance>) -> Result<(), Status> {
        self.delete_within(Duration::from_secs(80), nodes).await
    }

    pub async fn delete_within(&self, limit: Duration, nodes: Vec<Instance>) -> Result<(), Status> {
        let mut request = tonic::Request::new(DeleteNodes { nodes, id: "pool".into() });
        request.set_timeout(limit);
        let mut client = tonic::client::Grpc::new(self.0.clone());
        client.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<DeleteNodes, ()>::default();
        client.unary(request, DELETE.parse().unwrap(), codec).await.map(drop)
    }

    pub async fn open(
        &self,
        path: &str,
        metadata: &[(&str, &str)],
        body: Body,
    ) -> Result<Response<Body>, Status> {
        let mut request = Request::post(path).header("content-type", "application/grpc");
        for (name, value) in metadata {
            request = request.header(*name, *value);
        }
        let answer = self.0.clone().oneshot(request.body(body).unwrap()).await;
        answer.map_err(|error| Status::unavailable(format!("{error:?}")))
    }

    /// Sends these bytes as they are.
    pub async fn send(
        &self,
        path: &str,
        metadata: &[(&str, &str)],
        bytes: Vec<u8>,
    ) -> Result<Response<Body>, Status> {
        let response = self.open(path, metadata, Body::new(Full::from(bytes))).await?;
        let Some(status) = Status::from_header_map(response.headers()) else { return Ok(response) };
        assert!(hyper::body::Body::is_end_stream(response.body()), "a status ends its call");
        Err(status)
    }
}

/// A call that reached the provider whole.
#[derive(Clone)]
pub struct Call {
    pub path: String,
    pub metadata: HeaderMap,
    pub bytes: Bytes,
    pub client_certificate: Vec<u8>,
}

/// Echoes each call. A deletion terminates its machines, and the pods on them.
#[derive(Clone)]
pub struct Provider {
    cluster: Cluster,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Provider {
    pub fn start(cluster: &Cluster, address: SocketAddr, keys: &Keys) -> Self {
        let provider = Self { cluster: cluster.clone(), calls: Arc::default() };
        let answering = provider.clone();
        let service = tower::service_fn(move |request| answering.clone().answer(request));
        let clients = Certificate::from_pem(&keys.ca);
        let tls = ServerTlsConfig::new().identity(keys.identity()).client_ca_root(clients);
        let server = Server::builder().tls_config(tls).unwrap();
        tokio::spawn(server.serve_with_incoming(service, TcpIncoming::bind(address).unwrap()));
        provider
    }

    /// The calls since the last time that this was asked.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let behaviour = head.headers.get(BEHAVE).map_or("", |value| value.to_str().unwrap());
        let echo = |body: Body| {
            let mut trailers = HeaderMap::new();
            Status::ok("").add_header(&mut trailers).unwrap();
            trailers.insert("x-trailer", "last".parse().unwrap());
            let body = Body::new(body.with_trailers(async { Some(Ok(trailers)) }));
            let response = Response::builder().header("content-type", "application/grpc");
            Ok(response.header("x-header", "first").body(body).unwrap())
        };
        if behaviour == "stream" {
            return echo(body);
        }
        let bytes = match body.collect().await {
            Ok(body) => body.to_bytes(),
            Err(status) => return Ok(status.into_http()),
        };
        let connection = head.extensions.get::<TlsConnectInfo<TcpConnectInfo>>().unwrap();
        self.calls.lock().unwrap().push(Call {
            path: head.uri.path().to_owned(),
            metadata: head.headers.clone(),
            bytes: bytes.clone(),
            client_certificate: connection.peer_certs().unwrap()[0].to_vec(),
        });
        match behaviour {
            "hang" => std::future::pending().await,
            "fail" => {
                let details = Bytes::from_static(b"\0details");
                return Ok(Status::with_details(Code::Aborted, "quota: 100%", details).into_http());
            }
            _ if head.uri.path() == DELETE => self.terminate(&bytes[5..]).await,
            _ => {}
        }
        echo(Body::new(Full::new(bytes)))
    }

    async fn terminate(&self, payload: &[u8]) {
        let instances = DeleteNodes::decode(payload).unwrap().nodes;
        for node in self.cluster.nodes().list(&kube::api::ListParams::default()).await.unwrap() {
            let id = node.spec.as_ref().and_then(|spec| spec.provider_id.as_ref());
            if instances.iter().any(|instance| Some(&instance.provider_id) == id) {
                for pod in self.cluster.pods_on(&node).await {
                    self.cluster.delete_pod(&pod).await;
                }
            }
        }
    }
}

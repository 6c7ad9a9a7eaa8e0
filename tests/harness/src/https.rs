//! Small HTTP clients and servers.

use std::convert::Infallible;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{PATIENCE, RELEASE, eventually};

/// lastcall's HTTPS port, on one replica or on the Service.
#[derive(Clone)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Trusts the CAs that the Secret held when this was made.
    pub tls: ClientConfig,
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: StatusCode,
    pub headers: http::HeaderMap,
    pub body: String,
}

impl Response {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

impl Endpoint {
    pub fn new(address: SocketAddr, ca_bundle: &[u8]) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca_bundle).flatten());
        let tls = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { address, tls }
    }

    /// The name in lastcall's certificate.
    pub fn server_name() -> String {
        format!("{RELEASE}.{RELEASE}.svc")
    }

    /// A connection of its own, for a test that speaks HTTP itself.
    pub async fn connect(&self) -> Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(Arc::new(self.tls.clone()));
        Ok(connector.connect(Self::server_name().try_into()?, connect(self.address).await?).await?)
    }

    /// Tries again if the replica hangs up. It gives a handshake 5 s, which a loaded machine can
    /// miss when a test opens many connections at once.
    pub async fn connect_patiently(&self) -> TlsStream<TcpStream> {
        let hung_up = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(std::io::Error::kind);
            matches!(kind, Some(UnexpectedEof | ConnectionReset | BrokenPipe))
        };
        eventually("a TLS handshake gets through", || async {
            match self.connect().await {
                Err(error) if hung_up(&error) => None,
                outcome => Some(outcome.expect("connect")),
            }
        })
        .await
    }

    /// Sends one request over HTTP/1.1. Its URI is a path.
    pub async fn send(&self, request: Request<impl Into<Bytes>>) -> Result<Response> {
        let request = request.map(Into::into);
        let sending = async { exchange(self.connect().await?, request).await };
        tokio::time::timeout(PATIENCE, sending).await?
    }

    /// Posts JSON, with a bearer token if there is one.
    /// The same trust, for another address.
    pub fn at(&self, address: SocketAddr) -> Self {
        Self { address, ..self.clone() }
    }

    /// Takes all the memory that a replica has for large bodies, for 5 s or until the connections
    /// are dropped. It uses the taint gate's route, so that no placement is missed on its account.
    /// `None` if it did not get it all.
    pub async fn crowd_out_large_reviews(&self) -> Option<Vec<TlsStream<TcpStream>>> {
        use tokio::io::AsyncWriteExt;
        const LENGTH: usize = 6 << 20;
        let head =
            format!("POST /admit/node HTTP/1.1\r\nhost: a\r\ncontent-length: {LENGTH}\r\n\r\n");
        let unfinished = head + &" ".repeat(LENGTH - 1);
        let send = async || {
            let mut stream = self.connect().await.ok()?;
            stream.write_all(unfinished.as_bytes()).await.ok()?;
            stream.flush().await.ok().map(|()| stream)
        };
        let crowd = futures::future::join_all((0..4).map(|_| send())).await;
        let crowd = crowd.into_iter().collect::<Option<_>>()?;
        let probe = Request::post("/admit/node").body(" ".repeat(100_000)).ok()?;
        (self.send(probe).await.ok()?.status == 429).then_some(crowd)
    }

    pub async fn post(&self, path: &str, token: Option<&str>, body: impl Into<Bytes>) -> Response {
        self.call(Request::post(path), token, body.into()).await
    }

    pub async fn delete(&self, path: &str, token: Option<&str>) -> Response {
        self.call(Request::delete(path), token, Bytes::new()).await
    }

    async fn call(
        &self,
        mut request: http::request::Builder,
        token: Option<&str>,
        body: Bytes,
    ) -> Response {
        if let Some(token) = token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body);
        self.send(request.expect("a valid request")).await.expect("call lastcall")
    }
}

pub async fn connect(address: SocketAddr) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// A GET over plain HTTP.
pub async fn get(address: SocketAddr, path: &str) -> Result<Response> {
    exchange(connect(address).await?, Request::get(path).body(Bytes::new())?).await
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut request: Request<Bytes>,
) -> Result<Response> {
    request.headers_mut().entry(header::HOST).or_insert(Endpoint::server_name().try_into()?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request.map(Full::new)).await?.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
    Ok(Response { status: head.status, headers: head.headers, body })
}

/// Serves HTTP/1.1 over TLS until it is dropped. A request whose answer fails loses its connection.
pub async fn serve<F>(
    address: SocketAddr,
    acceptor: TlsAcceptor,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) -> Infallible
where
    F: Future<Output = Result<http::Response<Body>>> + Send + 'static,
{
    let listener = TcpListener::bind(address).await.expect("listen on the cluster's subnet");
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else { continue };
        while connections.try_join_next().is_some() {}
        let (acceptor, answer) = (acceptor.clone(), answer.clone());
        connections.spawn(async move {
            stream.set_nodelay(true)?;
            let stream = TokioIo::new(acceptor.accept(stream).await?);
            let server = hyper::server::conn::http1::Builder::new();
            anyhow::Ok(server.serve_connection(stream, service_fn(answer)).await?)
        });
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which loopback does not need")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    let kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    Arc::new(rustls::crypto::CryptoProvider {
        kx_groups,
        ..rustls::crypto::ring::default_provider()
    })
}

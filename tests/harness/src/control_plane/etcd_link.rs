//! A forwarding proxy between the API server and the real etcd, for pods alone. It can freeze the
//! API server's watch cache while etcd itself still answers.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use futures::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::https::connect;
use crate::machine::RUNTIME;

/// The end of the range of keys that holds every pod.
const ALL_PODS: &[u8] = b"/registry/pods0";

/// While it is frozen: how long a consistent list of all pods takes.
type Frozen = Option<Duration>;

pub struct EtcdLink {
    pub frozen: watch::Sender<Frozen>,
    _server: AbortOnDropHandle<()>,
}

impl EtcdLink {
    pub fn start(address: SocketAddr, etcd: SocketAddr) -> Self {
        let (frozen, state) = watch::channel(None);
        let server = RUNTIME.spawn(async move {
            let listener = TcpListener::bind(address).await.expect("listen on the subnet");
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(relay(stream, etcd, state.clone()));
            }
        });
        Self { frozen, _server: AbortOnDropHandle::new(server) }
    }
}

async fn relay(stream: TcpStream, etcd: SocketAddr, frozen: watch::Receiver<Frozen>) -> Result<()> {
    stream.set_nodelay(true)?;
    let (upstream, connection) =
        handshake(TokioExecutor::new(), TokioIo::new(connect(etcd).await?)).await?;
    let service = service_fn(move |request| forward(request, upstream.clone(), frozen.clone()));
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::try_join!(connection, server.serve_connection(TokioIo::new(stream), service))?;
    Ok(())
}

async fn forward(
    request: Request<Incoming>,
    mut upstream: SendRequest<Body>,
    frozen: watch::Receiver<Frozen>,
) -> Result<Response<Body>> {
    if request.uri().path() == "/etcdserverpb.Watch/Watch" {
        let response = upstream.send_request(request.map(Body::new)).await?;
        let once_thawed = move |frame| {
            let mut frozen = frozen.clone();
            async move {
                let _ = frozen.wait_for(Option::is_none).await;
                frame
            }
        };
        return Ok(response
            .map(|body| Body::new(StreamBody::new(BodyStream::new(body).then(once_thawed)))));
    }
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let delay = *frozen.borrow();
    if let Some(delay) =
        delay.filter(|_| body.windows(ALL_PODS.len()).any(|bytes| bytes == ALL_PODS))
    {
        tokio::time::sleep(delay).await;
    }
    Ok(upstream.send_request(Request::from_parts(head, body.into())).await?.map(Body::new))
}

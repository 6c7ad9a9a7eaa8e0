//! Accepts connections, serves them, and lets go of them without dropping a request.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustls::server::ResolvesServerCert;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::connections::{Connections, MAX_CONNECTIONS, MAX_PER_PEER, Slot};
use super::tls::Tls;
use super::{Cause, ClientAuth, Refusal, RefusalCounter, UnverifiedClient};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
const FIRST_HEADERS_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the 90 s for which the API server keeps an idle connection. If this side closed
/// first, it could do so just as a review was sent, and that placement would fail.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: u16 = 32 << 10;
const MAX_STREAMS: u32 = 100;

/// The two steps of leaving.
#[derive(Clone, Default)]
pub struct Shutdown {
    draining: Arc<AtomicBool>,
    closing: CancellationToken,
}

impl Shutdown {
    /// Keep answering, but ask each caller to use another connection next time.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Take no more requests, and finish those under way.
    pub fn close(&self) {
        self.closing.cancel();
    }

    pub async fn closing(&self) {
        self.closing.cancelled().await;
    }
}

type WhenFull = Box<dyn Fn() + Send + Sync>;

pub struct Listener {
    socket: TcpListener,
    tls: Option<watch::Receiver<Arc<Tls>>>,
    when_full: WhenFull,
}

struct Server {
    tls: Option<watch::Receiver<Arc<Tls>>>,
    http: Builder<TokioExecutor>,
    routes: Router,
    shutdown: Shutdown,
    refusals: RefusalCounter,
    when_full: WhenFull,
}

impl Listener {
    /// With no address, listens on IPv4 and IPv6, or on IPv4 where the machine has nothing else.
    pub fn bind(address: Option<IpAddr>, port: u16) -> std::io::Result<Self> {
        let bind = |address: IpAddr| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(SocketAddr::new(address, port))?;
            socket.listen(1024)
        };
        let socket = match address {
            Some(address) => bind(address),
            None => {
                bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))
            }
        };
        Ok(Self { socket: socket?, tls: None, when_full: Box::new(|| {}) })
    }

    pub fn with_tls(
        self,
        certificates: Arc<dyn ResolvesServerCert>,
        client_auth: Option<ClientAuth>,
    ) -> anyhow::Result<Self> {
        let (_, tls) = watch::channel(Arc::new(Tls::new(certificates, client_auth)?));
        Ok(self.with_changing_tls(tls))
    }

    /// Each handshake uses the newest value.
    pub(crate) fn with_changing_tls(self, tls: watch::Receiver<Arc<Tls>>) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Called for each connection or request that is turned away unread, for want of room.
    pub(crate) fn when_full(self, notice: impl Fn() + Send + Sync + 'static) -> Self {
        Self { when_full: Box::new(notice), ..self }
    }

    /// Returns once `shutdown` has closed and the last request is answered.
    pub async fn serve(self, routes: Router, shutdown: Shutdown, refusals: RefusalCounter) {
        let Self { socket, tls, when_full } = self;
        let server = Arc::new(Server { tls, http: http(), routes, shutdown, refusals, when_full });
        let connections = Connections::default();
        let tasks = TaskTracker::new();
        while let Some(accepted) =
            server.shutdown.closing.run_until_cancelled(socket.accept()).await
        {
            match accepted.map(|(stream, peer)| (stream, connections.enter(peer.ip()))) {
                Ok((stream, Some(slot))) => {
                    drop(tasks.spawn(Arc::clone(&server).greet(stream, slot)));
                }
                Ok((_, None)) => {
                    (server.when_full)();
                    server.refusals.count(Cause::TooManyConnections);
                }
                // Out of file descriptors, most likely. Spinning would not free one.
                Err(_) => {
                    (server.when_full)();
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
        drop(socket);
        tasks.close();
        tasks.wait().await;
    }
}

fn http() -> Builder<TokioExecutor> {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES.into());
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_TIMEOUT)
        .max_header_list_size(MAX_HEADER_BYTES.into())
        .max_concurrent_streams(MAX_STREAMS);
    http
}

impl Server {
    async fn greet(self: Arc<Self>, stream: TcpStream, slot: Slot) {
        let _ = stream.set_nodelay(true);
        let Some(tls) = &self.tls else { return self.converse(stream, None, &slot).await };
        let tls = Arc::clone(&tls.borrow());
        match timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
            Ok(Ok((stream, unverified))) => self.converse(stream, unverified, &slot).await,
            Ok(Err(error)) => tracing::debug!(%error, "TLS handshake failed"),
            Err(_) => tracing::debug!("TLS handshake timed out"),
        }
    }

    async fn converse<Io>(
        self: &Arc<Self>,
        io: Io,
        unverified: Option<UnverifiedClient>,
        slot: &Slot,
    ) where
        Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let over_the_limit = slot.is_over_the_limit();
        let used = AtomicBool::new(false);
        let service = service_fn(|mut request: Request<Incoming>| {
            used.store(true, Relaxed);
            if let Some(unverified) = unverified {
                request.extensions_mut().insert(unverified);
            }
            Arc::clone(self).answer(request, over_the_limit)
        });
        let mut connection = pin!(self.http.serve_connection(TokioIo::new(io), service));
        // A connection that has only just been made is about to carry a request, which the API
        // server would not send again.
        let mut closing = pin!(async {
            tokio::join!(self.shutdown.closing(), sleep(FIRST_REQUEST_GRACE));
        });
        let mut patience = FIRST_HEADERS_TIMEOUT;
        loop {
            tokio::select! {
                _ = &mut connection => return,
                () = &mut closing => break,
                () = sleep(patience) => match used.swap(false, Relaxed) {
                    true if !over_the_limit => patience = IDLE_TIMEOUT,
                    false if patience == IDLE_TIMEOUT => break,
                    _ => return,
                },
            }
        }
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        over_the_limit: bool,
    ) -> Result<Response, Infallible> {
        let is_http1 = request.version() < Version::HTTP_2;
        let mut response = if over_the_limit {
            (self.when_full)();
            let message = format!(
                "too many connections: at most {MAX_CONNECTIONS}, and {MAX_PER_PEER} from one address"
            );
            Refusal::new(Cause::TooManyConnections, message).into_response()
        } else {
            self.routes.clone().oneshot(request).await?
        };
        if let Some(cause) = response.extensions().get::<Cause>() {
            self.refusals.count(*cause);
        }
        if is_http1 && (over_the_limit || self.shutdown.is_draining()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

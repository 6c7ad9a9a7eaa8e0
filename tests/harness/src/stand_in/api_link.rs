//! A forwarding proxy between one replica and the real API server, where faults can be injected.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Result;
use axum::body::Body;
use futures::StreamExt;
use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::watch;

use super::StandIns;
use crate::https;

#[derive(Default)]
pub struct Faults {
    pub cut_off: bool,
    pub stalled_watches: BTreeSet<String>,
}

pub struct ApiLink {
    pub address: SocketAddr,
    pub faults: watch::Sender<Faults>,
    pub held_back: AtomicU64,
    pub fails_next_canary: AtomicBool,
    upstream: kube::Client,
}

impl ApiLink {
    pub fn start(stand_ins: &StandIns, api_server: SocketAddr) -> Arc<Self> {
        let plane = &stand_ins.plane;
        let link = Arc::new(Self {
            address: plane.sandbox.subnet.free_address(),
            faults: watch::Sender::default(),
            held_back: AtomicU64::new(0),
            fails_next_canary: AtomicBool::new(false),
            upstream: plane.client(api_server, None),
        });
        let forward = {
            let link = link.clone();
            move |request| link.clone().forward(request)
        };
        stand_ins.spawn(https::serve(link.address, plane.pki.acceptor.clone(), forward));
        link
    }

    async fn forward(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let uri = request.uri();
        if uri.path().ends_with("/binding") && self.fails_next_canary.swap(false, Ordering::Relaxed)
        {
            return Ok(Response::builder().status(502).body(Body::empty())?);
        }
        let is_watch = uri.query().is_some_and(|query| query.contains("watch=true"));
        let watched = uri.path().rsplit('/').next().filter(|_| is_watch).map(str::to_owned);

        let (mut head, body) = request.into_parts();
        head.headers.remove(header::HOST);
        let body = body.collect().await?.to_bytes();
        self.passable(None).await;
        let response = self.upstream.send(Request::from_parts(head, body.into())).await?;
        self.passable(None).await;

        Ok(response.map(|body| {
            Body::from_stream(body.into_data_stream().then(move |chunk| {
                let (link, watched) = (self.clone(), watched.clone());
                async move {
                    link.passable(watched.as_deref()).await;
                    chunk
                }
            }))
        }))
    }

    async fn passable(&self, watched: Option<&str>) {
        let open = |faults: &Faults| {
            !faults.cut_off && watched.is_none_or(|name| !faults.stalled_watches.contains(name))
        };
        if !open(&self.faults.borrow()) {
            self.held_back.fetch_add(1, Ordering::Relaxed);
            let _ = self.faults.subscribe().wait_for(open).await;
        }
    }
}

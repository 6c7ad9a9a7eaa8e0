//! kube-proxy's part: balances each Service port over the ready replicas.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::api::PostParams;
use kube::runtime::reflector::Store;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::{Replica, StandIns, TICK};
use crate::{Cluster, from_json, https};

/// On a Service that leads to a fixed address, and not to replicas.
const BACKEND_ANNOTATION: &str = "tests.lastcall.internal/backend";

impl Cluster {
    /// Puts a Service in lastcall's namespace in front of a server, and gives the Service's port.
    pub async fn add_service_for(&self, name: &str, backend: SocketAddr) -> u16 {
        let port = self.free_address().port();
        let service = from_json(serde_json::json!({
            "metadata": {"name": name, "annotations": {BACKEND_ANNOTATION: backend}},
            "spec": {"ports": [{"port": port}]},
        }));
        let services = self.release_api::<Service>();
        services.create(&PostParams::default(), &service).await.expect("create a Service");
        port
    }
}

#[derive(Clone)]
pub enum Routing {
    Balanced,
    /// To the replica with this name, ready or not.
    Pinned(String),
    Unreachable,
}

impl Routing {
    fn permits(&self, replica: &Replica) -> bool {
        match self {
            Self::Balanced => true,
            Self::Pinned(name) => name == replica.name(),
            Self::Unreachable => false,
        }
    }
}

pub async fn follow(stand_ins: Arc<StandIns>) {
    let services = stand_ins.watch::<Service>();
    let mut listeners = HashMap::new();
    loop {
        tokio::time::sleep(TICK).await;
        let wanted: Vec<_> = services.state().iter().flat_map(|service| ports(service)).collect();
        listeners.retain(|address, _| wanted.iter().any(|(wanted, _)| wanted == address));
        for (address, _) in wanted {
            if !listeners.contains_key(&address)
                && let Ok(listener) = TcpListener::bind(address).await
            {
                let removed = CancellationToken::new();
                let balancing = balance(stand_ins.clone(), services.clone(), listener, address);
                stand_ins.spawn(removed.clone().run_until_cancelled_owned(balancing));
                listeners.insert(address, removed.drop_guard());
            }
        }
    }
}

fn ports(service: &Service) -> Vec<(SocketAddr, IntOrString)> {
    let Some(spec) = &service.spec else { return Vec::new() };
    let ip = spec.cluster_ip.as_ref().and_then(|ip| ip.parse::<IpAddr>().ok());
    let ports = spec.ports.iter().flatten().filter_map(|port| {
        Some((SocketAddr::new(ip?, u16::try_from(port.port).ok()?), port.target_port.clone()?))
    });
    ports.collect()
}

fn selects(service: &Service, replica: &Replica) -> bool {
    let labels = replica.template().metadata.as_ref().and_then(|meta| meta.labels.as_ref());
    let selector = service.spec.as_ref().and_then(|spec| spec.selector.as_ref());
    selector.zip(labels).is_some_and(|(selector, labels)| {
        selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    })
}

async fn balance(
    stand_ins: Arc<StandIns>,
    services: Store<Service>,
    listener: TcpListener,
    address: SocketAddr,
) {
    for turn in 0_usize.. {
        let Ok((client, _)) = listener.accept().await else { continue };
        let routing = stand_ins.routing.borrow().clone();
        let mut backends = Vec::new();
        for service in services.state() {
            let Some((_, target)) = ports(&service).into_iter().find(|port| port.0 == address)
            else {
                continue;
            };
            if let Some(backend) = service.annotations().get(BACKEND_ANNOTATION) {
                backends.push((backend.parse().expect("an address"), None));
                continue;
            }
            let replicas = stand_ins.replicas().into_iter().filter(|replica| {
                let ready = replica.is_ready() || matches!(routing, Routing::Pinned(_));
                ready && routing.permits(replica) && selects(&service, replica)
            });
            backends.extend(replicas.filter_map(|one| Some((one.resolve(&target)?, Some(one)))));
        }
        if !backends.is_empty() {
            let (backend, replica) = backends.swap_remove(turn % backends.len());
            let mut routing = stand_ins.routing.subscribe();
            // As with kube-proxy, a connection outlives its replica's readiness. Only a test that
            // changes the routing ends it.
            stand_ins.spawn(async move {
                tokio::select! {
                    _ = splice(client, backend) => {}
                    _ = routing.wait_for(|routing| replica.as_ref().is_some_and(|one| !routing.permits(one))) => {}
                }
            });
        }
    }
}

async fn splice(mut client: TcpStream, backend: SocketAddr) -> std::io::Result<(u64, u64)> {
    client.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut https::connect(backend).await?).await
}

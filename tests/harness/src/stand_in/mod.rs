//! Stand-ins for the kubelet and kube-proxy. Only the pods of lastcall's namespace get processes.

mod api_link;
mod container;
mod deployment;
mod kubelets;
mod replica;
mod service;
mod test_pods;

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
pub use kubelets::{RUN_SECONDS, START_SECONDS};
pub use replica::Replica;
use serde::de::DeserializeOwned;
pub use service::Routing;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::RELEASE;
use crate::control_plane::ControlPlane;
use crate::machine::{RUNTIME, lock};

const TICK: Duration = Duration::from_millis(50);

pub struct StandIns {
    pub plane: ControlPlane,
    /// Where the image's programs are.
    pub binaries: PathBuf,
    pub routing: watch::Sender<Routing>,
    pub stopped: CancellationToken,
    /// For the stand-ins' own runtime only.
    client: Client,
    api_links: bool,
    replicas: Mutex<Vec<Replica>>,
}

impl StandIns {
    pub fn start(plane: ControlPlane, binaries: PathBuf, api_links: bool) -> Arc<Self> {
        let _runtime = RUNTIME.enter();
        let this = Arc::new(Self {
            client: plane.admin_client(0),
            routing: watch::Sender::new(Routing::Balanced),
            stopped: CancellationToken::new(),
            replicas: Mutex::default(),
            plane,
            binaries,
            api_links,
        });
        this.spawn(deployment::follow(this.clone()));
        this.spawn(service::follow(this.clone()));
        this.spawn(test_pods::follow(this.clone()));
        this
    }

    pub fn start_kubelets(&self) {
        self.spawn(kubelets::run(self.client.clone()));
    }

    /// Every replica, including those that are being replaced, oldest first.
    pub fn replicas(&self) -> Vec<Replica> {
        lock(&self.replicas).clone()
    }

    /// Runs a task for as long as the cluster lasts.
    pub fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        RUNTIME.spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    fn api<K>(&self) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), RELEASE)
    }

    fn watch<K>(&self) -> Store<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    {
        let (store, writer) = reflector::store();
        let events = reflector::reflector(writer, watcher(self.api(), watcher::Config::default()));
        self.spawn(events.map(|event| event.is_err()).for_each(|failed| async move {
            if failed {
                tokio::time::sleep(4 * TICK).await;
            }
        }));
        store
    }
}

//! The connection to the API server. Every call has a deadline, and every list is paged.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::{GetParams, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{Request, Status};
use kube::{Config, Resource};
use lastcall_api::{MEMBER_LABEL, MemberInfo};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::args::Connection;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const PAGE_SIZE: u32 = 500;
const MAX_LIST_ITEMS: usize = 200_000;

#[derive(Clone)]
pub struct Cluster {
    pub kube: kube::Client,
    pub lastcall: lastcall_client::Client,
    pub url: String,
}

impl Cluster {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let options =
            KubeConfigOptions { context: connection.context.clone(), ..Default::default() };
        let config = match &connection.kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await
            }
            None => Config::from_kubeconfig(&options).await.or_else(|error| {
                // Whoever named a cluster must not be given the one that this pod runs in.
                let named = options.context.is_some()
                    || std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
                if named { Err(error) } else { Config::incluster().or(Err(error)) }
            }),
        };
        let config = config.context("no cluster to talk to; check --kubeconfig and --context")?;
        let url = config.cluster_url.to_string();
        let kube = kube::Client::try_from(config).context("could not use the kubeconfig")?;
        Ok(Self { lastcall: lastcall_client::Client::new(kube.clone()), kube, url })
    }

    pub async fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        match tokio::time::timeout(CALL_TIMEOUT, call).await {
            Ok(Err(refusal @ kube::Error::Api(_))) => Err(refusal.into()),
            Ok(result) => result.with_context(|| format!("no usable answer from {}", self.url)),
            Err(_) => bail!("no answer from {} within {CALL_TIMEOUT:?}", self.url),
        }
    }

    /// Reads a `K`, keeping only the fields of `T`.
    pub async fn get<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<T>> {
        let request = Request::new(K::url_path(&(), namespace)).get(name, &GetParams::default())?;
        match self.call(self.kube.request(request)).await {
            Err(error) if code(&error) == Some(404) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Lists `K`s, keeping only the fields of `T`.
    pub async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Option<Vec<T>>,
        }
        let request = Request::new(K::url_path(&(), namespace));
        let mut params = params.limit(PAGE_SIZE);
        let mut items = Vec::new();
        while items.len() < MAX_LIST_ITEMS {
            let page: Page<T> = self.call(self.kube.request(request.list(&params)?)).await?;
            items.extend(page.items.into_iter().flatten());
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
        bail!("there are more than {MAX_LIST_ITEMS} {}", K::plural(&()))
    }

    pub async fn member_leases(&self, namespace: Option<&str>) -> Result<Vec<Lease>> {
        self.list::<Lease, _>(namespace, labelled(&format!("{MEMBER_LABEL}=true"))).await
    }

    /// The server's settings, or the defaults if they cannot be read. No verdict rests on them.
    pub async fn settings(&self) -> MemberInfo {
        settings_of(&self.member_leases(None).await.unwrap_or_default())
    }
}

/// The settings of the newest member.
pub fn settings_of(leases: &[Lease]) -> MemberInfo {
    let newest = leases.iter().max_by_key(|lease| &lease.metadata.creation_timestamp);
    newest.and_then(MemberInfo::of).unwrap_or_default()
}

pub fn labelled(selector: &str) -> ListParams {
    ListParams::default().labels(selector)
}

/// The API server's refusal, if that is what `error` comes down to.
fn status(error: &anyhow::Error) -> Option<&Status> {
    error.root_cause().downcast_ref::<Box<Status>>().map(AsRef::as_ref)
}

pub fn code(error: &anyhow::Error) -> Option<u16> {
    status(error).map(|status| status.code)
}

/// An error and its causes on one line, without the wrappers that libraries put between them.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    let root = match status(error) {
        Some(status) => status.message.trim().to_owned(),
        None => error.root_cause().to_string(),
    };
    let wrappers = error.chain().take(error.chain().count() - 1);
    let is_kube = |cause: &(dyn std::error::Error + 'static)| {
        cause.is::<kube::Error>() || cause.is::<Box<kube::Error>>()
    };
    let ours = wrappers.take_while(|cause| !is_kube(*cause)).map(ToString::to_string);
    for part in ours.chain([root]) {
        if !parts.last().is_some_and(|last| last.contains(&part)) {
            parts.push(part);
        }
    }
    parts.join(": ").replace('\n', " ")
}

//! The connection to the API server. Every call has a deadline, and every list is paged.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{GetParams, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{Request, Status};
use kube::{Config, Resource};
use lastcall_api::list::{self, Odd};
use lastcall_api::{MEMBER_LABEL, MemberInfo};
use serde::de::DeserializeOwned;

use crate::args::Connection;
use crate::output::{note, some_of};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const PAGE_SIZE: u32 = 500;
const MAX_LIST_ITEMS: usize = 200_000;

#[derive(Clone)]
pub struct Cluster {
    pub kube: kube::Client,
    pub lastcall: lastcall_client::Client,
    pub url: String,
    config: Config,
    without_retries: OnceLock<kube::Client>,
}

pub struct Listing<T> {
    pub items: Vec<T>,
    /// What is wrong with each object that the API server accepted and that cannot be read.
    pub odd: Vec<String>,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { items: Vec::new(), odd: Vec::new() }
    }
}

impl<T> Listing<T> {
    pub fn oddities(&self) -> Option<String> {
        (!self.odd.is_empty()).then(|| some_of(&self.odd, self.odd.len()))
    }

    /// The readable objects, after a warning about any others.
    pub fn warn(self) -> Vec<T> {
        if let Some(oddities) = self.oddities() {
            note(format!("warning: {oddities}"));
        }
        self.items
    }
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
        let kube =
            kube::Client::try_from(config.clone()).context("could not use the kubeconfig")?;
        let lastcall = lastcall_client::Client::new(kube.clone());
        Ok(Self { kube, lastcall, url, config, without_retries: OnceLock::new() })
    }

    /// For evictions, where 429 is an answer to show. It is made on demand, as that may run the
    /// kubeconfig's credential program again.
    pub fn without_retries(&self) -> Result<kube::Client> {
        if let Some(client) = self.without_retries.get() {
            return Ok(client.clone());
        }
        let mut config = self.config.clone();
        config.default_retry = false;
        let client = kube::Client::try_from(config)?;
        Ok(self.without_retries.get_or_init(|| client).clone())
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

    /// Lists `K`s, keeping only the fields of `T`. Any that cannot be read are named and left out.
    pub async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Vec<T>> {
        self.listing::<K, T>(namespace, params).await.map(Listing::warn)
    }

    /// Like [`Self::list`], for a caller that reports the odd ones itself.
    pub async fn listing<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Listing<T>> {
        let request = Request::new(K::url_path(&(), namespace));
        let fetch = |params: &ListParams| {
            let request = request.list(params);
            async { self.call(self.kube.request(request?)).await }
        };
        let mut listing = Listing::default();
        let keep = |item: Result<T, Box<Odd>>| {
            match item {
                Ok(item) => listing.items.push(item),
                Err(odd) => listing.odd.push(format!("{} {odd}", K::kind(&()))),
            }
            let is_bounded = listing.items.len() + listing.odd.len() <= MAX_LIST_ITEMS;
            ensure!(is_bounded, "there are more than {MAX_LIST_ITEMS} {}", K::plural(&()));
            Ok(())
        };
        list::each(params.limit(PAGE_SIZE), fetch, keep).await?;
        Ok(listing)
    }

    /// The API server's clock, which is closer to every other party's than a laptop's is.
    pub async fn server_time(&self) -> Result<Timestamp> {
        let request = http::Request::get("/version").body(kube::client::Body::empty())?;
        let response = self.call(self.kube.send(request)).await?;
        if response.status() == http::StatusCode::UNAUTHORIZED {
            bail!("{} does not accept your credentials", self.url);
        }
        let date = response.headers().get(http::header::DATE).map(http::HeaderValue::as_bytes);
        let parser = jiff::fmt::rfc2822::DateTimeParser::new();
        Ok(date.and_then(|date| parser.parse_timestamp(date).ok()).unwrap_or_else(Timestamp::now))
    }

    pub async fn member_leases(&self, namespace: Option<&str>) -> Result<Listing<Lease>> {
        self.listing::<Lease, _>(namespace, labelled(&format!("{MEMBER_LABEL}=true"))).await
    }

    /// The server's settings, or the defaults if they cannot be read. No verdict rests on them.
    pub async fn settings(&self) -> MemberInfo {
        settings_of(&self.member_leases(None).await.unwrap_or_default().warn())
    }
}

/// The settings of the newest member.
pub fn settings_of(leases: &[Lease]) -> MemberInfo {
    let members = leases.iter().filter_map(|lease| Some((lease, MemberInfo::of(lease)?)));
    let newest = members.max_by_key(|(lease, _)| &lease.metadata.creation_timestamp);
    newest.map(|(_, info)| info).unwrap_or_default()
}

pub fn labelled(selector: &str) -> ListParams {
    ListParams::default().labels(selector)
}

/// The API server's refusal, if that is what `error` comes down to.
pub fn status(error: &anyhow::Error) -> Option<&Status> {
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

//! Reads, writes and watches the Secret and the webhook configurations.
//!
//! A watch only says when to look. Decisions rest on live reads, and every write carries the
//! resource version that was read, so of several replicas exactly one makes each change.

use std::convert::Infallible;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures::future::select_all;
use futures::{FutureExt, StreamExt};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DynamicObject, ObjectMeta, PostParams};
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use crate::options::Settings;
use crate::plan::Change;
use crate::secret::Data;

const CALL_DEADLINE: Duration = Duration::from_secs(10);
const FIRST_WATCH_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_WATCH_PAUSE: Duration = Duration::from_secs(5);

pub(crate) enum Failure {
    /// Someone else wrote first.
    Overtaken,
    Failed(String),
}

/// The webhook configurations that there are to keep. They are untyped so that an update keeps the
/// fields of later Kubernetes versions.
pub(crate) struct Configuration(Vec<(Api<DynamicObject>, DynamicObject)>);

impl Configuration {
    pub fn bundles(&self) -> Vec<Vec<u8>> {
        let webhooks = self.0.iter().filter_map(|(_, object)| object.data["webhooks"].as_array());
        let bundle = |webhook: &Value| {
            let bundle = webhook["clientConfig"]["caBundle"].clone();
            serde_json::from_value::<ByteString>(bundle).unwrap_or_default().0
        };
        webhooks.flatten().map(bundle).collect()
    }
}

pub(crate) fn data(secret: Option<&Secret>) -> Option<Data> {
    let entries = secret?.data.iter().flatten();
    Some(entries.map(|(key, value)| (key.clone(), value.0.clone())).collect())
}

pub(crate) struct Cluster {
    secrets: Api<Secret>,
    /// With their names.
    configurations: Vec<(Api<DynamicObject>, String)>,
    settings: Settings,
}

impl Cluster {
    pub fn new(client: Client, settings: &Settings) -> Self {
        let kinds = [
            (
                ApiResource::erase::<ValidatingWebhookConfiguration>(&()),
                Some(&settings.configuration),
            ),
            (
                ApiResource::erase::<MutatingWebhookConfiguration>(&()),
                settings.mutating_configuration.as_ref(),
            ),
        ];
        let kept = kinds.into_iter().filter(|_| settings.inject);
        let kept = kept
            .filter_map(|(kind, name)| Some((Api::all_with(client.clone(), &kind), name?.clone())));
        Self {
            configurations: kept.collect(),
            secrets: Api::namespaced(client, &settings.namespace),
            settings: settings.clone(),
        }
    }

    pub async fn watch(&self, changed: &Notify) -> Infallible {
        let secret = watch(&self.secrets, &self.settings.secret, changed).boxed();
        let others =
            self.configurations.iter().map(|(api, name)| watch(api, name, changed).boxed());
        select_all(others.chain([secret]).collect::<Vec<_>>()).await.0
    }

    pub async fn read_configuration(&self) -> Result<Configuration, Failure> {
        let mut found = Vec::new();
        for (api, name) in &self.configurations {
            let object = call("reading the webhook configuration", api.get_opt(name)).await?;
            found.extend(object.map(|object| (api.clone(), object)));
        }
        Ok(Configuration(found))
    }

    pub async fn read_secret(&self) -> Result<Option<Secret>, Failure> {
        call("reading the Secret", self.secrets.get_opt(&self.settings.secret)).await
    }

    pub async fn write_bundles(
        &self,
        configuration: Configuration,
        bundles: Vec<Vec<u8>>,
    ) -> Result<(), Failure> {
        let mut bundles = bundles.into_iter();
        for (api, read) in configuration.0 {
            let mut object = read.clone();
            let webhooks = object.data.get_mut("webhooks").and_then(Value::as_array_mut);
            for (webhook, bundle) in webhooks.into_iter().flatten().zip(&mut bundles) {
                if let Some(Value::Object(client)) = webhook.get_mut("clientConfig") {
                    client.insert("caBundle".into(), json!(ByteString(bundle)));
                }
            }
            if object.data != read.data {
                let (name, params) =
                    (object.metadata.name.as_deref().unwrap_or_default(), write_params());
                call("writing the CA bundle", api.replace(name, &params, &object)).await?;
                let kind = object.types.as_ref().map(|types| &types.kind);
                info!(configuration = name, kind, "wrote the CA bundle");
            }
        }
        Ok(())
    }

    pub async fn write_secret(
        &self,
        read: Option<Secret>,
        data: Data,
        change: Change,
    ) -> Result<(), Failure> {
        let (name, params) = (&self.settings.secret, write_params());
        let data = Some(data.into_iter().map(|(key, value)| (key, ByteString(value))).collect());
        if let Some(secret) = read {
            let secret = Secret { data, ..secret };
            call("updating the Secret", self.secrets.replace(name, &params, &secret)).await?;
        } else {
            let labels = [("app.kubernetes.io/managed-by".into(), "lastcall".into())].into();
            let metadata =
                ObjectMeta { name: Some(name.clone()), labels: Some(labels), ..Default::default() };
            let type_ = Some("kubernetes.io/tls".into());
            let secret = Secret { metadata, data, type_, ..Default::default() };
            call("creating the Secret", self.secrets.create(&params, &secret)).await?;
        }
        info!(secret = name, "{}", change.describe());
        Ok(())
    }
}

fn write_params() -> PostParams {
    PostParams { field_manager: Some("lastcall".into()), ..PostParams::default() }
}

async fn call<T>(what: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
    let cause = match timeout(CALL_DEADLINE, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => return Err(Failure::Overtaken),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer within {CALL_DEADLINE:?}"),
    };
    Err(Failure::Failed(format!("{what}: {cause}")))
}

/// Starts afresh after any error, so that every list is a first list and has a deadline.
async fn watch<K>(api: &Api<K>, name: &str, changed: &Notify) -> Infallible
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut pause = FIRST_WATCH_PAUSE;
    loop {
        let started = tokio::time::Instant::now();
        let mut events = pin!(watch_object(api.clone(), name));
        let mut event = timeout(CALL_DEADLINE, events.next()).await.ok().flatten();
        while let Some(Ok(_)) = event {
            changed.notify_one();
            event = events.next().await;
        }
        debug!(name, error = ?event.and_then(Result::err), "a certificate watch ended");
        // If only watching is broken, this keeps the reads going, and they report their errors.
        changed.notify_one();
        if started.elapsed() > LONGEST_WATCH_PAUSE {
            pause = FIRST_WATCH_PAUSE;
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_WATCH_PAUSE);
    }
}

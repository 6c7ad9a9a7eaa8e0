//! Reads, writes and watches the Secret and the webhook configuration.
//!
//! A watch only says when to look. Decisions rest on live reads, and every write carries the
//! resource version that was read, so of several replicas exactly one makes each change.

use std::convert::Infallible;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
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

/// The webhook configuration, if there is one to keep. It is untyped so that an update keeps the
/// fields of later Kubernetes versions.
pub(crate) struct Configuration(Option<DynamicObject>);

impl Configuration {
    pub fn bundles(&self) -> Vec<Vec<u8>> {
        let webhooks = self.0.iter().filter_map(|object| object.data["webhooks"].as_array());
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
    configurations: Api<DynamicObject>,
    settings: Settings,
}

impl Cluster {
    pub fn new(client: Client, settings: &Settings) -> Self {
        let resource = ApiResource::erase::<ValidatingWebhookConfiguration>(&());
        Self {
            secrets: Api::namespaced(client.clone(), &settings.namespace),
            configurations: Api::all_with(client, &resource),
            settings: settings.clone(),
        }
    }

    pub async fn watch(&self, changed: &Notify) -> Infallible {
        let Settings { secret, configuration, inject, .. } = &self.settings;
        tokio::select! {
            never = watch(&self.secrets, secret, changed) => never,
            never = watch(&self.configurations, configuration, changed), if *inject => never,
        }
    }

    pub async fn read_configuration(&self) -> Result<Configuration, Failure> {
        if !self.settings.inject {
            return Ok(Configuration(None));
        }
        let read = self.configurations.get_opt(&self.settings.configuration);
        call("reading the webhook configuration", read).await.map(Configuration)
    }

    pub async fn read_secret(&self) -> Result<Option<Secret>, Failure> {
        call("reading the Secret", self.secrets.get_opt(&self.settings.secret)).await
    }

    pub async fn write_bundles(
        &self,
        configuration: Configuration,
        bundles: Vec<Vec<u8>>,
    ) -> Result<(), Failure> {
        let Some(mut object) = configuration.0 else { return Ok(()) };
        let webhooks = object.data.get_mut("webhooks").and_then(Value::as_array_mut);
        for (webhook, bundle) in webhooks.into_iter().flatten().zip(bundles) {
            if let Some(Value::Object(client)) = webhook.get_mut("clientConfig") {
                client.insert("caBundle".into(), json!(ByteString(bundle)));
            }
        }
        let (name, params) = (&self.settings.configuration, write_params());
        call("writing the CA bundle", self.configurations.replace(name, &params, &object)).await?;
        info!(configuration = name, "wrote the CA bundle");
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

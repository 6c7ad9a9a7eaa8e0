//! A second, slow admission webhook. It keeps a placement in flight after lastcall admitted it.

use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::objects::TENANT_LABEL;
use crate::{Cluster, Named, PATIENCE, from_json, https, unique, until};

/// Holds this test's placements on one node, by any route, until it allows or denies them. The API
/// server gives a held request up after its request timeout, which is 5 s with the fast timings.
pub struct Hold {
    cluster: Cluster,
    node: Node,
    state: Arc<watch::Sender<State>>,
    _webhook: DropGuard,
}

#[derive(Default)]
struct State {
    dry_runs: usize,
    held: Vec<String>,
    allowed: Option<bool>,
}

impl Cluster {
    /// Starts holding placements on the node. Make them in a task of their own.
    pub async fn hold_placements_on(&self, node: &Node) -> Hold {
        let state = Arc::<watch::Sender<State>>::default();
        let allows = {
            let (state, node) = (state.clone(), node.name().to_owned());
            move |request| allows(state.clone(), node.clone(), request)
        };
        let webhook = self.add_placement_webhook(allows).await;
        let hold = Hold { cluster: self.clone(), node: node.clone(), state, _webhook: webhook };
        until("the API server calls the holding webhook", || async {
            hold.dry_run().await;
            hold.state.borrow().dry_runs > 0
        })
        .await;
        hold
    }

    /// Registers a webhook for this test's new pods and bindings, until the guard is dropped.
    /// `allows` gets each review's `request`.
    pub async fn add_placement_webhook<F: Future<Output = bool> + Send + 'static>(
        &self,
        allows: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> DropGuard {
        let rule = json!({
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["CREATE"],
            "resources": ["pods", "pods/binding", "bindings"],
        });
        self.add_webhook(rule, allows).await
    }

    /// The same for any requests. A rule for cluster-scoped objects needs a private cluster.
    pub async fn add_webhook<F: Future<Output = bool> + Send + 'static>(
        &self,
        rule: Value,
        allows: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> DropGuard {
        let respond = move |request| {
            let allowed = allows(request);
            async { json!({"allowed": allowed.await, "status": {"message": "held"}}) }
        };
        self.register("ValidatingWebhookConfiguration", unique("hold"), rule, respond).await
    }

    /// Applies this JSON patch to this test's new pods. Mutating webhooks run in order of name.
    pub async fn add_pod_mutation(&self, name: &str, patch: Value) -> DropGuard {
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
        let patch = ByteString(patch.to_string().into_bytes());
        let response = json!({"allowed": true, "patchType": "JSONPatch", "patch": patch});
        let respond = move |_| std::future::ready(response.clone());
        self.register("MutatingWebhookConfiguration", unique(name), rule, respond).await
    }

    async fn register<F: Future<Output = Value> + Send + 'static>(
        &self,
        kind: &str,
        name: String,
        rule: Value,
        respond: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> DropGuard {
        let address = self.free_address();
        let answer = move |request| review(request, respond.clone());
        let server = https::serve(address, self.plane().pki.acceptor.clone(), answer);

        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "admissionregistration.k8s.io",
            "v1",
            kind,
        ));
        let configuration: DynamicObject = from_json(json!({
            "apiVersion": resource.api_version,
            "kind": kind,
            "metadata": {"name": name},
            "webhooks": [{
                "name": "hold.tests.lastcall.internal",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "NoneOnDryRun",
                "timeoutSeconds": 30,
                "failurePolicy": "Ignore",
                "clientConfig": {
                    "url": format!("https://{address}/"),
                    "caBundle": ByteString(self.ca().into()),
                },
                "namespaceSelector": {"matchLabels": {TENANT_LABEL: self.namespace()}},
                "rules": [rule],
            }],
        }));
        let api = Api::all_with(self.client(), &resource);
        let created = api.create(&PostParams::default(), &configuration).await;
        created.expect("register the holding webhook");

        let (stand_ins, dropped) = (self.running.stand_ins.clone(), CancellationToken::new());
        let guard = dropped.clone().drop_guard();
        self.running.stand_ins.spawn(async move {
            let unregister = async {
                dropped.cancelled().await;
                let api =
                    Api::<DynamicObject>::all_with(stand_ins.plane.admin_client(0), &resource);
                api.delete(&name, &DeleteParams::default()).await
            };
            tokio::select! {
                _ = server => {}
                _ = unregister => {}
            }
        });
        guard
    }
}

impl Hold {
    /// Waits until a placement is held, and gives its pod's name.
    ///
    /// The API server calls lastcall at the same time as this webhook, and does not tell when
    /// lastcall has answered. So this also waits for a few later reviews to pass through both.
    pub async fn arrived(&self) -> String {
        let mut state = self.state.subscribe();
        let arrival = async { state.wait_for(|state| !state.held.is_empty()).await.is_ok() };
        tokio::time::timeout(PATIENCE, arrival).await.expect("a placement reaches the hold");
        for _ in 0..3 {
            self.dry_run().await;
        }
        self.held().remove(0)
    }

    /// The pods whose placements have been held so far.
    pub fn held(&self) -> Vec<String> {
        self.state.borrow().held.clone()
    }

    /// Allows the held placements, and all later ones.
    pub fn allow(&self) {
        self.state.send_modify(|state| state.allowed = Some(true));
    }

    /// Denies the held placements, and all later ones.
    pub fn deny(&self) {
        self.state.send_modify(|state| state.allowed = Some(false));
    }

    async fn dry_run(&self) {
        // The pod does not exist, so this fails, but only after admission.
        let _ = self.cluster.bind_dry_run(&self.cluster.pod().build(), &self.node).await;
    }
}

async fn allows(state: Arc<watch::Sender<State>>, node: String, request: Value) -> bool {
    let object = &request["object"];
    if request["dryRun"] == true {
        state.send_modify(|state| state.dry_runs += 1);
    } else if object["target"]["name"] == node || object["spec"]["nodeName"] == node {
        let pod = object["metadata"]["name"].as_str().unwrap_or_default();
        state.send_modify(|state| state.held.push(pod.to_owned()));
        let mut state = state.subscribe();
        let decided = state.wait_for(|state| state.allowed.is_some()).await;
        return decided.is_ok_and(|state| state.allowed == Some(true));
    }
    true
}

async fn review<F: Future<Output = Value>>(
    request: http::Request<Incoming>,
    respond: impl Fn(Value) -> F,
) -> Result<http::Response<Body>> {
    let review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let request = &review["request"];
    let mut response = respond(request.clone()).await;
    response["uid"] = request["uid"].clone();
    let answer = json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": response,
    });
    let response = http::Response::builder().header(http::header::CONTENT_TYPE, "application/json");
    Ok(response.body(answer.to_string().into())?)
}

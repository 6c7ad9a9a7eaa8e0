//! The webhooks that `make bench` compares lastcall with, on lastcall's own HTTP and TLS stack.
//!
//! `/null` allows everything. `/live` reads the node for each binding, as a plain webhook would.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::routing::post;
use axum::{Json, Router};
use clap::Parser;
use lastcall::http::{BodyBudget, Cause, Listener, Refusal, RefusalCounter, Shutdown};
use lastcall_rules::{Taint, TaintKeys};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

#[derive(Parser)]
struct Arguments {
    address: SocketAddr,
    /// Holds the certificate and its key.
    pem: PathBuf,
}

struct Baseline {
    bodies: BodyBudget,
    client: kube::Client,
    taints: TaintKeys,
}

#[derive(Deserialize)]
struct Review<Object> {
    request: Asked<Object>,
}

#[derive(Deserialize)]
struct Asked<Object> {
    uid: String,
    object: Object,
}

#[derive(Deserialize)]
struct Binding {
    target: Target,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Node {
    spec: NodeSpec,
}

#[derive(Deserialize)]
struct NodeSpec {
    #[serde(default)]
    taints: Vec<Taint>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    api_version: &'static str,
    kind: &'static str,
    response: Decision,
}

#[derive(Serialize)]
struct Decision {
    uid: String,
    allowed: bool,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let Arguments { address, pem } = Arguments::parse();
    let key = rustls::crypto::ring::sign::any_supported_type(&PrivateKeyDer::from_pem_file(&pem)?)?;
    let certified = CertifiedKey::new(vec![CertificateDer::from_pem_file(&pem)?], key);
    let client = kube::Client::try_default().await?;
    let baseline = Baseline { bodies: BodyBudget::default(), client, taints: TaintKeys::default() };
    let routes = Router::new().route("/null", post(null)).route("/live", post(live));

    Listener::bind(Some(address.ip()), address.port())?
        .with_tls(Arc::new(SingleCertAndKey::from(certified)), None)?
        .serve(
            routes.with_state(Arc::new(baseline)),
            Shutdown::default(),
            RefusalCounter::default(),
        )
        .await;
    Ok(())
}

async fn null(
    State(baseline): State<Arc<Baseline>>,
    request: Request,
) -> Result<Json<Answer>, Refusal> {
    let asked: Asked<IgnoredAny> = decode(&baseline, request).await?;
    Ok(answer(asked.uid, true))
}

async fn live(
    State(baseline): State<Arc<Baseline>>,
    request: Request,
) -> Result<Json<Answer>, Refusal> {
    let asked: Asked<Binding> = decode(&baseline, request).await?;
    let read = async {
        let nodes = kube::core::Request::new("/api/v1/nodes");
        let get = nodes.get(&asked.object.target.name, &kube::api::GetParams::default())?;
        anyhow::Ok(baseline.client.request::<Node>(get).await?)
    };
    let node = read.await.map_err(|error| Refusal::new(Cause::Unavailable, error.to_string()))?;
    let open = node.spec.taints.iter().all(|taint| baseline.taints.kind_of(taint).is_none());
    Ok(answer(asked.uid, open))
}

async fn decode<T: DeserializeOwned>(
    baseline: &Baseline,
    request: Request,
) -> Result<Asked<T>, Refusal> {
    let body = baseline.bodies.read(request.into_body(), 8 << 20).await?;
    let review = serde_json::from_slice::<Review<T>>(&body);
    review
        .map(|review| review.request)
        .map_err(|error| Refusal::new(Cause::Malformed, error.to_string()))
}

fn answer(uid: String, allowed: bool) -> Json<Answer> {
    let response = Decision { uid, allowed };
    Json(Answer { api_version: "admission.k8s.io/v1", kind: "AdmissionReview", response })
}

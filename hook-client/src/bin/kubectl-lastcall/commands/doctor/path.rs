//! The way from the API server to the placement gate: configuration, trust, Service and canary.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use lastcall_api::{CANARY_MESSAGE, CANARY_POD, canary_binding};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use serde::de::IgnoredAny;

use super::finding::{Check, Finding, Status};
use super::installation::{Installation, REINSTALL, covers};
use super::{outage, strict};
use crate::cluster::leases::Replicas;
use crate::cluster::{Cluster, code, explain};

pub const CANARY: Check = Check("canary");
const WENT_PAST: &str = "a dry-run binding went past lastcall, so placements are not being checked";

pub async fn check(
    cluster: &Cluster,
    installation: &Installation,
    members: &Replicas,
    canary_namespace: &str,
) -> Vec<Finding> {
    let mut findings = vec![configuration(installation)];
    let is_registered = findings.iter().all(|finding| finding.status == Status::Ok);
    if let Some(service) = installation.service() {
        let (namespace, name) = (&service.namespace, &service.name);
        findings.push(trust(installation, members, &format!("{name}.{namespace}.svc")));
        let check = Check("service");
        findings.push(match cluster.get::<Service, IgnoredAny>(Some(namespace), name).await {
            Ok(Some(_)) => check.ok(format!("{namespace}/{name} exists")),
            Ok(None) => check.failed(format!("Service {namespace}/{name} is missing"), REINSTALL),
            Err(error) => check.unreadable(&error),
        });
    }
    let no_replica = installation.leases.is_ok() && members.serving().next().is_none();
    let explained = no_replica || findings.iter().any(|finding| finding.status == Status::Failed);
    let sent = send_canary(cluster, canary_namespace).await;
    let canary = canary(&sent, canary_namespace, explained);
    // A canary in a critical namespace fails open, so its answer alone does not show the blockage.
    let is_down = canary.message.contains("failed calling webhook")
        || (canary.message == WENT_PAST && is_registered)
        || (no_replica && canary.status != Status::Ok);
    if is_down {
        findings.extend(outage::blockages(installation));
    }
    findings.push(canary);
    findings
}

fn configuration(installation: &Installation) -> Finding {
    let check = Check("webhook");
    let name = match &installation.configuration {
        Ok(Some(configuration)) => configuration.name_any(),
        Ok(None) => {
            return check.failed(
                "the ValidatingWebhookConfiguration is missing, so the API server never asks lastcall",
                REINSTALL,
            );
        }
        Err(error) => return check.unreadable(error),
    };
    let covered = |resource| installation.webhooks().any(|webhook| covers(webhook, resource));
    if let Some(open) = ["pods/binding", "bindings", "pods"].into_iter().find(|r| !covered(r)) {
        return check.failed(format!("{name} was edited, and does not cover {open}"), REINSTALL);
    }
    let fails = if strict::is_strict(installation) { "closed (strict)" } else { "open" };
    check.ok(format!("{name}: placements fail {fails}"))
}

fn trust(installation: &Installation, members: &Replicas, host: &str) -> Finding {
    let check = Check("ca-bundle");
    let fix = format!(
        "caBundle must hold the ca.crt of lastcall's Secret. lastcall writes it (see {}), \
         unless cert-manager's CA injector or you do",
        installation.logs()
    );
    let chains: Vec<_> = members.serving().filter_map(|m| m.info.certificate.as_deref()).collect();
    for webhook in installation.webhooks() {
        let name = &webhook.name;
        let bundle = webhook.client_config.ca_bundle.as_ref().map_or(&[][..], |bundle| &bundle.0);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle).flatten());
        if roots.is_empty() {
            return check.failed(format!("the CA bundle of {name} holds no certificate"), fix);
        }
        let roots = Arc::new(roots);
        if let Err(error) = chains.iter().try_for_each(|chain| verify(&roots, chain, host)) {
            let problem = format!("the CA bundle of {name} does not trust the replicas: {error}");
            return check.failed(problem, fix);
        }
    }
    if chains.is_empty() {
        check.skipped("it is set, but there is no replica's certificate to try it on")
    } else {
        check.ok(format!("trusts the replicas' certificate for {host}"))
    }
}

/// Fails for the causes that would stop the API server too. It accepts more than this verifier
/// does, such as a CA that serves as its own certificate, so the rest is left to the canary.
fn verify(roots: &Arc<RootCertStore>, chain: &str, host: &str) -> Result<()> {
    use rustls::CertificateError::Other;
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which this does not use")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider).build()?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(chain.as_bytes()).flatten().collect();
    let Some((leaf, rest)) = chain.split_first() else { return Ok(()) };
    match verifier.verify_server_cert(
        leaf,
        rest,
        &ServerName::try_from(host)?,
        &[],
        UnixTime::now(),
    ) {
        Ok(_) | Err(rustls::Error::InvalidCertificate(Other(_))) => Ok(()),
        Err(error) => Err(anyhow!(error)),
    }
}

/// The canary is always refused, by lastcall or by something else.
async fn send_canary(cluster: &Cluster, namespace: &str) -> anyhow::Error {
    let pods = Api::<Pod>::namespaced(cluster.kube.clone(), namespace);
    let (dry_run, binding) = (PostParams { dry_run: true, field_manager: None }, canary_binding());
    let sent = pods.create_subresource::<_, IgnoredAny>("binding", CANARY_POD, &dry_run, &binding);
    cluster.call(sent).await.err().unwrap_or_else(|| anyhow!("it was allowed"))
}

fn canary(error: &anyhow::Error, namespace: &str, explained: bool) -> Finding {
    let answer = explain(error);
    if answer.contains(CANARY_MESSAGE) {
        return CANARY.ok("a dry-run binding reached the placement gate");
    }
    if answer.contains(&format!("namespaces \"{namespace}\" not found")) {
        let fix = "create it, or set canaryNamespace to an ordinary namespace";
        return CANARY.failed(format!("its namespace {namespace} does not exist"), fix);
    }
    if answer.contains("because it is being terminated") {
        let fix = "create it again once it is gone, or set canaryNamespace to another namespace";
        return CANARY.failed(format!("its namespace {namespace} is being deleted"), fix);
    }
    if code(error) == Some(403) && answer.contains("cannot create resource") {
        return CANARY.skipped(answer);
    }
    let problem = if code(error) == Some(404) {
        WENT_PAST.into()
    } else {
        format!("a dry-run binding did not reach lastcall: {answer}")
    };
    if explained {
        return CANARY.failed(problem, "this follows from the failures above");
    }
    CANARY.failed(
        problem,
        format!(
            "most likely the API server cannot reach the Service: check its endpoints, network \
             policies and the control plane's firewall (on an overlay network, set hostNetwork). \
             Or namespace {namespace} is exempt. The API server's log has the cause"
        ),
    )
}

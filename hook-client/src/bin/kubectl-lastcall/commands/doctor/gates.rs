//! Whether each gate that the replicas count on is really in the path, and suits the autoscaler.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::ResourceExt;
use lastcall_rules::config::Gates;

use super::finding::{Check, Finding};
use super::installation::{Installation, REINSTALL, covers};
use crate::cluster::autoscalers::Seen;
use crate::cluster::{Cluster, code};

pub async fn check(cluster: &Cluster, installation: &Installation, gates: &Gates) -> Vec<Finding> {
    let Ok(Some(configuration)) = &installation.configuration else { return Vec::new() };
    let registered = |check: Check, is_on: bool, resource: &str, how: String| match (
        is_on,
        installation.webhooks().any(|webhook| covers(webhook, resource)),
    ) {
        (false, _) => check.ok("off"),
        (true, true) => check.ok(how),
        (true, false) => {
            check.failed(format!("it is on, but no webhook covers {resource}"), REINSTALL)
        }
    };
    let limit = humantime::format_duration(gates.let_finish_limit);
    let which = if gates.let_finish_jobs { "jobs and annotated pods" } else { "annotated pods" };
    vec![
        registered(
            Check("deletion-gate"),
            gates.deletion,
            "nodeclaims",
            "on, for Karpenter's NodeClaims".into(),
        ),
        registered(
            Check("let-finish"),
            gates.let_finish,
            "pods/eviction",
            format!("waits for {which}, for up to {limit}"),
        ),
        steering(cluster, installation, &configuration.name_any(), gates.steering).await,
    ]
}

async fn steering(
    cluster: &Cluster,
    installation: &Installation,
    name: &str,
    is_on: bool,
) -> Finding {
    let check = Check("steering");
    if !is_on {
        return check.ok("off");
    }
    let configuration =
        cluster.get::<MutatingWebhookConfiguration, MutatingWebhookConfiguration>(None, name);
    let webhooks = match configuration.await {
        Ok(configuration) => configuration.and_then(|found| found.webhooks).unwrap_or_default(),
        Err(error) => return check.unreadable(&error),
    };
    let consequence = "so a pod that tolerates a closed node's taint can stay Pending";
    let resources = webhooks.iter().flat_map(|webhook| webhook.rules.iter().flatten());
    let resources: Vec<_> = resources.flat_map(|rule| rule.resources.iter().flatten()).collect();
    if let Some(open) = ["nodes", "pods"].into_iter().find(|r| resources.iter().all(|c| c != r)) {
        return check
            .failed(format!("no mutating webhook covers {open}, {consequence}"), REINSTALL);
    }
    // The other webhooks' bundle is tried on the replicas' certificate.
    let trusted = installation.webhooks().next().map(|webhook| &webhook.client_config.ca_bundle);
    if webhooks.iter().any(|webhook| Some(&webhook.client_config.ca_bundle) != trusted) {
        let fix = format!("it must be the validating webhooks' too; see {}", installation.logs());
        return check.failed(format!("its CA bundle differs, {consequence}"), fix);
    }
    check.ok("on, for nodes and new pods")
}

pub fn autoscalers(found: &Result<Vec<Seen>>, gates: &Gates) -> Finding {
    let check = Check("autoscalers");
    let found = match found {
        Ok(found) => found,
        Err(error) => return check.unreadable(error),
    };
    match found.iter().find(|one| one.is_hasty()) {
        Some(hasty) if gates.autoscaler_looks_again => check.warning(
            format!(
                "{hasty} does not look at a node again after its taint, and lastcall counts on that"
            ),
            "set taintGate.autoscalerLooksAgain=false",
        ),
        _ if found.is_empty() => check.ok("none runs as a Deployment here"),
        _ => check.ok(found.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")),
    }
}

pub async fn record(cluster: &Cluster, now: jiff::Timestamp) -> Finding {
    let check = Check("record");
    let fix = format!("the replicas' logs say why; if a CRD or a right is missing, {REINSTALL}");
    let latest = match crate::history::last_written(cluster).await {
        Ok(latest) => latest,
        Err(error) if code(&error).is_some() => return check.unreadable(&error),
        Err(error) => return check.warning(crate::cluster::explain(&error), fix),
    };
    match latest.filter(|latest| *latest > now - 3 * lastcall_api::RECORD_HEARTBEAT) {
        Some(latest) => check.ok(format!("last written at {latest:.0}")),
        None => check.warning("no replica is writing it, so `audit` will have a gap", fix),
    }
}

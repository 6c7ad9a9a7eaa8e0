//! Whether each gate that the replicas count on is really in the path.

use humantime::format_duration;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::ResourceExt;
use lastcall_rules::Config;

use super::finding::{Check, Finding};
use super::installation::{Installation, REINSTALL, covers, fails_closed};
use crate::cluster::Cluster;

pub const DELETION: Check = Check("deletion-gate");
pub const LET_FINISH: Check = Check("let-finish");

/// A webhook by the first part of its name, what it must cover, and whether it must fail closed.
type Need = (&'static str, &'static str, bool);

pub async fn check(
    cluster: &Cluster,
    installation: &Installation,
    config: &Config,
) -> Vec<Finding> {
    let Ok(Some(configuration)) = &installation.configuration else { return Vec::new() };
    if let Some(skew) = installation.other_release() {
        return vec![Check("gates").skipped(skew)];
    }
    let gates = &config.gates;
    // Before Kubernetes 1.28 there are none, and no webhook on nodes or claims may fail closed.
    let has_conditions = installation.webhooks().any(|webhook| webhook.match_conditions.is_some());
    let may_close = has_conditions && !config.audit;
    let evictions: [Need; 2] = [
        ("eviction", "pods/eviction", config.holds_unchecked_evictions("")),
        ("critical-eviction", "pods/eviction", false),
    ];
    let mut deletion =
        vec![("deletion", "nodeclaims/status", false), ("early-deletion", "nodes", false)];
    let mut while_down = "fails open";
    if may_close && config.enforce_on.selects_all() {
        deletion.push(("bounded-deletion", "nodeclaims/status", true));
        while_down = "fails closed until the limit";
    }
    deletion.extend(evictions);
    let cordon = [("cordon", "nodes", false), evictions[0], evictions[1]];
    let taint = [("taint", "nodes", may_close && gates.taint_strict)];

    let which = if gates.let_finish_jobs { "jobs and annotated pods" } else { "annotated pods" };
    let (limit, cordon_limit) = (gates.let_finish_limit, gates.cordon_limit());
    let on_cordons = (cordon_limit != limit)
        .then(|| format!(", or {} after a cordon", format_duration(cordon_limit)));
    let waits = format!(
        "waits for {which}, for up to {}{}",
        format_duration(limit),
        on_cordons.unwrap_or_default()
    );
    let gate = |check: Check, is_on: bool, needs: &[Need], how: &str| match needs
        .iter()
        .find_map(|need| unmet(installation, *need))
    {
        _ if !is_on => check.ok("off"),
        Some(fault) => check.failed(format!("it is on, but {fault}"), REINSTALL),
        None => check.ok(how),
    };
    vec![
        gate(Check("taint-gate"), gates.taint, &taint, "on"),
        gate(Check("cordon-gate"), gates.cordon, &cordon, "on"),
        gate(DELETION, gates.deletion, &deletion, &format!("on, and {while_down}")),
        gate(LET_FINISH, gates.let_finish, &evictions, &waits),
        gate(
            Check("replace-first"),
            gates.replace_first,
            &evictions,
            &format!(
                "waits for a pod's replacement, for up to {}",
                format_duration(gates.replace_first_limit)
            ),
        ),
        steering(
            cluster,
            installation,
            &format!("zzz-{}", configuration.name_any()),
            gates.steering,
        )
        .await,
    ]
}

fn unmet(installation: &Installation, (name, resource, must_close): Need) -> Option<String> {
    let name = format!("{name}.lastcall.internal");
    match installation.webhooks().find(|webhook| webhook.name == name) {
        None => Some(format!("its webhook {name} is missing")),
        Some(webhook) if !covers(webhook, resource) => {
            Some(format!("{name} does not cover {resource}"))
        }
        Some(webhook) if must_close && !fails_closed(webhook) => {
            Some(format!("{name} was changed to fail open"))
        }
        Some(_) => None,
    }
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
    if let Some(open) = ["pods", "jobs"].into_iter().find(|r| resources.iter().all(|c| c != r)) {
        return check.failed(
            format!("no webhook in mutating configuration {name} covers {open}, {consequence}"),
            REINSTALL,
        );
    }
    // The other webhooks' bundle is tried on the replicas' certificate.
    let trusted = installation.webhooks().next().map(|webhook| &webhook.client_config.ca_bundle);
    if webhooks.iter().any(|webhook| Some(&webhook.client_config.ca_bundle) != trusted) {
        let fix = format!("it must be the validating webhooks' too; see {}", installation.logs());
        return check.failed(format!("its CA bundle differs, {consequence}"), fix);
    }
    check.ok("on")
}

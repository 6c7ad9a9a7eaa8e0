//! The pods that are being replaced, and any that were left so.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use lastcall_rules::departures::replacement::is_left_over;
use lastcall_rules::pods::BEING_REPLACED_LABEL;
use lastcall_rules::{Config, Pod};

use super::finding::{Check, Finding};
use crate::cluster::{Cluster, labelled};
use crate::terminal::output::some_of;

const CHECK: Check = Check("hand-overs");

/// `config` is as it is in force.
pub async fn check(cluster: &Cluster, config: &Config, now: Timestamp) -> Finding {
    let mut pods = match cluster.list::<core::Pod, Pod>(None, labelled(BEING_REPLACED_LABEL)).await
    {
        Ok(pods) => pods,
        Err(error) => return CHECK.unreadable(&error),
    };
    pods.retain(|pod| pod.is_being_replaced() && !pod.is_terminating());
    let names = |pods: &[&Pod]| some_of(pods.iter().map(|pod| pod.id()), pods.len());
    let (left, going_on): (Vec<_>, Vec<_>) =
        pods.iter().partition(|pod| is_left_over(config, pod, now));
    match (&left[..], &going_on[..]) {
        ([], []) => CHECK.ok("none"),
        ([], _) => CHECK.ok(format!("being replaced: {}", names(&going_on))),
        _ => CHECK.warning(
            format!("left being replaced, and so running beside a replacement: {}", names(&left)),
            format!("once the replacements are Ready, run `kubectl delete pods -A -l {BEING_REPLACED_LABEL}`"),
        ),
    }
}

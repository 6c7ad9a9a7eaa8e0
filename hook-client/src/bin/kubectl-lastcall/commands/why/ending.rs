//! What ended a pod, where Kubernetes itself says so.

use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use serde_json::Value;

use super::explanation::{Context, Explanation};

const EVENTS_SHOWN: usize = 5;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn with_message(what: &str, source: &Value) -> String {
    match source["message"].as_str().map(|it| it.trim().trim_end_matches('.')) {
        None | Some("") => format!("{what}."),
        Some(message) => format!("{what}: {message}."),
    }
}

/// By the reason of a pod's status, of its condition `DisruptionTarget`, or of an event.
fn words(reason: &str) -> Option<&'static str> {
    Some(match reason {
        "Preempted" | "PreemptionByScheduler" | "PreemptionByKubeScheduler" | "Preempting" => {
            "was preempted by a pod with a higher priority"
        }
        "DeadlineExceeded" => "ran past its activeDeadlineSeconds",
        "Evicted" => "was evicted",
        "EvictionByEvictionAPI" => "was evicted on request",
        "TaintManagerEviction" | "DeletionByTaintManager" => {
            "was deleted because of a taint on its node"
        }
        "Terminated" | "Shutdown" | "NodeShutdown" => "was stopped because its machine shut down",
        "NodeLost" | "DeletionByPodGC" => "was lost with its node",
        _ => return None,
    })
}

/// For a pod that is still stored. A container that was restarted counts too.
pub fn of_pod(pod: &Value) -> Option<String> {
    let status = &pod["status"];
    let is_disruption = |it: &&Value| it["type"] == "DisruptionTarget" && it["status"] == "True";
    let mut sources =
        [status].into_iter().chain(items(&status["conditions"]).filter(is_disruption));
    let by_reason = sources
        .find_map(|it| Some(with_message(&format!("It {}", words(it["reason"].as_str()?)?), it)));
    let mut containers =
        items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
    let by_container = containers.find_map(|container| {
        let ends = [("state", ""), ("lastState", ", and was restarted")];
        let (end, then) = ends
            .into_iter()
            .map(|(state, then)| (&container[state]["terminated"], then))
            .find(|it| it.0["exitCode"].as_i64().is_some_and(|code| code != 0))?;
        let name = container["name"].as_str()?;
        Some(match end["reason"].as_str() {
            Some("OOMKilled") => {
                format!("Its container {name} was killed because it ran out of memory{then}.")
            }
            Some("Unknown") => format!("Its container {name} stopped when its machine did{then}."),
            _ => format!("Its container {name} failed with exit code {}{then}.", end["exitCode"]),
        })
    });
    let refused = || {
        status["reason"]
            .as_str()
            .map(|reason| with_message(&format!("Its kubelet says {reason}"), status))
    };
    by_reason.or(by_container).or_else(refused)
}

/// Why a Job has failed, or a Deployment cannot create pods.
pub fn of_workload(workload: &Value) -> Option<String> {
    let is_failure = |it: &&Value| {
        it["status"] == "True" && (it["type"] == "Failed" || it["type"] == "ReplicaFailure")
    };
    let failure = items(&workload["status"]["conditions"]).find(is_failure)?;
    let what = failure["reason"].as_str().and_then(words).unwrap_or("has failed");
    Some(with_message(&format!("It {what}"), failure))
}

/// For pods that are gone, which `is_wanted` picks by their names. Events last an hour.
pub async fn by_events(
    context: &Context<'_>,
    namespace: Option<&str>,
    is_wanted: impl Fn(&str) -> bool,
    into: &mut Explanation,
) -> Vec<String> {
    let mut said = Vec::new();
    let keep = |event: Value| {
        let (pod, how) =
            (event["involvedObject"]["name"].as_str(), event["reason"].as_str().and_then(words));
        if let Some((pod, how)) =
            pod.filter(|pod| is_wanted(pod)).zip(how).filter(|_| said.len() < EVENTS_SHOWN)
        {
            said.push(with_message(&format!("Pod {pod} {how}"), &event));
        }
        Ok(())
    };
    let of_pods = ListParams::default().fields("involvedObject.kind=Pod");
    into.noting(context.cluster.each::<core::Event, _>(namespace, of_pods, keep).await);
    into.has_events |= !said.is_empty();
    said
}

//! Runs the pods of `helm test` as processes.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::container::Container;
use super::{StandIns, TICK};
use crate::machine::process::Process;

pub async fn follow(stand_ins: Arc<StandIns>) {
    let pods = stand_ins.watch::<Pod>();
    let mut seen = HashSet::new();
    loop {
        tokio::time::sleep(5 * TICK).await;
        for pod in pods.state() {
            let is_test = pod.annotations().get("helm.sh/hook").is_some_and(|hook| hook == "test");
            if is_test && seen.insert(pod.uid()) {
                let (phase, message) = match run(&stand_ins, &pod).await {
                    Ok(status) if status.success() => ("Succeeded", status.to_string()),
                    Ok(status) => ("Failed", status.to_string()),
                    Err(error) => ("Failed", format!("{error:#}")),
                };
                let patch = Patch::Merge(json!({"status": {"phase": phase, "message": message}}));
                let (pods, name) = (stand_ins.api::<Pod>(), pod.name_any());
                if pods.patch_status(&name, &PatchParams::default(), &patch).await.is_err() {
                    seen.remove(&pod.uid());
                }
            }
        }
    }
}

async fn run(stand_ins: &StandIns, pod: &Pod) -> Result<std::process::ExitStatus> {
    let (plane, name) = (&stand_ins.plane, pod.name_any());
    let container = Container {
        pod_name: &name,
        spec: pod.spec.as_ref().context("the pod has no spec")?,
        address: plane.sandbox.subnet.next_pod(),
        api_server: plane.addresses[0],
    };
    let log = plane.sandbox.logs.join(format!("{name}.log"));
    Ok(Process::spawn(container.command(stand_ins).await?, &log)?.exited().await)
}

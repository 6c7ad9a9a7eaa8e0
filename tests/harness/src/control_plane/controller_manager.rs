//! The real controller manager, with only the controllers that tests need.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::ReplicaSet;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;

use super::ControlPlane;
use crate::machine::process::Process;
use crate::{RELEASE, Tool, from_json, until};

const FENCE: &str = "replicas-are-processes.tests.lastcall.internal";

pub async fn start(plane: &ControlPlane, controllers: &str) -> Result<()> {
    let mut command = plane.sandbox.command(Tool::KubeControllerManager.find()?);
    command.arg("--kubeconfig").arg(&plane.admin_kubeconfig);
    command.arg(format!("--controllers={controllers}"));
    command.args(["--secure-port=0", "--leader-elect=false"]);
    command.args(["--kube-api-qps=1000", "--kube-api-burst=1000"]);
    Process::spawn(command, &plane.sandbox.logs.join("kube-controller-manager.log"))?;
    plane.ensure_release_namespace().await;
    fence_off_lastcall(plane.admin_client(0)).await
}

/// A stand-in runs lastcall's Deployment and writes its status. The real controller would put pods
/// on the tests' nodes and write another status, so a webhook without a server stops it early.
async fn fence_off_lastcall(client: Client) -> Result<()> {
    let fence: ValidatingWebhookConfiguration = from_json(json!({
        "metadata": {"name": FENCE},
        "webhooks": [{
            "name": FENCE,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": {"service": {"namespace": RELEASE, "name": "missing"}},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": RELEASE}},
            "rules": [{
                "operations": ["CREATE"],
                "apiGroups": ["apps"],
                "apiVersions": ["v1"],
                "resources": ["replicasets"],
            }],
        }],
    }));
    Api::all(client.clone()).create(&PostParams::default(), &fence).await?;

    let labels = json!({"app": "probe"});
    let pod = json!({"containers": [{"name": "app", "image": "app"}]});
    let probe: ReplicaSet = from_json(json!({"metadata": {"name": "probe"}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }}));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    until("lastcall's Deployment is fenced off", || async {
        let created = Api::namespaced(client.clone(), RELEASE).create(&dry_run, &probe).await;
        created.is_err_and(|error| error.to_string().contains(FENCE))
    })
    .await;
    Ok(())
}

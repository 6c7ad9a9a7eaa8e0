//! `kubectl lastcall doctor`, on installations that work and ones that are broken.

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, Named, RELEASE, User, eventually, refusal, run, until,
};
use serde_json::{Value, json};

use super::assert_exit;

/// The messages and fixes of the checks with this name and status.
pub fn findings(report: &Value, check: &str, status: &str) -> String {
    let checks = report["checks"].as_array().unwrap().iter();
    let matching = checks.filter(|found| found["check"] == check && found["status"] == status);
    matching
        .map(|found| format!("{} {}", found["message"], found["fix"]))
        .collect::<Vec<_>>()
        .join("\n")
}

struct Patient {
    cluster: Cluster,
    auditor: User,
}

impl Patient {
    async fn doctor(&self, flags: &[&str]) -> lastcall_tests::Output {
        let mut command = self.cluster.lastcall_command();
        run(command.arg("doctor").args(flags).env("KUBECONFIG", &self.auditor.kubeconfig)).await
    }

    async fn is_well(&self) {
        assert_exit(&self.doctor(&["--wait=80s"]).await, 0, &["lastcall is working"]);
        self.cluster.wait_until_protecting().await;
    }

    /// Waits until no replica exports `lastcall_protecting 1` and doctor names the cause.
    async fn is_ill(&self, check: &str, cause: &str) -> Value {
        for replica in self.cluster.replicas() {
            until("it stops protecting", || async { !replica.is_protecting().await }).await;
        }
        let output = eventually(&format!("{check} fails with {cause:?}"), || async {
            let output = self.doctor(&["-o", "json"]).await;
            findings(&output.json(), check, "failed").contains(cause).then_some(output)
        })
        .await;
        assert_exit(&output, 1, &[r#""healthy": false"#]);
        output.json()
    }

    fn configurations(&self) -> Api<ValidatingWebhookConfiguration> {
        Api::all(self.cluster.client())
    }
}

#[tokio::test]
async fn doctor_and_the_metric_show_each_way_of_breaking_the_installation() {
    let cluster = Cluster::builder().values(json!({"maxTaintAge": "8s"})).cold().start().await;
    let patient = &Patient { auditor: cluster.user_with_role("lastcall-auditor").await, cluster };

    // A replica names only 20 on its Lease.
    let tainted =
        (0..50).map(|_| patient.cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create());
    let stuck = futures::future::join_all(tainted).await;

    patient.is_well().await;
    the_webhook_configuration_is_deleted(patient).await;
    patient.is_well().await;
    the_ca_bundle_is_wrong(patient).await;
    patient.is_well().await;
    the_service_is_unreachable(patient).await;
    patient.is_well().await;
    the_rbac_is_removed(patient).await;
    patient.is_well().await;
    until("doctor warns of the stuck taint", || async {
        let report = patient.doctor(&["-o", "json"]).await.json();
        let named = findings(&report, "stuck-taints", "warning");
        stuck.iter().any(|node| named.contains(node.name()))
            && findings(&report, "closed-nodes", "ok").contains("none")
    })
    .await;
    for node in &stuck {
        until("why calls the node open", || async {
            let why = patient.cluster.lastcall(&["why", "node", node.name(), "-ojson"]).await;
            why.json()["closed"] == false && why.stdout.contains("older than maxTaintAge")
        })
        .await;
    }
    there_is_no_replica(patient).await;
}

async fn the_webhook_configuration_is_deleted(patient: &Patient) {
    let mut saved = patient.configurations().get(RELEASE).await.unwrap();
    patient.configurations().delete(RELEASE, &DeleteParams::default()).await.unwrap();

    let report = patient.is_ill("webhook", "ValidatingWebhookConfiguration is missing").await;

    assert_eq!(report["namespace"], RELEASE);
    assert!(findings(&report, "canary", "failed").contains("went past lastcall"), "{report}");
    saved.metadata.resource_version = None;
    patient.configurations().create(&PostParams::default(), &saved).await.unwrap();
}

async fn the_ca_bundle_is_wrong(patient: &Patient) {
    let Patient { cluster, .. } = patient;
    // lastcall would repair the bundle at once, so first take that right away.
    let role_api = Api::<ClusterRole>::all(cluster.client());
    let rules = role_api.get(RELEASE).await.unwrap().rules.unwrap();
    let resource = "validatingwebhookconfigurations";
    let mut fewer = rules.clone();
    fewer.retain(|rule| !rule.resources.iter().flatten().any(|name| name == resource));
    let params = PatchParams::default();
    role_api.patch(RELEASE, &params, &Patch::Merge(json!({"rules": fewer}))).await.unwrap();
    let repair = json!({"verb": "update", "group": "admissionregistration.k8s.io", "resource": resource, "name": RELEASE});
    let account = "system:serviceaccount:lastcall:lastcall";
    until("it may not", || async { !cluster.is_allowed(account, repair.clone()).await }).await;
    let right = patient.configurations().get(RELEASE).await.unwrap().webhooks.unwrap();
    let mut wrong = right.clone();
    for webhook in &mut wrong {
        webhook.client_config.ca_bundle = Some(ByteString(cluster.ca().into()));
    }
    let set = async |webhooks| {
        let patch = Patch::Merge(json!({"webhooks": webhooks}));
        patient.configurations().patch(RELEASE, &params, &patch).await.unwrap();
    };
    set(wrong).await;

    patient.is_ill("ca-bundle", "does not trust the replicas").await;

    set(right).await;
    role_api.patch(RELEASE, &params, &Patch::Merge(json!({"rules": rules}))).await.unwrap();
}

async fn the_service_is_unreachable(patient: &Patient) {
    patient.cluster.make_service_unreachable();

    let report = patient.is_ill("canary", "cannot reach the Service").await;

    assert!(findings(&report, "ca-bundle", "ok").contains("trusts"), "{report}");
    patient.cluster.restore_service();
}

async fn the_rbac_is_removed(patient: &Patient) {
    let Patient { cluster, .. } = patient;
    let saved = cluster.temp_dir().join("bindings.json");
    let kinds = "clusterrolebindings,rolebindings";
    let listed = cluster
        .kubectl(&["get", kinds, "-A", "-l", "app.kubernetes.io/name=lastcall", "-ojson"])
        .await;
    let mut bindings = listed.json();
    for binding in bindings["items"].as_array_mut().unwrap() {
        binding["metadata"]["resourceVersion"] = Value::Null;
    }
    std::fs::write(&saved, bindings.to_string()).unwrap();
    cluster.kubectl(&["delete", "--wait=false", "-f", saved.to_str().unwrap()]).await.success();

    patient.is_ill("rbac", "ServiceAccount lastcall may not get nodes").await;

    cluster.kubectl(&["create", "--validate=false", "-f", saved.to_str().unwrap()]).await.success();
}

async fn there_is_no_replica(patient: &Patient) {
    let replicas = patient.cluster.replicas();
    patient.cluster.kill_all_replicas().await;
    patient.is_ill("members", "no replica holds a current Lease").await;
    for replica in replicas {
        assert!(replica.try_metrics().await.is_none());
    }

    patient.cluster.scale(0).await;
    patient.is_ill("deployment", "scaled to 0").await;
}

#[tokio::test]
async fn doctor_lists_closed_nodes_and_denied_pods_and_exposed_network_pods() {
    let cluster = Cluster::shared_strict().await;
    // Only the first 20 of each are listed, and other tests add theirs.
    let name = lastcall_tests::unique("a");
    let node = cluster.node().named(&name).tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
    cluster.create_namespace(&name).await;
    let dns = json!({"metadata": {"labels": {"k8s-app": "kube-dns"}}});
    let critical = cluster.pod().in_namespace("kube-system").with(dns.clone()).create().await;
    let pod = cluster.pod().in_namespace(&name).with(dns).create().await;
    assert!(refusal(cluster.bind(&pod, &node).await).contains("being removed"));
    cluster.event(&pod, "BindingRejected").await;

    let output = cluster.lastcall(&["doctor", "--wait=80s", "-o", "json"]).await;

    assert_exit(&output, 0, &["closed (strict)"]);
    let report = output.json();
    let closed = format!("{name} (taint {CLUSTER_AUTOSCALER_TAINT})");
    assert!(findings(&report, "closed-nodes", "ok").contains(&closed), "{report}");
    assert!(findings(&report, "denied-pods", "warning").contains(pod.name()), "{report}");
    let exposed = findings(&report, "strict", "warning");
    assert!(exposed.contains(&name) && !exposed.contains("kube-system"), "{report}");
    cluster.delete_pod(&critical).await;
}

#[tokio::test]
async fn doctor_does_not_vouch_for_what_it_cannot_see() {
    let cluster = Cluster::shared().await;
    let patient = Patient { auditor: cluster.user(json!([])).await, cluster };

    let elsewhere = patient.cluster.lastcall(&["doctor", "-n", "default"]).await;

    assert_exit(&elsewhere, 1, &["not installed in namespace default"]);
    assert_exit(&patient.doctor(&[]).await, 1, &["skipped  canary", "Cannot tell"]);
}

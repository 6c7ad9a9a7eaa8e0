//! `doctor` on each gate, on the marks that nodes carry, and on what waits while lastcall is down.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule, Role};
use kube::Api;
use kube::api::{EvictParams, Patch, PatchParams};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, Named, RELEASE, User, eventually, refusal, run,
};
use serde_json::{Value, json};

use super::agreement::parked;
use super::assert_exit;
use super::doctor::findings;
use super::scan::{add_node_pool, deploy};

struct Clinic {
    cluster: Cluster,
    auditor: User,
}

impl Clinic {
    /// Waits for the finding, as the chart's role for auditors sees it, and gives the whole report.
    async fn finds(&self, check: &str, status: &str, text: &str) -> Value {
        eventually(&format!("{check} is {status} with {text:?}"), || async {
            let mut command = self.cluster.lastcall_command();
            let output =
                run(command.args(["doctor", "-ojson"]).env("KUBECONFIG", &self.auditor.kubeconfig))
                    .await;
            let report = output.json();
            let is_found = findings(&report, check, status).contains(text);
            assert!(!is_found || status != "failed" || output.code == Some(1), "{output:?}");
            is_found.then_some(report)
        })
        .await
    }

    async fn helm_test_fails(&self, check: &str) {
        assert_exit(&self.cluster.helm(&["test", RELEASE]).await, 1, &["Failed"]);
        let log = std::fs::read_to_string(self.cluster.logs().join("lastcall-doctor.log")).unwrap();
        assert!(log.contains(&format!("FAILED   {check}")), "{log}");
    }
}

fn without(rules: &[PolicyRule], verb: &str, resource: &str) -> Patch<Value> {
    let mut rules = rules.to_vec();
    for rule in rules.iter_mut().filter(|rule| rule.resources == Some(vec![resource.into()])) {
        rule.verbs.retain(|it| it != verb);
    }
    Patch::Merge(json!({"rules": rules}))
}

#[tokio::test]
async fn doctor_checks_every_gate_and_says_what_waits_for_lastcall() {
    let values = json!({"replicaCount": 1, "commitBound": "1s", "letFinish": {"enabled": true}});
    let cluster = Cluster::builder().values(values).start().await;
    let clinic = &Clinic { auditor: cluster.user_with_role("lastcall-auditor").await, cluster };
    clinic.cluster.add_node().await;
    let resting = clinic.cluster.node().with(parked()).create().await;

    clinic.finds("members", "ok", "1 protecting").await;
    let report = clinic.finds("record", "ok", "written").await;

    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().all(|it| it["status"] == "ok"), "{report:#}");
    assert!(!report.to_string().contains(resting.name()), "{report:#}");
    a_webhook_is_missing_or_fails_open(clinic).await;
    a_right_is_missing(clinic).await;
    removers_defeat_it(clinic).await;
    Box::pin(it_is_down_and_then_uninstalled(clinic)).await;
}

async fn a_webhook_is_missing_or_fails_open(clinic: &Clinic) {
    let api = Api::<ValidatingWebhookConfiguration>::all(clinic.cluster.client());
    let right = api.get(RELEASE).await.unwrap().webhooks.unwrap();
    let set = async |webhooks: &[_]| {
        let patch = Patch::Merge(json!({"webhooks": webhooks}));
        api.patch(RELEASE, &PatchParams::default(), &patch).await.unwrap();
    };
    let has_bound = clinic.cluster.minor_version() >= 28;
    for (name, check) in [
        ("taint", "taint-gate"),
        ("cordon", "cordon-gate"),
        ("deletion", "deletion-gate"),
        ("early-deletion", "deletion-gate"),
        ("eviction", "let-finish"),
        ("critical-eviction", "deletion-gate"),
    ]
    .into_iter()
    .chain(has_bound.then_some(("bounded-deletion", "deletion-gate")))
    {
        let (name, mut edited) = (format!("{name}.lastcall.internal"), right.clone());
        edited.retain(|webhook| webhook.name != name);
        set(&edited).await;
        clinic.finds(check, "failed", &format!("webhook {name} is missing")).await;
        if check == "taint-gate" {
            clinic.helm_test_fails(check).await;
        }
    }
    let mut open = right.clone();
    for webhook in &mut open {
        webhook.failure_policy = Some("Ignore".into());
    }
    set(&open).await;
    let report = clinic.finds("let-finish", "failed", "changed to fail open").await;
    assert_eq!(
        findings(&report, "deletion-gate", "failed").contains("bounded-deletion"),
        has_bound
    );
    set(&right).await;
}

async fn a_right_is_missing(clinic: &Clinic) {
    let (cluster, params) = (&clinic.cluster, PatchParams::default());
    let api = cluster.release_api::<Role>();
    let rules = api.get(RELEASE).await.unwrap().rules.unwrap();
    api.patch(RELEASE, &params, &without(&rules, "delete", "leases")).await.unwrap();
    clinic.finds("rbac", "failed", "may not delete leases").await;
    clinic.helm_test_fails("rbac").await;
    api.patch(RELEASE, &params, &without(&rules, "", "")).await.unwrap();

    let api = Api::<ClusterRole>::all(cluster.client());
    let rules = api.get(RELEASE).await.unwrap().rules.unwrap();
    api.patch(RELEASE, &params, &without(&rules, "patch", "nodes")).await.unwrap();
    clinic.finds("rbac", "failed", "may not patch nodes").await;
    let unlabelled = cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
    let labelled = cluster.node().labelled("lastcall.internal/closed", "n1").create().await;
    let report = clinic.finds("node-marks", "failed", "cannot mark closed nodes").await;
    let wrong = findings(&report, "node-marks", "warning");
    assert!(wrong.contains(unlabelled.name()) && wrong.contains(labelled.name()), "{report:#}");
    api.patch(RELEASE, &params, &without(&rules, "", "")).await.unwrap();
    clinic.finds("node-marks", "ok", "fits").await;

    let spoiled =
        cluster.node().with(parked()).annotated("lastcall.internal/closing", "soon").create().await;
    clinic.finds("node-marks", "warning", &format!("cannot be read on {}", spoiled.name())).await;
}

async fn removers_defeat_it(clinic: &Clinic) {
    let cluster = &clinic.cluster;
    deploy(cluster, "karpenter/controller:1.9.0", &[]).await;
    deploy(cluster, "cluster-autoscaler:v1.25.3", &["--max-pod-eviction-time=10m"]).await;
    cluster.node().labelled("kops.k8s.io/instancegroup", "a").create().await;
    cluster.node().labelled("cloud.google.com/gke-nodepool", "a").create().await;
    cluster.node().labelled("eks.amazonaws.com/nodegroup", "a").create().await;
    let pool = add_node_pool(cluster, "30m").await;

    let report = clinic.finds("autoscalers", "warning", "upgrade it to 1.10").await;

    assert!(
        !findings(&report, "autoscalers", "warning").contains("look"),
        "it reads that: {report:#}"
    );
    let deadlines = findings(&report, "deadlines", "warning");
    for said in [
        "after 10m",
        "raise --max-pod-eviction-time",
        "letFinish.cordonLimit=12m",
        &pool,
        "terminationGracePeriod",
    ] {
        assert!(deadlines.contains(said), "no {said:?} in {deadlines}");
    }
    assert!(!deadlines.contains("GKE"), "it waits for as long as lastcall: {deadlines}");
    assert!(!deadlines.contains("EKS"), "lastcall knows its evictions: {deadlines}");

    // A Karpenter that no longer makes the write that the gate holds.
    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    karpenter.disrupt(&machine).await.unwrap();
    cluster.patch_node(&machine.node, json!({"metadata": {"finalizers": null}})).await.unwrap();
    clinic.finds("deletion-gate", "warning", machine.node.name()).await;
}

async fn it_is_down_and_then_uninstalled(clinic: &Clinic) {
    let cluster = &clinic.cluster;
    let node = cluster.add_node().await;
    let job = cluster.pod().annotated("lastcall.internal/let-finish", "true").bind(&node).await;
    cluster.set_phase(&job, "Running").await;
    cluster.cordon(&node).await;
    let why = async || cluster.lastcall(&["why", "node", node.name(), "-ojson"]).await.json();
    let is_closed_and_held =
        |why: Value| (why["closed"] == true, why.to_string().contains("lastcall waits"));
    crate::placements::wait_until_closed(cluster, &node).await;
    lastcall_tests::until("why calls it closed", || async {
        is_closed_and_held(why().await) == (true, true)
    })
    .await;

    cluster.kill_all_replicas().await;

    let report = clinic.finds("members", "failed", "no replica").await;
    assert!(
        refusal(cluster.pods().evict(job.name(), &EvictParams::default()).await)
            .contains("failed calling webhook")
    );
    let waiting = findings(&report, "let-finish", "failed");
    assert!(
        waiting.contains("evictions are waiting")
            && waiting.contains("lastcall.internal/ignore=true"),
        "{report:#}"
    );

    cluster.helm(&["uninstall", RELEASE]).await.success();

    let leases = cluster.kubectl(&["get", "leases", "-n", RELEASE, "-oname"]).await.success();
    assert!(leases.contains("lastcall"), "{leases}");
    assert_eq!(is_closed_and_held(why().await), (false, false));
}

//! `why` for workloads, for what Kubernetes itself ended, and for what others refuse.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use lastcall_tests::{Cluster, KARPENTER_TAINT, Named, Output, from_json, run, unique, until};
use serde_json::json;

use super::assert_exit;
use super::record::wait_for_entry;
use crate::let_finish::{hold_of, running};
use crate::replace_first::Service;

async fn why(cluster: &Cluster, kind: &str, name: &str) -> Output {
    cluster.lastcall(&["why", &format!("{kind}/{name}"), "-n", cluster.namespace()]).await
}

#[tokio::test]
async fn it_says_that_a_job_ran_out_of_memory_was_preempted_or_passed_its_deadline() {
    let cluster = Cluster::shared().await;
    let (node, job) = (cluster.add_node().await, cluster.pod().named("train").job().await);
    let labelled = json!({"metadata": {"labels": {"job-name": "train"}}});
    let killed = json!({"name": "app", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}});
    let preempted =
        json!({"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"});
    for (mut status, cause) in [
        (json!({"containerStatuses": [killed]}), "ran out of memory"),
        (json!({"conditions": [preempted]}), "was preempted"),
        (json!({"reason": "DeadlineExceeded"}), "ran past its activeDeadlineSeconds"),
    ] {
        let pod = running(&cluster, cluster.pod().of_job().with(labelled.clone()), &node).await;
        status["phase"] = "Failed".into();
        cluster.patch_pod_status(&pod, status).await;

        for said in [why(&cluster, "pod", pod.name()).await, why(&cluster, "job", "train").await] {
            assert_exit(&said, 0, &[cause]);
            assert!(!said.stdout.contains("not stepped in"), "{said:?}");
        }
    }

    // A preempted pod is deleted, and so are those of a Job that has passed its deadline.
    let about = json!({"kind": "Pod", "namespace": cluster.namespace(), "name": "train-x7k2m"});
    let event: Event = from_json(
        json!({"metadata": {"name": unique("event")}, "involvedObject": about, "reason": "Preempted"}),
    );
    Api::namespaced(cluster.client(), cluster.namespace())
        .create(&PostParams::default(), &event)
        .await
        .unwrap();
    let condition = |kind| json!({"type": kind, "status": "True", "reason": "DeadlineExceeded"});
    let failed = Patch::Merge(
        json!({"status": {"startTime": "2024-01-01T00:00:00Z", "conditions": [condition("FailureTarget"), condition("Failed")]}}),
    );
    Api::<Job>::namespaced(cluster.client(), cluster.namespace())
        .patch_status(job.name(), &PatchParams::default(), &failed)
        .await
        .unwrap();
    assert_exit(&why(&cluster, "pod", "train-x7k2m").await, 0, &["is gone", "was preempted"]);
    assert_exit(
        &why(&cluster, "job", "train").await,
        0,
        &["3 pods.\nIt ran past its activeDeadlineSeconds", "train-x7k2m was preempted"],
    );
}

#[tokio::test]
async fn it_explains_a_deployment_and_a_stateful_sets_new_pod_before_its_namesake() {
    let cluster = Cluster::shared_with_controllers().await;
    let node = cluster.add_node().await;
    let web = Service::of(&cluster, cluster.pod().named("web"), 1).await;
    web.add_budget(json!({"minAvailable": 1})).await;
    let old = cluster
        .wait_until_running(&cluster.pod().named("db").stateful_set().await, 1)
        .await
        .remove(0);
    cluster.cordon(&node).await;
    assert_eq!(hold_of(&cluster, &old).await, None);
    wait_for_entry(&cluster, &node, "PodEvicted").await;
    let is_new = || async {
        cluster.current_pod(&old).await.is_some_and(|it| it.metadata.uid != old.metadata.uid)
    };
    until("its namesake is there", is_new).await;

    for (kind, name) in [("pod", "db-0"), ("sts", "db")] {
        let said = why(&cluster, kind, name).await.success();
        let (new, earlier) =
            (said.find("db-0 is Pending"), said.find("An earlier pod had its name"));
        assert!(new.is_some() && new < earlier && said.contains("was evicted from"), "{said}");
    }
    assert_exit(
        &why(&cluster, "deploy", "web").await,
        0,
        &[
            "has 1 of 1 pod Ready",
            "With replaceFirst.enabled",
            "A drain would hang",
            web.first[0].name(),
        ],
    );
    assert_exit(&why(&cluster, "deployment", "wbe").await, 4, &["Did you mean web?"]);
}

#[tokio::test]
async fn it_names_another_webhook_that_refuses_and_a_node_pools_budget_that_is_used_up() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let pod = running(&cluster, cluster.pod(), &node).await;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]});
    let _webhook = cluster.add_webhook(rule, |_| async { false }).await;
    cluster.cordon(&node).await;
    let refuses = format!(
        "refuses the eviction of {}/{}: admission webhook \"hold.tests",
        cluster.namespace(),
        pod.name()
    );
    until("it names the webhook", || async {
        why(&cluster, "node", node.name()).await.stdout.contains(&refuses)
    })
    .await;
    let auditor = cluster.user_with_role("lastcall-auditor").await;
    let said = run(cluster.lastcall_command().env("KUBECONFIG", &auditor.kubeconfig).args([
        "why",
        "node",
        node.name(),
    ]))
    .await;
    assert_exit(&said, 0, &["Other webhooks can refuse an eviction too: hold.tests"]);

    let (name, pools) = (unique("pool"), cluster.define("karpenter.sh", "v1", "NodePool").await);
    let pool = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": {"disruption": {"budgets": [{"nodes": "10%"}]}}});
    pools.create(&PostParams::default(), &from_json(pool)).await.unwrap();
    let member = || cluster.node().labelled("karpenter.sh/nodepool", &name);
    let waiting = member().create().await;
    assert!(!why(&cluster, "node", waiting.name()).await.stdout.contains("used up"));
    let held = member().tainted(KARPENTER_TAINT).create().await;
    assert_exit(
        &why(&cluster, "node", waiting.name()).await,
        0,
        &[&format!("1 node at a time, and that is used up by {}", held.name())],
    );
}

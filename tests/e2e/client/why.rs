//! `kubectl lastcall why`.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{EvictParams, Patch, PatchParams};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, KARPENTER_TAINT, Named, Output, Pass, eventually,
    refusal, run, unique, until,
};
use serde_json::{Value, json};

use super::assert_exit;
use crate::clearances::{cleared, cordoned_node};
use crate::placements::wait_until_closed;

const LET_FINISH: &str = "lastcall.internal/let-finish";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

async fn why(cluster: &Cluster, kind: &str, name: &str) -> Output {
    cluster.lastcall(&["why", &format!("{kind}/{name}"), "-n", cluster.namespace()]).await
}

/// Waits until it says this, since the record is a little behind.
async fn says(cluster: &Cluster, kind: &str, name: &str, text: &str) -> Output {
    eventually(&format!("why {kind}/{name} says {text:?}"), || async {
        Some(why(cluster, kind, name).await).filter(|output| output.stdout.contains(text))
    })
    .await
}

/// Makes it a pod that has been running for this long.
pub async fn start(cluster: &Cluster, pod: &Pod, age: Duration) {
    let then = format!("{:.0}", jiff::Timestamp::now() - age);
    let conditions = ["PodScheduled", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": then}));
    let status =
        json!({"status": {"phase": "Running", "startTime": then, "conditions": conditions}});
    cluster
        .pods()
        .patch_status(pod.name(), &PatchParams::default(), &Patch::Merge(status))
        .await
        .unwrap();
}

async fn running(cluster: &Cluster, pod: lastcall_tests::PodBuilder, node: &Node) -> Pod {
    let pod = pod.bind(node).await;
    start(cluster, &pod, Duration::from_mins(10)).await;
    pod
}

async fn apply(cluster: &Cluster, object: Value) {
    let file = cluster.temp_dir().join("object.json");
    std::fs::write(&file, object.to_string()).unwrap();
    let create =
        ["create", "--validate=false", "-n", cluster.namespace(), "-f", file.to_str().unwrap()];
    cluster.kubectl(&create).await.success();
}

#[tokio::test]
async fn it_names_what_closes_a_node_and_whatever_is_in_its_way() {
    let cluster = Cluster::shared_letting_jobs_finish().await;
    let (node, name) = (cluster.add_node().await, unique("train"));
    let of_job = cluster
        .pod()
        .owned_by("Job", &name)
        .with(json!({"metadata": {"labels": {"job-name": name}}}));
    cluster.pod().named(&name).job().await;
    let job = running(&cluster, of_job.annotated(LET_FINISH, "2h"), &node).await;
    let foreign = running(&cluster, cluster.pod().annotated(DO_NOT_DISRUPT, "true"), &node).await;
    let database = running(
        &cluster,
        cluster.pod().with(json!({"metadata": {"labels": {"app": "db"}}})),
        &node,
    )
    .await;
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}});
    apply(&cluster, json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}, "spec": spec})).await;
    cluster.taint(&node, TAINT).await;
    wait_until_closed(&cluster, &node).await;
    let (pods, params) = (cluster.pods(), EvictParams::default());
    assert!(refusal(pods.evict(job.name(), &params).await).contains("eviction held"));
    assert!(refusal(pods.evict(database.name(), &params).await).contains("disruption budget"));

    let output = says(&cluster, "node", node.name(), "Its removal waits").await;

    let waits = format!("{}: lastcall waits for it until", job.name());
    let budget = format!("Disruption budget {}/db allows no eviction", cluster.namespace());
    assert_exit(
        &output,
        0,
        &[&format!("closed by taint {TAINT} since"), "waits for 2 pods", &waits, &budget],
    );
    assert!(!output.stdout.contains("Karpenter"), "this cluster has none: {output:?}");
    assert_exit(&why(&cluster, "pod", database.name()).await, 0, &["is Running", &budget]);
    assert_exit(
        &why(&cluster, "job", &name).await,
        0,
        &["has 1 pod", job.name(), "holds its node", LET_FINISH],
    );
    assert_exit(
        &why(&cluster, "job", &format!("{name}x")).await,
        4,
        &[&format!("Did you mean {name}")],
    );
    let held = format!("{} waits for {}/{} until", node.name(), cluster.namespace(), job.name());
    until("doctor names the job", || async {
        cluster.lastcall(&["doctor"]).await.stdout.contains(&held)
    })
    .await;

    cluster.set_phase(&job, "Succeeded").await;
    pods.evict(foreign.name(), &params).await.unwrap();
    cluster.delete_pod(&foreign).await;

    says(&cluster, "pod", foreign.name(), &format!("was evicted from node {}", node.name())).await;
    says(&cluster, "pod", job.name(), "finished at").await;
    cluster.delete_pod(&job).await;
    assert_exit(
        &why(&cluster, "job", &name).await,
        0,
        &["has 0 pods", "finished at", "had waited"],
    );
}

#[tokio::test]
async fn it_says_that_lastcall_waits_only_where_it_does() {
    let (cluster, audited) =
        tokio::join!(Cluster::shared_letting_jobs_finish(), Cluster::shared_audit());
    let spot = json!({"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"});
    let taint = json!({"key": KARPENTER_TAINT, "effect": "NoSchedule"});
    for (cluster, node, taints, said) in [
        (&cluster, cluster.node(), json!([taint]), "lastcall waits for it"),
        (&cluster, cluster.node(), json!([taint, spot]), "being taken away"),
        (&cluster, cluster.node().labelled("audited", ""), json!([taint]), "outside enforceOn"),
        (
            &cluster,
            cluster.node().annotated("lastcall.internal/ungated", "true"),
            json!([taint]),
            "ungated",
        ),
        (&audited, audited.node(), json!([taint]), "audit mode"),
    ] {
        let node = node.create().await;
        let job = cluster.pod().of_job().tolerating_everything().annotated(LET_FINISH, "true");
        let job = running(cluster, job, &node).await;
        eventually("it is tainted", || async {
            cluster.patch_node(&node, json!({"spec": {"taints": taints}})).await.ok()
        })
        .await;

        for (kind, name) in [("node", node.name()), ("pod", job.name())] {
            let output = why(cluster, kind, name).await;

            assert_exit(&output, 0, &[said]);
            assert_eq!(
                output.stdout.contains("lastcall waits"),
                said.contains("waits"),
                "{output:?}"
            );
        }
    }
}

#[tokio::test]
async fn it_names_an_autoscalers_own_marks_and_events_while_they_count() {
    let cluster = Cluster::shared().await;
    let karpenter = cluster.karpenter().await;
    let node = cluster
        .node()
        .labelled("karpenter.sh/nodepool", "a")
        .annotated(DO_NOT_DISRUPT, "true")
        .create()
        .await;
    let machine = karpenter.adopt(&node).await;
    let marked = running(&cluster, cluster.pod().annotated(DO_NOT_DISRUPT, "30m"), &node).await;
    let about = json!({"kind": "Node", "name": node.name(), "namespace": cluster.namespace()});
    apply(&cluster, json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": "blocked"}, "involvedObject": about,
        "source": {"component": "karpenter"}, "reason": "DisruptionBlocked", "message": "no budget is left",
    })).await;
    let spared = format!(
        "{}: It is annotated {DO_NOT_DISRUPT}, so Karpenter leaves it alone until",
        marked.name()
    );

    let open = why(&cluster, "nodeclaim", machine.claim.name()).await;

    let said = [
        node.name(),
        "Nothing is removing",
        "so Karpenter does not choose it",
        &spared,
        "Karpenter reported DisruptionBlocked: no budget is left",
    ];
    assert_exit(&open, 0, &said);
    karpenter.taint(&machine).await.unwrap();
    assert_exit(&why(&cluster, "node", node.name()).await, 0, &["for 1 pod", &spared]);
    start(&cluster, &marked, Duration::from_hours(7 * 24)).await;
    assert_exit(
        &why(&cluster, "node", node.name()).await,
        0,
        &["No pod stands in the way", "left to Karpenter to evict it"],
    );
    assert_exit(&why(&cluster, "nodeclaim", "no-such-claim").await, 4, &["There is no NodeClaim"]);
}

#[tokio::test]
async fn it_names_the_limit_or_the_deadline_that_ended_a_job() {
    let cluster = Cluster::shared().await;
    let karpenter = cluster.karpenter().await;
    let job = || {
        cluster
            .pod()
            .of_job()
            .tolerating_everything()
            .with(json!({"spec": {"terminationGracePeriodSeconds": 1}}))
    };
    let deadline = "karpenter.sh/nodeclaim-termination-timestamp";
    for (mark, said) in [
        ("true", "ended in time for the remover's deadline"),
        ("8s", "That is letFinish.limit, now 1h"),
    ] {
        let machine = karpenter.launch().await;
        let job = running(&cluster, job().annotated(LET_FINISH, "true"), &machine.node).await;
        karpenter.disrupt(&machine).await.unwrap();
        start(&cluster, &job, Duration::ZERO).await;
        if mark == "true" {
            let end = format!("{:.0}", jiff::Timestamp::now() + Duration::from_secs(8));
            let patch = Patch::Merge(json!({"metadata": {"annotations": {deadline: end}}}));
            karpenter
                .claims
                .patch(machine.claim.name(), &PatchParams::default(), &patch)
                .await
                .unwrap();
        } else {
            let patch = Patch::Merge(json!({"metadata": {"annotations": {LET_FINISH: mark}}}));
            cluster.pods().patch(job.name(), &PatchParams::default(), &patch).await.unwrap();
        }
        assert!(matches!(karpenter.pass(&machine).await, Pass::Held(_)));
        assert_exit(
            &why(&cluster, "nodeclaim", machine.claim.name()).await,
            0,
            &["keeps Karpenter from terminating"],
        );

        until("the job is evicted", || async {
            karpenter.pass(&machine).await;
            cluster.current_pod(&job).await.unwrap().metadata.deletion_timestamp.is_some()
        })
        .await;
        cluster.delete_pod(&job).await;

        let output = says(&cluster, "pod", job.name(), "was evicted").await;
        assert_exit(&output, 0, &[said]);
        assert!(
            !output.stdout.contains("annotate it") && !output.stdout.contains("finished at"),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn it_says_when_a_volume_ties_a_denied_pod_to_the_node() {
    let cluster = Cluster::shared().await;
    let (node, _open) = (cordoned_node(&cluster).await, cluster.add_node().await);
    wait_until_closed(&cluster, &node).await;
    for (key, value, is_tied) in
        [("kubernetes.io/hostname", node.name(), true), ("kubernetes.io/os", "linux", false)]
    {
        let name = cluster.add_volume(key, value).await;
        let pod = cluster.pod().mounting(&name).create().await;
        assert!(refusal(cluster.bind(&pod, &node).await).contains("being removed"));

        let output = says(&cluster, "pod", pod.name(), "denied it a node").await;

        let tie = format!("claim {name} ties it to node {}", node.name());
        assert_eq!(output.stdout.contains(&tie), is_tied, "{output:?}");
    }
}

#[tokio::test]
async fn it_explains_a_pending_pod_and_a_clearance_and_says_when_lastcall_is_not_involved() {
    let cluster = Cluster::shared().await;
    let (closed, open) = (cordoned_node(&cluster).await, cluster.add_node().await);
    let clearance = cleared(&cluster, &closed).await.name.unwrap();
    let (denied, bystander) = (cluster.pod().create().await, cluster.bind_new_pod(&open).await);
    assert!(refusal(cluster.bind(&denied, &closed).await).contains("being removed"));

    assert_exit(
        &says(&cluster, "pod", denied.name(), "denied it").await,
        0,
        &["is Pending", "denied it a node 1 time", &clearance],
    );
    assert_exit(
        &why(&cluster, "node", closed.name()).await,
        0,
        &[&format!("release {clearance}"), "No pod stands in the way"],
    );
    assert_exit(&why(&cluster, "node", open.name()).await, 0, &["Nothing is removing"]);
    assert_exit(&why(&cluster, "pod", bystander.name()).await, 0, &["not stepped in"]);
    for (kind, name) in [("node", open.name()), ("pod", bystander.name())] {
        assert_exit(
            &why(&cluster, kind, &format!("{name}x")).await,
            4,
            &[&format!("Did you mean {name}")],
        );
    }
    assert_exit(&why(&cluster, "nod", "a").await, 2, &["did you mean node/a?"]);

    let reader =
        cluster.user(json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])).await;
    let mut command = cluster.lastcall_command();
    let partial =
        run(command.args(["why", "pod", denied.name()]).env("KUBECONFIG", &reader.kubeconfig))
            .await;
    assert_exit(&partial, 0, &["is Pending", "may be incomplete", "forbidden"]);
}

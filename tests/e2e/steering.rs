//! Steering, with the real scheduler and the real controllers.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, Named, PodBuilder, Route, eventually, from_json,
    refusal, until,
};
use serde_json::{Value, json};

use crate::placements::taint_and_wait;
use crate::reviews::review;

const CLOSED: &str = "lastcall.internal/closed";

async fn label_of(cluster: &Cluster, node: &Node) -> Option<String> {
    cluster.current_node(node).await.labels().get(CLOSED).cloned()
}

fn asking_for(cpus: &str, pod: PodBuilder) -> PodBuilder {
    let container =
        json!({"name": "app", "image": "app", "resources": {"requests": {"cpu": cpus}}});
    pod.with(json!({"spec": {"containers": [container]}}))
}

fn terms_of(pod: &Pod) -> Value {
    let affinity = json!(pod.spec.as_ref().unwrap().affinity);
    affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        .clone()
}

fn requiring(terms: &Value) -> Value {
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    json!({"spec": {"affinity": {"nodeAffinity": required}}})
}

fn scheduling_reason(pod: &Pod) -> Option<String> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == "PodScheduled")?.reason.clone()
}

#[tokio::test]
async fn tolerating_pods_of_every_controller_run_elsewhere_and_only_with_lastcall() {
    let unguarded = Cluster::shared_unguarded().await;
    let (busy, closed) =
        (unguarded.add_node().await, unguarded.node().tainted(TAINT).create().await);
    asking_for("4", unguarded.pod()).bind(&busy).await;
    let pod = asking_for("1", unguarded.pod()).tolerating_everything().schedule().await;
    assert_eq!(unguarded.wait_until_bound(&pod).await, closed.name());

    let cluster = Cluster::shared_with_controllers().await;
    let (busy, closed) = (cluster.add_node().await, cluster.add_node().await);
    asking_for("4", cluster.pod()).bind(&busy).await;
    taint_and_wait(&cluster, &closed, TAINT).await;
    let tolerant = || asking_for("1", cluster.pod()).tolerating_everything();

    tolerant().job().await;
    tolerant().deployment(1).await;
    let template = tolerant().template();
    let spec = json!({"serviceName": "db", "selector": {"matchLabels": template["metadata"]["labels"]}, "template": template});
    let set: k8s_openapi::api::apps::v1::StatefulSet =
        from_json(json!({"metadata": {"name": "db"}, "spec": spec}));
    let sets = kube::Api::namespaced(cluster.client(), cluster.namespace());
    sets.create(&kube::api::PostParams::default(), &set).await.unwrap();

    until("all three run beside the first pod", || async {
        cluster.pods_on(&busy).await.len() == 4
    })
    .await;
    for pod in cluster.pods().list(&ListParams::default()).await.unwrap() {
        assert_eq!(
            cluster.events(&pod, "BindingRejected").await,
            [],
            "none had to be denied first"
        );
    }
    let steered = [("gate", "steering"), ("decision", "changed"), ("reason", "PodSteered")];
    assert!(cluster.metrics().await.count("lastcall_admissions_total", &steered) >= 3);
}

#[tokio::test]
async fn a_pod_that_fits_nowhere_else_is_unschedulable_until_the_node_reopens() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    taint_and_wait(&cluster, &node, TAINT).await;
    let first = label_of(&cluster, &node).await.unwrap();

    let pod = cluster.pod().tolerating_everything().schedule().await;

    let reason = eventually("the scheduler has tried", || async {
        scheduling_reason(&cluster.current_pod(&pod).await?)
    });
    assert_eq!(reason.await, "Unschedulable");
    cluster.patch_node(&node, json!({"metadata": {"labels": {CLOSED: null}}})).await.unwrap();
    assert_eq!(label_of(&cluster, &node).await.as_ref(), Some(&first), "it is put back");
    cluster.untaint(&node, TAINT).await;
    assert_eq!(label_of(&cluster, &node).await, None);
    assert_eq!(cluster.wait_until_bound(&pod).await, node.name());
    cluster.taint(&node, TAINT).await;
    assert_ne!(label_of(&cluster, &node).await.unwrap(), first, "the pod still matches its node");
}

#[tokio::test]
async fn a_pods_own_terms_still_hold() {
    let cluster = Cluster::shared().await;
    let in_zone = |zone: &str| cluster.node().labelled("zone", zone).create();
    let (closed, wanted, _other) = (in_zone("a").await, in_zone("a").await, in_zone("b").await);
    asking_for("4", cluster.pod()).bind(&wanted).await;
    taint_and_wait(&cluster, &closed, TAINT).await;
    let zone = json!({"key": "zone", "operator": "In", "values": ["a"]});
    let name = json!({"key": "metadata.name", "operator": "In", "values": [closed.name()]});
    let own = json!([{"matchExpressions": [zone]}, {"matchFields": [name]}, {}]);

    let pod = asking_for("1", cluster.pod())
        .tolerating_everything()
        .with(requiring(&own))
        .schedule()
        .await;

    assert_eq!(cluster.wait_until_bound(&pod).await, wanted.name());
    let terms = terms_of(&pod);
    assert_eq!(
        (&terms[0]["matchExpressions"][0], &terms[1]["matchFields"], &terms[2]),
        (&zone, &json!([name]), &json!({}))
    );
    let preference = json!([{"weight": 1, "preference": {"matchExpressions": [zone]}}]);
    let preferring =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preference}});
    for affinity in [json!({"podAffinity": {}}), preferring] {
        let pod = cluster
            .pod()
            .tolerating_everything()
            .with(json!({"spec": {"affinity": affinity}}))
            .create()
            .await;
        assert_eq!(terms_of(&pod)[0]["matchExpressions"][0]["key"], CLOSED);
        let (kind, kept) = affinity.as_object().unwrap().iter().next().unwrap();
        let stored = json!(pod.spec.unwrap().affinity);
        assert!(
            kept.as_object().unwrap().iter().all(|(key, value)| stored[kind][key] == *value)
                && stored[kind].is_object()
        );
    }
}

#[tokio::test]
async fn every_other_pod_and_node_is_left_untouched() {
    let (cluster, audited) = tokio::join!(Cluster::shared(), Cluster::shared_audit());
    let (closed, open) = (cluster.add_node().await, cluster.add_node().await);
    taint_and_wait(&cluster, &closed, TAINT).await;
    cluster.cordon(&open).await;
    cluster.taint(&open, "dedicated").await;
    let tolerant = || cluster.pod().tolerating_everything();

    assert_eq!(label_of(&cluster, &open).await, None);
    for pod in [
        cluster.pod(),
        cluster
            .pod()
            .with(json!({"spec": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}})),
        cluster.pod().with(
            json!({"spec": {"tolerations": [{"operator": "Exists", "effect": "PreferNoSchedule"}]}}),
        ),
        cluster.pod().of_daemon_set(),
        tolerant().annotated("lastcall.internal/expendable", "true"),
        tolerant().with(json!({"spec": {"nodeName": open.name()}})),
    ] {
        let pod = pod.create().await;
        assert_eq!(pod.spec.as_ref().unwrap().affinity, None, "{pod:?}");
    }

    let node = audited.node().tainted(TAINT).create().await;
    assert_eq!(label_of(&audited, &node).await, None);
    until("audit mode counts the pod that it would have steered", || async {
        let pod = audited.pod().tolerating_everything().create().await;
        assert_eq!(pod.spec.unwrap().affinity, None);
        audited.metrics().await.count(
            "lastcall_admissions_total",
            &[("decision", "would_change"), ("reason", "PodSteered")],
        ) > 0
    })
    .await;
}

#[tokio::test]
async fn an_object_that_cannot_be_read_passes_unchanged_and_is_counted() {
    let cluster = Cluster::shared().await;
    let replica = &cluster.replicas()[0];
    let https = cluster.https_of(replica).await;
    for (path, resource, object) in [
        ("/steer/pod", "pods", json!({"spec": {"affinity": 7}})),
        ("/steer/node", "nodes", json!({"spec": {"taints": "none"}})),
    ] {
        let answer =
            https.post(path, None, review(resource, "CREATE", "a", &object).to_string()).await;
        assert_eq!(answer.json()["response"], json!({"uid": "review-1", "allowed": true}));
    }
    assert_eq!(
        replica.metrics().await.count("lastcall_admissions_total", &[("reason", "Unreadable")]),
        2
    );
}

#[tokio::test]
async fn with_500_closed_nodes_the_patch_is_bounded_and_with_lastcall_down_nothing_waits() {
    let values = json!({"replicaCount": 1, "steering": {"cordoned": true}});
    let cluster = Cluster::builder().values(values).start().await;
    let avoided = async |pod: PodBuilder| {
        let terms = terms_of(&pod.create().await);
        let of_term = |term: &Value| {
            term["matchExpressions"].as_array().unwrap().last().unwrap()["values"]
                .as_array()
                .unwrap()
                .len()
        };
        terms.as_array().map_or(0, |terms| terms.iter().map(of_term).sum::<usize>())
    };
    let cordoned = cluster.add_node().await;
    cluster.cordon(&cordoned).await;
    until("a cordon is avoided", || async {
        avoided(cluster.pod().tolerating_everything()).await == 1
    })
    .await;
    let meant = json!({"spec": {"tolerations": [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]}});
    assert_eq!(avoided(cluster.pod().with(meant)).await, 0);
    assert!(
        cluster.event(&cordoned, "PodSteered").await.message.unwrap().contains("was steered away")
    );

    stream::iter(1..500)
        .for_each_concurrent(4, |_| async { drop(cluster.node().tainted(TAINT).create().await) })
        .await;
    // A write whose webhook took over its 1 s has no label, and gets one with the next write.
    let unlabelled = ListParams::default().labels(&format!("!{CLOSED}"));
    until("all are avoided", || async {
        for node in cluster.nodes().list(&unlabelled).await.unwrap() {
            cluster.cordon(&node).await;
        }
        avoided(cluster.pod().tolerating_everything()).await == 500
    })
    .await;
    let terms =
        json!(vec![json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]}); 20]);
    assert_eq!(avoided(cluster.pod().tolerating_everything().with(requiring(&terms))).await, 4000);

    cluster.kill_all_replicas().await;
    assert_eq!(avoided(cluster.pod().tolerating_everything()).await, 0);
    cluster.uncordon(&cordoned).await;
}

#[tokio::test]
async fn a_runners_child_job_and_a_drivers_mount_pod_may_land_while_their_workload_remains() {
    let cluster = Cluster::shared_with_controllers().await;
    let (node, other) = (cluster.add_node().await, cluster.add_node().await);
    let account = cluster.user(json!([{"apiGroups": ["", "batch"], "resources": ["pods", "jobs"], "verbs": ["create"]}])).await;
    let runner = cluster.pod().running_as(&account).bind(&node).await;
    let outsider = cluster.pod().running_as(&account).bind(&other).await;
    let driver = cluster
        .pod()
        .running_as(&account)
        .annotated("cluster-autoscaler.kubernetes.io/daemonset-pod", "true");
    let driver = cluster.user_in_pod(&account, &driver.bind(&node).await).await;
    taint_and_wait(&cluster, &node, TAINT).await;
    let pinned_job = async |creator: &Pod| {
        let creator = cluster.user_in_pod(&account, creator).await;
        cluster
            .pod()
            .with(json!({"spec": {"nodeName": node.name()}}))
            .created_by(&creator)
            .job()
            .await
    };

    let stranger = pinned_job(&outsider).await;
    assert!(
        cluster
            .event(&stranger, "FailedCreate")
            .await
            .message
            .unwrap()
            .contains("is being removed")
    );
    let child = pinned_job(&runner).await;
    let of_child = ListParams::default().labels(&format!("job-name={}", child.name()));
    let step = eventually("the child Job has its pod", || async {
        cluster.pods().list(&of_child).await.unwrap().items.pop()
    })
    .await;
    let mount = cluster.pod().created_by(&driver).place(&node, Route::NodeName).await.unwrap();

    for pod in [&runner, &step, &mount] {
        cluster.set_phase(pod, "Succeeded").await;
    }
    let message = refusal(cluster.pod().created_by(&driver).place(&node, Route::NodeName).await);
    assert!(message.contains("is being removed"), "{message}");
}

//! What lastcall reports: events, log lines, audit annotations, metrics and the trail.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::Api;
use kube::api::{ListParams, PostParams};
use lastcall_client::{NodeClearanceSpec, Verdict};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as TAINT, Cluster, Connection, Named, Protocol, RELEASE, Route, Usage,
    refusal, until,
};
use serde_json::{Value, json};

use crate::clearances::{cleared, cordoned_node};
use crate::reviews::{binding_review, create_review, post_placement};

/// The log lines of all replicas that have this field and value.
fn log_lines(cluster: &Cluster, field: &str, value: &str) -> Vec<Value> {
    let logs: String = cluster.replicas().iter().map(lastcall_tests::Replica::logs).collect();
    let lines = logs.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.filter(|line| line[field] == value).collect()
}

#[tokio::test]
async fn kubectl_describe_shows_rejections_on_the_pod_and_verdicts_on_the_node() {
    let cluster = Cluster::shared().await;
    let node = cordoned_node(&cluster).await;
    let blocker = cluster.bind_new_pod(&node).await;
    cluster.clear(&node).await;
    cluster.delete_pod(&blocker).await;
    cleared(&cluster, &node).await;
    let pod = cluster.pod().create().await;
    refusal(cluster.bind_with(&pod, &node, Route::LegacyBinding, json!({})).await);
    cluster.event(&pod, "BindingRejected").await;
    cluster.event(&node, "ScaleDownCleared").await;
    cluster.event(&node, "ScaleDownAborted").await;

    let of_node = cluster.kubectl(&["describe", "node", node.name()]).await.success();
    let of_pod = cluster
        .kubectl(&["describe", "pod", "-n", cluster.namespace(), pod.name()])
        .await
        .success();
    let trail = cluster.kubectl(&["get", "nodeclearances"]).await.success();

    assert!(
        of_node.contains("ScaleDownAborted") && of_node.contains("ScaleDownCleared"),
        "{of_node}"
    );
    assert!(of_pod.contains("BindingRejected"), "{of_pod}");
    let row = trail.lines().find(|row| row.contains(blocker.name())).unwrap();
    assert!([node.name(), "Abort", "PodsPresent"].iter().all(|cell| row.contains(cell)), "{row}");
}

#[tokio::test]
async fn a_denial_is_annotated_logged_and_counted_and_an_allowed_placement_is_quiet() {
    let cluster = Cluster::shared().await;
    let replica = &cluster.replicas()[0];
    let (open, closed) = (cluster.add_node().await, cluster.node().tainted(TAINT).create().await);
    let (https, pod) = (cluster.https_of(replica).await, cluster.pod().create().await);

    post_placement(&https, &binding_review(&pod, open.name())).await;
    for _ in 0..3 {
        let answer = post_placement(&https, &binding_review(&pod, closed.name())).await.json();
        assert_eq!(
            answer["response"]["auditAnnotations"],
            json!({"decision": "denied", "reason": "Tainted", "node": closed.name()})
        );
    }

    let lines = log_lines(&cluster, "pod", &format!("{}/{}", cluster.namespace(), pod.name()));
    assert_eq!(lines.iter().map(|line| &line["decision"]).collect::<Vec<_>>(), ["denied"; 3]);
    let counts = || async {
        cluster.events(&pod, "BindingRejected").await.iter().map(|e| e.count).collect::<Vec<_>>()
    };
    until("the repeats are one event", || async { counts().await == [Some(3)] }).await;
    let metrics = replica.metrics().await;
    assert!(
        metrics
            .count("lastcall_admissions_total", &[("decision", "denied"), ("reason", "Tainted")])
            >= 3
    );
    assert!(metrics.value("lastcall_longest_denial_seconds") > 0.0);
    assert!(!metrics.text.contains(pod.name()) && !metrics.text.contains(closed.name()));
}

#[tokio::test]
async fn a_requesters_text_stays_text() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let mut spec = NodeClearanceSpec::new(node.name());
    spec.requester = Some(format!("evil\n\u{1b}[2J{}", "é".repeat(240)));

    cluster.clear_with(spec).await;

    let message = cluster.event(&node, "ScaleDownAborted").await.message.unwrap();
    assert!(
        message.starts_with("scale-down by evil??[2Jéé") && message.contains("é… was aborted"),
        "{message}"
    );
    assert!(
        log_lines(&cluster, "node", node.name())[0]["requester"]
            .as_str()
            .unwrap()
            .starts_with("evil??[2J")
    );
}

#[tokio::test]
async fn each_lost_pod_is_reported_once_with_its_owner_and_its_nodes_clearance() {
    let cluster = Cluster::builder().values(json!({"history": {"maxCount": 3}})).start().await;
    let (unasked, emptied, drained) =
        (cluster.add_node().await, cordoned_node(&cluster).await, cluster.add_node().await);
    let lost = cluster.pod().owned_by("Job", "report").bind(&unasked).await;
    let agent = cluster.pod().of_daemon_set().bind(&unasked).await;
    cleared(&cluster, &emptied).await;
    let straggler = cluster.bind_new_pod(&drained).await;
    cluster.backdate(&straggler, std::time::Duration::from_secs(120)).await;
    until("the gate clears the drain", || async {
        cluster.untaint(&drained, TAINT).await;
        cluster.taint(&drained, TAINT).await;
        cluster
            .clearances_of(&drained)
            .await
            .iter()
            .any(|c| c.stands() && c.verdict() == Some(Verdict::Safe))
    })
    .await;
    // Every member has seen those verdicts once it has acknowledged something later.
    cleared(&cluster, &emptied).await;

    for node in [&unasked, &emptied, &drained] {
        cluster.delete_node(node).await;
    }

    let message = cluster.event(&lost, "PodLost").await.message.unwrap();
    assert!(message.contains("(Job report)") && message.contains("had no clearance"), "{message}");
    let message = cluster.event(&straggler, "PodLost").await.message.unwrap();
    assert!(message.contains("before its drain had evicted the pod"), "{message}");
    trail_keeps_what_stopped_something(&cluster).await;
    until("all four nodes and both pods are counted and logged", || async {
        let metrics = cluster.metrics().await;
        metrics.count("lastcall_nodes_removed_total", &[]) == 8
            && metrics.count("lastcall_pods_lost_total", &[]) >= 2
            && log_lines(&cluster, "reason", "PodLost").len() >= 2
    })
    .await;
    let metrics = cluster.metrics().await;
    let count = |name, cleared| metrics.count(name, &[("cleared", cleared)]);
    assert_eq!(
        [count("lastcall_pods_lost_total", "false"), count("lastcall_pods_lost_total", "true")],
        [1, 1]
    );
    assert_eq!(
        [
            count("lastcall_nodes_removed_total", "false"),
            count("lastcall_nodes_removed_total", "true")
        ],
        [2, 6]
    );
    assert_eq!(log_lines(&cluster, "reason", "PodLost").len(), 2);
    assert_eq!(cluster.events(&lost, "PodLost").await.len(), 1);
    assert_eq!(cluster.events(&agent, "PodLost").await.len(), 0);
}

/// With room for three, the Safe clearances give way to three refusals of one node.
async fn trail_keeps_what_stopped_something(cluster: &Cluster) {
    let busy = cordoned_node(cluster).await;
    cluster.bind_new_pod(&busy).await;
    for _ in 0..3 {
        cluster.clear(&busy).await;
    }
    let routine = cordoned_node(cluster).await;
    cleared(cluster, &routine).await;
    cluster.delete_node(&routine).await;
    until("the routine one is pruned", || async {
        cluster.clearances_of(&routine).await.is_empty()
    })
    .await;
    assert_eq!(cluster.clearances_of(&busy).await.len(), 3);
    assert_eq!(cluster.replicas()[0].metrics().await.count("lastcall_longest_refusal_run", &[]), 3);
}

#[tokio::test]
async fn floods_of_denials_stay_within_the_event_rate_and_memory() {
    let cluster = Cluster::builder()
        .values(json!({"replicaCount": 1, "logLevel": "warn"}))
        .audit_log()
        .start()
        .await;
    let replica = &cluster.replicas()[0];
    let (https, node) = (cluster.https_of(replica).await, cordoned_node(&cluster).await);
    cleared(&cluster, &node).await;
    let flood = |name: fn(usize) -> String, count: usize| {
        let (https, node, cluster) = (&https, &node, &cluster);
        stream::iter(0..4).for_each_concurrent(None, move |lane| async move {
            let mut connection = Connection::open(https, Protocol::Http1).await;
            for n in (lane..count).step_by(4) {
                let review = create_review(cluster.namespace(), &name(n), node).to_string();
                let (_, answer) = connection.post("/admit/placement", None, review).await.unwrap();
                assert!(answer.contains("(clearance "), "{answer}");
            }
        })
    };
    let writes =
        || cluster.api_calls().iter().filter(|call| call.resource == "events").count() as u64;
    let events = Api::<Event>::namespaced(cluster.client(), cluster.namespace());
    let (memory, began) = (Usage::of(replica.pid()).peak_mib, std::time::Instant::now());

    flood(|_| "one".to_owned(), 10_000).await;
    let counts = || async {
        events
            .list(&ListParams::default().fields("reason=BindingRejected"))
            .await
            .unwrap()
            .iter()
            .map(|e| e.count)
            .collect::<Vec<_>>()
    };
    until("one event counts them all", || async { counts().await == [Some(10_000)] }).await;
    assert!(writes() <= 3 + began.elapsed().as_secs() / 5, "{} writes for one pod", writes());

    flood(|n| format!("pod-{n}"), 5000).await;
    let dropped =
        replica.metrics().await.count("lastcall_events_dropped_total", &[("cause", "queue_full")]);
    let written = writes();
    assert!(
        written <= 20 * (began.elapsed().as_secs() + 1),
        "{written} writes in {:?}",
        began.elapsed()
    );
    assert!(
        dropped + written + 1000 >= 5000,
        "{dropped} dropped and {written} written: more than 1,000 wait"
    );
    assert!(
        Usage::of(replica.pid()).peak_mib - memory <= 16.0,
        "{memory} MiB grew to {}",
        Usage::of(replica.pid()).peak_mib
    );

    // With the queue full and the events API refusing, denials are still answered, and losses counted.
    let roles = Api::<ClusterRole>::all(cluster.client());
    let mut role = roles.get(RELEASE).await.unwrap();
    role.rules
        .as_mut()
        .unwrap()
        .retain(|rule| !rule.resources.iter().flatten().any(|r| r == "events"));
    roles.replace(RELEASE, &PostParams::default(), &role).await.unwrap();
    replica.wait_for_log("cannot write events").await;
    assert!(refusal(cluster.pod().place(&node, Route::Binding).await).contains("(clearance "));
    let doomed = cluster.add_node().await;
    cluster.bind_new_pod(&doomed).await;
    cluster.delete_node(&doomed).await;
    until("the lost pod is counted without its event", || async {
        let metrics = replica.metrics().await;
        metrics.count("lastcall_pods_lost_total", &[]) == 1
            && metrics.count("lastcall_events_dropped_total", &[("cause", "write_failed")]) >= 1
    })
    .await;
}

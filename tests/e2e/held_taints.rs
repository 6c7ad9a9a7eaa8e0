//! The taint gate with autoscalers that come back: it holds, and refuses only as a last resort.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use lastcall_client::Verdict;
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT as AUTOSCALER, Cluster, KARPENTER_TAINT as KARPENTER, Named, Pass,
    Route, eventually, refusal, until,
};
use serde_json::json;
use tokio::time::sleep;

use crate::clearances::wait_until_a_pod_lands;
use crate::deletion_gate::NOBODY;
use crate::taint_gate::{SAFE_TO_EVICT, adding, aged, refusal_of};

/// The API server can hold a binding for longer than the autoscaler retries.
async fn slow_cluster(values: serde_json::Value) -> Cluster {
    let slow = Cluster::builder().api_server_flag("--request-timeout=14s");
    slow.values(json!({"commitBound": "15s"})).values(values).start().await
}

#[tokio::test]
async fn a_recent_pod_refuses_the_taint_only_if_its_owner_would_not_see_it() {
    let (looks_again, does_not) = tokio::join!(Cluster::shared(), Cluster::shared_strict());
    for (cluster, mark, refused) in [
        (&looks_again, "true", false),
        (&looks_again, "on-completion", true),
        (&looks_again, "false", true),
        (&does_not, "true", true),
    ] {
        let node = cluster.add_node().await;
        let job =
            aged(cluster, cluster.pod().of_job().annotated(SAFE_TO_EVICT, mark), &node, 20).await;

        let message = refusal_of(cluster, &node, AUTOSCALER).await;

        assert_eq!(
            message.map(|message| message.contains(job.name())),
            refused.then_some(true),
            "{mark}"
        );
    }
}

#[tokio::test]
async fn an_autoscaler_whose_pod_shows_that_it_does_not_look_again_is_not_trusted_to() {
    let cluster = Cluster::shared().await;
    for (tag, flag, refused) in [
        ("v1.25.3", "--v=4", true),
        ("v1.34.0", "--node-delete-delay-after-taint=0s", true),
        ("v1.34.0", "--v=4", false),
    ] {
        let image = format!("registry.example/autoscaling/cluster-autoscaler:{tag}");
        let nodes = Api::<Node>::all(cluster.program(&image, &[flag]).await);
        let node = cluster.add_node().await;
        let pod = cluster.bind_new_pod(&node).await;

        let (params, taint) = (PatchParams::default(), Patch::Merge(adding(AUTOSCALER)));
        let message = eventually("the taint has its answer", || async {
            match nodes.patch(node.name(), &params, &taint).await {
                Err(kube::Error::Api(status)) if status.code == 409 => None,
                answer => Some(answer.is_err().then(|| refusal(answer))),
            }
        })
        .await;

        assert_eq!(
            message.map(|it| it.contains(pod.name())),
            refused.then_some(true),
            "{tag} {flag}"
        );
    }
}

#[tokio::test]
async fn a_taint_waits_for_a_binding_in_flight_for_as_long_as_the_autoscaler_retries() {
    const OTHER: &str = "example.com/terminating";
    let cluster = slow_cluster(json!({"taints": {"terminating": [AUTOSCALER, OTHER]}})).await;

    let node = cluster.add_node().await;
    let (hold, pod) = (cluster.hold_placements_on(&node).await, cluster.pod().create().await);
    let slow_webhook = async {
        hold.arrived().await;
        sleep(Duration::from_secs(3)).await;
        hold.allow();
    };
    let autoscaler = async {
        hold.arrived().await;
        let message = refusal_of(&cluster, &node, AUTOSCALER).await;
        (message, cluster.node_of(&pod).await)
    };
    let (bound, (), (message, stored_on)) =
        tokio::join!(cluster.bind(&pod, &node), slow_webhook, autoscaler);
    bound.unwrap();
    assert_eq!((message, stored_on.as_deref()), (None, Some(node.name())));
    assert_eq!(cluster.clearances_of(&node).await.len(), 1, "the retries shared it");

    let node = cluster.add_node().await;
    let hold = cluster.hold_placements_on(&node).await;
    let autoscaler = async {
        let pod = hold.arrived().await;
        let message = refusal_of(&cluster, &node, AUTOSCALER).await;
        hold.allow();
        (pod, message.unwrap())
    };
    let (_, (pod, message)) = tokio::join!(cluster.pod().place(&node, Route::Binding), autoscaler);
    assert!(
        message.contains("refused") && message.contains(&format!("{pod} is being placed on")),
        "{message}"
    );
    wait_until_a_pod_lands(&cluster, &node).await;

    let node = cluster.add_node().await;
    let job = aged(&cluster, cluster.pod().of_job(), &node, 20).await;
    assert!(
        refusal_of(&cluster, &node, OTHER).await.unwrap().contains(job.name()),
        "it is not the autoscaler's key"
    );
}

#[tokio::test]
async fn karpenter_is_refused_only_for_a_node_that_it_may_have_judged_empty() {
    let cluster = Cluster::shared().await;
    let (occupied, emptying, settled) =
        (cluster.add_node().await, cluster.add_node().await, cluster.add_node().await);
    aged(&cluster, cluster.pod(), &occupied, 120).await;
    cluster.evict(&aged(&cluster, cluster.pod(), &emptying, 120).await).await;
    aged(&cluster, cluster.pod(), &settled, 20).await;

    cluster.pod().tolerating_everything().bind(&occupied).await;
    assert_eq!(refusal_of(&cluster, &occupied, KARPENTER).await, None);
    assert_eq!(refusal_of(&cluster, &settled, KARPENTER).await, None);
    let newcomer = cluster.bind_new_pod(&emptying).await;
    assert!(refusal_of(&cluster, &emptying, KARPENTER).await.unwrap().contains(newcomer.name()));
}

#[tokio::test]
async fn a_node_that_keeps_receiving_short_pods_is_refused_once_and_then_replaced() {
    let cluster = Cluster::shared().await;
    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    let node = machine.node.clone();
    let attempt = async |node: &Node| {
        let pod = cluster.bind_new_pod(node).await;
        let message = refusal_of(&cluster, node, KARPENTER).await;
        (pod, message)
    };

    let (first, message) = attempt(&node).await;
    assert!(message.unwrap().contains(first.name()));
    assert!(
        refusal_of(&cluster, &node, KARPENTER).await.unwrap().contains(first.name()),
        "a retry"
    );
    assert_eq!(cluster.clearances_of(&node).await.len(), 1, "the retry shared it");
    cluster.set_phase(&first, "Succeeded").await;
    let last = eventually("the taint passes", || async {
        let (pod, message) = attempt(&node).await;
        if message.is_none() {
            return Some(pod);
        }
        cluster.set_phase(&pod, "Succeeded").await;
        None
    })
    .await;

    let aborted = cluster
        .clearances_of(&node)
        .await
        .into_iter()
        .filter(|c| c.verdict() == Some(Verdict::Abort));
    assert_eq!(aborted.count(), 1);
    karpenter.delete_claim(&machine).await;
    assert!(
        matches!(karpenter.pass(&machine).await, Pass::Held(why) if why.contains("has workload"))
    );
    cluster.set_phase(&last, "Succeeded").await;
    assert_eq!(karpenter.terminate(&machine).await, NOBODY);
}

#[tokio::test]
async fn a_pod_that_can_be_read_is_protected_while_lastcall_cannot_write() {
    let cluster = Cluster::start().await;
    let writes = json!({
        "apiGroups": ["lastcall.internal"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["nodeclearances", "nodeclearances/status"],
    });
    let _throttle = cluster.add_webhook(writes, |_| std::future::pending()).await;
    let probe = cluster.add_node().await;
    until("the writes hang", || async {
        let mut spec = lastcall_client::NodeClearanceSpec::new(probe.name());
        spec.timeout_seconds = 1;
        cluster.clear_with(spec).await.name.is_none()
    })
    .await;

    for (key, annotation, value) in
        [(AUTOSCALER, SAFE_TO_EVICT, "false"), (KARPENTER, "karpenter.sh/do-not-disrupt", "true")]
    {
        let node = cluster.add_node().await;
        let pod = cluster.pod().annotated(annotation, value).bind(&node).await;

        let message = refusal_of(&cluster, &node, key).await.unwrap();

        assert!(message.contains("refused") && message.contains(pod.name()), "{message}");
        assert!(
            cluster.event(&node, "ScaleDownAborted").await.message.unwrap().contains(pod.name())
        );
    }

    let karpenter = cluster.karpenter().await;
    let machine = karpenter.launch().await;
    let node = machine.node.clone();
    assert_eq!(refusal_of(&cluster, &node, KARPENTER).await, None);
    karpenter.delete_claim(&machine).await;
    assert!(
        matches!(karpenter.pass(&machine).await, Pass::Held(why) if why.contains("still checking"))
    );
    assert!(refusal(cluster.pod().place(&node, Route::Binding).await).contains("is being removed"));
    assert_eq!(karpenter.terminate(&machine).await, NOBODY);
    until("the termination is reported as unchecked", || async {
        let events = cluster.events(&node, "ScaleDownUnverified").await;
        events.iter().any(|event| event.message.as_ref().unwrap().contains("termination allowed"))
    })
    .await;
}

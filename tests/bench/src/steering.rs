//! How long creating an ordinary pod takes, with steering and without.

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, ListParams, PostParams};
use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, from_json, until};
use serde_json::json;

use crate::ROUNDS;
use crate::report::{Report, Target};
use crate::samples::Samples;

pub async fn measure(cluster: &Cluster, creates: usize, report: &mut Report) {
    let namespaces = [cluster.add_namespace().await, cluster.add_namespace().await];
    turn_steering_off_in(cluster, &namespaces[1]).await;
    let closed = cluster.add_node().await;
    cluster.taint(&closed, CLUSTER_AUTOSCALER_TAINT).await;
    until("pods are steered in one namespace, and not in the other", || async {
        is_steered_in(cluster, &namespaces[0]).await
            && !is_steered_in(cluster, &namespaces[1]).await
    })
    .await;

    let mut rounds = vec![<[Samples; 2]>::default(); ROUNDS];
    for round in &mut rounds {
        for _ in 0..creates {
            let first = rand::random_range(0..2);
            for side in [first, 1 - first] {
                let pod = cluster.pod().in_namespace(&namespaces[side]);
                round[side].time(pod.owned_by("ReplicaSet", "web").create()).await;
            }
        }
    }

    for (side, label) in ["on", "off"].into_iter().enumerate() {
        let medians: Samples = rounds.iter().map(|round| round[side].median()).collect();
        report.note(&format!("create a pod, median ms: steering {label}"), medians.with_range());
    }
    let [on, off] = [0, 1].map(|side| {
        rounds.iter().flat_map(|round| round[side].0.clone()).collect::<Samples>().median()
    });
    report.judge("steering on ÷ off, median", on / off, Target::AtMost(1.05));

    cluster.delete_node(&closed).await;
    for namespace in &namespaces {
        let (pods, all) =
            (Api::<Pod>::namespaced(cluster.client(), namespace), ListParams::default());
        pods.delete_collection(&DeleteParams::default(), &all).await.expect("delete the pods");
    }
}

/// Takes one namespace out of the steering webhooks alone, so that both sides can take turns.
async fn turn_steering_off_in(cluster: &Cluster, namespace: &str) {
    let api = Api::<MutatingWebhookConfiguration>::all(cluster.client());
    let ours = ListParams::default().labels("app.kubernetes.io/name=lastcall");
    let found = api.list(&ours).await.expect("list webhook configurations").items.pop();
    let mut configuration = found.expect("the chart has installed no steering webhook");
    for webhook in configuration.webhooks.iter_mut().flatten() {
        let selector = webhook.namespace_selector.get_or_insert_default();
        selector.match_expressions.get_or_insert_default().push(from_json(
            json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [namespace]}),
        ));
    }
    let replaced = api.replace(configuration.name(), &PostParams::default(), &configuration).await;
    replaced.expect("narrow the steering webhooks");
}

async fn is_steered_in(cluster: &Cluster, namespace: &str) -> bool {
    let pod = cluster.pod().in_namespace(namespace).tolerating_everything().create().await;
    pod.spec.is_some_and(|spec| spec.affinity.is_some())
}

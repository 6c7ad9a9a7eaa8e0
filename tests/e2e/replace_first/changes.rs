//! No pod outlives its Deployment's wishes.

use futures::future::join_all;
use kube::ResourceExt;
use lastcall_tests::{Cluster, Named};
use serde_json::json;

use super::Service;

#[tokio::test]
async fn a_deployment_that_changes_during_a_hand_over_ends_with_exactly_its_pods() {
    let cluster = Cluster::shared_replacing_first().await;
    let node = cluster.add_node().await;
    let new_template = json!({"template": {"metadata": {"labels": {"version": "2"}}}});
    let mut forgetful = new_template.clone();
    forgetful["revisionHistoryLimit"] = 0.into();
    // Each is the change, or what to delete, and the pods that it should end with.
    let cases = [
        (Ok(json!({"replicas": 0})), 0),
        (Ok(json!({"replicas": 3})), 3),
        (
            Ok(
                json!({"replicas": 0, "revisionHistoryLimit": 0, "template": new_template["template"]}),
            ),
            0,
        ),
        (Ok(new_template), 1),
        (Ok(forgetful), 1),
        (Err(["deployment", "--cascade=background"]), 0),
        (Err(["deployment", "--cascade=foreground"]), 0),
        (Err(["deployment", "--cascade=orphan"]), 1),
    ];
    let services = join_all(cases.iter().map(|_| Service::of(&cluster, cluster.pod(), 1))).await;
    cluster.add_node().await;
    cluster.cordon(&node).await;

    join_all(services.iter().zip(cases).map(async |(web, (change, replicas))| {
        // It refuses every eviction, so only the ReplicaSet or the garbage collector can end the pod.
        let is_scaled_up = replicas == 3;
        web.add_budget(json!({"minAvailable": if is_scaled_up { 1 } else { 9 }})).await;
        web.hand_over().await;
        match &change {
            Ok(spec) => web.change(spec.clone()).await,
            Err([kind, cascade]) => {
                let delete =
                    ["delete", kind, web.deployment.name(), cascade, "-n", cluster.namespace()];
                cluster.kubectl(&delete).await.success();
            }
        }
        if let Ok(spec) = change.as_ref().map(|it| it.get("template"))
            && spec.is_some()
            && replicas > 0
        {
            lastcall_tests::until("only the new template is left", || async {
                web.settles_at(1).await[0].labels().contains_key("version")
            })
            .await;
        }
        web.settles_at(replicas).await;
        assert_eq!(web.fewest(), replicas.min(1), "{change:?}");
    }))
    .await;
}

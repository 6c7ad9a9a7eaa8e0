//! lastcall gets its rights only with `replaceFirst`, and can do no more with them than it needs.

use kube::ResourceExt;
use lastcall_tests::{Cluster, Named};
use serde_json::json;

use super::{BEING_REPLACED, Service};
use crate::client::doctor::findings;
use crate::let_finish::hold_of;

const ACCOUNT: &str = "system:serviceaccount:lastcall:lastcall";

#[tokio::test]
async fn its_rights_come_with_it_and_the_admission_policy_confines_them() {
    let (plain, cluster) = (Cluster::shared().await, Cluster::shared_replacing_first().await);
    for right in [
        json!({"verb": "patch", "resource": "pods"}),
        json!({"verb": "get", "group": "apps", "resource": "deployments"}),
        json!({"verb": "list", "group": "policy", "resource": "poddisruptionbudgets"}),
    ] {
        assert!(
            !plain.is_allowed(ACCOUNT, right.clone()).await
                && cluster.is_allowed(ACCOUNT, right).await
        );
    }
    let doctor = cluster.lastcall(&["doctor", "-ojson"]).await.json();
    assert!(findings(&doctor, "replace-first", "ok").contains("up to 5m"), "{doctor:#}");
    if cluster.minor_version() < 30 {
        return assert!(
            findings(&doctor, "admission-policy", "warning").contains("its image included")
        );
    }
    let node = cluster.add_node().await;
    let protected = cluster.pod().annotated("karpenter.sh/do-not-disrupt", "true");
    let web = Service::of(&cluster, protected, 1).await;
    let pod = format!("pod/{}", web.first[0].name());
    let to = |kind: &str| {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "x", "uid": "x", "controller": true});
        json!({"labels": {BEING_REPLACED: "true"}, "ownerReferences": [{"uid": web.first[0].owner_references()[0].uid, "controller": false}, owner]})
    };
    let with = |field: &str, key: &str, value: Option<&str>| {
        let mut metadata = to("Deployment");
        metadata[field][key] = value.into();
        json!({"metadata": metadata})
    };
    let image = json!({"containers": [{"name": "app", "image": "other"}]});
    for (object, patch, refusal) in [
        (&pod, json!({"metadata": to("Deployment")}), None),
        (&pod, json!({"metadata": to("Deployment"), "spec": image}), Some("the spec")),
        (&pod, json!({"metadata": to("StatefulSet")}), Some("the owners")),
        (&pod, with("labels", BEING_REPLACED, None), Some("the owners")),
        (&pod, with("labels", "app", Some("other")), Some("its own label")),
        (&pod, json!({"metadata": {"labels": {BEING_REPLACED: "true"}}}), Some("its own label")),
        (
            &pod,
            with("annotations", "karpenter.sh/do-not-disrupt", None),
            Some("its own annotation"),
        ),
        (&pod, with("annotations", "sidecar", Some("on")), Some("its own annotation")),
        (
            &format!("node/{}", node.name()),
            json!({"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}),
            Some("the spec"),
        ),
    ] {
        let (patch, account) = (patch.to_string(), format!("--as={ACCOUNT}"));
        let arguments = [
            "patch",
            object,
            "-n",
            cluster.namespace(),
            "--dry-run=server",
            "-p",
            &patch,
            &account,
        ];
        let answer = cluster.kubectl(&arguments).await;
        match refusal {
            Some(reason) => assert!(answer.stderr.contains(reason), "{patch}: {answer:?}"),
            None => drop(answer.success()),
        }
    }
}

#[tokio::test]
async fn an_eviction_passes_if_another_webhook_refuses_the_hand_over() {
    let cluster = Cluster::shared_replacing_first().await;
    let (web, _) = Service::cordoned(&cluster, cluster.pod(), json!({})).await;
    let old = &web.first[0];
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]});
    let _webhook = cluster.add_webhook(rule, |_| async { false }).await;
    lastcall_tests::until("it refuses", || async {
        web.annotate(old, "probe", "1").await.is_err()
    })
    .await;

    assert_eq!(hold_of(&cluster, old).await, None);
}

//! Deployments and their pods, and what the API server makes of a hand-over's patches.

use lastcall_rules::Pod;
use lastcall_rules::pods::annotations::Annotations;
use lastcall_rules::pods::deployment::Deployment;
use serde_json::{Value, from_value, json};

use crate::world::time;

pub fn deployment(replicas: usize, max_unavailable: usize, min_ready: i64) -> Deployment {
    let strategy = json!({"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": max_unavailable}});
    let spec = json!({"replicas": replicas, "minReadySeconds": min_ready, "strategy": strategy});
    from_value(json!({"metadata": {"name": "web", "uid": "d"}, "spec": spec})).unwrap()
}

/// Makes the pod one of that Deployment's.
pub fn adopt(pod: &mut Pod) {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "uid": "r", "controller": true});
    pod.metadata.owner_references = vec![from_value(owner).unwrap()];
    pod.metadata.labels.template_hash = Some("1".into());
}

pub fn make_ready(pod: &mut Pod, now: i64) {
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": time(now)});
    pod.status.conditions = vec![from_value(ready).unwrap()];
}

pub fn is_with_its_replica_set(pod: &Pod) -> bool {
    pod.metadata.owner_references.iter().any(|it| it.controller && it.kind == "ReplicaSet")
}

/// A strategic merge patch, as far as these pods need it.
pub fn apply(pod: &mut Pod, patch: &Value) {
    let (metadata, patch) = (&mut pod.metadata, &patch["metadata"]);
    for change in patch["ownerReferences"].as_array().into_iter().flatten() {
        let known = metadata.owner_references.iter().position(|it| change["uid"] == *it.uid);
        match known {
            Some(index) if change["$patch"] == "delete" => {
                drop(metadata.owner_references.remove(index));
            }
            Some(index) => {
                metadata.owner_references[index].controller = change["controller"] == true;
            }
            None => metadata.owner_references.push(from_value(change.clone()).unwrap()),
        }
    }
    let set = |field: &str| {
        let mut map = patch[field].as_object().unwrap().clone();
        map.retain(|_, value| !value.is_null());
        map.insert("pod-template-hash".into(), "1".into());
        Value::Object(map)
    };
    metadata.labels = from_value(set("labels")).unwrap();
    if patch["annotations"].get("karpenter.sh/do-not-disrupt") == Some(&Value::Null) {
        metadata.annotations.do_not_disrupt = None;
    }
    metadata.annotations =
        from_value::<Annotations>(set("annotations")).unwrap().over(metadata.annotations);
}

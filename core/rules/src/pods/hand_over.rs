//! The two patches by which a pod goes from its `ReplicaSet` to its Deployment, and back. Both
//! are strategic merge patches, and apply only to the version of the pod that was read.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::annotations::{DoNotDisrupt, Flag, HAND_OVER_ANNOTATION, HandOver};
use super::deployment::Deployment;
use super::labels::BEING_REPLACED_LABEL;
use super::pod::Pod;

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// Karpenter leaves the pod to lastcall for this much longer than the hold lasts.
const HEAD_START: Duration = Duration::from_secs(5);

/// Why a hand-over is undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undone {
    /// Its Deployment is scaled to 0, or has rolled out another template.
    Spent,
    /// Its Deployment is gone, or no longer allows a hand-over.
    Unwanted,
    CannotCreate,
    Refused,
    Unasked,
}

impl Pod {
    /// The name of its Deployment.
    pub fn deployment(&self) -> Option<&str> {
        let hash = self.metadata.labels.template_hash.as_deref()?;
        let owner = self.controller().filter(|it| &*it.api_version == "apps/v1")?;
        match owner.kind.as_str() {
            "ReplicaSet" => owner.name.strip_suffix(hash)?.strip_suffix('-'),
            "Deployment" => Some(&owner.name),
            _ => None,
        }
    }

    /// The label alone does not say so, since a template may have been copied from such a pod.
    pub fn is_being_replaced(&self) -> bool {
        self.metadata.labels.being_replaced
            && self.controller().is_some_and(|it| it.kind == "Deployment")
            && self.deployment().is_some()
    }

    /// Whether a hand-over has left anything on it that is to be undone.
    pub fn has_hand_over_marks(&self) -> bool {
        let (labels, annotations) = (&self.metadata.labels, self.metadata.annotations);
        self.is_being_replaced() || (labels.being_replaced && annotations.hand_over.is_some())
    }

    /// The `ReplicaSet` stays an owner, so tools that go by a pod's first owner notice nothing.
    /// `heeded` are the annotations that the node's remover goes by.
    pub fn handing_over(
        &self,
        to: &Deployment,
        (since, until): (Timestamp, Timestamp),
        heeded: &[&str],
    ) -> Value {
        let own = self.metadata.annotations;
        let mark = HandOver::new(since, until);
        let mark = HandOver {
            set_do_not_disrupt: heeded.contains(&DO_NOT_DISRUPT) && own.do_not_disrupt.is_none(),
            set_safe_to_evict: heeded.contains(&SAFE_TO_EVICT) && own.safe_to_evict.is_none(),
            ..mark
        };
        let mut annotations = json!({HAND_OVER_ANNOTATION: mark.to_string()});
        if mark.set_do_not_disrupt {
            // It counts from the pod's start.
            let age = until.duration_since(self.has_run_for(0).unwrap_or(since)).unsigned_abs();
            annotations[DO_NOT_DISRUPT] = format!("{}s", (age + HEAD_START).as_secs()).into();
        }
        if mark.set_safe_to_evict {
            annotations[SAFE_TO_EVICT] = "true".into();
        }
        let replica_set = json!({"uid": self.controller().map(|it| &it.uid), "controller": false});
        let owners =
            json!([replica_set, controller("Deployment", &to.metadata.name, &to.metadata.uid)]);
        json!({"metadata": {
            "resourceVersion": self.metadata.resource_version,
            "labels": {BEING_REPLACED_LABEL: "true"},
            "annotations": annotations,
            "$setElementOrder/ownerReferences": owners_in_order(&owners),
            "ownerReferences": owners,
        }})
    }

    /// The annotation stays, and keeps the pod from being handed over again and again. One that
    /// is spent goes to no `ReplicaSet`, so the garbage collector deletes it. Its own may be deleted
    /// at this very moment, and the collector would then take that owner away and leave an orphan.
    pub fn handing_back(&self, why: Undone, now: Timestamp) -> Value {
        let (own, is_spent) = (self.metadata.annotations, why == Undone::Spent);
        let mark = own.hand_over.unwrap_or(HandOver::new(now, now));
        let mut annotations =
            json!({HAND_OVER_ANNOTATION: HandOver::new(mark.since(), now).to_string()});
        if mark.set_do_not_disrupt
            && matches!(own.do_not_disrupt, Some(DoNotDisrupt::ForSeconds(_)))
        {
            annotations[DO_NOT_DISRUPT] = Value::Null;
        }
        if mark.set_safe_to_evict && own.safe_to_evict == Some(Flag::True) {
            annotations[SAFE_TO_EVICT] = Value::Null;
        }
        let mut patch = json!({"metadata": {
            "resourceVersion": self.metadata.resource_version,
            "labels": {BEING_REPLACED_LABEL: null},
            "annotations": annotations,
        }});
        if let Some(deployment) = self.controller().filter(|_| self.is_being_replaced()) {
            let hash = self.metadata.labels.template_hash.as_deref().unwrap_or_default();
            let name = format!("{}-{hash}", deployment.name);
            let mut owners = self.metadata.owner_references.iter();
            let replica_set = owners.find(|it| it.kind == "ReplicaSet" && it.name == name);
            // No ReplicaSet has the pod's own UID. If its own was deleted, it should have gone too.
            let uid = replica_set.filter(|_| !is_spent).map_or(&*self.metadata.uid, |it| &it.uid);
            let former = [deployment].into_iter().chain(replica_set.filter(|_| is_spent));
            patch["metadata"]["ownerReferences"] =
                std::iter::once(controller("ReplicaSet", &name, uid))
                    .chain(former.map(|it| json!({"uid": it.uid, "$patch": "delete"})))
                    .collect();
        }
        patch
    }
}

fn controller(kind: &str, name: &str, uid: &str) -> Value {
    json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true})
}

/// Without this, a new owner would come first.
fn owners_in_order(owners: &Value) -> Value {
    owners.as_array().into_iter().flatten().map(|it| json!({"uid": it["uid"]})).collect()
}

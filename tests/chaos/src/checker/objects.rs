//! The checker's own reading of pods, nodes, claims and clearances, written from the docs and
//! sharing no code with lastcall.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

pub const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";
/// On a pod that was created in the name of another pod on its node.
pub const COMPANION_LABEL: &str = "companion";
/// Gives a pod its [`Role`].
pub const ROLE_LABEL: &str = "role";
/// Makes a pod part of a [`Service`].
pub const FLOOR_LABEL: &str = "floor";
pub const BEING_REPLACED_LABEL: &str = "lastcall.internal/being-replaced";
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Change {
    Added,
    Modified,
    Deleted,
}

/// One write that etcd stored.
#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub revision: u64,
    /// When the watch delivered it. Only revisions order events.
    pub seen: Timestamp,
    pub change: Change,
    pub name: String,
    pub uid: String,
    pub object: Object,
}

#[derive(Clone, Debug, Serialize)]
pub enum Object {
    Pod(Pod),
    Node {
        closed: bool,
        /// The second in which the deletion gate began to evict the pinned pods.
        evicting: Option<i64>,
    },
    /// `drained` says that Karpenter's last write before the termination has been stored.
    Claim {
        node: String,
        drained: bool,
    },
    Clearance(Clearance),
}

#[derive(Clone, Debug, Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Pod {
    pub node: String,
    pub arrived: i64,
    pub unsafe_to_evict: bool,
    pub evictable_once_done: bool,
    pub resists_karpenter: bool,
    /// Karpenter knows nothing of priorities or of lastcall's annotations.
    pub occupies: bool,
    pub companion: bool,
    pub selects_its_node: bool,
    pub has_controller: bool,
    pub tolerates_cordon: bool,
    pub role: Option<Role>,
    pub service: Option<Service>,
    pub succeeded: bool,
    pub deleting: bool,
    dispensable: bool,
    stuck_after: Option<i64>,
}

/// What a pod is to its Deployment.
#[derive(Clone, Debug, Serialize)]
pub struct Service {
    pub deployment: String,
    pub floor: usize,
    pub is_ready: bool,
    pub is_handed_over: bool,
}

/// Of a pod that runs before its node is drained, and that only an eviction deletes unfinished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Role {
    Job,
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Asker {
    Caller,
    TaintGate,
    CordonGate,
    DeletionGate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Verdict {
    Safe,
    Abort,
    Gone,
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Clearance {
    pub node: String,
    pub node_uid: Option<String>,
    pub created: i64,
    pub ttl: i64,
    pub gate: Option<Gate>,
    pub verdict: Option<Verdict>,
    pub reason: String,
    pub ended: Option<i64>,
    /// The name of the pod whose landing ended it.
    pub revoked_by: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gate {
    pub remover: Remover,
    pub asked_at: i64,
    pub window: i64,
}

/// What the remover does once the write that a gate holds is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Remover {
    Terminates,
    LooksAgain,
    Drains,
    DrainsUnderGate,
    ListsPods,
    CallsCloud,
}

impl Event {
    /// `None` if the object lacks something that the API server always sets.
    pub fn read(change: Change, object: &Value, seen: Timestamp) -> Option<Self> {
        let metadata = &object["metadata"];
        Some(Self {
            revision: metadata["resourceVersion"].as_str()?.parse().ok()?,
            seen,
            change,
            name: metadata["name"].as_str()?.to_owned(),
            uid: metadata["uid"].as_str()?.to_owned(),
            object: match object["kind"].as_str()? {
                "Pod" => Object::Pod(Pod::read(object)?),
                "Node" => Object::Node {
                    closed: is_cordoned_or_tainted(&object["spec"]),
                    evicting: evicting(metadata),
                },
                "NodeClaim" => Object::Claim {
                    node: object["status"]["nodeName"].as_str().unwrap_or_default().to_owned(),
                    drained: items(&object["status"]["conditions"]).any(|c| c["type"] == "Drained"),
                },
                "NodeClearance" => Object::Clearance(Clearance::read(object)?),
                _ => return None,
            },
        })
    }

    /// The name of the node that it concerns, which is empty for a pod that has none.
    pub fn node(&self) -> &str {
        match &self.object {
            Object::Pod(pod) => &pod.node,
            Object::Node { .. } => &self.name,
            Object::Claim { node, .. } => node,
            Object::Clearance(clearance) => &clearance.node,
        }
    }
}

impl Pod {
    fn read(pod: &Value) -> Option<Self> {
        let (metadata, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
        let annotations = &metadata["annotations"];
        let of_daemon_set =
            |owner: &Value| owner["controller"] == true && owner["kind"] == "DaemonSet";
        let scheduled = items(&status["conditions"])
            .find(|condition| condition["type"] == "PodScheduled" && condition["status"] == "True");
        let is_over_or_static = status["phase"] == "Succeeded"
            || status["phase"] == "Failed"
            || annotations["kubernetes.io/config.mirror"].is_string();
        let grace = spec["terminationGracePeriodSeconds"].as_i64().unwrap_or(30);
        Some(Self {
            node: spec["nodeName"].as_str().unwrap_or_default().to_owned(),
            arrived: second(
                scheduled.map_or(&metadata["creationTimestamp"], |c| &c["lastTransitionTime"]),
            )?,
            unsafe_to_evict: annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"]
                == "false",
            evictable_once_done: annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"]
                == "on-completion",
            occupies: !(is_over_or_static
                || metadata["deletionTimestamp"].is_string()
                || items(&metadata["ownerReferences"]).any(|owner| owner["kind"] == "DaemonSet")),
            resists_karpenter: annotations["karpenter.sh/do-not-disrupt"] == "true"
                || tolerates(spec, KARPENTER_TAINT),
            companion: metadata["labels"][COMPANION_LABEL].is_string(),
            selects_its_node: spec["nodeSelector"]["kubernetes.io/hostname"].is_string(),
            has_controller: items(&metadata["ownerReferences"]).any(|o| o["controller"] == true),
            tolerates_cordon: tolerates(spec, CORDON_TAINT),
            role: match metadata["labels"][ROLE_LABEL].as_str() {
                Some("job") => Some(Role::Job),
                role => role.map(|_| Role::Service),
            },
            service: metadata["labels"][FLOOR_LABEL].as_str().and_then(|floor| {
                Some(Service {
                    deployment: metadata["labels"]["app"].as_str()?.to_owned(),
                    floor: floor.parse().ok()?,
                    is_ready: items(&status["conditions"])
                        .any(|c| c["type"] == "Ready" && c["status"] == "True"),
                    is_handed_over: metadata["labels"][BEING_REPLACED_LABEL].is_string(),
                })
            }),
            succeeded: status["phase"] == "Succeeded",
            deleting: metadata["deletionTimestamp"].is_string(),
            dispensable: is_over_or_static
                || annotations["cluster-autoscaler.kubernetes.io/daemonset-pod"] == "true"
                || annotations["lastcall.internal/expendable"] == "true"
                || items(&metadata["ownerReferences"]).any(of_daemon_set)
                || spec["priority"].as_i64().is_some_and(|priority| priority < -10),
            stuck_after: second(&metadata["deletionTimestamp"]).map(|deleted| deleted + grace + 30),
        })
    }

    pub fn is_workload(&self, now: Timestamp) -> bool {
        !self.dispensable && self.stuck_after.is_none_or(|stuck| now.as_second() <= stuck)
    }
}

impl Clearance {
    pub fn asker(&self) -> Asker {
        match self.gate.map(|gate| gate.remover) {
            None => Asker::Caller,
            Some(Remover::ListsPods) => Asker::CordonGate,
            Some(Remover::CallsCloud) => Asker::DeletionGate,
            Some(_) => Asker::TaintGate,
        }
    }

    fn read(clearance: &Value) -> Option<Self> {
        let (spec, status) = (&clearance["spec"], &clearance["status"]);
        let created = second(&clearance["metadata"]["creationTimestamp"])?;
        let gate = match &spec["taintGate"] {
            Value::Null => None,
            gate => Some(Gate {
                remover: match gate["followUp"].as_str() {
                    Some("SecondLook") => Remover::LooksAgain,
                    Some("DeletionGate") => Remover::DrainsUnderGate,
                    Some("PodList") => Remover::ListsPods,
                    Some("Termination") => Remover::CallsCloud,
                    _ if gate["taintKey"] == KARPENTER_TAINT => Remover::Drains,
                    _ => Remover::Terminates,
                },
                asked_at: gate["askedAtSecond"].as_i64().unwrap_or(created),
                window: gate["windowSeconds"].as_i64()?,
            }),
        };
        Some(Self {
            node: spec["nodeName"].as_str()?.to_owned(),
            node_uid: spec["nodeUID"].as_str().map(str::to_owned),
            created,
            ttl: spec["ttlSeconds"].as_i64()?,
            gate,
            verdict: match status["verdict"].as_str() {
                None => None,
                Some("Safe") => Some(Verdict::Safe),
                Some("Abort") => Some(Verdict::Abort),
                Some("Gone") => Some(Verdict::Gone),
                Some("Unknown") => Some(Verdict::Unknown),
                Some(_) => return None,
            },
            reason: status["reason"].as_str().unwrap_or_default().to_owned(),
            ended: second(&status["endedAt"]),
            revoked_by: status["revokedBy"]["name"].as_str().map(str::to_owned),
        })
    }
}

/// For a taint with no value, and the effect `NoSchedule`.
fn tolerates(spec: &Value, key: &str) -> bool {
    items(&spec["tolerations"]).any(|toleration| {
        let unset_or =
            |field: &str, to: &str| toleration[field].is_null() || toleration[field] == to;
        unset_or("key", key) && unset_or("effect", "NoSchedule") && unset_or("value", "")
    })
}

fn evicting(metadata: &Value) -> Option<i64> {
    let stamp = metadata["annotations"]["lastcall.internal/closing"].as_str()?;
    let stamp: Value = serde_json::from_str(stamp).ok()?;
    Some(stamp["evicting"].as_str()?.parse::<Timestamp>().ok()?.as_second())
}

fn is_cordoned_or_tainted(spec: &Value) -> bool {
    spec["unschedulable"] == true
        || items(&spec["taints"])
            .any(|t| t["key"] == AUTOSCALER_TAINT || t["key"] == KARPENTER_TAINT)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn second(time: &Value) -> Option<i64> {
    time.as_str()?.parse().ok().map(Timestamp::as_second)
}

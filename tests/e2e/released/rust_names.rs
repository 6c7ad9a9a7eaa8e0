//! The Rust client's public names and types. The compiler checks most of this.
//! `hook-client/go/released_test.go` does the same for Go.

use std::fmt::{Debug, Display};
use std::hash::Hash;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResourceExt, Resource};
use lastcall_client::{
    Ack, BlockingPod, Client, Error, NodeClearance, NodeClearanceSpec, NodeClearanceStatus,
    Outcome, PodState, Reason, TaintGate, Verdict,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

macro_rules! has_fields {
    ($owner:ty { $($field:ident: $kind:ty),* $(,)? }) => {
        $(const _: fn($owner) -> $kind = |owner| owner.$field;)*
    };
}

macro_rules! implements {
    ($($kind:ty),*: $($bounds:tt)*) => {
        const _: () = {
            const fn check<T: $($bounds)*>() {}
            $(check::<$kind>();)*
        };
    };
}

has_fields!(NodeClearance { spec: NodeClearanceSpec, status: Option<NodeClearanceStatus> });
has_fields!(NodeClearanceSpec {
    node_name: String, node_uid: Option<String>, requester: Option<String>,
    timeout_seconds: i32, ttl_seconds: i32, taint_gate: Option<TaintGate>,
});
has_fields!(TaintGate {
    taint_key: String,
    taint_value: String,
    node_resource_version: String,
    window_seconds: i32,
    advisory: bool,
});
has_fields!(NodeClearanceStatus {
    verdict: Option<Verdict>, reason: Option<Reason>, message: Option<String>,
    node_uid: Option<String>, pods: Vec<BlockingPod>, pod_count: Option<i32>, acks: Vec<Ack>,
    ended_at: Option<Time>,
});
has_fields!(BlockingPod { namespace: String, name: String, uid: Option<String>, state: PodState });
has_fields!(Ack {
    member: String, rule: String, warm: bool, in_flight: Vec<BlockingPod>, in_flight_count: i32,
    in_flight_resists_drain: bool,
});
has_fields!(Outcome {
    name: Option<String>, node_name: String, node_uid: Option<String>, verdict: Verdict,
    reason: Reason, message: String, pods: Vec<BlockingPod>, pod_count: i32,
});

implements!(Client: Clone + Send + Sync);
implements!(Error: std::error::Error + Send + Sync);
implements!(Outcome: Clone + Debug + Serialize);
implements!(NodeClearance: Resource + CustomResourceExt + Clone + Serialize + DeserializeOwned);
implements!(Verdict, Reason: Copy + Debug + Display + Eq + Hash + Serialize + DeserializeOwned);
implements!(NodeClearanceSpec: Clone + Debug + Eq + Serialize + DeserializeOwned);
implements!(NodeClearanceStatus: Clone + Debug + Default + PartialEq + DeserializeOwned);
implements!(Ack, BlockingPod, PodState, TaintGate: Clone + Debug + Default + Eq + Serialize);
implements!(BlockingPod: Display);

const _: fn(kube::Client) -> Client = Client::new;
const _: fn(&str, NodeClearanceSpec) -> NodeClearance = NodeClearance::new;
const _: fn(&NodeClearance) -> Option<Verdict> = NodeClearance::verdict;
const _: fn(&NodeClearance) -> bool = NodeClearance::stands;
const _: [fn(Box<kube::Error>) -> Error; 3] = [Error::Create, Error::Watch, Error::Release];
const _: fn(String) -> [Error; 4] =
    |text| [Error::Invalid(text), Error::NotInstalled, Error::TimedOut, Error::Cancelled];
const _: fn(Client) = |client| {
    fn gives<T>(_: impl Future<Output = Result<T, Error>> + Send) {}
    gives::<Outcome>(client.clear(NodeClearanceSpec::new("node-a")));
    gives::<bool>(client.release("a-clearance"));
};
/// A user's `match` on these needs no wildcard, so a new variant would break it.
const _: fn(Verdict, PodState) = |verdict, state| {
    let (Verdict::Safe | Verdict::Abort | Verdict::Gone | Verdict::Unknown) = verdict;
    let (PodState::Bound | PodState::InFlight) = state;
};

#[test]
fn every_released_reason_is_stored_and_shown_under_its_name() {
    macro_rules! named {
        ($($reason:ident)*) => { [$((Reason::$reason, stringify!($reason))),*] };
    }
    for (reason, name) in named!(
        NodeEmpty NoMissedPods PodsPresent PlacementInFlight NodeOpen NodeNotFound NodeReplaced
        AcksMissing NotWarm RulesDiffer ApiFailed TooManyClearances SpecChanged NoAnswer Ended Other
    ) {
        assert_eq!((json!(reason), reason.to_string()), (json!(name), name.to_owned()));
    }
}

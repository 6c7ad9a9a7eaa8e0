//! The rules' conclusions as a clearance's status, including the words for people.

use std::fmt::Write;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use lastcall_api::{
    BlockingPod, ClearanceKind, NodeClearanceSpec, NodeClearanceStatus, PARTIAL_ACK, PodState,
    Reason, Verdict,
};
use lastcall_rules::PodId;
use lastcall_rules::nodes::identity::{Match, near_matches};
use lastcall_rules::protocol::life::Conclusion;
use lastcall_rules::protocol::verdict::{Ack, Finding, Moot, PODS_NAMED, PodList, Shortfall};

use super::Workers;
use crate::cluster::SharedMember;
use crate::cluster::nodes::{self, Wanted};

const PODS_IN_MESSAGE: usize = 3;
const DOCTOR: &str = "if this lasts, run `kubectl lastcall doctor`";

/// The fields that end a clearance.
pub fn ended(landed: Option<PodId>) -> NodeClearanceStatus {
    let mut status = NodeClearanceStatus::default();
    status.ended_at = Some(Time(Timestamp::now()));
    status.revoked_by = landed
        .and_then(|pod| blocking(&PodList { named: vec![pod], count: 1 }, PodState::Bound).next());
    status
}

/// The fields that decide a clearance.
pub fn verdict(
    shared: &Workers,
    spec: &NodeClearanceSpec,
    conclusion: Conclusion,
) -> NodeClearanceStatus {
    let stands = conclusion.is_safe() && spec.kind() != ClearanceKind::Advisory;
    let mut status = if stands { NodeClearanceStatus::default() } else { ended(None) };
    status.node_name = Some(spec.node_name.clone());
    let mut pod_count = 0;
    let (reason, message) = match conclusion {
        Conclusion::Found { finding, node_uid } => {
            status.node_uid = node_uid;
            if let Finding::Safe { workload } = finding {
                status.workload_count = spec.taint_gate.is_some().then(|| count(workload));
            }
            if let Finding::Awaiting(in_flight) = &finding {
                status.pods = blocking(in_flight, PodState::InFlight).collect();
                pod_count = in_flight.count;
            }
            if let Finding::Blocked { bound, in_flight } = &finding {
                let pods = blocking(bound, PodState::Bound);
                let pods = pods.chain(blocking(in_flight, PodState::InFlight));
                status.pods = pods.take(PODS_NAMED).collect();
                pod_count = bound.count + in_flight.count;
            }
            explain(&shared.member, spec, &finding)
        }
        Conclusion::CrowdedOut => {
            let why = format!("more than {} clearances are pending", shared.max_pending);
            unknown(Reason::TooManyClearances, &why)
        }
        Conclusion::Edited => unknown(Reason::SpecChanged, "the clearance's spec was edited"),
        Conclusion::CallFailed(why) => unknown(Reason::ApiFailed, &why),
        Conclusion::ReadTooSlow => {
            unknown(Reason::ApiFailed, "the node and its pods were not read in time")
        }
    };
    (status.kind, status.verdict) = (Some(spec.kind()), reason.written_with());
    status.pod_count =
        matches!(status.verdict, Some(Verdict::Safe | Verdict::Abort)).then(|| count(pod_count));
    (status.reason, status.message) = (Some(reason), Some(message));
    status
}

pub fn ack(ack: &Ack) -> lastcall_api::Ack {
    let mut stored = lastcall_api::Ack::default();
    stored.member = format!("{}{}", ack.member, if ack.partial { PARTIAL_ACK } else { "" });
    stored.rule.clone_from(&ack.rule);
    stored.warm = ack.warm;
    stored.in_flight = blocking(&ack.in_flight, PodState::InFlight).collect();
    stored.in_flight_count = count(ack.in_flight.count);
    stored.in_flight_resists_drain = ack.in_flight_resists_drain;
    stored
}

fn unknown(reason: Reason, why: &str) -> (Reason, String) {
    (reason, format!("{why}. Keep the node and ask again; {DOCTOR}"))
}

fn explain(member: &SharedMember, spec: &NodeClearanceSpec, finding: &Finding) -> (Reason, String) {
    let (node, gated) = (&spec.node_name, spec.kind() != ClearanceKind::Full);
    match finding {
        Finding::Safe { .. } if gated => (
            Reason::NoMissedPods,
            format!("node {node} holds no pod that the autoscaler may have missed"),
        ),
        Finding::Safe { .. } => (
            Reason::NodeEmpty,
            format!("node {node} holds no workload, and none can land while the clearance stands"),
        ),
        Finding::Blocked { bound, in_flight } => {
            let (reason, facts) = blocked(node, bound, in_flight);
            let advice = if gated {
                ", and the autoscaler may not have known. It will look again later"
            } else {
                ". Keep the node, or drain it and ask again"
            };
            (reason, facts + advice)
        }
        Finding::Awaiting(in_flight) => {
            let (reason, facts) = blocked(node, &PodList::default(), in_flight);
            (reason, facts + ", and that took longer than the autoscaler waits")
        }
        Finding::Moot(Moot::NodeOpen) if gated => (
            Reason::NodeOpen,
            format!("node {node} changed before the taint was stored, so that update cannot be"),
        ),
        Finding::Moot(Moot::NodeOpen) => (
            Reason::NodeOpen,
            format!(
                "node {node} is neither tainted nor cordoned. Run `kubectl cordon {node}` first"
            ),
        ),
        Finding::Moot(Moot::NodeReplaced) => (
            Reason::NodeReplaced,
            format!("node {node} has another UID now, so it is not the node that was asked about"),
        ),
        Finding::Moot(Moot::NodeNotFound) => not_found(member, node, spec.node_uid.as_deref()),
        Finding::Unproven(shortfall) => unproven(shortfall),
    }
}

fn unproven(shortfall: &Shortfall) -> (Reason, String) {
    match shortfall {
        Shortfall::AcksMissing(members) => {
            unknown(Reason::AcksMissing, &format!("no answer from replica {}", members.join(", ")))
        }
        Shortfall::MayHaveMissed(members) => unknown(
            Reason::AcksMissing,
            &format!(
                "replica {} was overloaded, and may have missed a pod that is on its way to the node",
                members.join(", ")
            ),
        ),
        Shortfall::Unreadable(name) => unknown(
            Reason::ClearanceUnreadable,
            &format!("clearance {name} of this node cannot be read, and has to be deleted"),
        ),
        Shortfall::NotAMember => {
            unknown(Reason::AcksMissing, "the replica that answered has lost its Lease")
        }
        Shortfall::NotWarm => unknown(
            Reason::NotWarm,
            "lastcall has just started, or the API server has lately failed to call it",
        ),
        Shortfall::RulesDiffer => unknown(
            Reason::RulesDiffer,
            "replicas disagree on which pods are workload, as they may during an upgrade",
        ),
    }
}

/// Says which pods stand in the way.
pub fn blocked(node: &str, bound: &PodList, in_flight: &PodList) -> (Reason, String) {
    let pods = bound.named.iter().chain(&in_flight.named).take(PODS_IN_MESSAGE);
    let names: Vec<String> = pods.map(ToString::to_string).collect();
    let (mut listed, pod_count) = (names.join(", "), bound.count + in_flight.count);
    if pod_count > names.len() {
        let _ = write!(listed, " and {} more", pod_count - names.len());
    }
    let (noun, verb) = if pod_count == 1 { ("pod", "is") } else { ("pods", "are") };
    let (reason, place) = match (bound.count, in_flight.count) {
        (0, _) => (Reason::PlacementInFlight, "being placed on"),
        (_, 0) => (Reason::PodsPresent, "on"),
        _ => (Reason::PodsPresent, "on or being placed on"),
    };
    (reason, format!("{noun} {listed} {verb} {place} node {node}"))
}

fn not_found(member: &SharedMember, node: &str, uid: Option<&str>) -> (Reason, String) {
    // Callers take `Gone` as leave to terminate the machine.
    if let Match::One(meant) = nodes::cached(member, &Wanted::new([node])).find(node)
        && meant.name != node
        && uid.is_none_or(|uid| uid == meant.uid)
    {
        let message = format!("{node} is the ID of node {}. Ask again with that name", meant.name);
        return (Reason::NodeMisnamed, message);
    }
    let names: Vec<String> =
        member.with(|member, _| member.nodes.iter().map(|(name, _)| name.to_owned()).collect());
    let near = near_matches(node, names.iter().map(String::as_str));
    let advice = if near.is_empty() {
        "It was removed already, or the name is mistyped".to_owned()
    } else {
        format!("Did you mean {}?", near.join(" or "))
    };
    (Reason::NodeNotFound, format!("there is no node {node}. {advice}"))
}

fn count(count: usize) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

fn blocking(pods: &PodList, state: PodState) -> impl Iterator<Item = BlockingPod> {
    pods.named.iter().map(move |id| {
        let mut pod = BlockingPod::default();
        pod.namespace = id.namespace.to_string();
        pod.name = id.name.to_string();
        pod.uid = id.uid.as_deref().map(str::to_owned);
        pod.state = state;
        pod
    })
}

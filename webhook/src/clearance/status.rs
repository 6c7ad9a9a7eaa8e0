//! Between the rules' values and a clearance's status, including the words for people.

use std::fmt::Write;

use lastcall_client::{BlockingPod, NodeClearance, PodState, Reason, Verdict};
use lastcall_rules::PodId;
use lastcall_rules::verdict::{Ack, Finding, Moot, PODS_NAMED, PodList, Shortfall};

use crate::app::App;

const PODS_IN_MESSAGE: usize = 3;
const NEAR_MATCHES: usize = 3;
const DOCTOR: &str = "if this lasts, run `kubectl lastcall doctor`";

/// A verdict, ready to be written.
#[derive(Clone, Debug)]
pub struct Conclusion {
    pub verdict: Verdict,
    pub reason: Reason,
    pub message: String,
    pub node_uid: Option<String>,
    pub pods: Vec<BlockingPod>,
    pub pod_count: usize,
}

impl Conclusion {
    fn new(verdict: Verdict, reason: Reason, message: String) -> Self {
        Self { verdict, reason, message, node_uid: None, pods: Vec::new(), pod_count: 0 }
    }

    pub fn unknown(reason: Reason, why: &str) -> Self {
        Self::new(Verdict::Unknown, reason, format!("{why}. Keep the node and ask again; {DOCTOR}"))
    }

    pub fn of(
        app: &App,
        clearance: &NodeClearance,
        finding: Finding,
        node_uid: Option<String>,
    ) -> Self {
        let node = &clearance.spec.node_name;
        let gated = clearance.spec.taint_gate.is_some();
        let conclusion = match finding {
            Finding::Safe if gated => Self::new(
                Verdict::Safe,
                Reason::NoMissedPods,
                format!("node {node} holds no pod that the autoscaler may have missed"),
            ),
            Finding::Safe => Self::new(
                Verdict::Safe,
                Reason::NodeEmpty,
                format!(
                    "node {node} holds no workload, and none can land while the clearance stands"
                ),
            ),
            Finding::Blocked { bound, in_flight } => Self::blocked(node, gated, &bound, &in_flight),
            Finding::Moot(Moot::NodeOpen) if gated => Self::new(
                Verdict::Abort,
                Reason::NodeOpen,
                format!(
                    "node {node} changed before the taint was stored, so that update cannot be"
                ),
            ),
            Finding::Moot(Moot::NodeOpen) => Self::new(
                Verdict::Abort,
                Reason::NodeOpen,
                format!(
                    "node {node} is neither tainted nor cordoned. Run `kubectl cordon {node}` first"
                ),
            ),
            Finding::Moot(Moot::NodeReplaced) => Self::new(
                Verdict::Gone,
                Reason::NodeReplaced,
                format!(
                    "node {node} has another UID now, so it is not the node that was asked about"
                ),
            ),
            Finding::Moot(Moot::NodeNotFound) => Self::not_found(app, node),
            Finding::Unproven(shortfall) => Self::unproven(&shortfall),
        };
        Self { node_uid, ..conclusion }
    }

    pub fn unproven(shortfall: &Shortfall) -> Self {
        match shortfall {
            Shortfall::AcksMissing(members) => Self::unknown(
                Reason::AcksMissing,
                &format!("no acknowledgement from member {}", members.join(", ")),
            ),
            Shortfall::NotAMember => {
                Self::unknown(Reason::AcksMissing, "the member that answered has lost its Lease")
            }
            Shortfall::NotWarm => Self::unknown(
                Reason::NotWarm,
                "lastcall is not warm: its canary has not passed for a whole commit bound",
            ),
            Shortfall::RulesDiffer => Self::unknown(
                Reason::RulesDiffer,
                "members disagree on which pods are workload, as they may during an upgrade",
            ),
        }
    }

    fn blocked(node: &str, gated: bool, bound: &PodList, in_flight: &PodList) -> Self {
        let pods = blocking(bound, PodState::Bound).chain(blocking(in_flight, PodState::InFlight));
        let pods: Vec<BlockingPod> = pods.take(PODS_NAMED).collect();
        let pod_count = bound.count + in_flight.count;

        let names: Vec<String> =
            pods.iter().take(PODS_IN_MESSAGE).map(ToString::to_string).collect();
        let mut listed = names.join(", ");
        if pod_count > names.len() {
            let _ = write!(listed, " and {} more", pod_count - names.len());
        }
        let (noun, verb) = if pod_count == 1 { ("pod", "is") } else { ("pods", "are") };
        let (reason, place) = match (bound.count, in_flight.count) {
            (0, _) => (Reason::PlacementInFlight, "being placed on"),
            (_, 0) => (Reason::PodsPresent, "on"),
            _ => (Reason::PodsPresent, "on or being placed on"),
        };
        let advice = if gated {
            ", and the autoscaler may not have known. It will look again later"
        } else {
            ". Keep the node, or drain it and ask again"
        };
        let message = format!("{noun} {listed} {verb} {place} node {node}{advice}");
        Self { pods, pod_count, ..Self::new(Verdict::Abort, reason, message) }
    }

    fn not_found(app: &App, node: &str) -> Self {
        let names: Vec<String> = app.with_member(|member, _| {
            member.nodes.iter().map(|(name, _)| name.to_owned()).collect()
        });
        let near = near_matches(node, &names);
        let advice = if near.is_empty() {
            "It was removed already, or the name is mistyped".to_owned()
        } else {
            format!("Did you mean {}?", near.join(" or "))
        };
        Self::new(Verdict::Gone, Reason::NodeNotFound, format!("there is no node {node}. {advice}"))
    }
}

fn near_matches<'a>(wanted: &str, names: &'a [String]) -> Vec<&'a str> {
    let tolerance = (wanted.len() / 4).clamp(1, 3);
    let distance = |name: &str| {
        // People often leave out the domain of a name like ip-10-0-1-7.ec2.internal.
        if name.split('.').next() == wanted.split('.').next() {
            return Some(0);
        }
        let comparable = name.len().abs_diff(wanted.len()) <= tolerance;
        comparable.then(|| strsim::osa_distance(wanted, name)).filter(|d| *d <= tolerance)
    };
    let others = names.iter().map(String::as_str).filter(|name| *name != wanted);
    let mut near: Vec<(usize, &str)> =
        others.filter_map(|name| Some((distance(name)?, name))).collect();
    near.sort_unstable();
    near.into_iter().take(NEAR_MATCHES).map(|(_, name)| name).collect()
}

pub fn count(count: usize) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

pub fn blocking(pods: &PodList, state: PodState) -> impl Iterator<Item = BlockingPod> {
    pods.named.iter().map(move |id| {
        let mut pod = BlockingPod::default();
        pod.namespace = id.namespace.to_string();
        pod.name = id.name.to_string();
        pod.uid = id.uid.as_deref().map(str::to_owned);
        pod.state = state;
        pod
    })
}

pub fn acks(clearance: &NodeClearance) -> Vec<Ack> {
    let id = |pod: &BlockingPod| PodId {
        namespace: pod.namespace.as_str().into(),
        name: pod.name.as_str().into(),
        uid: pod.uid.as_deref().map(Into::into),
    };
    let acks = clearance.status.iter().flat_map(|status| &status.acks).map(|ack| Ack {
        member: ack.member.clone(),
        rule: ack.rule.clone(),
        warm: ack.warm,
        in_flight: PodList {
            named: ack.in_flight.iter().map(id).collect(),
            count: ack.in_flight.len().max(ack.in_flight_count.try_into().unwrap_or(0)),
        },
        in_flight_resists_drain: ack.in_flight_resists_drain,
    });
    acks.collect()
}

#[cfg(test)]
mod tests {
    use super::near_matches;

    #[test]
    fn offers_the_nearest_names_and_no_far_ones() {
        let names = ["ip-10-0-1-7.ec2.internal", "worker-a", "worker-ab", "db"].map(String::from);
        for (typed, offered) in [
            ("ip-10-0-1-7", &["ip-10-0-1-7.ec2.internal"][..]),
            ("wroker-a", &["worker-a", "worker-ab"]),
            ("gpu-pool-1", &[]),
            ("db", &[]),
        ] {
            assert_eq!(near_matches(typed, &names), offered, "{typed}");
        }
    }
}

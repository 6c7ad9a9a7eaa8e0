//! Tells from the changes to nodes and pods who died with each node. No I/O.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use lastcall_rules::Config;
use lastcall_rules::{Pod, TaintKind};
use serde::Serialize;

use crate::cluster::nodes::{Node, Taints};

/// A pod that came this shortly before the taint may have been missed by the autoscaler.
const RECENT: SignedDuration = SignedDuration::from_secs(60);
/// The two watches are not in step, so a removal is judged this long after it was seen.
pub const SETTLE: SignedDuration = SignedDuration::from_secs(1);
/// A binding can be stored this long after its node has gone.
const REMEMBERED: SignedDuration = SignedDuration::from_mins(2);
const MAX_LISTED: usize = 10_000;
const MAX_EVICTED_PER_NODE: usize = 1000;

/// What it would have taken to save a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Remedy {
    Installing,
    LetFinish,
    /// The node had no scale-down taint, so whatever removed it has to ask.
    Hook,
    /// An interruption, or a drain that does what it should.
    None,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Casualty {
    pub pod: String,
    pub owner: Option<String>,
    pub node: String,
    /// Otherwise it died with the node.
    pub evicted: bool,
    pub saved_by: Remedy,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Removals {
    pub nodes_removed: usize,
    pub pods_lost: usize,
    pub pods_evicted: usize,
    pub saved_by: BTreeMap<Remedy, usize>,
    /// The first 10,000.
    pub pods: Vec<Casualty>,
}

/// Kept for every running pod of the cluster, so it is small.
struct Running {
    owner: Option<Box<str>>,
    arrived: Timestamp,
    is_job: bool,
    tolerates: bool,
}

#[derive(Default)]
struct Machine {
    /// The kind of its closing taint, and when that was first seen.
    taint: Option<(TaintKind, Timestamp)>,
    cordoned: bool,
    removed: Option<Timestamp>,
    /// False for one that only a pod has named.
    listed: bool,
    /// By `namespace/name`.
    pods: HashMap<Box<str>, Running>,
    evicted: Vec<(Box<str>, Running)>,
    /// A pod that was counted may change again before it is collected.
    counted: Vec<Box<str>>,
    is_counted: bool,
}

pub struct Observer<'a> {
    settings: &'a Config,
    machines: HashMap<Box<str>, Machine>,
    pub removals: Removals,
}

impl<'a> Observer<'a> {
    pub fn new(settings: &'a Config) -> Self {
        Self { settings, machines: HashMap::new(), removals: Removals::default() }
    }

    pub fn node(&mut self, node: &Node, is_deleted: bool, now: Timestamp) {
        let keys = &self.settings.taints;
        let machine = self.machines.entry(node.metadata.name.as_str().into()).or_default();
        if machine.is_counted && !is_deleted {
            *machine = Machine::default();
        }
        let involuntary = keys.involuntary.iter().find_map(|key| node.taint(key));
        let kind = involuntary
            .or(node.facts(self.settings).taints.first())
            .and_then(|taint| keys.kind_of_key(&taint.key));
        machine.taint = kind.map(|kind| (kind, machine.taint.map_or(now, |(_, since)| since)));
        (machine.cordoned, machine.listed) = (node.spec.unschedulable, true);
        machine.removed = is_deleted.then_some(now);
        if machine.taint.is_none() && !machine.cordoned {
            machine.evicted.clear();
        }
    }

    pub fn pod(&mut self, pod: &Pod, is_deleted: bool, now: Timestamp) {
        if pod.spec.node_name.is_empty() {
            return;
        }
        let machine = self.machines.entry(pod.spec.node_name.as_str().into()).or_default();
        let name: Box<str> = pod.id().to_string().into();
        let is_stopping = is_deleted || pod.metadata.deletion_timestamp.is_some();
        if !is_stopping && self.settings.workload.is_workload(pod, now) {
            let mut keys =
                self.settings.taints.terminating.iter().chain(&self.settings.taints.draining);
            let running = Running {
                owner: pod.owner().map(Box::from),
                arrived: pod.arrived_at().unwrap_or(now),
                is_job: pod.runs_to_completion(),
                tolerates: keys.any(|key| pod.tolerates(key, None, "NoSchedule")),
            };
            if !machine.counted.contains(&name) {
                machine.pods.insert(name, running);
            }
        } else if let Some(running) = machine.pods.remove(&name) {
            let is_draining = machine.taint.is_some() || machine.cordoned;
            let has_room = machine.evicted.len() < MAX_EVICTED_PER_NODE;
            if is_stopping && !pod.is_finished() && is_draining && has_room {
                machine.evicted.push((name, running));
            }
        }
    }

    /// A watch that starts again lists what there is, and says nothing of what went meanwhile.
    pub fn forget_pods(&mut self) {
        self.machines.values_mut().for_each(|machine| machine.pods.clear());
    }

    /// Counts those whose node has gone, and gives the news.
    pub fn settle(&mut self, now: Timestamp) -> Vec<Casualty> {
        let mut news = Vec::new();
        for (node, machine) in &mut self.machines {
            if machine.removed.is_none_or(|removed| now.duration_since(removed) < SETTLE) {
                continue;
            }
            self.removals.nodes_removed +=
                usize::from(!std::mem::replace(&mut machine.is_counted, true));
            let lost = machine.pods.drain().map(|pod| (pod, false));
            for ((name, pod), evicted) in
                lost.chain(machine.evicted.drain(..).map(|pod| (pod, true)))
            {
                news.push(Casualty {
                    pod: name.to_string(),
                    saved_by: remedy(&pod, machine.taint, evicted),
                    owner: pod.owner.map(String::from),
                    node: node.to_string(),
                    evicted,
                });
                machine.counted.push(name);
            }
        }
        self.machines.retain(|_, machine| match machine.removed {
            Some(removed) => now.duration_since(removed) < REMEMBERED,
            None => machine.listed || !machine.pods.is_empty(),
        });
        let removals = &mut self.removals;
        for casualty in &news {
            *if casualty.evicted { &mut removals.pods_evicted } else { &mut removals.pods_lost } +=
                1;
            *removals.saved_by.entry(casualty.saved_by).or_default() += 1;
            removals.pods.extend((removals.pods.len() < MAX_LISTED).then(|| casualty.clone()));
        }
        news
    }
}

fn remedy(pod: &Running, taint: Option<(TaintKind, Timestamp)>, evicted: bool) -> Remedy {
    match taint {
        Some((TaintKind::Involuntary, _)) => Remedy::None,
        _ if evicted && pod.is_job => Remedy::LetFinish,
        _ if evicted => Remedy::None,
        Some((_, since)) if since.duration_since(pod.arrived) <= RECENT => Remedy::Installing,
        Some((TaintKind::Draining, _)) if pod.is_job && pod.tolerates => Remedy::Installing,
        Some(_) => Remedy::None,
        None => Remedy::Hook,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn each_pod_that_goes_with_a_node_is_counted_once_with_what_would_have_saved_it() {
        let (scale_down, spot) =
            ("karpenter.sh/disrupted", "aws-node-termination-handler/spot-itn");
        let settings = Config::default();
        // The taint comes at 1000 s and the node goes at 1010 s. A pod may end at 1005 s.
        for (taint, arrived, policy, end, expected) in [
            (scale_down, 995, "Always", "", Some((false, Remedy::Installing))),
            (scale_down, 1020, "Always", "", Some((false, Remedy::Installing))),
            (scale_down, 10, "Always", "", Some((false, Remedy::None))),
            (scale_down, 10, "Never", "evicted", Some((true, Remedy::LetFinish))),
            (scale_down, 10, "Always", "evicted", Some((true, Remedy::None))),
            (scale_down, 995, "Never", "Succeeded", None),
            (spot, 995, "Never", "", Some((false, Remedy::None))),
            ("other", 995, "Never", "", Some((false, Remedy::Hook))),
            ("other", 995, "Never", "evicted", None),
        ] {
            let taints = json!([{"key": taint, "effect": "NoSchedule"}]);
            let node =
                from_value(json!({"metadata": {"name": "a"}, "spec": {"taints": taints}})).unwrap();
            let mut pod: Pod = from_value(json!({
                "metadata": {"name": "p", "creationTimestamp": at(arrived)},
                "spec": {"nodeName": "a", "restartPolicy": policy},
            }))
            .unwrap();
            let mut observer = Observer::new(&settings);
            if arrived < 1000 {
                observer.pod(&pod, false, at(arrived));
            }
            observer.node(&node, false, at(1000));
            if !end.is_empty() {
                pod.status.phase = end.into();
                observer.pod(&pod, end == "evicted", at(1005));
            }
            observer.node(&node, true, at(1010));
            for second in [1011, 1020, 1030] {
                observer.settle(at(second));
                if end.is_empty() {
                    observer.pod(&pod, false, at(second));
                }
            }

            let found: Vec<_> =
                observer.removals.pods.iter().map(|one| (one.evicted, one.saved_by)).collect();
            assert_eq!(found, Vec::from_iter(expected), "{taint} {arrived} {policy} {end}");
            assert_eq!(observer.removals.nodes_removed, 1);
        }
    }
}

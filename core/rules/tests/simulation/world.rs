//! The API server, the kubelet and the pods' owners.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use lastcall_rules::removers::node_claim::NodeClaim;
use lastcall_rules::removers::{KARPENTER, REMOVERS, Remover};
use lastcall_rules::{Config, Node, Pod, Taint};
use serde_json::{from_value, json};

use crate::remover::Removal;
use crate::replica::Replica;
use crate::scenario::{Asks, Blindfold, Kind, Scenario, Tolerates, Workload};

pub const NODE: &str = "n";
const START: i64 = 1_800_000_000;
const LONGEST_RUN: i64 = 1500;

pub fn time(second: i64) -> Timestamp {
    Timestamp::from_second(START + second).unwrap()
}

pub fn second(time: Timestamp) -> i64 {
    time.as_second() - START
}

#[derive(Clone)]
pub enum Change {
    Node(Node),
    Claim(NodeClaim),
    Pod(Box<Pod>, bool),
}

pub struct Placed {
    pub pod: Pod,
    pub of: Workload,
    /// Its place among the scenario's workloads.
    pub owner: usize,
    pub created: i64,
    /// When it was evicted or deleted.
    pub stopped: Option<i64>,
    /// When lastcall first tried to evict it.
    pub tried: Option<i64>,
    /// When its eviction after a hand-over was last refused.
    pub refused: Option<i64>,
    pub is_over: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Claim {
    pub deleted: i64,
    pub deadline: Option<i64>,
    pub held_until: Option<Timestamp>,
    pub drained: Option<i64>,
}

pub struct World<'a> {
    pub scenario: &'a Scenario,
    pub config: Arc<Config>,
    pub remover: &'static Remover,
    pub blindfold: Option<Blindfold>,
    pub now: i64,
    pub node: Node,
    /// Once it is being deleted.
    pub claim: Option<Claim>,
    pub pods: Vec<Placed>,
    /// What the watches deliver, each with its second.
    pub changes: Vec<(i64, Change)>,
    pub replicas: [Option<Replica>; 2],
    pub reviews: usize,
    pub removal: Removal,
    pub observer: crate::rules::Observer,
    /// By the rule's number.
    pub broken: BTreeMap<u8, String>,
    pub seen: BTreeSet<&'static str>,
    pub log: Vec<String>,
}

impl<'a> World<'a> {
    pub fn play(scenario: &'a Scenario, blindfold: Option<Blindfold>) -> Self {
        let mut world = Self {
            scenario,
            config: scenario.config().into(),
            remover: &REMOVERS[scenario.remover],
            blindfold,
            now: 0,
            node: Node { uid: "uid".into(), enforced: true, ready: true, ..Node::default() },
            claim: None,
            pods: Vec::new(),
            changes: Vec::new(),
            replicas: [None, None],
            reviews: 0,
            removal: Removal::default(),
            observer: crate::rules::Observer::default(),
            broken: BTreeMap::new(),
            seen: BTreeSet::new(),
            log: Vec::new(),
        };
        while world.now < LONGEST_RUN {
            world.run_pods();
            for replica in 0..2 {
                world.run_replica(replica);
            }
            if world.run_remover() {
                world.check_termination();
                return world;
            }
            world.now += 1;
        }
        world.breaks(2, "the machine never goes");
        world
    }

    pub fn say(&mut self, what: &str) {
        self.log.push(format!("{:>4} {what}", self.now));
    }

    pub fn live(&self) -> Vec<usize> {
        (0..self.pods.len()).filter(|index| !self.pods[*index].is_over).collect()
    }

    pub fn change_node(&mut self, change: impl FnOnce(&mut Node)) {
        change(&mut self.node);
        self.node.resource_version = self.changes.len().to_string().into();
        self.changes.push((self.now, Change::Node(self.node.clone())));
    }

    pub fn change_claim(&mut self, change: impl FnOnce(&mut Claim)) {
        change(self.claim.get_or_insert_default());
        self.changes.extend(self.stored_claim().map(|claim| (self.now, Change::Claim(claim))));
    }

    pub fn stored_claim(&self) -> Option<NodeClaim> {
        let Claim { deleted, deadline, held_until, drained } = self.claim?;
        let annotations = json!({
            "karpenter.sh/nodeclaim-termination-timestamp": deadline.map(time),
            "lastcall.internal/held-until": held_until,
        });
        let drained = drained.map(|at| json!({"type": "Drained", "lastTransitionTime": time(at)}));
        let claim = json!({
            "metadata": {"deletionTimestamp": time(deleted), "annotations": annotations},
            "status": {"nodeName": NODE, "conditions": Vec::from_iter(drained)},
        });
        Some(from_value(claim).unwrap())
    }

    pub fn change_pod(&mut self, index: usize, is_gone: bool, change: impl FnOnce(&mut Pod)) {
        let Placed { pod, is_over, .. } = &mut self.pods[index];
        change(pod);
        pod.metadata.resource_version = self.changes.len().to_string();
        *is_over = is_gone || pod.is_finished();
        self.changes.push((self.now, Change::Pod(pod.clone().into(), is_gone)));
    }

    /// An eviction that the webhooks have allowed. False if the pod's budget refuses it.
    pub fn evict(&mut self, index: usize) -> bool {
        let is_allowed = self.now >= self.pods[index].of.blocked_until;
        if is_allowed && self.pods[index].stopped.is_none() {
            self.check_eviction(index);
            self.stop(index, self.pods[index].of.grace);
        }
        is_allowed
    }

    /// Its owner replaces it at once, and on this node if it can.
    pub fn stop(&mut self, index: usize, grace: i64) {
        self.say(&format!("pod {index} is stopped"));
        self.pods[index].stopped = Some(self.now);
        let end = time(self.now + grace);
        self.change_pod(index, false, |pod| pod.metadata.deletion_timestamp = Some(end));
        let Placed { owner, of, .. } = self.pods[index];
        let replacement = self.new_pod(owner, of);
        if of.kind != Kind::Daemon
            && of.tolerates != Tolerates::Nothing
            && self.admits(&replacement)
        {
            self.land(replacement);
        }
    }

    fn land(&mut self, placed: Placed) {
        self.say(&format!("pod {} of workload {} lands", self.pods.len(), placed.owner));
        self.pods.push(placed);
        self.change_pod(self.pods.len() - 1, false, |_| {});
        self.observer.forget_promises();
    }

    fn run_pods(&mut self) {
        for (owner, of) in self.scenario.workloads.iter().enumerate() {
            if of.lands_at.unwrap_or(0) == self.now {
                self.land(self.new_pod(owner, *of));
            }
        }
        for index in self.live() {
            let Placed { pod, of, created, .. } = &self.pods[index];
            let ends = of.kind == Kind::Job || of.asks == Asks::NoDisruption;
            match pod.metadata.deletion_timestamp {
                Some(end) if time(self.now) >= end => self.change_pod(index, true, |_| {}),
                None if ends && self.now >= created + of.runs_for => {
                    self.say(&format!("pod {index} finishes"));
                    self.change_pod(index, false, |pod| pod.status.phase = "Succeeded".into());
                }
                _ => {}
            }
        }
        if self.scenario.interrupted_at == Some(self.now) {
            let notice = Taint::no_schedule("aws-node-termination-handler/spot-itn", "");
            self.change_node(|node| node.taints = [&node.taints[..], &[notice]].concat().into());
        }
    }

    fn new_pod(&self, owner: usize, of: Workload) -> Placed {
        let (name, now) = (self.pods.len().to_string(), time(self.now));
        let controller = match of.kind {
            Kind::Service => Some("ReplicaSet"),
            Kind::Job => Some("Job"),
            Kind::Daemon => Some("DaemonSet"),
            Kind::OfANode if self.blindfold == Some(Blindfold::NodeOwners) => Some("Other"),
            Kind::OfANode => Some("Node"),
            Kind::Helper => None,
        };
        let annotations = match of.asks {
            Asks::Nothing => json!({}),
            Asks::ToFinish => json!({"lastcall.internal/let-finish": "true"}),
            Asks::ForSeconds(run) => json!({"lastcall.internal/let-finish": format!("{run}s")}),
            Asks::NoDisruption => json!({"karpenter.sh/do-not-disrupt": "true"}),
        };
        let tolerations = match of.tolerates {
            Tolerates::Nothing => json!([]),
            Tolerates::Everything => json!([{"operator": "Exists"}]),
            Tolerates::TheTaint => json!([{"key": KARPENTER.taints[0], "operator": "Exists"}]),
        };
        let owners = controller.map(|kind| json!({"kind": kind, "controller": true}));
        let mut pod: Pod = from_value(json!({
            "metadata": {
                "namespace": if of.exempt { "exempt" } else { "shop" },
                "name": name,
                "uid": name,
                "creationTimestamp": now,
                "annotations": annotations,
                "ownerReferences": Vec::from_iter(owners),
            },
            "spec": {
                "restartPolicy": if of.kind == Kind::Job { "Never" } else { "Always" },
                "terminationGracePeriodSeconds": of.grace,
                "tolerations": tolerations,
            },
            "status": {"phase": "Running", "startTime": now},
        }))
        .unwrap();
        pod.metadata.named_its_node = of.kind == Kind::Helper;
        if of.kind == Kind::Service {
            crate::apps::adopt(&mut pod);
            crate::apps::make_ready(&mut pod, self.now);
        }
        Placed {
            pod,
            of,
            owner,
            created: self.now,
            stopped: None,
            tried: None,
            refused: None,
            is_over: false,
        }
    }
}

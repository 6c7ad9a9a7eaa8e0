//! The clearances that the gates ask for. An autoscaler's retries all get the same one.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use lastcall_api::{FollowUp, NodeClearance, NodeClearanceSpec, TaintGate, name_for};
use lastcall_rules::taint_gate::Remover;
use lastcall_rules::text::plain;
use lastcall_rules::{Node, Taint};
use moka::sync::Cache;
use serde::de::IgnoredAny;
use tokio::sync::{Semaphore, watch};

use super::{Clearances, clearances};
use crate::cluster::SharedMember;
use crate::cluster::api::Lane;
use crate::supervisor::Supervisor;

const MAX_CREATING: usize = 1000;
/// By then a create has failed, or the watch has its clearance.
const SENT_FOR: Duration = Duration::from_secs(12);
const LONGEST_TTL: Duration = Duration::from_secs(600);

/// What a gate wants to know.
pub struct Wish<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub taint: &'a Taint,
    pub remover: Remover,
    pub window: Duration,
    pub timeout: Duration,
    pub requester: &'a str,
}

/// A clearance that exists or is being created.
#[derive(Clone)]
pub struct Ticket {
    request: Arc<NodeClearance>,
    failure: watch::Receiver<Option<String>>,
}

pub struct Requests {
    member: SharedMember,
    lane: Lane,
    store: Arc<Clearances>,
    supervisor: Supervisor,
    /// By node name.
    sent: Cache<String, Ticket>,
    creating: Arc<Semaphore>,
}

impl Requests {
    pub fn new(
        member: SharedMember,
        lane: Lane,
        store: Arc<Clearances>,
        supervisor: Supervisor,
    ) -> Self {
        let sent =
            Cache::builder().max_capacity(MAX_CREATING as u64).time_to_live(SENT_FOR).build();
        Self {
            member,
            lane,
            store,
            supervisor,
            sent,
            creating: Arc::new(Semaphore::new(MAX_CREATING)),
        }
    }

    /// Finds a clearance that asks just this, or starts to create one.
    pub fn ask(&self, wish: &Wish<'_>) -> Ticket {
        let spec = self.spec(wish);
        let is_same = |clearance: &NodeClearance| asks_the_same(&clearance.spec, &spec);
        if let Some(clearance) = self.store.reusable(wish.name, self.member.moment(), is_same) {
            return Ticket::of(clearance);
        }
        let is_on_its_way = |ticket: &Ticket| {
            is_same(&ticket.request)
                && ticket.failure.borrow().is_none()
                && !self.store.knows(wish.name, &ticket.request.name_any())
        };
        self.sent.get(wish.name).filter(is_on_its_way).unwrap_or_else(|| self.create(spec))
    }

    /// The taint gate's standing clearance for a Karpenter taint that is stored by now.
    pub fn left_to_deletion_gate(&self, name: &str, node: &Node) -> Option<Ticket> {
        let fits = |spec: &NodeClearanceSpec| {
            let is_karpenters =
                |gate: &TaintGate| gate.follow_up == Some(FollowUp::DeletionGate) && !gate.advisory;
            spec.node_uid.as_deref() == Some(&node.uid)
                && spec.taint_gate.as_ref().is_some_and(is_karpenters)
        };
        self.store.standing(name, |clearance| fits(&clearance.spec)).map(Ticket::of)
    }

    /// The clearance once it has a verdict or has ended, or else why it could not be created. The
    /// caller supplies the deadline.
    pub async fn decided(&self, ticket: &Ticket) -> Result<Arc<NodeClearance>, String> {
        let (mut failure, name) = (ticket.failure.clone(), ticket.request.name_any());
        tokio::select! {
            biased;
            clearance = self.store.decided(&ticket.request.spec.node_name, &name) => Ok(clearance),
            Ok(why) = failure.wait_for(Option::is_some) => Err(why.clone().unwrap_or_default()),
        }
    }

    /// The clearance as it is stored, or else as it was sent.
    pub fn latest(&self, ticket: &Ticket) -> Arc<NodeClearance> {
        let stored = self.store.named(&ticket.request.spec.node_name, &ticket.request.name_any());
        stored.unwrap_or_else(|| Arc::clone(&ticket.request))
    }

    /// The create is a task of its own, as the review that asked may be answered first.
    fn create(&self, spec: NodeClearanceSpec) -> Ticket {
        let request = Arc::new(NodeClearance::new(&name_for(&spec.node_name), spec));
        let (failed, failure) = watch::channel(None);
        let ticket = Ticket { request: Arc::clone(&request), failure };
        let Ok(place) = Arc::clone(&self.creating).try_acquire_owned() else {
            failed
                .send_replace(Some(format!("{MAX_CREATING} clearances are being created already")));
            return ticket;
        };
        self.sent.insert(request.spec.node_name.clone(), ticket.clone());
        let lane = self.lane.clone();
        self.supervisor.spawn("creating a clearance", async move {
            if let Err(error) = lane.create::<IgnoredAny>(&clearances(), &*request).await {
                failed.send_replace(Some(format!("could not create the clearance: {error}")));
            }
            drop(place);
        });
        ticket
    }

    fn spec(&self, wish: &Wish<'_>) -> NodeClearanceSpec {
        let seconds = |d: Duration| i32::try_from(d.as_millis().div_ceil(1000)).unwrap_or(i32::MAX);
        let mut gate = TaintGate::default();
        gate.taint_key.clone_from(&wish.taint.key);
        gate.taint_value = plain(&wish.taint.value, 63);
        // A taint that is stored needs no allowance for being on its way.
        if !wish.node.taints.contains(wish.taint) {
            gate.node_resource_version = wish.node.resource_version.to_string();
        }
        gate.window_seconds = seconds(wish.window);
        gate.advisory = !wish.node.enforced;
        gate.follow_up = match wish.remover {
            Remover::LooksAgain => Some(FollowUp::SecondLook),
            Remover::AsksToDelete => Some(FollowUp::DeletionGate),
            Remover::Terminates | Remover::Drains => None,
        };
        gate.asked_by = self.member.with(|member, _| member.name().map(str::to_owned));
        gate.asked_at_second = Some(Timestamp::now().as_second());

        // It must close the node until the taint does, but no longer than a taint left behind would.
        let (settings, timeout) = (&self.member.settings, wish.timeout.min(LONGEST_TTL));
        let ttl = settings.max_taint_age.min(LONGEST_TTL).max(settings.commit_bound);
        let mut spec = NodeClearanceSpec::new(wish.name);
        spec.node_uid = Some(wish.node.uid.to_string());
        spec.requester = Some(plain(wish.requester, 256));
        spec.timeout_seconds = seconds(timeout);
        spec.ttl_seconds = seconds(ttl.max(timeout));
        spec.taint_gate = Some(gate);
        spec
    }
}

impl Ticket {
    fn of(clearance: Arc<NodeClearance>) -> Self {
        Self { request: clearance, failure: watch::channel(None).1 }
    }
}

/// Any caller can store a clearance that looks like a gate's, so every term must agree.
fn asks_the_same(one: &NodeClearanceSpec, other: &NodeClearanceSpec) -> bool {
    let terms = |spec: &NodeClearanceSpec| {
        let mut spec = spec.clone();
        spec.requester = None;
        if let Some(gate) = &mut spec.taint_gate {
            (gate.asked_by, gate.asked_at_second) = (None, None);
        }
        spec
    };
    terms(one) == terms(other)
}

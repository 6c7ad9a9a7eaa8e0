//! Makes each part, gives it the handles that it uses, and starts its tasks.

use std::sync::Arc;

use axum::Router;
use lastcall_certs::Certificates;
use lastcall_rules::patience::LetFinishPolicy;
use tokio::sync::Semaphore;

use super::flags::{Flags, Mode};
use super::lanes::Lanes;
use crate::audit::Audit;
use crate::clearance::{self, Clearances, Inspector, Requests, Workshop};
use crate::cluster::SharedMember;
use crate::cluster::api::Lane;
use crate::cluster::canary::Canary;
use crate::cluster::jobs::Jobs;
use crate::cluster::membership::Membership;
use crate::cluster::nodes::{self, NodeDirectory, NodeReader, NodeScope};
use crate::cluster::peers::Roster;
use crate::cluster::pods::PodLister;
use crate::cluster::sentry::Sentries;
use crate::cluster::watch::Watcher;
use crate::gates::Gates;
use crate::gates::deletion::{DeletionGate, Inspections};
use crate::gates::eviction::EvictionGate;
use crate::gates::placement::PlacementGate;
use crate::gates::steering::{JobMarking, NodeLabelling, PodSteering};
use crate::gates::taint::{self, TaintGate};
use crate::health::Health;
use crate::hooks::{self, Desk};
use crate::http::{self, Shutdown};
use crate::reports::held::HeldJobs;
use crate::reports::lost::Losses;
use crate::reports::stuck::StuckTaints;
use crate::reports::unplaced::Unplaced;
use crate::supervisor::Supervisor;

/// Only start-up sees this. No part is given the whole.
pub struct Wiring<'a> {
    flags: &'a Flags,
    client: kube::Client,
    lanes: Lanes,
    scope: Arc<NodeScope>,
    pods: Arc<PodLister>,
    clearances: Arc<Clearances>,
    requests: Arc<Requests>,
    roster: Arc<Roster>,
    canary: Arc<Canary>,
    unplaced: Arc<Unplaced>,
    held: Arc<HeldJobs>,
    pub member: SharedMember,
    pub membership: Arc<Membership>,
    pub audit: Arc<Audit>,
    pub shutdown: Shutdown,
    pub supervisor: Supervisor,
}

impl<'a> Wiring<'a> {
    pub fn new(flags: &'a Flags, client: kube::Client) -> Self {
        let (lanes, member) = (Lanes::new(&client), SharedMember::new(flags.settings()));
        let (namespace, upkeep) = (&flags.namespace, &lanes.upkeep);
        let (supervisor, clearances) = (Supervisor::default(), Arc::default());
        Self {
            requests: Arc::new(Requests::new(
                member.clone(),
                lanes.gate_requests.clone(),
                Arc::clone(&clearances),
                supervisor.clone(),
            )),
            scope: Arc::new(flags.node_scope()),
            pods: Arc::new(PodLister::new(
                lanes.pod_scans.clone(),
                lanes.pod_cache.clone(),
                supervisor.clone(),
            )),
            clearances,
            roster: Arc::new(Roster::new(member.clone(), namespace, lanes.clearances.clone())),
            canary: Arc::new(Canary::new(
                member.clone(),
                upkeep.clone(),
                &flags.canary_namespace,
                flags.canary_node(),
            )),
            membership: Arc::new(Membership::new(
                member.clone(),
                upkeep.clone(),
                namespace,
                flags.pod_name.clone(),
            )),
            unplaced: Arc::default(),
            held: Arc::default(),
            audit: Arc::new(Audit::new(flags.let_finish)),
            shutdown: Shutdown::default(),
            supervisor,
            flags,
            client,
            lanes,
            member,
        }
    }

    /// The routes of the HTTPS port.
    pub fn routes(&self) -> Router {
        let (member, cordons) = (|| self.member.clone(), self.flags.steering_cordoned);
        let gates = Gates::new(Arc::clone(&self.scope), Arc::clone(&self.audit))
            .with(self.placement_gate())
            .with(self.taint_gate())
            .with(self.deletion_gate())
            .with(self.eviction_gate())
            .with(NodeLabelling { cordons })
            .with(PodSteering { member: member(), audit: Arc::clone(&self.audit), cordons })
            .with(JobMarking { member: member() });
        let callback = hooks::callback::routes(self.desk(), self.lanes.auth.clone());
        gates.routes().merge(callback).fallback(http::no_such_route)
    }

    fn placement_gate(&self) -> PlacementGate {
        PlacementGate {
            member: self.member.clone(),
            lane: self.lanes.live_reads.clone(),
            nodes: self.live_nodes(),
            pods: Arc::clone(&self.pods),
            audit: Arc::clone(&self.audit),
            unplaced: Arc::clone(&self.unplaced),
            canary_node: self.flags.canary_node(),
        }
    }

    fn taint_gate(&self) -> TaintGate {
        TaintGate {
            member: self.member.clone(),
            nodes: self.live_nodes(),
            requests: Arc::clone(&self.requests),
            clearances: Arc::clone(&self.clearances),
            inspector: self.inspector(&self.lanes.live_reads),
            audit: Arc::clone(&self.audit),
            policy: self.flags.taint_policy(),
            strict: self.flags.taint_gate_strict,
            memory: taint::Memory::default(),
        }
    }

    fn deletion_gate(&self) -> DeletionGate {
        let inspections = Inspections {
            member: self.member.clone(),
            requests: Arc::clone(&self.requests),
            pods: Arc::clone(&self.pods),
            audit: Arc::clone(&self.audit),
            held: Arc::clone(&self.held),
            limit: self.flags.let_finish_limit,
        };
        DeletionGate::new(
            self.member.clone(),
            self.live_nodes(),
            inspections,
            self.supervisor.clone(),
        )
    }

    fn eviction_gate(&self) -> EvictionGate {
        let lane = self.lanes.evictions.clone();
        EvictionGate {
            member: self.member.clone(),
            nodes: NodeReader { lane: lane.clone(), scope: Arc::clone(&self.scope) },
            lane,
            jobs: self.jobs(),
            held: Arc::clone(&self.held),
            audit: Arc::clone(&self.audit),
        }
    }

    fn jobs(&self) -> Jobs {
        let policy = LetFinishPolicy {
            jobs: self.flags.let_finish_jobs,
            limit: self.flags.let_finish_limit,
        };
        let namespaces = self.flags.let_finish_namespaces.clone();
        Jobs::new(policy, self.member.settings.workload, namespaces, self.lanes.evictions.clone())
    }

    fn inspector(&self, lane: &Lane) -> Inspector {
        Inspector { member: self.member.clone(), lane: lane.clone(), pods: Arc::clone(&self.pods) }
    }

    fn live_nodes(&self) -> NodeReader {
        NodeReader { lane: self.lanes.live_reads.clone(), scope: Arc::clone(&self.scope) }
    }

    pub fn desk(&self) -> Desk {
        Desk {
            client: lastcall_client::Client::new(self.client.clone()),
            nodes: NodeDirectory {
                member: self.member.clone(),
                lane: self.lanes.node_search.clone(),
            },
            shutdown: self.shutdown.clone(),
        }
    }

    pub fn health(&self, certificates: Certificates) -> Health {
        Health {
            member: self.member.clone(),
            membership: Arc::clone(&self.membership),
            roster: Arc::clone(&self.roster),
            canary: Arc::clone(&self.canary),
            clearances: Arc::clone(&self.clearances),
            audit: Arc::clone(&self.audit),
            unplaced: Arc::clone(&self.unplaced),
            held: Arc::clone(&self.held),
            certificates,
            shutdown: self.shutdown.clone(),
            audit_mode: self.flags.mode == Mode::Audit,
            gates: self.flags.gates(),
        }
    }

    fn workshop(&self, watcher: Watcher) -> Workshop {
        let lane = self.lanes.clearances.clone();
        Workshop {
            member: self.member.clone(),
            roster: Arc::clone(&self.roster),
            nodes: NodeReader { lane: lane.clone(), scope: Arc::clone(&self.scope) },
            inspector: self.inspector(&lane),
            sentries: Sentries::new(
                watcher,
                self.lanes.live_reads.clone(),
                self.member.settings.workload,
            ),
            lane,
            audit: Arc::clone(&self.audit),
            supervisor: self.supervisor.clone(),
            places: Arc::new(Semaphore::new(self.flags.max_pending_clearances as usize)),
            max_pending: self.flags.max_pending_clearances,
        }
    }

    /// Writes the last events and the rest of the record.
    pub async fn flush(&self) {
        tokio::join!(self.audit.events.flushed(), self.audit.record.close(&self.lanes.upkeep));
    }

    pub fn start_tasks(&self, certificates: Certificates) {
        let Self { flags, supervisor: tasks, member, audit, clearances, roster, .. } = self;
        let (upkeep, leases) = (&self.lanes.upkeep, self.membership.leases());
        let watcher = Watcher::new(upkeep.clone(), flags.lease_duration);

        let losses = Arc::new(Losses::new(
            member.clone(),
            Arc::clone(&self.pods),
            Arc::clone(clearances),
            Arc::clone(audit),
            tasks.clone(),
        ));
        let store = Arc::clone(clearances);
        let node_changed = move |name: &str, removed| {
            if let Some(node) = removed {
                losses.node_removed(name, node);
            }
            store.node_changed(name);
        };
        let scope = Arc::clone(&self.scope);
        tasks.keep(
            "the watch of nodes",
            nodes::follow(watcher.clone(), member.clone(), scope, node_changed),
        );
        tasks.keep("the watch of Leases", Arc::clone(roster).follow(watcher.clone()));
        tasks.keep("reaping", Arc::clone(roster).reap(upkeep.clone(), leases.clone()));
        let (store, shop) = (Arc::clone(clearances), Arc::new(self.workshop(watcher.clone())));
        tasks.keep("the watch of clearances", clearance::follow(watcher, store, shop, leases));
        let (store, retention) = (Arc::clone(clearances), flags.retention());
        tasks.keep(
            "pruning",
            clearance::history::prune(store, member.clone(), upkeep.clone(), retention),
        );
        tasks.keep("the canary", Arc::clone(&self.canary).run(self.shutdown.clone()));
        tasks.keep("certificates", certificates.run(self.client.clone()));
        tasks
            .keep("events", Arc::clone(audit).write_events(upkeep.clone(), flags.pod_name.clone()));
        tasks.keep("unplaced pods", Arc::clone(&self.unplaced).follow(upkeep.clone()));
        tasks.keep("the record", Arc::clone(audit).write_record(upkeep.clone(), retention));
        let known = member.clone();
        let is_draining = move |node: &str| {
            known.with(|member, _| member.nodes.get(node).is_some_and(|node| !node.looks_open()))
        };
        let held = Arc::clone(&self.held).follow(upkeep.clone(), Arc::clone(audit), is_draining);
        tasks.keep("held jobs", held);
        let stuck = StuckTaints {
            member: member.clone(),
            pods: Arc::clone(&self.pods),
            jobs: flags.let_finish.then(|| self.jobs()),
            audit: Arc::clone(audit),
        };
        tasks.keep("stuck taints", stuck.report());
    }
}

//! Makes each part, gives it the handles that it uses, and starts its tasks.

use std::sync::{Arc, Mutex};

use axum::Router;
use lastcall_certs::Certificates;
use tokio::sync::{Notify, Semaphore};

use super::flags::Flags;
use super::lanes::Lanes;
use crate::clearance::{self, Clearances, Inspector, Requests, Workers};
use crate::cluster::SharedMember;
use crate::cluster::api::Lane;
use crate::cluster::canary::Canary;
use crate::cluster::marker::Marker;
use crate::cluster::membership::Membership;
use crate::cluster::namespaces::Namespaces;
use crate::cluster::nodes::{self, NodeDirectory, NodeReader};
use crate::cluster::peers::Roster;
use crate::cluster::pods::PodLister;
use crate::cluster::programs::Programs;
use crate::cluster::sentry::Sentries;
use crate::cluster::watch::Watcher;
use crate::departures::{Departures, karpenter};
use crate::gates::Gates;
use crate::gates::cordon::{self, CordonGate};
use crate::gates::deletion::{BeforeTheDrain, DeletionGate};
use crate::gates::eviction::EvictionGate;
use crate::gates::placement::PlacementGate;
use crate::gates::steering::{JobLabelling, PodSteering};
use crate::gates::taint::{self, TaintGate};
use crate::health::Health;
use crate::hooks::{self, HookContext};
use crate::http::{self, Shutdown};
use crate::recorder::Recorder;
use crate::replacements::{self, Replacements};
use crate::reports::lost::Losses;
use crate::reports::stuck::StuckTaints;
use crate::reports::unplaced::Unplaced;
use crate::supervisor::Supervisor;

/// Only start-up sees this. No part is given the whole.
pub struct Wiring<'a> {
    flags: &'a Flags,
    client: kube::Client,
    lanes: Lanes,
    programs: Programs,
    marker: Arc<Marker>,
    pods: Arc<PodLister>,
    clearances: Arc<Clearances>,
    requests: Arc<Requests>,
    roster: Arc<Roster>,
    canary: Arc<Canary>,
    unplaced: Arc<Unplaced>,
    departures: Arc<Departures>,
    losses: Arc<Losses>,
    pub member: SharedMember,
    pub membership: Arc<Membership>,
    pub recorder: Arc<Recorder>,
    pub shutdown: Shutdown,
    pub supervisor: Supervisor,
}

impl<'a> Wiring<'a> {
    pub fn new(flags: &'a Flags, client: kube::Client) -> Self {
        let (lanes, member) = (Lanes::new(&client), SharedMember::new(flags.config()));
        let (namespace, upkeep) = (&flags.namespace, &lanes.upkeep);
        let (supervisor, clearances) = (Supervisor::default(), Arc::default());
        let pods =
            PodLister::new(lanes.pod_scans.clone(), lanes.pod_cache.clone(), supervisor.clone());
        let (pods, namespaces) =
            (Arc::new(pods), Arc::new(Namespaces::new(Arc::clone(&member.config))));
        let recorder = Arc::new(Recorder::new(member.config.gates.sees_evictions()));
        let roster = Arc::new(Roster::new(member.clone(), namespace, lanes.clearances.clone()));
        let marker =
            Arc::new(Marker::new(member.clone(), Arc::clone(&roster), lanes.marks.clone()));
        let replacements = Arc::new(Replacements {
            member: member.clone(),
            beginning: lanes.hand_overs.clone(),
            finishing: lanes.replacements.clone(),
            namespaces: Arc::clone(&namespaces),
            roster: Arc::clone(&roster),
            recorder: Arc::clone(&recorder),
            supervisor: supervisor.clone(),
            memory: replacements::Memory::default(),
        });
        let departures = Arc::new(Departures {
            member: member.clone(),
            watcher: Watcher::new(lanes.node_pods.clone(), flags.lease_duration),
            lane: lanes.departures.clone(),
            namespaces,
            replacements,
            roster: Arc::clone(&roster),
            marker: Arc::clone(&marker),
            recorder: Arc::clone(&recorder),
            supervisor: supervisor.clone(),
            needs_karpenter: Notify::new(),
            tasks: Mutex::default(),
        });
        Self {
            requests: Arc::new(Requests::new(
                member.clone(),
                lanes.gate_requests.clone(),
                Arc::clone(&clearances),
                supervisor.clone(),
            )),
            losses: Arc::new(Losses::new(&departures, Arc::clone(&pods), Arc::clone(&clearances))),
            departures,
            marker,
            programs: Programs::new(lanes.live_reads.clone()),
            pods,
            clearances,
            roster,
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
            recorder,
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
        let (member, deletion) = (|| self.member.clone(), Arc::new(self.deletion_gate()));
        let gates = Gates::new(Arc::clone(&self.member.config), Arc::clone(&self.recorder))
            .with(self.placement_gate())
            .with(self.taint_gate())
            .with(self.cordon_gate())
            .with(BeforeTheDrain(Arc::clone(&deletion)))
            .with(deletion)
            .with(self.eviction_gate())
            .with(PodSteering {
                member: member(),
                lane: self.lanes.volumes.clone(),
                recorder: Arc::clone(&self.recorder),
            })
            .with(JobLabelling { member: member() });
        let callback = hooks::callback::routes(self.hook_context(), self.lanes.auth.clone());
        gates.routes().merge(callback).fallback(http::no_such_route)
    }

    fn placement_gate(&self) -> PlacementGate {
        PlacementGate {
            member: self.member.clone(),
            lane: self.lanes.live_reads.clone(),
            nodes: self.live_nodes(),
            pods: Arc::clone(&self.pods),
            departures: Arc::clone(&self.departures),
            recorder: Arc::clone(&self.recorder),
            losses: Arc::clone(&self.losses),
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
            recorder: Arc::clone(&self.recorder),
            programs: self.programs.clone(),
            memory: taint::Memory::default(),
        }
    }

    fn cordon_gate(&self) -> CordonGate {
        CordonGate {
            member: self.member.clone(),
            roster: Arc::clone(&self.roster),
            nodes: self.live_nodes(),
            requests: Arc::clone(&self.requests),
            inspector: self.inspector(&self.lanes.live_reads),
            recorder: Arc::clone(&self.recorder),
            began: cordon::Began::default(),
        }
    }

    fn deletion_gate(&self) -> DeletionGate {
        DeletionGate {
            member: self.member.clone(),
            nodes: NodeReader { lane: self.lanes.evictions.clone(), member: self.member.clone() },
            departures: Arc::clone(&self.departures),
            pods: Arc::clone(&self.pods),
            programs: self.programs.clone(),
            requests: Arc::clone(&self.requests),
            recorder: Arc::clone(&self.recorder),
        }
    }

    fn eviction_gate(&self) -> EvictionGate {
        EvictionGate {
            member: self.member.clone(),
            nodes: NodeReader { lane: self.lanes.evictions.clone(), member: self.member.clone() },
            departures: Arc::clone(&self.departures),
            pods: Arc::clone(&self.pods),
            programs: self.programs.clone(),
            recorder: Arc::clone(&self.recorder),
            account: self.flags.account(),
        }
    }

    fn inspector(&self, lane: &Lane) -> Inspector {
        Inspector { member: self.member.clone(), lane: lane.clone(), pods: Arc::clone(&self.pods) }
    }

    fn live_nodes(&self) -> NodeReader {
        NodeReader { lane: self.lanes.live_reads.clone(), member: self.member.clone() }
    }

    pub fn hook_context(&self) -> HookContext {
        HookContext {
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
            recorder: Arc::clone(&self.recorder),
            unplaced: Arc::clone(&self.unplaced),
            departures: Arc::clone(&self.departures),
            marker: Arc::clone(&self.marker),
            certificates,
            shutdown: self.shutdown.clone(),
        }
    }

    fn workers(&self, watcher: Watcher) -> Workers {
        let lane = self.lanes.clearances.clone();
        Workers {
            member: self.member.clone(),
            roster: Arc::clone(&self.roster),
            nodes: NodeReader { lane: lane.clone(), member: self.member.clone() },
            inspector: self.inspector(&lane),
            sentries: Sentries::new(
                watcher,
                self.lanes.live_reads.clone(),
                self.member.config.workload,
            ),
            lane,
            recorder: Arc::clone(&self.recorder),
            supervisor: self.supervisor.clone(),
            places: Arc::new(Semaphore::new(self.flags.max_pending_clearances as usize)),
            max_pending: self.flags.max_pending_clearances,
        }
    }

    /// Writes the last events and the rest of the record.
    pub async fn flush(&self) {
        self.recorder.flush(&self.member, &self.lanes.upkeep).await;
    }

    pub fn start_tasks(&self, certificates: Certificates) {
        let Self { flags, supervisor: tasks, member, recorder, clearances, roster, .. } = self;
        let (upkeep, leases) = (&self.lanes.upkeep, self.membership.leases());
        let watcher = Watcher::new(upkeep.clone(), flags.lease_duration);

        let (store, marker) = (Arc::clone(clearances), Arc::clone(&self.marker));
        let (losses, departures) = (Arc::clone(&self.losses), Arc::clone(&self.departures));
        let node_changed = move |name: &str, removed| {
            if let Some(removed) = removed {
                losses.node_removed(name, removed);
            }
            store.node_changed(name);
            marker.node_changed(name);
            departures.node_changed(name);
        };
        tasks.keep("stamps and labels", Arc::clone(&self.marker).run());
        let departures = Arc::clone(&self.departures);
        let namespaces = Arc::clone(&departures.namespaces).follow(watcher.clone());
        tasks.keep("the watch of namespaces", namespaces);
        let claims = karpenter::follow(Arc::clone(&departures), watcher.clone());
        tasks.keep("the watches of Karpenter", claims);
        let hand_overs =
            replacements::follow(Arc::clone(&departures.replacements), watcher.clone());
        tasks.keep("the watches of hand-overs", hand_overs);
        let is_blind = move |is_blind: bool| {
            departures.recorder.record.set_blind(is_blind);
            if !is_blind {
                departures.list_again();
            }
        };
        tasks.keep(
            "the watch of nodes",
            nodes::follow(watcher.clone(), member.clone(), node_changed, is_blind),
        );
        tasks.keep("the watch of Leases", Arc::clone(roster).follow(watcher.clone()));
        tasks.keep("reaping", Arc::clone(roster).reap(upkeep.clone(), leases.clone()));
        let (store, shared) = (Arc::clone(clearances), Arc::new(self.workers(watcher.clone())));
        tasks.keep("the watch of clearances", clearance::follow(watcher, store, shared, leases));
        let (store, retention) = (Arc::clone(clearances), flags.retention());
        tasks.keep(
            "pruning",
            clearance::history::prune(store, member.clone(), upkeep.clone(), retention),
        );
        let record = Arc::clone(recorder);
        let is_asked = move |is_asked| record.record.set_asked(is_asked);
        tasks.keep("the canary", Arc::clone(&self.canary).run(self.shutdown.clone(), is_asked));
        tasks.keep("certificates", certificates.run(self.client.clone()));
        tasks.keep(
            "events",
            Arc::clone(recorder).write_events(upkeep.clone(), flags.pod_name.clone()),
        );
        tasks.keep("unplaced pods", Arc::clone(&self.unplaced).follow(upkeep.clone()));
        let record = Arc::clone(recorder).write_record(member.clone(), upkeep.clone(), retention);
        tasks.keep("the record", record);
        let stuck = StuckTaints { member: member.clone(), recorder: Arc::clone(recorder) };
        tasks.keep("stuck taints", stuck.report());
    }
}

//! Turns the changes to nodes and pods into figures. No I/O.

use std::collections::{HashMap, HashSet};

use super::services::{Member, Services};
use super::{CPUS_PER_NODE, Figures, count};

const STRANDED_AFTER: f64 = 30.0;

pub enum Change {
    Node { name: String, state: NodeState },
    Terminated { node: String, announced: bool },
    Pod { name: String, state: PodState },
}

#[derive(Clone, Copy, PartialEq)]
pub enum NodeState {
    Starting,
    Open,
    /// As by a drain, which follows at once.
    Cordoned,
    /// By a remover that may not drain it yet.
    Tainted,
    /// Tainted, and its drain has begun or is about to.
    Draining,
}

#[derive(Clone)]
pub struct PodState {
    pub kind: Kind,
    /// Its controller.
    pub app: String,
    pub node: Option<String>,
    pub stage: Stage,
    pub is_handed_over: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Job,
    Service,
    Daemon,
    Helper,
    /// A service that lastcall cannot keep off a node.
    Exempt,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Pending,
    Running,
    Evicted,
    Stopped,
    Succeeded,
}

#[derive(Default)]
pub struct Log {
    /// Each with the second at which it was seen, and its revision.
    changes: Vec<(f64, u64, Change)>,
    /// Seconds, by Job.
    pub excused: HashMap<String, f64>,
}

impl Log {
    pub fn add(&mut self, second: f64, revision: u64, change: Change) {
        self.changes.push((second, revision, change));
    }

    /// The watches deliver in any order, so this goes by revisions. A termination has the revision
    /// of the last write before it.
    pub fn replay(&mut self, end: f64) -> Figures {
        let is_termination = |change: &Change| matches!(change, Change::Terminated { .. });
        self.changes.sort_by_key(|(_, revision, change)| (*revision, is_termination(change)));
        let mut replay = Replay { excused: self.excused.clone(), ..Replay::default() };
        for (second, revision, change) in &self.changes {
            replay.advance_to(*second);
            match change {
                Change::Node { name, state } => replay.change_node(name, *state, *revision == 0),
                Change::Terminated { node, announced } => replay.terminate(node, *announced),
                Change::Pod { name, state } => replay.change_pod(name, state),
            }
            replay.take_stock(*revision == 0);
        }
        replay.advance_to(end);
        replay.finish()
    }
}

/// Seconds since the start, and those of them in which an open node had room.
#[derive(Clone, Copy, Default)]
struct Clock {
    all: f64,
    with_room: f64,
}

struct Machine {
    state: NodeState,
    is_old: bool,
    draining_since: Option<f64>,
    /// When workload last ended on it, if it was closed by then.
    last_end: Option<f64>,
    /// For how long it has been tainted and without workload.
    idle: f64,
}

/// The machines that run, and the pods that have not ended.
#[derive(Default)]
struct Replay {
    clock: Clock,
    machines: HashMap<String, Machine>,
    terminated: HashSet<String>,
    stranded: HashSet<String>,
    /// Each with the time of its creation.
    pods: HashMap<String, (Clock, PodState)>,
    ended: HashSet<String>,
    started: HashMap<String, f64>,
    /// The nodes and controllers that have had an eviction.
    evictions: HashSet<(Option<String>, String)>,
    /// The pods that landed on a draining node, and whether that followed such an eviction.
    latecomers: HashMap<String, bool>,
    services: Services,
    excused: HashMap<String, f64>,
    figures: Figures,
}

impl NodeState {
    fn is_closed(self) -> bool {
        !matches!(self, Self::Starting | Self::Open)
    }
}

impl Kind {
    fn is_workload(self) -> bool {
        matches!(self, Self::Job | Self::Service)
    }
}

impl Replay {
    fn advance_to(&mut self, second: f64) {
        let passed = (second - self.clock.all).max(0.0);
        let mut workload = HashMap::<_, usize>::new();
        for (_, pod) in self.pods.values().filter(|(_, pod)| pod.kind.is_workload()) {
            *workload.entry(pod.node.as_ref()).or_default() += 1;
        }
        let mut has_room = false;
        for (name, machine) in &mut self.machines {
            let pods = workload.get(&Some(name)).copied().unwrap_or(0);
            has_room |= machine.state == NodeState::Open && pods < CPUS_PER_NODE;
            let is_tainted = matches!(machine.state, NodeState::Tainted | NodeState::Draining);
            machine.idle = if is_tainted && pods == 0 { machine.idle + passed } else { 0.0 };
            let here =
                || self.pods.values().map(|it| &it.1).filter(|pod| pod.node.as_ref() == Some(name));
            let has_job = here().any(|pod| pod.kind == Kind::Job && pod.stage == Stage::Running);
            self.figures.node_seconds_with_jobs +=
                if has_job && machine.draining_since.is_some() { passed } else { 0.0 };
            self.figures.node_seconds_replacing +=
                if here().any(|pod| pod.is_handed_over) { passed } else { 0.0 };
            self.stranded.extend((machine.idle > STRANDED_AFTER).then(|| name.clone()));
        }
        self.figures.node_minutes += f64::from(count(&self.machines)) * passed / 60.0;
        self.figures.outage_seconds += f64::from(self.services.down()) * passed;
        self.clock.all += passed;
        self.clock.with_room += if has_room { passed } else { 0.0 };
    }

    fn change_node(&mut self, name: &str, state: NodeState, is_old: bool) {
        if self.terminated.contains(name) {
            return;
        }
        self.figures.nodes_started += u32::from(!is_old && !self.machines.contains_key(name));
        let new = Machine { state, is_old, draining_since: None, last_end: None, idle: 0.0 };
        let machine = self.machines.entry(name.into()).or_insert(new);
        let drains = matches!(state, NodeState::Cordoned | NodeState::Draining);
        machine.draining_since = drains.then(|| machine.draining_since.unwrap_or(self.clock.all));
        machine.last_end = machine.last_end.filter(|_| state.is_closed());
        machine.state = state;
    }

    fn terminate(&mut self, node: &str, announced: bool) {
        self.terminated.insert(node.into());
        if let Some(machine) = self.machines.remove(node) {
            let lingered = machine.last_end.map_or(0.0, |end| self.clock.all - end);
            self.figures.longest_linger = self.figures.longest_linger.max(lingered);
            self.figures.nodes_removed += 1;
            self.figures.nodes_removed_unannounced += u32::from(!announced);
        }
    }

    fn change_pod(&mut self, name: &str, pod: &PodState) {
        if self.ended.contains(name) {
            return;
        }
        let before = self.pods.remove(name);
        self.figures.jobs += u32::from(before.is_none() && pod.kind == Kind::Job);
        let created = before.as_ref().map_or(self.clock, |(created, _)| *created);
        if before.is_none_or(|(_, before)| before.node.is_none()) {
            self.note_wait(created, pod);
            let is_late = |on: &String| {
                self.machines.get(on).is_none_or(|it| it.state == NodeState::Draining)
            };
            if pod.node.as_ref().is_some_and(is_late) {
                let follows = self.evictions.contains(&(pod.node.clone(), pod.app.clone()));
                self.latecomers.insert(name.into(), follows);
            }
        }
        if pod.stage == Stage::Running {
            self.started.entry(name.into()).or_insert(self.clock.all);
        }
        if matches!(pod.stage, Stage::Pending | Stage::Running) {
            self.pods.insert(name.into(), (created, pod.clone()));
            return;
        }

        self.ended.insert(name.into());
        let (figures, now) = (&mut self.figures, self.clock.all);
        if pod.stage == Stage::Evicted && pod.kind != Kind::Daemon {
            figures.pods_evicted += u32::from(pod.kind != Kind::Exempt);
            figures.evicted_again += u32::from(self.latecomers.get(name) == Some(&true));
            if pod.is_handed_over {
                self.services.evicted(&pod.app, now, figures);
            }
            self.evictions.insert((pod.node.clone(), pod.app.clone()));
        }
        figures.jobs_evicted += u32::from(pod.stage != Stage::Succeeded && pod.kind == Kind::Job);
        let machine = pod.node.as_ref().and_then(|node| self.machines.get_mut(node));
        if let Some(machine) = machine.filter(|on| on.state.is_closed() && pod.kind.is_workload()) {
            machine.last_end = Some(now);
            let drained_for = machine.draining_since.map_or(0.0, |since| now - since);
            if pod.stage == Stage::Succeeded {
                figures.finished_after.push(drained_for);
                figures.job_seconds_saved += self
                    .started
                    .get(name)
                    .map_or(0.0, |start| (now - drained_for - start).max(0.0));
            }
        }
    }

    fn note_wait(&mut self, created: Clock, pod: &PodState) {
        if pod.kind.is_workload() {
            let excused = self.excused.get(&pod.app).copied().unwrap_or(0.0);
            let Figures { longest_wait, longest_wait_beside_room: beside_room, .. } =
                &mut self.figures;
            *longest_wait = longest_wait.max(self.clock.all - created.all);
            *beside_room = beside_room.max(self.clock.with_room - created.with_room - excused);
        }
    }

    /// After each change.
    fn take_stock(&mut self, is_start: bool) {
        let has_died = |pod: &PodState| pod.node.iter().any(|on| self.terminated.contains(on));
        for (name, (_, pod)) in self.pods.extract_if(|_, (_, pod)| has_died(pod)) {
            self.figures.jobs_lost += u32::from(pod.kind == Kind::Job);
            self.figures.helpers_lost += u32::from(pod.kind == Kind::Helper);
            let is_exempt = pod.kind == Kind::Exempt;
            let has_insisted = is_exempt && self.latecomers.contains_key(&name);
            self.figures.insisted += u32::from(has_insisted);
            let is_lost = pod.kind.is_workload() || (is_exempt && !has_insisted);
            self.figures.lost.extend(is_lost.then(|| name.clone()));
            self.ended.insert(name);
        }

        let services = self.pods.iter().filter(|(_, (_, pod))| pod.kind == Kind::Service);
        let services = services.map(|(name, (_, pod))| Member {
            name,
            app: &pod.app,
            serves: pod.stage == Stage::Running,
            is_handed_over: pod.is_handed_over,
        });
        self.services.take_stock(services, is_start, self.clock.all, &mut self.figures);

        let (now, nodes) = (self.clock.all, count(&self.machines));
        if self.figures.nodes.last().is_none_or(|(_, last)| *last != nodes) {
            self.figures.nodes.pop_if(|(at, _)| *at >= now);
            self.figures.nodes.push((now, nodes));
        }
    }

    fn finish(mut self) -> Figures {
        for (created, pod) in std::mem::take(&mut self.pods).into_values() {
            if pod.node.is_none() {
                self.note_wait(created, &pod);
            }
        }
        self.figures.lost.sort();
        Figures {
            nodes_stranded: count(&self.stranded),
            old_nodes_left: count(self.machines.values().filter(|machine| machine.is_old)),
            ..self.figures
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Kind::{Daemon, Exempt, Helper, Job, Service};
    use super::NodeState::{Draining, Open, Tainted};
    use super::Stage::{Evicted, Pending, Running, Stopped, Succeeded};
    use super::*;

    fn node(name: &str, state: NodeState) -> Change {
        Change::Node { name: name.into(), state }
    }

    fn terminated(node: &str) -> Change {
        Change::Terminated { node: node.into(), announced: true }
    }

    /// `on` is empty for a pod that has no node.
    fn pod(name: &str, kind: Kind, on: &str, stage: Stage) -> Change {
        let node = (!on.is_empty()).then(|| on.into());
        Change::Pod {
            name: name.into(),
            state: PodState { kind, app: "app".into(), node, stage, is_handed_over: false },
        }
    }

    fn log(changes: impl IntoIterator<Item = (f64, u64, Change)>) -> Log {
        Log { changes: changes.into_iter().collect(), ..Log::default() }
    }

    #[test]
    fn a_pods_fate_goes_by_revisions_and_by_the_first_sign_of_termination() {
        let mut log = log([(0.0, 0, node("a", Draining)), (0.0, 0, node("b", Open))]);
        for name in ["finished", "evicted", "outlived", "running"] {
            log.add(1.0, 1, pod(name, Job, "a", Running));
        }
        log.add(1.0, 2, pod("elsewhere", Job, "b", Running));
        log.add(1.0, 3, pod("agent", Daemon, "a", Running));
        log.add(1.0, 4, pod("mount", Helper, "a", Running));
        log.add(59.0, 11, pod("outlived", Job, "a", Succeeded));
        log.add(60.0, 10, terminated("a"));
        log.add(60.0, 10, pod("finished", Job, "a", Succeeded));
        log.add(60.0, 9, pod("evicted", Job, "a", Evicted));
        log.add(62.0, 12, pod("late", Job, "a", Pending));
        log.add(90.0, 13, pod("finished", Job, "a", Stopped));
        log.add(90.0, 14, terminated("a"));

        let figures = log.replay(120.0);

        assert_eq!(figures.lost, ["late", "outlived", "running"]);
        assert_eq!((figures.jobs, figures.jobs_lost, figures.jobs_evicted), (6, 3, 1));
        let counts = figures.counts(5.0);
        assert_eq!((counts.lost, counts.evicted, counts.finished), (3..=4, 1..=1, 1..=1));
        assert_eq!(figures.counts(61.0).finished, 0..=1);
        assert_eq!(format!("{:.3}", figures.node_minutes), "3.000");
        assert_eq!((figures.nodes_removed, figures.old_nodes_left), (1, 1));
        assert_eq!(figures.nodes.last(), Some(&(60.0, 1)));
    }

    #[test]
    fn an_exempt_pod_that_came_back_is_not_lost_and_must_not_be_evicted_again() {
        let figures = log([
            (0.0, 0, node("a", Open)),
            (0.0, 0, pod("first", Exempt, "a", Running)),
            (0.0, 0, pod("overlooked", Exempt, "a", Running)),
            (1.0, 1, node("a", Draining)),
            (2.0, 2, pod("first", Exempt, "a", Evicted)),
            (2.0, 3, pod("second", Exempt, "a", Running)),
            (3.0, 4, pod("second", Exempt, "a", Evicted)),
            (3.0, 5, pod("third", Exempt, "a", Running)),
            (4.0, 6, terminated("a")),
        ])
        .replay(5.0);

        assert_eq!(figures.lost, ["overlooked"]);
        assert_eq!((figures.insisted, figures.evicted_again), (1, 1));
    }

    #[test]
    fn a_wait_is_beside_room_only_while_an_open_node_has_some_and_nothing_excuses_it() {
        let mut log = log([(0.0, 0, node("full", Open)), (0.0, 0, node("closed", Tainted))]);
        for index in 0..CPUS_PER_NODE {
            log.add(0.0, 1, pod(&index.to_string(), Job, "full", Running));
        }
        log.add(10.0, 2, pod("never placed", Job, "", Pending));
        log.add(30.0, 3, pod("0", Job, "full", Succeeded));
        log.excused.insert("app".into(), 1.0);

        let figures = log.replay(34.0);

        assert_eq!((figures.longest_wait, figures.longest_wait_beside_room), (24.0, 3.0));
    }

    #[test]
    fn a_tainted_node_is_stranded_by_half_a_minute_with_no_workload() {
        for (termination, stranded) in [(130.0, 0), (131.0, 1)] {
            let figures = log([
                (0.0, 0, node("a", Tainted)),
                (0.0, 0, pod("job", Job, "a", Running)),
                (0.0, 0, pod("mount", Helper, "a", Running)),
                (100.0, 1, pod("job", Job, "a", Succeeded)),
                (termination, 2, terminated("a")),
            ])
            .replay(200.0);

            let lingered = termination - 100.0;
            assert_eq!((figures.nodes_stranded, figures.longest_linger), (stranded, lingered));
        }
    }

    #[test]
    fn an_outage_lasts_until_a_pod_is_ready_and_a_hand_over_has_none() {
        let handed_over = |name, stage| match pod(name, Service, "b", stage) {
            Change::Pod { name, state } => {
                Change::Pod { name, state: PodState { is_handed_over: true, ..state } }
            }
            other => other,
        };
        let mut log = log([
            (0.0, 0, pod("1", Service, "a", Running)),
            (1.0, 1, pod("1", Service, "a", Evicted)),
            (1.0, 2, pod("2", Service, "b", Pending)),
            (9.0, 3, pod("2", Service, "b", Running)),
            (10.0, 4, handed_over("2", Running)),
            (18.0, 5, pod("3", Service, "c", Running)),
        ]);
        assert_eq!(log.replay(19.0).pods_left_over, 1);
        log.add(19.5, 6, handed_over("2", Evicted));

        let figures = log.replay(30.0);

        assert_eq!(
            (figures.outages, figures.outage_seconds, figures.longest_overlap),
            (1, 8.0, 1.5)
        );
        assert_eq!((figures.counts(0.0).replaced, figures.pods_left_over), (1..=1, 0));
    }

    #[test]
    fn a_service_is_down_by_its_evicted_and_its_lost_pods_until_others_run() {
        let figures = log([
            (0.0, 0, node("a", Draining)),
            (0.0, 0, pod("1", Service, "a", Running)),
            (0.0, 0, pod("2", Service, "a", Running)),
            (0.0, 0, pod("3", Service, "a", Running)),
            (1.0, 1, pod("1", Service, "a", Evicted)),
            (2.0, 2, pod("4", Service, "b", Running)),
            (3.0, 3, pod("2", Service, "a", Evicted)),
            (3.0, 4, pod("5", Service, "b", Pending)),
            (4.0, 5, terminated("a")),
        ])
        .replay(5.0);

        assert_eq!(figures.most_down, 2);
    }
}

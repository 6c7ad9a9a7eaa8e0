//! Turns what happened to nodes and pods into figures.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::load::CPUS_PER_NODE;

pub enum Change {
    /// An open node is ready, and neither tainted, cordoned nor being deleted.
    Node {
        name: String,
        open: bool,
    },
    NodeDeleted {
        name: String,
        revision: u64,
    },
    Pod(PodChange),
}

pub struct PodChange {
    pub name: String,
    pub is_job: bool,
    pub node: Option<String>,
    pub stage: Stage,
    pub revision: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Live,
    Stopping,
    Stopped,
    Succeeded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub node_minutes: f64,
    pub jobs: u32,
    /// Running on a node when that was deleted, or bound to it afterwards.
    pub pods_lost: u32,
    pub jobs_evicted: u32,
    /// In seconds. A pod that has no node at the end has waited until then.
    pub longest_wait: f64,
    /// Counts only the time in which an open node had room for the pod.
    pub longest_wait_beside_room: f64,
    /// The seconds at which the number of nodes changed, with the new number.
    pub nodes: Vec<(f64, u32)>,
}

/// Seconds since the start, and those of them in which an open node had room.
#[derive(Clone, Copy, Default)]
struct Clock {
    all: f64,
    with_room: f64,
}

struct PodLife {
    is_job: bool,
    created: Clock,
    placed: Option<(Clock, String)>,
    /// The first change that left it anything but live.
    end: Option<(Clock, Stage, u64)>,
    takes_room: bool,
}

#[derive(Default)]
pub struct Timeline {
    clock: Clock,
    /// Whether each is open.
    nodes: HashMap<String, bool>,
    deletions: HashMap<String, u64>,
    pods: HashMap<String, PodLife>,
    pods_on: HashMap<String, usize>,
    figures: Figures,
}

impl Timeline {
    pub fn apply(&mut self, second: f64, change: Change) {
        self.advance_to(second);
        match change {
            Change::Node { name, open } => drop(self.nodes.insert(name, open)),
            Change::NodeDeleted { name, revision } => {
                self.nodes.remove(&name);
                self.deletions.insert(name, revision);
            }
            Change::Pod(change) => self.change_pod(change),
        }
        let count = self.node_count();
        if self.figures.nodes.last().is_none_or(|(_, last)| *last != count) {
            self.figures.nodes.pop_if(|(at, _)| *at >= second);
            self.figures.nodes.push((second, count));
        }
    }

    pub fn finish(mut self, second: f64) -> Figures {
        self.advance_to(second);
        let mut figures = self.figures;
        for pod in self.pods.values() {
            let (placed, node) = pod.placed.as_ref().map(|(at, node)| (*at, node)).unzip();
            let waited_until = placed.or(pod.end.map(|end| end.0)).unwrap_or(self.clock);
            figures.longest_wait = figures.longest_wait.max(waited_until.all - pod.created.all);
            figures.longest_wait_beside_room = figures
                .longest_wait_beside_room
                .max(waited_until.with_room - pod.created.with_room);

            let deletion = node.and_then(|node| self.deletions.get(node));
            let is_lost = deletion.is_some_and(|at| pod.end.is_none_or(|(.., end)| end > *at));
            let was_cut_short = pod.end.is_some_and(|(_, stage, _)| stage != Stage::Succeeded);
            figures.jobs += u32::from(pod.is_job);
            figures.pods_lost += u32::from(is_lost);
            figures.jobs_evicted += u32::from(pod.is_job && was_cut_short && !is_lost);
        }
        figures
    }

    fn node_count(&self) -> u32 {
        self.nodes.len().try_into().expect("a small cluster")
    }

    fn advance_to(&mut self, second: f64) {
        let passed = second - self.clock.all;
        self.clock.all = second;
        self.figures.node_minutes += f64::from(self.node_count()) * passed / 60.0;
        let has_room = |node| self.pods_on.get(node).is_none_or(|pods| *pods < CPUS_PER_NODE);
        if self.nodes.iter().any(|(node, open)| *open && has_room(node)) {
            self.clock.with_room += passed;
        }
    }

    fn change_pod(&mut self, change: PodChange) {
        let PodChange { name, is_job, node, stage, revision } = change;
        let new =
            PodLife { is_job, created: self.clock, placed: None, end: None, takes_room: false };
        let pod = self.pods.entry(name).or_insert(new);
        if stage != Stage::Live {
            pod.end.get_or_insert((self.clock, stage, revision));
        }
        let Some(node) = node else { return };
        let takes_room = matches!(stage, Stage::Live | Stage::Stopping);
        let pods_on_node = self.pods_on.entry(node.clone()).or_default();
        *pods_on_node = *pods_on_node + usize::from(takes_room) - usize::from(pod.takes_room);
        pod.takes_room = takes_room;
        pod.placed.get_or_insert((self.clock, node));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, open: bool) -> Change {
        Change::Node { name: name.into(), open }
    }

    fn job(name: &str, node: Option<&str>, stage: Stage, revision: u64) -> Change {
        let (name, node) = (name.into(), node.map(Into::into));
        Change::Pod(PodChange { name, is_job: true, node, stage, revision })
    }

    #[test]
    fn a_pods_fate_goes_by_revisions_and_not_by_the_order_of_arrival() {
        let mut timeline = Timeline::default();
        timeline.apply(0.0, node("a", true));
        timeline.apply(0.0, node("b", true));
        for name in ["finished", "evicted", "collected", "running"] {
            timeline.apply(1.0, job(name, Some("a"), Stage::Live, 1));
        }
        timeline.apply(1.0, job("elsewhere", Some("b"), Stage::Live, 2));
        timeline.apply(59.0, job("collected", Some("a"), Stage::Stopped, 11));
        timeline.apply(60.0, Change::NodeDeleted { name: "a".into(), revision: 10 });
        timeline.apply(61.0, job("finished", Some("a"), Stage::Succeeded, 8));
        timeline.apply(61.0, job("evicted", Some("a"), Stage::Stopping, 9));
        timeline.apply(62.0, job("late", Some("a"), Stage::Live, 12));
        timeline.apply(90.0, job("finished", Some("a"), Stage::Stopped, 13));

        let figures = timeline.finish(120.0);

        assert_eq!((figures.jobs, figures.pods_lost, figures.jobs_evicted), (6, 3, 1));
        assert_eq!(format!("{:.3}", figures.node_minutes), "3.000");
        assert_eq!(figures.nodes.last(), Some(&(60.0, 1)));
    }

    #[test]
    fn a_wait_is_beside_room_only_while_an_open_node_has_some() {
        let mut timeline = Timeline::default();
        timeline.apply(0.0, node("full", true));
        timeline.apply(0.0, node("closed", false));
        for index in 0..CPUS_PER_NODE {
            timeline.apply(0.0, job(&index.to_string(), Some("full"), Stage::Live, 1));
        }
        timeline.apply(10.0, job("never placed", None, Stage::Live, 2));
        timeline.apply(30.0, job("0", Some("full"), Stage::Succeeded, 3));

        let figures = timeline.finish(34.0);

        assert_eq!((figures.longest_wait, figures.longest_wait_beside_room), (24.0, 4.0));
    }
}

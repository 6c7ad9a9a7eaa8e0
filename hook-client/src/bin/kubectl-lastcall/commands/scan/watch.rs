//! Follows nodes and pods for a while.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher::Event;
use lastcall_rules::Config;
use serde::Deserialize;
use tokio::time::{Instant, interval, sleep, sleep_until};

use super::remedy::Judge;
use super::removals::{Observer, Removals, SETTLE};
use super::text;
use crate::cluster::Cluster;
use crate::cluster::nodes::Node;
use crate::cluster::pods::NodePod;
use crate::cluster::watched;
use crate::terminal::interrupt::Interrupt;
use crate::terminal::output::{counted, note};
use crate::terminal::progress::Progress;

const TICK: Duration = Duration::from_millis(250);

/// Ctrl-C ends it early, with what it has seen.
pub async fn follow(
    cluster: &Cluster,
    namespace: Option<&str>,
    config: Config,
    judge: Judge<'_>,
    duration: Duration,
) -> Result<Removals> {
    let mut nodes = watched::all::<core::Node>(cluster, None, "");
    let mut pods = watched::all::<core::Pod>(cluster, namespace, "spec.nodeName!=");
    let (mut observer, mut progress) = (Observer::new(config, judge), Progress::default());
    let (interrupt, mut ticks) = (Interrupt::catch()?, interval(TICK));
    let (deadline, mut lists_done, mut has_warned) = (Instant::now() + duration, 0, false);
    let mut end = std::pin::pin!(async {
        drop(interrupt.or(sleep_until(deadline)).await);
        sleep(SETTLE.unsigned_abs()).await;
    });
    let mut are_pods_listed = false;
    let forbidden = "--watch needs to list and watch nodes and pods";
    loop {
        let (event, is_node) = tokio::select! {
            () = &mut end => break,
            Some(event) = nodes.next() => (event, true),
            Some(event) = pods.next() => (event, false),
            _ = ticks.tick() => {
                observer.settle(Timestamp::now()).iter().map(text::casualty).for_each(note);
                let Removals { nodes_removed, pods_lost, .. } = observer.removals;
                let (nodes, pods) = (counted(nodes_removed, "node"), counted(pods_lost, "pod"));
                progress.show(match lists_done {
                    0 | 1 => "reading the nodes and pods to watch".into(),
                    _ => format!("watching: {nodes} removed, {pods} lost"),
                });
                continue;
            }
        };
        let (object, is_deleted) = match event.context(forbidden)? {
            Some(Event::Apply(object) | Event::InitApply(object)) => (object, false),
            Some(Event::Delete(object)) => (object, true),
            Some(Event::InitDone) => {
                lists_done += 1;
                are_pods_listed |= !is_node;
                continue;
            }
            Some(Event::Init) | None if lists_done < 2 => continue,
            other => {
                if !is_node && other.is_some() {
                    observer.forget_pods();
                    are_pods_listed = false;
                }
                if !std::mem::replace(&mut has_warned, true) {
                    note("warning: a watch was interrupted, so some removals may be missed");
                }
                continue;
            }
        };
        if !is_node {
            observer.pod(NodePod::from(object).pod, is_deleted, are_pods_listed, Timestamp::now());
        } else if let Ok(node) = Node::deserialize(object) {
            observer.node(&node, is_deleted, Timestamp::now());
        }
    }
    observer.settle(Timestamp::now() + SETTLE).iter().map(text::casualty).for_each(note);
    Ok(observer.removals)
}

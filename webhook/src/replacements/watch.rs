//! The watches of the pods that are being replaced, and of what becomes of their Deployments.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::{apps::v1 as apps, core::v1};
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use lastcall_rules::Pod;
use lastcall_rules::pods::BEING_REPLACED_LABEL;
use serde::Deserialize;
use tokio::time::timeout;

use super::{Replacements, news};
use crate::cluster::api::resource;
use crate::cluster::watch::{Store, Watcher};
use crate::sync::lock;

/// For how long the watch of Deployments stays open after the last hand-over.
const LINGER: Duration = Duration::from_mins(2);

/// The pods are watched also while `replaceFirst` is off, to report one that was left over.
pub async fn follow(of: Arc<Replacements>, watcher: Watcher) -> Infallible {
    let (pods, deployments) = (resource::<v1::Pod>(None), resource::<apps::Deployment>(None));
    let (needed, quiet) = (&of.memory.needs_deployments, watcher.seldom_reopened());
    let deployments = async {
        loop {
            needed.notified().await;
            tokio::select! {
                never = watcher.keep(&deployments, ListParams::default(), Deployments(&of)) => match never {},
                () = async { while timeout(LINGER, needed.notified()).await.is_ok() {} } => {}
            }
        }
    };
    let labelled = ListParams::default().labels(BEING_REPLACED_LABEL).match_any();
    tokio::select! {
        never = quiet.keep(&pods, labelled, Pods { of: &of, unlisted: HashSet::new() }) => never,
        never = deployments => never,
    }
}

struct Pods<'a> {
    of: &'a Arc<Replacements>,
    /// The UIDs of those that the list under way has yet to show.
    unlisted: HashSet<String>,
}

impl Store for Pods<'_> {
    type Object = Pod;
    const WHAT: &'static str = "the pods that are being replaced";

    fn version(pod: &Pod) -> &str {
        &pod.metadata.resource_version
    }

    fn begin_list(&mut self) {
        let groups = lock(&self.of.memory.groups);
        let pods = groups.values().flat_map(|group| &group.pods);
        self.unlisted = pods.map(|it| it.pod.metadata.uid.clone()).collect();
    }

    fn apply(&mut self, pod: Pod) {
        self.unlisted.remove(&pod.metadata.uid);
        self.of.observe(pod.slimmed().into());
    }

    fn end_list(&mut self) {
        // Otherwise each pod's task finds out what became of it.
        if !self.of.acts() {
            self.of.forget(|pod| self.unlisted.contains(&pod.metadata.uid));
        }
    }

    /// A pod that has lost the label is shown as it was before that.
    fn delete(&mut self, pod: Pod) {
        self.of.settle(&pod, news::seen(&self.of.member.config, &pod));
    }
}

/// A Deployment's status changes whenever the number of its available pods does.
struct Deployments<'a>(&'a Replacements);

#[derive(Clone, Deserialize)]
struct Changed {
    metadata: OddMeta,
}

impl Store for Deployments<'_> {
    type Object = Changed;
    const WHAT: &'static str = "Deployments";
    const ONLY_CHANGES: bool = true;

    fn version(object: &Changed) -> &str {
        &object.metadata.resource_version
    }

    fn apply(&mut self, Changed { metadata }: Changed) {
        let groups = lock(&self.0.memory.groups);
        groups.get(&(metadata.namespace, metadata.name)).inspect(|it| it.changed.notify_one());
    }

    fn end_list(&mut self) {
        lock(&self.0.memory.groups).values().for_each(|group| group.changed.notify_one());
    }

    fn delete(&mut self, object: Changed) {
        self.apply(object);
    }
}

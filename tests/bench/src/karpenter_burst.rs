//! Karpenter removes 300 nodes at once: empty ones, and then with a fresh pod on every third.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use lastcall_client::{NodeClearance, Verdict};
use lastcall_tests::{Cluster, KARPENTER_TAINT, Named, NodeClaims, until};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::binds::work_calls;
use crate::report::{Report, Target};
use crate::samples::{figure, float};
use crate::verdicts::settled_calls;

const NODES: usize = 300;
const WRITERS: usize = 16;
/// Karpenter tries each call four times, with these pauses.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(10), Duration::from_millis(50), Duration::from_millis(250)];
/// Then it starts on the deletions that are left again.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

struct Candidate {
    node: Node,
    claim: DynamicObject,
    /// Bound just before the taint.
    pod: Option<Pod>,
    tainted: bool,
    /// When the claim's deletion was stored, and its revision in etcd.
    removed: Option<(Duration, u64)>,
}

pub async fn measure(cluster: &Cluster, report: &mut Report) {
    let claims = cluster.node_claims().await;
    burst(cluster, &claims, "300 empty nodes", |_| false, report).await;
    burst(cluster, &claims, "300 nodes, 100 with a pod", |index| index % 3 == 0, report).await;
}

async fn burst(
    cluster: &Cluster,
    claims: &NodeClaims,
    title: &str,
    gets_a_pod: fn(usize) -> bool,
    report: &mut Report,
) {
    let candidates = (0..NODES).map(|index| Candidate::new(cluster, claims, gets_a_pod(index)));
    let mut candidates: Vec<_> = stream::iter(candidates).buffered(WRITERS).collect().await;
    let (seen, _watch) = watch_clearances(cluster);
    let calls_before = settled_calls(cluster).await;

    let began = Instant::now();
    join_all(candidates.iter_mut().map(|candidate| candidate.taint(cluster))).await;
    loop {
        let left = candidates.iter_mut().filter(|one| one.tainted && one.removed.is_none());
        join_all(left.map(|candidate| candidate.delete(claims, began))).await;
        let waits = |one: &Candidate| one.pod.is_none() && one.tainted && one.removed.is_none();
        if !candidates.iter().any(waits) || began.elapsed() > GIVE_UP_AFTER {
            break;
        }
        sleep(BETWEEN_ROUNDS).await;
    }

    settled_calls(cluster).await;
    report_calls(cluster, title, calls_before, report);
    let clearances = Api::<NodeClearance>::all(cluster.client());
    let stored = clearances.list(&ListParams::default()).await.expect("list clearances");
    let newest = stored.iter().map(revision).max().unwrap_or_default();
    until("the watch has caught up", || async { seen.borrow().revision >= newest }).await;
    report_removals(title, &candidates, &seen.borrow(), report);

    stream::iter(&candidates).for_each_concurrent(WRITERS, |one| one.clean_up(cluster)).await;
    let all = (DeleteParams::default(), ListParams::default());
    clearances.delete_collection(&all.0, &all.1).await.expect("delete the clearances");
    settled_calls(cluster).await;
}

fn report_removals(title: &str, candidates: &[Candidate], seen: &Seen, report: &mut Report) {
    let (fresh, empty): (Vec<_>, Vec<_>) = candidates.iter().partition(|one| one.pod.is_some());
    let count = |among: &[&Candidate], holds: &dyn Fn(&Candidate) -> bool| {
        float(among.iter().filter(|one| holds(one)).count())
    };
    let unchecked = |one: &Candidate| {
        let safe = seen.first_safe.get(one.node.name());
        one.removed.is_some_and(|(_, removal)| safe.is_none_or(|safe| *safe > removal))
    };
    let label = |text: &str| format!("{title}, {text}");
    let none = Target::AtMost(0.0);
    if !fresh.is_empty() {
        let held = |one: &Candidate| one.tainted && one.removed.is_none();
        let cleared = |one: &Candidate| one.removed.is_some() && !unchecked(one);
        for (text, value) in [
            ("fresh pod: taint refused", count(&fresh, &|one| !one.tainted)),
            ("fresh pod: deletion held", count(&fresh, &held)),
            ("fresh pod: removed after Safe", count(&fresh, &cleared)),
        ] {
            report.note(&label(text), value.to_string());
        }
        report.judge(&label("fresh pod: removed unchecked"), count(&fresh, &unchecked), none);
    }
    report.judge(&label("empty: removed unchecked"), count(&empty, &unchecked), none);
    report.judge(
        &label("empty: never released"),
        count(&empty, &|one| one.removed.is_none()),
        none,
    );
    let last = empty.iter().filter_map(|one| Some(one.removed?.0)).max().unwrap_or(GIVE_UP_AFTER);
    report.judge(
        &label("empty: s until the last release"),
        last.as_secs_f64(),
        Target::AtMost(30.0),
    );
}

fn report_calls(cluster: &Cluster, title: &str, calls_before: usize, report: &mut Report) {
    let mut kinds = BTreeMap::<_, usize>::new();
    for call in &work_calls(cluster)[calls_before..] {
        *kinds.entry(format!("{} {}", call.verb, call.resource)).or_default() += 1;
    }
    let label = format!("{title}, API calls for a node");
    report.judge(&label, float(kinds.values().sum()) / float(NODES), Target::AtMost(5.0));
    for (kind, calls) in kinds {
        report.note(&format!("{label}: {kind}"), figure(float(calls) / float(NODES)));
    }
}

impl Candidate {
    async fn new(cluster: &Cluster, claims: &NodeClaims, gets_a_pod: bool) -> Self {
        let node = cluster.add_node().await;
        let claim = claims.add(&node).await;
        // As with Karpenter's finalizer, a deletion then answers with the claim and its revision.
        let finalizer = Patch::Merge(json!({"metadata": {"finalizers": ["example.com/machine"]}}));
        let patched = claims.api.patch(claim.name(), &PatchParams::default(), &finalizer).await;
        let pod = if gets_a_pod { Some(cluster.pod().create().await) } else { None };
        Self { node, claim: patched.expect("add a finalizer"), pod, tainted: false, removed: None }
    }

    async fn taint(&mut self, cluster: &Cluster) {
        if let Some(pod) = &self.pod {
            cluster.bind(pod, &self.node).await.expect("bind a pod");
        }
        let patch = async || {
            let version = cluster.nodes().get(self.node.name()).await?.resource_version();
            let patch = json!({
                "metadata": {"resourceVersion": version},
                "spec": {"taints": [{"key": KARPENTER_TAINT, "effect": "NoSchedule"}]},
            });
            cluster.patch_node(&self.node, patch).await
        };
        self.tainted = try_four_times(patch).await.is_ok();
    }

    async fn delete(&mut self, claims: &NodeClaims, began: Instant) {
        let delete = async || claims.api.delete(self.claim.name(), &DeleteParams::default()).await;
        self.removed = try_four_times(delete).await.ok().map(|deleted| {
            (began.elapsed(), revision(&deleted.left().expect("the finalizer keeps the claim")))
        });
    }

    async fn clean_up(&self, cluster: &Cluster) {
        if let Some(pod) = &self.pod {
            cluster.delete_pod(pod).await;
        }
        cluster.delete_node(&self.node).await;
    }
}

async fn try_four_times<T>(call: impl AsyncFn() -> kube::Result<T>) -> kube::Result<T> {
    for pause in PAUSES {
        match call().await {
            Ok(answer) => return Ok(answer),
            Err(_) => sleep(pause).await,
        }
    }
    call().await
}

/// Clearances and claims are in one etcd, so their resource versions put their changes in order.
fn revision(object: &impl Resource) -> u64 {
    object.resource_version().and_then(|version| version.parse().ok()).expect("etcd's revision")
}

#[derive(Default)]
struct Seen {
    revision: u64,
    /// By node.
    first_safe: HashMap<String, u64>,
}

fn watch_clearances(cluster: &Cluster) -> (watch::Receiver<Seen>, AbortOnDropHandle<()>) {
    let (seen, receiver) = watch::channel(Seen::default());
    let events = watcher(Api::<NodeClearance>::all(cluster.client()), watcher::Config::default());
    let follow = events.default_backoff().applied_objects().for_each(move |clearance| {
        if let Ok(clearance) = clearance {
            seen.send_modify(|seen| {
                seen.revision = seen.revision.max(revision(&clearance));
                if clearance.verdict() == Some(Verdict::Safe) {
                    let node = clearance.spec.node_name.clone();
                    seen.first_safe.entry(node).or_insert(revision(&clearance));
                }
            });
        }
        async {}
    });
    (receiver, AbortOnDropHandle::new(tokio::spawn(follow)))
}

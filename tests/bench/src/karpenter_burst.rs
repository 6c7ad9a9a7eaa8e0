//! Karpenter removes 300 nodes at once: empty ones, and then with a fresh pod on every third.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use lastcall_client::{NodeClearance, Verdict};
use lastcall_tests::{Cluster, KARPENTER_TAINT, Karpenter, Machine, Pass, until};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::binds::work_calls;
use crate::population::WRITERS;
use crate::report::{Report, Target};
use crate::samples::{figure, float};
use crate::verdicts::settled_calls;

const NODES: usize = 300;
const BETWEEN_PASSES: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

struct Candidate {
    machine: Machine,
    /// Bound just before the taint.
    pod: Option<Pod>,
    tainted: bool,
    let_go_after: Option<Duration>,
}

pub async fn measure(report: &mut Report) {
    let cluster = &crate::production().audit_log().start().await;
    let karpenter = &cluster.karpenter().await;
    report.begin_column(NODES);
    burst(cluster, karpenter, "300 empty nodes", |_| false, report).await;
    burst(cluster, karpenter, "300 nodes, 100 with a pod", |index| index % 3 == 0, report).await;
}

async fn burst(
    cluster: &Cluster,
    karpenter: &Karpenter,
    title: &str,
    gets_a_pod: fn(usize) -> bool,
    report: &mut Report,
) {
    let candidates = (0..NODES).map(|index| Candidate::new(cluster, karpenter, gets_a_pod(index)));
    let mut candidates: Vec<_> = stream::iter(candidates).buffered(WRITERS).collect().await;
    let taints = Firsts::watch(cluster, |node: &Node| {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        taints.any(|taint| taint.key == KARPENTER_TAINT).then(|| (node.name_any(), true))
    });
    let verdicts = Firsts::watch(cluster, |clearance: &NodeClearance| {
        let verdict = clearance.verdict().filter(|_| clearance.spec.decides_a_scale_down())?;
        let is_answer = matches!(verdict, Verdict::Safe | Verdict::Abort);
        is_answer.then(|| (clearance.spec.node_name.clone(), verdict == Verdict::Safe))
    });
    let calls_before = settled_calls(cluster).await;

    // One command taints all of its nodes before it deletes any.
    let began = Instant::now();
    join_all(candidates.iter_mut().map(|candidate| candidate.taint(cluster, karpenter))).await;
    let tainting = began.elapsed();
    let empty = candidates.iter_mut().filter(|one| one.tainted && one.pod.is_none());
    join_all(empty.map(|candidate| candidate.remove(karpenter, began))).await;

    settled_calls(cluster).await;
    let (taints, verdicts) = (taints.caught_up().await, verdicts.caught_up().await);
    let has_verdict = |one: &Candidate| {
        let key = (one.machine.node.name_any(), one.tainted);
        verdicts.get(&key).is_some_and(|verdict| !one.tainted || *verdict < taints[&key])
    };
    let count = |holds: &dyn Fn(&Candidate) -> bool| {
        float(candidates.iter().filter(|one| holds(one)).count())
    };
    let (label, none) = (|text: &str| format!("{title}, {text}"), Target::AtMost(0.0));
    report.note(&label("s until every taint has its answer"), figure(tainting.as_secs_f64()));
    report.judge(&label("taints with no verdict"), count(&|one| !has_verdict(one)), none);
    if candidates.iter().any(|one| one.pod.is_some()) {
        let passed = count(&|one| one.pod.is_some() && one.tainted);
        report.judge(&label("fresh pod: taint not refused"), passed, none);
    }
    let kept = count(&|one| one.pod.is_none() && one.let_go_after.is_none());
    report.judge(&label("empty: never let go"), kept, none);
    let last = candidates.iter().filter_map(|one| one.let_go_after).max();
    let last = last.unwrap_or(GIVE_UP_AFTER).as_secs_f64();
    report.judge(&label("empty: s until the last is let go"), last, Target::AtMost(30.0));
    report_calls(cluster, title, calls_before, report);
}

fn report_calls(cluster: &Cluster, title: &str, calls_before: usize, report: &mut Report) {
    let mut kinds = BTreeMap::<_, usize>::new();
    for call in &work_calls(cluster)[calls_before..] {
        *kinds.entry(format!("{} {}", call.verb, call.resource)).or_default() += 1;
    }
    let label = format!("{title}, API calls for a node");
    report.note(&label, figure(float(kinds.values().sum()) / float(NODES)));
    for (kind, calls) in kinds {
        report.note(&format!("{label}: {kind}"), figure(float(calls) / float(NODES)));
    }
}

impl Candidate {
    async fn new(cluster: &Cluster, karpenter: &Karpenter, gets_a_pod: bool) -> Self {
        let pod = if gets_a_pod { Some(cluster.pod().create().await) } else { None };
        Self { machine: karpenter.launch().await, pod, tainted: false, let_go_after: None }
    }

    async fn taint(&mut self, cluster: &Cluster, karpenter: &Karpenter) {
        if let Some(pod) = &self.pod {
            cluster.bind(pod, &self.machine.node).await.expect("bind a pod");
        }
        self.tainted = karpenter.taint(&self.machine).await.is_ok();
    }

    /// The time is that of the pass whose write lastcall lets through.
    async fn remove(&mut self, karpenter: &Karpenter, began: Instant) {
        karpenter.give_reason(&self.machine).await;
        karpenter.delete_claim(&self.machine).await;
        while began.elapsed() < GIVE_UP_AFTER {
            if let Pass::Held(_) = karpenter.pass(&self.machine).await {
                sleep(BETWEEN_PASSES).await;
            } else {
                self.let_go_after = Some(began.elapsed());
                break;
            }
        }
    }
}

/// A node's name, and whether it may go.
type Fact = (String, bool);

/// The revision at which each fact was first stored. Everything is in one etcd, so these are in order.
struct Firsts<K> {
    api: Api<K>,
    /// With the newest revision that the watch has shown.
    seen: watch::Receiver<(u64, HashMap<Fact, u64>)>,
    _watch: AbortOnDropHandle<()>,
}

impl<K> Firsts<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    fn watch(cluster: &Cluster, fact: fn(&K) -> Option<Fact>) -> Self {
        let (api, (sender, seen)) =
            (Api::all(cluster.client()), watch::channel((0, HashMap::new())));
        let events = watcher(api.clone(), watcher::Config::default()).default_backoff();
        let follow = events.applied_objects().for_each(move |object| {
            if let Ok(object) = object {
                sender.send_modify(|(newest, firsts)| {
                    *newest = revision(&object).max(*newest);
                    if let Some(fact) = fact(&object) {
                        firsts.entry(fact).or_insert(revision(&object));
                    }
                });
            }
            async {}
        });
        Self { api, seen, _watch: AbortOnDropHandle::new(tokio::spawn(follow)) }
    }

    async fn caught_up(self) -> HashMap<Fact, u64> {
        let stored = self.api.list_metadata(&ListParams::default()).await.expect("list");
        let newest = stored.iter().map(revision).max().unwrap_or_default();
        until("the watch has caught up", || async { self.seen.borrow().0 >= newest }).await;
        self.seen.borrow().1.clone()
    }
}

fn revision(object: &impl Resource) -> u64 {
    object.resource_version().and_then(|version| version.parse().ok()).expect("etcd's revision")
}

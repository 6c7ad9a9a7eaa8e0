//! What a drain does with each pod on a node. No I/O.

use jiff::Timestamp;
use lastcall_rules::marks::LetFinish;
use lastcall_rules::pod::Flag;
use lastcall_rules::{Pod, WorkloadRule};

use crate::cluster::pods::NodePod;
use crate::terminal::output::some_of;

#[derive(Clone, Copy, Default)]
pub struct Policy {
    pub rule: WorkloadRule,
    pub force: bool,
    pub delete_empty_dirs: bool,
}

/// A node's workload. Other pods go with the node, and are left alone.
#[derive(Default)]
pub struct Survey {
    /// Marked as not to be evicted.
    pub jobs: Vec<String>,
    pub to_evict: Vec<NodePod>,
    pub terminating: Vec<String>,
    /// Why the node cannot be drained with these flags.
    pub refusal: Option<String>,
}

impl Policy {
    pub fn survey<'a>(self, pods: impl IntoIterator<Item = &'a NodePod>, now: Timestamp) -> Survey {
        let mut survey = Survey::default();
        for found in pods.into_iter().filter(|found| self.rule.is_workload(&found.pod, now)) {
            if found.pod.metadata.deletion_timestamp.is_some() {
                survey.terminating.push(found.to_string());
            } else if is_waited_for(&found.pod, now) {
                survey.jobs.push(found.to_string());
            } else {
                survey.to_evict.push(found.clone());
            }
        }
        let refusal = |allowed: bool, applies: fn(&NodePod) -> bool, why: &str, flag: &str| {
            let pods: Vec<_> = survey.to_evict.iter().filter(|pod| applies(pod)).collect();
            (!allowed && !pods.is_empty())
                .then(|| format!("{why} {} ({flag} allows that)", some_of(&pods, pods.len())))
        };
        let refusals = [
            refusal(
                self.force,
                |found| found.pod.controller().is_none(),
                "no controller would replace",
                "--force",
            ),
            refusal(
                self.delete_empty_dirs,
                |found| found.has_empty_dir,
                "local data would be lost with",
                "--delete-emptydir-data",
            ),
        ];
        survey.refusal = refusals.into_iter().flatten().reduce(|a, b| format!("{a}; {b}"));
        survey
    }
}

/// Any value but the one that opts out counts, such as `on-completion` or a duration. Only a pod
/// that states its own longest run is evicted after it; for the others `--wait` is the limit.
fn is_waited_for(pod: &Pod, now: Timestamp) -> bool {
    let marks = pod.metadata.annotations;
    marks.safe_to_evict.is_some_and(|flag| flag != Flag::True)
        || pod.must_not_be_disrupted()
        || marks.let_finish.is_some_and(|mark| match mark {
            LetFinish::ForSeconds(run) => (pod.status.start_time)
                .is_some_and(|start| now.duration_since(start).as_secs() < run.into()),
            mark => mark != LetFinish::No,
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(controller: &str, mut metadata: Value, spec: &Value) -> NodePod {
        let owners = json!([{"kind": controller, "controller": !controller.is_empty()}]);
        (metadata["namespace"], metadata["name"]) = ("shop".into(), "x".into());
        metadata["ownerReferences"] = owners;
        let status = json!({"phase": "Running", "startTime": "2030-01-01T11:00:00Z"});
        json!({"metadata": metadata, "spec": spec, "status": status}).into()
    }

    fn survey(policy: Policy, pod: &NodePod) -> Survey {
        policy.survey([pod], "2030-01-01T12:00:00Z".parse().unwrap())
    }

    #[test]
    fn marked_pods_are_waited_for_and_other_workload_is_evicted() {
        const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
        const LET_FINISH: &str = "lastcall.internal/let-finish";
        for (controller, key, value, jobs_and_evictions) in [
            ("Job", "other", "", (0, 1)),
            ("Job", SAFE_TO_EVICT, "true", (0, 1)),
            ("Job", SAFE_TO_EVICT, "false", (1, 0)),
            ("", SAFE_TO_EVICT, "on-completion", (1, 0)),
            ("Job", "karpenter.sh/do-not-disrupt", "true", (1, 0)),
            ("Job", "karpenter.sh/do-not-disrupt", "false", (0, 1)),
            ("Job", LET_FINISH, "true", (1, 0)),
            ("Job", LET_FINISH, "soon", (1, 0)),
            ("Job", LET_FINISH, "2h", (1, 0)),
            ("Job", LET_FINISH, "30m", (0, 1)),
            ("Job", LET_FINISH, "false", (0, 1)),
            ("DaemonSet", SAFE_TO_EVICT, "false", (0, 0)),
        ] {
            let pod = pod(controller, json!({"annotations": {key: value}}), &json!({}));
            let Survey { jobs, to_evict, refusal, .. } = survey(Policy::default(), &pod);
            assert_eq!(
                ((jobs.len(), to_evict.len()), refusal),
                (jobs_and_evictions, None),
                "{key}={value}"
            );
        }
    }

    #[test]
    fn unmanaged_pods_and_local_data_each_need_their_flag() {
        let pod = pod("", json!({}), &json!({"volumes": [{"emptyDir": {}}]}));
        for (force, delete_empty_dirs) in
            [(false, false), (true, false), (false, true), (true, true)]
        {
            let policy = Policy { force, delete_empty_dirs, ..Policy::default() };
            let refusal = survey(policy, &pod).refusal.unwrap_or_default();
            assert_eq!(refusal.contains("shop/x (--force"), !force);
            assert_eq!(refusal.contains("shop/x (--delete-emptydir-data"), !delete_empty_dirs);
        }
    }

    #[test]
    fn a_pod_that_cannot_be_read_is_not_overlooked() {
        let pod = pod("DaemonSet", json!({}), &json!({"priority": "high"}));
        assert!(survey(Policy::default(), &pod).refusal.unwrap().contains("shop/x"));
    }
}

//! What a drain does with each pod on a node, as the node's plan has it. No I/O.

use jiff::Timestamp;
use lastcall_rules::config::Namespace;
use lastcall_rules::departures::plan::{Resident, plan};
use lastcall_rules::departures::replacement::by_departure;
use lastcall_rules::pods::annotations::LONGEST_RUN;
use lastcall_rules::removers::REMOVE;
use lastcall_rules::{Config, Departure, Outlook, Pod, Sources, Way};

use crate::cluster::namespaces::Namespaces;
use crate::cluster::nodes::Node;
use crate::cluster::pods::NodePod;
use crate::terminal::output::{counted, some_of};

/// The pods that the flags allow evicting besides the usual ones.
#[derive(Clone, Copy, Default)]
pub struct Allowed {
    pub unmanaged: bool,
    pub empty_dirs: bool,
}

/// What the plan is made with, for one node.
pub struct Surveyor {
    config: Config,
    departure: Departure,
    namespaces: Namespaces,
    allowed: Allowed,
}

/// A node's workload. Other pods go with the node, and are left alone.
#[derive(Default)]
pub struct Survey {
    /// They are waited for before anything is evicted.
    pub jobs: Vec<String>,
    /// One of those only asks not to be evicted, and may never end.
    pub has_marked_service: bool,
    pub to_evict: Vec<NodePod>,
    /// The helpers, while other workload that may need them is there.
    pub to_evict_last: Vec<NodePod>,
    pub terminating: Vec<String>,
    /// The pods that these flags do not allow evicting, and why.
    pub refusal: Option<String>,
}

impl Survey {
    /// Such as `2 jobs: ci/a, ci/b`.
    pub fn waits_for(&self) -> String {
        let (count, names) = (self.jobs.len(), some_of(&self.jobs, self.jobs.len()));
        if self.has_marked_service {
            format!("{} marked not to be evicted: {names}", counted(count, "pod"))
        } else {
            format!("{}: {names}", counted(count, "job"))
        }
    }
}

impl Surveyor {
    /// For a node that is closed at `now`.
    pub fn new(
        mut config: Config,
        node: &Node,
        namespaces: Namespaces,
        allowed: Allowed,
        now: Timestamp,
    ) -> Self {
        // The limit is `--wait`, and at its end the node is given up, and not the job.
        config.gates.let_finish_cordon_limit_seconds = Some(2 * LONGEST_RUN.as_secs());
        let facts = node.facts(&config);
        let sources = Sources { drainer: Some(&REMOVE), ..Sources::beginning(&facts, Way::Cordon) };
        Self { departure: Departure::new(&config, sources, now), config, namespaces, allowed }
    }

    /// The pod's namespace, unless the pod or its node rules a hand-over out.
    pub fn may_replace(&self, pod: &Pod) -> Option<Namespace> {
        let namespace = self.namespaces.of(&self.config, pod);
        let until = by_departure(&self.config, &self.departure, pod, namespace, Timestamp::now());
        (until.is_ok() && self.departure.is_enforced()).then_some(namespace)
    }

    pub fn survey<'a>(
        &self,
        pods: impl IntoIterator<Item = &'a NodePod>,
        now: Timestamp,
    ) -> Survey {
        let (mut survey, mut unmanaged, mut local) = (Survey::default(), Vec::new(), Vec::new());
        let pods: Vec<&NodePod> = pods.into_iter().collect();
        let resident = |pod| Resident::new(pod, self.namespaces.of(&self.config, pod));
        let mut fresh: Vec<_> = pods.iter().map(|found| found.pod.clone()).collect();
        // An earlier drain's limit is not this one's.
        for pod in &mut fresh {
            pod.metadata.annotations.wait_ends = None;
        }
        let residents: Vec<_> = fresh.iter().map(resident).collect();
        let plan = plan(&self.config, &self.departure, &residents, now);
        for (found, planned) in pods.into_iter().zip(plan.pods) {
            match planned.outlook {
                _ if !self.config.workload.is_workload(&found.pod, now) => {}
                Outlook::Terminating => survey.terminating.push(found.to_string()),
                Outlook::Spared(..) => {
                    survey.jobs.push(found.to_string());
                    survey.has_marked_service |= !found.pod.is_job();
                }
                _ if planned.job_wait().is_some() => survey.jobs.push(found.to_string()),
                _ => {
                    let needs_force = !self.allowed.unmanaged && found.pod.controller().is_none();
                    let loses_data = !self.allowed.empty_dirs && found.has_empty_dir;
                    unmanaged.extend(needs_force.then_some(found));
                    local.extend(loses_data.then_some(found));
                    // lastcall evicts it in the end, but only for a drain that keeps asking.
                    let pods = match planned.has_turn || found.pod.is_being_replaced() {
                        _ if needs_force || loses_data => continue,
                        true => &mut survey.to_evict,
                        false => &mut survey.to_evict_last,
                    };
                    pods.push(found.clone());
                }
            }
        }
        let refusal = |pods: &[&NodePod], why: &str, flag: &str| {
            (!pods.is_empty())
                .then(|| format!("{why} {} ({flag} allows that)", some_of(pods, pods.len())))
        };
        let refusals = [
            refusal(&unmanaged, "no controller would replace", "--force"),
            refusal(&local, "local data would be lost with", "--delete-emptydir-data"),
        ];
        survey.refusal = refusals.into_iter().flatten().reduce(|a, b| format!("{a}; {b}"));
        survey
    }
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

    fn survey_by(config: Config, allowed: Allowed, pods: &[NodePod], hours: u64) -> Survey {
        let (mut node, now) = (Node::default(), "2030-01-01T12:00:00Z".parse().unwrap());
        node.status.conditions =
            serde_json::from_value(json!([{"type": "Ready", "status": "True"}])).unwrap();
        let surveyor = Surveyor::new(config, &node, Namespaces::default(), allowed, now);
        surveyor.survey(pods, now + std::time::Duration::from_hours(hours))
    }

    fn survey(allowed: Allowed, pod: &NodePod) -> Survey {
        survey_by(Config::of_default_values(), allowed, std::slice::from_ref(pod), 0)
    }

    #[test]
    fn an_unmarked_job_is_waited_for_where_the_gate_holds_it_but_past_the_gates_limit() {
        let job = [pod("Job", json!({}), &json!({"restartPolicy": "Never"}))];
        let jobs = |change: fn(&mut Config), hours| {
            let mut config = Config::of_default_values();
            (config.gates.let_finish, config.gates.let_finish_jobs) = (true, true);
            change(&mut config);
            survey_by(config, Allowed::default(), &job, hours).jobs.len()
        };
        assert_eq!((jobs(|_| {}, 0), jobs(|_| {}, 7 * 24)), (1, 1));
        assert_eq!(jobs(|config| config.gates.let_finish_jobs = false, 0), 0);
        assert_eq!(jobs(|config| config.audit = true, 0), 0);
        assert_eq!(jobs(|config| config.exempt_namespaces = vec!["shop".into()], 0), 0);
    }

    #[test]
    fn a_helper_is_evicted_once_the_other_workload_has_gone() {
        let helper = pod("", json!({}), &json!({"nodeSelector": {"kubernetes.io/hostname": "a"}}));
        let web = pod("ReplicaSet", json!({}), &json!({}));
        let leaving =
            pod("ReplicaSet", json!({"deletionTimestamp": "2030-01-01T12:00:30Z"}), &json!({}));
        let allowed = Allowed { unmanaged: true, empty_dirs: false };
        for (other, now_and_last) in [(Some(web), (1, 1)), (Some(leaving), (0, 1)), (None, (1, 0))]
        {
            let pods: Vec<_> = other.into_iter().chain([helper.clone()]).collect();
            let survey = survey_by(Config::of_default_values(), allowed, &pods, 0);
            assert_eq!((survey.to_evict.len(), survey.to_evict_last.len()), now_and_last);
        }
    }

    #[test]
    fn annotated_pods_are_waited_for_and_other_workload_is_evicted() {
        const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
        const LET_FINISH: &str = "lastcall.internal/let-finish";
        for (controller, key, value, jobs_and_evictions) in [
            ("Job", "other", "", (0, 1)),
            ("Job", SAFE_TO_EVICT, "true", (0, 1)),
            ("Job", SAFE_TO_EVICT, "false", (1, 0)),
            ("", SAFE_TO_EVICT, "on-completion", (1, 0)),
            ("Job", "karpenter.sh/do-not-disrupt", "true", (1, 0)),
            ("Job", "karpenter.sh/do-not-disrupt", "false", (0, 1)),
            ("Job", "karpenter.sh/do-not-disrupt", "30m", (0, 1)),
            ("Job", LET_FINISH, "true", (1, 0)),
            ("Job", LET_FINISH, "soon", (1, 0)),
            ("Job", LET_FINISH, "2h", (1, 0)),
            ("Job", LET_FINISH, "30m", (0, 1)),
            ("Job", LET_FINISH, "false", (0, 1)),
            ("DaemonSet", SAFE_TO_EVICT, "false", (0, 0)),
        ] {
            let pod = pod(controller, json!({"annotations": {key: value}}), &json!({}));
            let Survey { jobs, to_evict, refusal, .. } = survey(Allowed::default(), &pod);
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
            let allowed = Allowed { unmanaged: force, empty_dirs: delete_empty_dirs };
            let refusal = survey(allowed, &pod).refusal.unwrap_or_default();
            assert_eq!(refusal.contains("shop/x (--force"), !force);
            assert_eq!(refusal.contains("shop/x (--delete-emptydir-data"), !delete_empty_dirs);
        }
    }

    #[test]
    fn a_pod_that_cannot_be_read_is_not_overlooked() {
        let pod = pod("DaemonSet", json!({}), &json!({"priority": "high"}));
        assert!(survey(Allowed::default(), &pod).refusal.unwrap().contains("shop/x"));
    }
}

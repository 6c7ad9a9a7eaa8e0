//! What a drain does with each pod on a node, as `outlook` has it. No I/O.

use jiff::Timestamp;
use lastcall_rules::departure::Way;
use lastcall_rules::marks::LONGEST_RUN;
use lastcall_rules::outlook::{Around, Outlook};
use lastcall_rules::removers::REMOVERS;
use lastcall_rules::{Config, Departure, Pod, outlook};

use crate::cluster::namespaces::Namespaces;
use crate::cluster::nodes::Node;
use crate::cluster::pods::NodePod;
use crate::terminal::output::some_of;

/// The pods that the flags allow evicting besides the usual ones.
#[derive(Clone, Copy, Default)]
pub struct Allowed {
    pub unmanaged: bool,
    pub empty_dirs: bool,
}

/// What `outlook` is asked with, for one node.
pub struct Surveyor {
    config: Config,
    departure: Departure,
    /// The same for annotations, which `remove` honours also where no gate would.
    marks: (Config, Departure),
    namespaces: Namespaces,
    allowed: Allowed,
}

/// A node's workload. Other pods go with the node, and are left alone.
#[derive(Default)]
pub struct Survey {
    /// They are waited for before anything is evicted.
    pub jobs: Vec<String>,
    pub to_evict: Vec<NodePod>,
    /// The helpers, while other workload that may need them is there.
    pub to_evict_last: Vec<NodePod>,
    pub terminating: Vec<String>,
    /// The pods that these flags do not allow evicting, and why.
    pub refusal: Option<String>,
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
        let departure = Departure::beginning(&config, &node.facts(&config), Way::Cordon, now);
        let mut marks_only = config.clone();
        (marks_only.gates.let_finish, marks_only.gates.let_finish_jobs) = (true, false);
        let gated =
            Departure { enforced: true, ungated: false, interrupted: false, ..departure.clone() };
        Self { config, departure, marks: (marks_only, gated), namespaces, allowed }
    }

    pub fn survey<'a>(
        &self,
        pods: impl IntoIterator<Item = &'a NodePod>,
        now: Timestamp,
    ) -> Survey {
        let (mut survey, mut unmanaged, mut local) = (Survey::default(), Vec::new(), Vec::new());
        for found in pods {
            match self.outlook(&found.pod, now) {
                Outlook::NotWorkload => {}
                Outlook::Terminating => survey.terminating.push(found.to_string()),
                Outlook::WaitedFor(_) | Outlook::Spared(_) => survey.jobs.push(found.to_string()),
                Outlook::Evicted(_) | Outlook::KeptOff | Outlook::Dies(_) => {
                    let needs_force = !self.allowed.unmanaged && found.pod.controller().is_none();
                    let loses_data = !self.allowed.empty_dirs && found.has_empty_dir;
                    unmanaged.extend(needs_force.then_some(found));
                    local.extend(loses_data.then_some(found));
                    let pods = match found.pod.is_helper() {
                        _ if needs_force || loses_data => continue,
                        true => &mut survey.to_evict_last,
                        false => &mut survey.to_evict,
                    };
                    pods.push(found.clone());
                }
            }
        }
        if survey.to_evict.is_empty() && survey.terminating.is_empty() {
            survey.to_evict.append(&mut survey.to_evict_last);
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

    /// A pod that lastcall or any remover would wait for because of an annotation is waited for.
    fn outlook(&self, pod: &Pod, now: Timestamp) -> Outlook {
        let (marks_only, gated) = &self.marks;
        let by_mark = REMOVERS.iter().filter(|remover| remover.mark.is_some()).map(|remover| {
            let departure = Departure { remover, ..gated.clone() };
            outlook(marks_only, &departure, pod, Around::default(), now)
        });
        let mut waits =
            by_mark.filter(|it| matches!(it, Outlook::WaitedFor(_) | Outlook::Spared(_)));
        waits.next().unwrap_or_else(|| {
            let namespace = self.namespaces.of(&self.config, pod);
            outlook(
                &self.config,
                &self.departure,
                pod,
                Around { namespace, ..Around::default() },
                now,
            )
        })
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

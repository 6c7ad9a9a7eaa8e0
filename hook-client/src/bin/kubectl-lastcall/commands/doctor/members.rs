//! What the members say about themselves on their Leases.

use super::finding::{Check, Finding};
use super::installation::Installation;
use crate::cluster::leases::{Replica, Replicas};
use crate::terminal::output::{counted, some_of};

pub const CHECK: Check = Check("members");

pub struct Members<'a>(pub &'a Replicas);

impl Members<'_> {
    pub fn check(&self, installation: &Installation) -> Vec<Finding> {
        let odd = match &installation.leases {
            Ok(leases) => leases.oddities.clone(),
            Err(error) => return vec![CHECK.unreadable(error)],
        };
        let delete = installation.kubectl("delete lease NAME");
        let odd = odd.map(|odd| CHECK.warning(odd, format!("no replica wrote that; run {delete}")));
        self.check_readable(installation).into_iter().chain(odd).collect()
    }

    fn check_readable(&self, installation: &Installation) -> Vec<Finding> {
        let logs = installation.logs();
        let serving: Vec<_> = self.0.serving().collect();
        let Some(first) = serving.first() else {
            let pods = installation.kubectl("get pods");
            return vec![CHECK.failed(
                "no replica holds a current Lease, so nothing is protected",
                format!("replicas are down, or cut off from the API server; see {pods} and {logs}"),
            )];
        };

        let mut findings = vec![self.check_warmth(&serving)];
        if self
            .0
            .live
            .iter()
            .any(|member| member.info.config.workload != first.info.config.workload)
        {
            findings.push(CHECK.failed(
                "replicas disagree on which pods are workload, so verdicts are Unknown",
                "let the rollout finish, or roll it back",
            ));
        }
        if let Some(wanted) = installation.wanted_replicas().filter(|&n| n > serving.len()) {
            findings.push(CHECK.warning(
                format!("only {} of {wanted} replicas are running", serving.len()),
                format!("see {}", installation.kubectl("get pods")),
            ));
        }
        if !self.0.dead.is_empty() {
            findings.push(CHECK.warning(
                format!(
                    "{} stopped renewing",
                    some_of(self.0.dead.iter().map(|it| &it.name), self.0.dead.len())
                ),
                "nothing is Safe until its peers delete its Lease, which they do by themselves",
            ));
        }
        if let Some(problem) = serving.iter().find_map(|m| m.info.certificate_error.as_ref()) {
            findings.push(Check("certificate").failed(
                format!("the certificate in the Secret is not in use: {problem}"),
                "put a valid certificate and its key into the Secret",
            ));
        }
        findings
    }

    fn check_warmth(&self, serving: &[&Replica]) -> Finding {
        let warm = serving.iter().filter(|member| member.info.warm).count();
        let failing =
            self.0.live.iter().find_map(|m| Some((&m.name, m.info.canary_error.as_ref()?)));
        let running = counted(serving.len(), "replica");
        if let Some((name, error)) = failing {
            return CHECK.failed(
                format!("{running}, {warm} protecting; the test pod of {name}, a dry run, fails: {error}"),
                "mend the other failures here; replicas then recover by themselves",
            );
        }
        if warm == 0 {
            let bound = serving.iter().map(|member| member.info.config.commit_bound).max();
            return CHECK.failed(
                format!("{running}, still warming up, so no verdict is Safe yet"),
                format!(
                    "wait {}s, or run this with --wait=2m",
                    bound.unwrap_or_default().as_millis().div_ceil(1000)
                ),
            );
        }
        let troubled = serving.iter().filter(|member| member.info.warm);
        let mut problems = troubled.filter_map(|m| Some((&m.name, m.info.problem.as_ref()?)));
        if let Some((name, problem)) = problems.next() {
            return CHECK.failed(
                format!("{running}, but {name} can give no verdict: {problem}"),
                "if that lasts, read its log, and see whether the API server is slow or throttles it",
            );
        }
        let audit = serving.iter().any(|member| member.info.config.audit);
        let mode = if audit { "; audit mode, so taints deny nothing" } else { "" };
        CHECK.ok(format!("{running}, {warm} protecting{mode}"))
    }
}

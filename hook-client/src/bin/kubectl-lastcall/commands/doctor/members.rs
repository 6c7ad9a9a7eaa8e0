//! What the members say about themselves on their Leases.

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use lastcall_api::MemberInfo;

use super::finding::{Check, Finding};
use super::installation::Installation;
use crate::terminal::output::{counted, some_of};

pub const CHECK: Check = Check("members");

pub struct Member {
    pub name: String,
    pub info: MemberInfo,
}

/// The members that are renewing their Leases, and the names of those that are not.
#[derive(Default)]
pub struct Members {
    pub live: Vec<Member>,
    silent: Vec<String>,
}

impl Members {
    pub fn of(leases: &[Lease], now: jiff::Timestamp) -> Self {
        let mut members = Self::default();
        for lease in leases {
            let spec = lease.spec.clone().unwrap_or_default();
            let name = spec.holder_identity.unwrap_or_else(|| lease.name_any());
            let lasts = i64::from(spec.lease_duration_seconds.unwrap_or_default());
            let renewed =
                spec.renew_time.is_some_and(|at| now.as_second() - at.0.as_second() <= lasts);
            match MemberInfo::of(lease).filter(|_| renewed) {
                Some(info) => members.live.push(Member { name, info }),
                None => members.silent.push(name),
            }
        }
        members
    }

    pub fn serving(&self) -> impl Iterator<Item = &Member> {
        self.live.iter().filter(|member| !member.info.leaving)
    }

    pub fn check(&self, installation: &Installation) -> Vec<Finding> {
        let odd = match &installation.leases {
            Ok(leases) => leases.oddities(),
            Err(error) => return vec![CHECK.unreadable(error)],
        };
        let delete = installation.kubectl("delete lease NAME");
        let odd = odd.map(|odd| CHECK.warning(odd, format!("no replica wrote that; run {delete}")));
        self.check_readable(installation).into_iter().chain(odd).collect()
    }

    fn check_readable(&self, installation: &Installation) -> Vec<Finding> {
        let logs = installation.logs();
        let serving: Vec<_> = self.serving().collect();
        let Some(first) = serving.first() else {
            let pods = installation.kubectl("get pods");
            return vec![CHECK.failed(
                "no replica holds a current Lease, so nothing is protected",
                format!("replicas are down, or cut off from the API server; see {pods} and {logs}"),
            )];
        };

        let mut findings = vec![self.check_warmth(&serving)];
        if self.live.iter().any(|member| member.info.config.workload != first.info.config.workload)
        {
            findings.push(CHECK.failed(
                "replicas disagree on which pods are workload, so verdicts are Unknown",
                "let the rollout finish, or roll it back",
            ));
        }
        if let Some(wanted) = installation.wanted_replicas().filter(|&n| n > serving.len()) {
            findings.push(CHECK.warning(
                format!("only {} of {wanted} replicas are members", serving.len()),
                format!("see {}", installation.kubectl("get pods")),
            ));
        }
        if !self.silent.is_empty() {
            findings.push(CHECK.warning(
                format!("{} stopped renewing", some_of(&self.silent, self.silent.len())),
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

    fn check_warmth(&self, serving: &[&Member]) -> Finding {
        let warm = serving.iter().filter(|member| member.info.warm).count();
        let failing = self.live.iter().find_map(|m| Some((&m.name, m.info.canary_error.as_ref()?)));
        let running = counted(serving.len(), "replica");
        if let Some((name, error)) = failing {
            return CHECK.failed(
                format!("{running}, {warm} warm; the canary of {name} fails: {error}"),
                "mend the other failures here; replicas then warm up by themselves",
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
        CHECK.ok(format!("{running}, {warm} warm{mode}"))
    }
}

//! `doctor`: whether lastcall is protecting the cluster now, and if not, what to mend.

mod activity;
mod confinement;
mod finding;
mod gates;
mod hand_overs;
mod installation;
mod members;
mod outage;
mod path;
mod stamps;
mod strict;
mod surroundings;

use std::time::Duration;

use anyhow::Result;
use kube::api::ListParams;
use lastcall_rules::text::is_object_name;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::finding::{Check, Finding, Status};
use self::installation::Installation;
use self::members::Members;
use crate::args::{Doctor, Format};
use crate::cluster::home::Home;
use crate::cluster::leases::Replicas;
use crate::cluster::nodes;
use crate::cluster::removers::Removers;
use crate::cluster::{Cluster, Listing, explain};
use crate::history;
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, counted, say};
use crate::terminal::progress::Progress;

const CHECK_AGAIN: Duration = Duration::from_secs(1);

/// The checks that can fail. They are cheap enough to repeat.
struct Examination {
    installation: Installation,
    findings: Vec<Finding>,
}

pub async fn run(cluster: &Cluster, args: Doctor, format: Format) -> Result<Exit> {
    let Examination { installation, mut findings } = until_well(cluster, &args).await?;

    if !installation.is_absent() {
        findings.extend(Box::pin(survey(cluster, &installation)).await);
    }

    // Such a pod outlasts an uninstall.
    let in_force =
        installation.leases.as_ref().map_or_else(|_| installation.config(), Replicas::config);
    findings.push(hand_overs::check(cluster, &in_force, installation.now).await);

    let (healthy, summary) = conclude(&findings);
    match format {
        Format::Text => print(&findings, &summary),
        _ => output::data(
            format,
            &json!({
                "healthy": healthy,
                "namespace": installation.namespace,
                "checks": findings,
            }),
        ),
    }
    Ok(if healthy { Exit::Success } else { Exit::Error })
}

async fn until_well(cluster: &Cluster, args: &Doctor) -> Result<Examination> {
    let deadline = Instant::now() + args.wait.unwrap_or_default();
    let mut progress = Progress::default();
    loop {
        let examination = examine(cluster, args.namespace.as_deref()).await;
        let problem = match &examination {
            Ok(Examination { findings, .. }) => {
                findings.iter().find(|f| f.status == Status::Failed).map(|f| f.message.clone())
            }
            Err(error) => Some(explain(error)),
        };
        match problem {
            Some(problem) if Instant::now() < deadline => {
                progress.show(format!("waiting: {problem}"));
            }
            _ => return examination,
        }
        sleep(CHECK_AGAIN).await;
    }
}

async fn examine(cluster: &Cluster, namespace: Option<&str>) -> Result<Examination> {
    let installation = Installation::find(cluster, namespace).await?;
    let nobody = Replicas::default();
    let members = installation.leases.as_ref().unwrap_or(&nobody);
    if installation.is_absent() {
        let place = namespace.map_or("this cluster".into(), |name| format!("namespace {name}"));
        let findings = vec![Check("deployment").failed(
            format!("lastcall is not installed in {place}"),
            "check --namespace and --context, or install its chart with `helm install`",
        )];
        return Ok(Examination { installation, findings });
    }
    let config = installation.config();
    let canary_namespace =
        members.last_word().map(|info| &*info.canary_namespace).filter(|n| is_object_name(n));
    let (clearances, rbac, path) = tokio::join!(
        history::clearances(cluster),
        installation.check_rbac(cluster, &config),
        path::check(cluster, &installation, members, canary_namespace.unwrap_or("default")),
    );
    let mut findings =
        vec![installation::check_crd(&clearances), installation.check_deployment(), rbac];
    findings.extend(installation::check_odd_clearances(&clearances));
    findings.extend(Members(members).check(&installation));
    findings.extend(path);
    findings.extend(stamps::marking_error(&installation, members));
    if members.serving().next().is_some() {
        findings.extend(gates::check(cluster, &installation, &config).await);
    }
    Ok(Examination { installation, findings })
}

/// The checks that only inform. They read much more, so they run once.
async fn survey(cluster: &Cluster, installation: &Installation) -> Vec<Finding> {
    let nobody = Replicas::default();
    let members = installation.leases.as_ref().unwrap_or(&nobody);
    let mut findings = Vec::new();
    if strict::is_strict(installation) {
        findings.push(strict::check(cluster, installation).await);
    }
    let (nodes, clearances, events, record, spread) = tokio::join!(
        nodes::list(cluster, ListParams::default()),
        history::clearances(cluster),
        history::events(cluster, None),
        activity::record(cluster, installation.now),
        installation.check_spread(cluster),
    );
    let (config, now) = (installation.config(), installation.now);
    let removers = Removers::find(cluster, nodes.as_deref().unwrap_or_default()).await;
    findings.extend(spread.into_iter().chain([record]));
    findings.extend(confinement::check(cluster, installation).await);
    findings.extend(surroundings::removers(&removers, &config));
    findings.extend(surroundings::unseen_terminations(members));
    match nodes {
        Err(error) => findings.push(Check("closed-nodes").unreadable(&error)),
        Ok(nodes) => {
            let home = Home::find(cluster, &nodes, &config).await.ok().flatten();
            let caveats = home.iter().flat_map(|it| it.caveats(&config));
            findings.extend(caveats.map(|it| Check("own-node").warning(it.problem, it.fix)));
            if members.last_word().is_some() && installation.other_release().is_none() {
                let view = stamps::view(&nodes, &config, now);
                findings.extend(stamps::check(cluster, &view, &config, now).await);
            }
            let (in_force, clearances) = (members.config(), clearances.unwrap_or_default().items);
            let view = stamps::view(&nodes, &in_force, now);
            findings.push(activity::closed_nodes(&view, &clearances, &in_force, now));
        }
    }
    findings.extend([
        activity::stuck_taints(members),
        activity::denied_pods(&events.map(Listing::warn), now),
        activity::unplaced_pods(members),
        activity::held_jobs(members),
    ]);
    findings
}

fn conclude(findings: &[Finding]) -> (bool, String) {
    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let passed = |check: &str| findings.iter().any(|f| f.check == check && f.status == Status::Ok);
    match count(Status::Failed) {
        0 if !passed(members::CHECK.0) && !passed(path::CANARY.0) => {
            (false, "Cannot tell: you may neither read lastcall's Leases nor create a test pod as a dry run.".into())
        }
        0 => {
            let remarks = [(Status::Warning, "warning"), (Status::Skipped, "skipped check")]
                .into_iter()
                .filter(|(status, _)| count(*status) > 0)
                .map(|(status, noun)| format!("; {}", counted(count(status), noun)));
            (true, format!("lastcall is working{}.", remarks.collect::<Vec<_>>().concat()))
        }
        failed => {
            (false, format!("lastcall needs attention: {} failed.", counted(failed, "check")))
        }
    }
}

fn print(findings: &[Finding], summary: &str) {
    let width = findings.iter().map(|it| it.check.len()).max().unwrap_or_default();
    for Finding { check, status, message, fix } in findings {
        let status = match status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
            Status::Skipped => "skipped",
        };
        say(format!("{status:9}{check:width$}  {message}"));
        if let Some(fix) = fix {
            say(format!("{0:9}{0:width$}  fix: {fix}", ""));
        }
    }
    say("");
    say(summary);
}

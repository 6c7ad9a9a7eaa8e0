//! `scan`: whether this cluster has the problem that lastcall solves. It only reads.

mod advice;
mod outages;
mod remedy;
mod removals;
mod report;
mod risks;
mod text;
mod watch;

use std::collections::HashMap;

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use lastcall_rules::removers::DRAIN;
use lastcall_rules::{Config, Pod, TaintKind};
use serde::Deserialize;

use self::outages::Outages;
use self::remedy::{Judge, Remedy};
use self::report::Report;
use self::risks::{Risks, ScannedPod, Setting};
use crate::args::{Format, Scan};
use crate::cluster::caveats::departure_by;
use crate::cluster::home::Home;
use crate::cluster::leases::Replicas;
use crate::cluster::namespaces::Namespaces;
use crate::cluster::removers::Removers;
use crate::cluster::services::{Budgets, Deployments};
use crate::cluster::{Cluster, nodes, webhooks};
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, counted};
use crate::terminal::progress::Progress;

const MAX_JOBS: usize = 100_000;

pub async fn run(cluster: &Cluster, args: &Scan, format: Format) -> Result<Exit> {
    let (now, namespace) = (cluster.server_time().await?, args.namespace.as_deref());
    let (mut report, mut progress) = (Report::default(), Progress::default());
    progress.show("reading nodes and workloads".into());
    let (replicas, nodes, namespaces, webhooks, top_owners) = tokio::join!(
        Replicas::read(cluster, None),
        nodes::list(cluster, ListParams::default()),
        Namespaces::read(cluster),
        webhooks::covering(cluster, "binding"),
        owners_of_jobs(cluster, namespace),
    );
    let (replicas, nodes) =
        (report.noting(replicas).unwrap_or_default(), report.noting(nodes).unwrap_or_default());
    report.webhooks = report.noting(webhooks);
    let removers = report.noting(Removers::find(cluster, &nodes).await);
    let parts =
        removers.as_ref().map(|it| it.seen.iter().cloned().partition(|it| it.remover.refusable));
    (report.autoscalers, report.drainers) = parts.unzip();
    let (removers, config) = (removers.unwrap_or_default(), replicas.config());
    report
        .spot_pools
        .extend(removers.pools.iter().filter(|it| it.has_spot).map(|it| it.name.clone()));

    let seen =
        removers.seen.iter().map(|it| it.remover).filter(|it| it.kind != TaintKind::Involuntary);
    let mut departures: Vec<_> = seen.map(|remover| departure_by(remover, &config, now)).collect();
    departures.extend(departures.is_empty().then(|| departure_by(&DRAIN, &config, now)));
    let home = Home::find(cluster, &nodes, &config).await.ok().flatten();
    let services =
        tokio::try_join!(Budgets::read(cluster, namespace), Deployments::read(cluster, namespace));
    let mut outages = report.noting(services).map(|(budgets, all)| Outages::new(budgets, all));
    let audited = nodes.into_iter().filter(|node| !config.enforces(&node.metadata.labels));
    let setting = Setting {
        config: &config,
        namespaces: &namespaces,
        departures,
        audited_nodes: audited.map(|node| node.metadata.name).collect(),
        top_owners: report.noting(top_owners).unwrap_or_default(),
        now,
    };
    if let Some((risks, odd)) =
        report.noting(read_pods(cluster, namespace, setting, &mut outages, progress).await)
    {
        (report.services, report.budgets) = outages.map(Outages::conclude).unzip();
        report.notes.extend(odd.into_iter().take(3));
        report.pods = Some(risks.pods);
        let at_risk = report.at_risk.insert(risks.by_owner());
        report.work_hours_at_risk =
            Some(at_risk.iter().fold(0.0, |sum, owner| sum + owner.work_hours));
    }
    if format == Format::Text {
        text::print_findings(&report);
    }

    let is_installed = !replicas.live.is_empty();
    if let Some(duration) = args.watch {
        let present =
            if is_installed { config } else { Config { audit: true, ..replicas.enforcing() } };
        let judge = Judge::new(replicas.enforcing(), &removers, &namespaces);
        report.watched = Some(watch::follow(cluster, namespace, present, judge, duration).await?);
    }
    let facts = advice::Facts {
        is_installed,
        removers: &removers,
        home,
        would_gain_by_replacing: report
            .services
            .iter()
            .flatten()
            .map(|it| it.help)
            .chain(report.budgets.iter().flatten().map(|it| it.help))
            .any(|it| it.replace_first_helps),
        at_risk: report.at_risk.as_deref().unwrap_or_default(),
        saw_no_second_look: report
            .watched
            .iter()
            .any(|it| it.saved_by.contains_key(&Remedy::NoSecondLook)),
    };
    (report.values, report.caveats) = advice::advise(&facts, replicas.enforcing());
    match format {
        Format::Text => text::print_conclusion(&report),
        Format::Values => text::print_values_file(&report),
        _ => output::data(format, &report),
    }
    let read_nothing =
        report.autoscalers.is_none() && report.webhooks.is_none() && report.pods.is_none();
    Ok(if read_nothing { Exit::Error } else { Exit::Success })
}

async fn owners_of_jobs(
    cluster: &Cluster,
    namespace: Option<&str>,
) -> Result<HashMap<(String, String), String>> {
    #[derive(Deserialize)]
    struct Owned {
        metadata: lastcall_rules::pods::pod::PodMeta,
    }
    let mut owners = HashMap::new();
    let keep = |Owned { metadata }| {
        let job = Pod { metadata, ..Pod::default() };
        if let Some(owner) = job.owner().filter(|_| owners.len() < MAX_JOBS) {
            owners.insert((job.metadata.namespace, format!("Job/{}", job.metadata.name)), owner);
        }
        Ok(())
    };
    cluster.each::<Job, _>(namespace, ListParams::default(), keep).await?;
    Ok(owners)
}

async fn read_pods(
    cluster: &Cluster,
    namespace: Option<&str>,
    setting: Setting<'_>,
    outages: &mut Option<Outages>,
    mut progress: Progress,
) -> Result<(Risks, Vec<String>)> {
    let mut risks = Risks::default();
    let count = |pod: ScannedPod| {
        if let Some(outages) = outages {
            let place =
                (setting.namespaces.of(setting.config, &pod.pod), setting.is_enforced(&pod.pod));
            outages.count(setting.config, (&pod.pod, &pod.labels), place, setting.now);
        }
        risks.count(pod, &setting);
        if risks.pods % 1000 == 0 {
            progress.show(format!("read {}", counted(risks.pods, "pod")));
        }
        Ok(())
    };
    let odd = cluster.each::<core::Pod, _>(namespace, ListParams::default(), count).await?;
    Ok((risks, odd))
}

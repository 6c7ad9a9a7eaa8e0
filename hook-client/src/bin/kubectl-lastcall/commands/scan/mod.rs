//! `scan`: whether this cluster has the problem that lastcall solves. It only reads.

mod advice;
mod removals;
mod report;
mod risks;
mod surroundings;
mod text;
mod watch;

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use lastcall_rules::Config;

use self::report::Report;
use self::risks::{Risks, ScannedPod};
use crate::args::{Format, Scan};
use crate::cluster::Cluster;
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, counted};
use crate::terminal::progress::Progress;

pub async fn run(cluster: &Cluster, args: &Scan, format: Format) -> Result<Exit> {
    cluster.server_time().await?;
    let settings = cluster.config().await;
    let namespace = args.namespace.as_deref();
    let mut report = Report::default();
    let (autoscalers, webhooks, risks) = tokio::join!(
        surroundings::autoscalers(cluster),
        surroundings::delayers(cluster),
        read_pods(cluster, namespace, &settings),
    );
    report.autoscalers = report.noting(autoscalers);
    report.webhooks = report.noting(webhooks);
    if let Some((risks, odd)) = report.noting(risks) {
        report.notes.extend(odd.into_iter().take(3));
        (report.pods, report.at_risk) = (Some(risks.pods), Some(risks.by_owner()));
    }
    if format == Format::Text {
        text::print_findings(&report);
    }
    if let Some(duration) = args.watch {
        report.watched = Some(watch::follow(cluster, namespace, &settings, duration).await?);
    }
    report.values = advice::values(
        report.autoscalers.as_deref().unwrap_or_default(),
        report.at_risk.as_deref().unwrap_or_default(),
    );
    match format {
        Format::Text => text::print_conclusion(&report),
        _ => output::data(format, &report),
    }
    let read_nothing =
        report.autoscalers.is_none() && report.webhooks.is_none() && report.pods.is_none();
    Ok(if read_nothing { Exit::Error } else { Exit::Success })
}

async fn read_pods(
    cluster: &Cluster,
    namespace: Option<&str>,
    settings: &Config,
) -> Result<(Risks, Vec<String>)> {
    let (mut risks, mut progress, now) =
        (Risks::default(), Progress::default(), jiff::Timestamp::now());
    let count = |pod: ScannedPod| {
        risks.count(&pod, settings, now);
        if risks.pods % 1000 == 0 {
            progress.show(format!("read {}", counted(risks.pods, "pod")));
        }
        Ok(())
    };
    let odd = cluster.each::<core::Pod, _>(namespace, ListParams::default(), count).await?;
    Ok((risks, odd))
}

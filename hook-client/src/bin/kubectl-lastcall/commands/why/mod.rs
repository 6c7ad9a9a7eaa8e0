//! `why`: what stands in the way of a node, or what became of a pod. Neither need exist any more.

mod closure;
mod ending;
mod explanation;
mod found;
mod node;
mod obstacles;
mod past;
mod pending;
mod pod;
mod refusers;
mod situation;
mod workload;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;

use self::explanation::{Context, Explanation};
use crate::args::{Format, Subject, Why};
use crate::cluster::Cluster;
use crate::cluster::leases::Replicas;
use crate::cluster::namespaces::Namespaces;
use crate::history;
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, note, say};

const ENTRIES_SHOWN: usize = 20;

pub async fn run(cluster: &Cluster, subject: Subject, args: &Why, format: Format) -> Result<Exit> {
    let (now, mut explanation) = (cluster.server_time().await?, Explanation::default());
    let (replicas, namespaces) =
        tokio::join!(Replicas::read(cluster, None), Namespaces::read(cluster));
    let replicas = explanation.noting(replicas).unwrap_or_default();
    let context = &Context { cluster, config: replicas.config(), replicas, namespaces, now };

    let own = || cluster.kube.default_namespace();
    let namespace = (!args.all_namespaces).then(|| args.namespace.as_deref().unwrap_or_else(own));
    let into = &mut explanation;
    match subject {
        Subject::Node(name) => Box::pin(node::explain(context, &name, into)).await,
        Subject::NodeClaim(name) => Box::pin(node::explain_claim(context, &name, into)).await,
        Subject::Pod(name) => Box::pin(pod::explain(context, namespace, &name, into)).await?,
        Subject::Job(name) => {
            Box::pin(workload::explain::<Job>(context, namespace, &name, into)).await?;
        }
        Subject::Deployment(name) => {
            Box::pin(workload::explain::<Deployment>(context, namespace, &name, into)).await?;
        }
        Subject::StatefulSet(name) => {
            Box::pin(workload::explain::<StatefulSet>(context, namespace, &name, into)).await?;
        }
    }
    let older = explanation.entries.len().saturating_sub(ENTRIES_SHOWN);
    explanation.entries.drain(..older);
    if format == Format::Text {
        explanation.reasons.iter().for_each(say);
        if !explanation.entries.is_empty() {
            say("");
            history::print_timeline(&explanation.entries);
        }
        for unread in &explanation.notes {
            note(format!("note: this may be incomplete: {unread}"));
        }
    } else {
        output::data(format, &explanation);
    }
    Ok(match (explanation.exists, explanation.entries.is_empty() && !explanation.has_events) {
        (Some(false), true) => Exit::Gone,
        (None, true) => Exit::Error,
        _ => Exit::Success,
    })
}

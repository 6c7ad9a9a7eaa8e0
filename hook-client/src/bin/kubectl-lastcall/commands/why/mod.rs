//! `why`: what lastcall has to do with one node or pod, which need not exist any more.

mod explanation;
mod holds;
mod node;
mod pod;

use anyhow::Result;

use self::explanation::{Context, Explanation};
use crate::args::{Format, Subject, Why};
use crate::cluster::Cluster;
use crate::cluster::leases::Replicas;
use crate::history::{self, History};
use crate::terminal::exit::Exit;
use crate::terminal::output::{self, note, say};

const ENTRIES_SHOWN: usize = 20;

pub async fn run(cluster: &Cluster, subject: Subject, args: &Why, format: Format) -> Result<Exit> {
    let (now, mut explanation) = (cluster.server_time().await?, Explanation::default());
    let everything = history::Filter::default();
    let (history, leases) =
        tokio::join!(History::read(cluster, &everything), Replicas::read(cluster, None));
    let leases = explanation.noting(leases).unwrap_or_default();
    let unread = history.sources.all().into_iter().filter(|(_, source)| !source.readable);
    explanation.notes.extend(unread.filter_map(|(_, source)| source.note.clone()));
    let members = leases.live.iter().map(|it| it.info.clone()).collect();
    let namespaces = crate::cluster::namespaces::Namespaces::read(cluster).await;
    let clearances = history::clearances(cluster).await.unwrap_or_default().items;
    let context =
        Context { history, clearances, members, namespaces, settings: leases.config(), now };

    match subject {
        Subject::Node(name) => node::explain(cluster, &context, &name, &mut explanation).await,
        Subject::Pod(name) => {
            let own = || cluster.kube.default_namespace();
            let namespace =
                (!args.all_namespaces).then(|| args.namespace.as_deref().unwrap_or_else(own));
            pod::explain(cluster, &context, namespace, &name, &mut explanation).await?;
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
    Ok(match (explanation.exists, explanation.entries.is_empty()) {
        (Some(false), true) => Exit::Gone,
        (None, true) => Exit::Error,
        _ => Exit::Success,
    })
}

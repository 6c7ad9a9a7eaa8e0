//! Starting the server's tasks, and leaving in the order that keeps the guarantee.

use std::convert::Infallible;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Parser;
use futures::future::join_all;
use lastcall_certs::Certificates;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::info;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::app::App;
use crate::flags::{Flags, LogFormat};
use crate::http::{self, ClientAuth, Listener, Shutdown};
use crate::{admission, audit, clearance, cluster, hooks, probes};

/// One thread serves tens of thousands of reviews a second; more would only cost memory.
const THREADS: usize = 2;
/// The webhooks' timeout. Nobody waits longer than this for an admission.
const LAST_ANSWERS: Duration = Duration::from_secs(3);
const LAST_EVENTS: Duration = Duration::from_secs(2);

pub fn main() -> ExitCode {
    let flags = Flags::parse();
    start_logging(&flags);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(THREADS).enable_all().build();
    match runtime.context("cannot start threads").and_then(|runtime| runtime.block_on(run(flags))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start_logging(flags: &Flags) {
    // The libraries log whole objects and every failed call; lastcall reports those itself.
    let libraries =
        if flags.log_level == LevelFilter::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(libraries).with_target("lastcall", flags.log_level);
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let lines = match flags.log_format {
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
}

async fn run(flags: Flags) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let certificates = Certificates::new(flags.certificates.clone(), &flags.namespace)?;
    let client_auth = flags.client_ca_file.as_deref().map(|file| {
        ClientAuth::load(file, flags.client_name.clone())
            .with_context(|| format!("--client-ca-file {}", file.display()))
    });
    let client_auth = client_auth.transpose()?;
    let https = listen(&flags, flags.https_port, "--https-port")?
        .with_tls(Arc::new(certificates.clone()), client_auth)?;
    let metrics = listen(&flags, flags.metrics_port, "--metrics-port")?;
    let proxy = hooks::grpc::Proxy::new(&flags.grpc, |port| listen(&flags, port, "--grpc-port"))?;

    let client = connect().await?;
    let app = Arc::new(App::new(flags, &client, certificates));
    info!(version = env!("CARGO_PKG_VERSION"), mode = ?app.flags.mode, "starting");

    let refusals = app.audit.metrics.refusals.clone();
    let routes = admission::routes(Arc::clone(&app))
        .merge(hooks::callback::routes(Arc::clone(&app)))
        .fallback(http::no_such_route);
    let serving = tokio::spawn(https.serve(routes, app.shutdown.clone(), refusals.clone()));
    let proxying = proxy.map(|proxy| tokio::spawn(proxy.serve(Arc::clone(&app))));
    tokio::spawn(metrics.serve(probes::routes(Arc::clone(&app)), Shutdown::default(), refusals));

    let mut tasks: JoinSet<Infallible> = JoinSet::new();
    tasks.spawn(app.certificates.clone().run(client));
    tasks.spawn(cluster::nodes::follow(Arc::clone(&app)));
    tasks.spawn(cluster::peers::follow(Arc::clone(&app)));
    tasks.spawn(cluster::canary::run(Arc::clone(&app)));
    tasks.spawn(clearance::follow(Arc::clone(&app)));
    tasks.spawn(clearance::history::prune(Arc::clone(&app)));
    tasks.spawn(audit::events::write_queued(Arc::clone(&app)));
    tasks.spawn(audit::stuck::report(Arc::clone(&app)));

    let until_left = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("leaving: draining, then waiting for the ledger to empty");
        app.shutdown.drain();
        sleep(app.flags.drain_delay).await;
        app.shutdown.close();
        let _ = timeout(LAST_ANSWERS, join_all(proxying.into_iter().chain([serving]))).await;
        app.with_member(|member, _| member.stop_admitting());
        while !app.with_member(|member, now| member.ledger.is_empty(now.moment)) {
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        () = cluster::membership::hold_lease(&app, until_left) => {}
        Some(Err(error)) = tasks.join_next() => bail!("a background task stopped: {error}"),
    }
    let _ = timeout(LAST_EVENTS, app.audit.events.flushed()).await;
    info!("left");
    Ok(())
}

fn listen(flags: &Flags, port: u16, flag: &str) -> anyhow::Result<Listener> {
    Listener::bind(flags.bind_address, port).with_context(|| {
        let address = flags.bind_address.map(|address| format!(" on --bind-address {address}"));
        format!("cannot listen on {flag} {port}{}", address.unwrap_or_default())
    })
}

async fn connect() -> anyhow::Result<kube::Client> {
    let mut config = kube::Config::infer().await.context(
        "cannot find the cluster: run in a pod with a ServiceAccount, or set KUBECONFIG",
    )?;
    // Each caller has its own deadline and knows whether a retry is right.
    config.default_retry = false;
    config.headers.push((::http::header::USER_AGENT, cluster::USER_AGENT));
    Ok(kube::Client::try_from(config)?)
}

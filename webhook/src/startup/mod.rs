//! Starting the server's tasks, and leaving in the order that keeps the guarantee.

mod flags;
mod lanes;
mod wiring;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Parser;
use futures::future::join_all;
use lastcall_certs::Certificates;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::info;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::flags::{Flags, LogFormat};
use self::wiring::Wiring;
use crate::health;
use crate::hooks;
use crate::http::{ClientAuth, Listener, Shutdown, crypto};

const USER_AGENT: &str = concat!("lastcall/", env!("CARGO_PKG_VERSION"));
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

    let wiring = Wiring::new(&flags, connect().await?);
    let Wiring { member, membership, recorder, shutdown, supervisor, .. } = &wiring;
    info!(version = env!("CARGO_PKG_VERSION"), mode = ?flags.mode, "starting");

    let health = Arc::new(wiring.health(certificates.clone()));
    let refusals = &recorder.metrics.refusals;
    let doubter = member.clone();
    let https = https.when_full(move || doubter.missed_a_placement());
    let serving = https.serve(wiring.routes(), shutdown.clone(), refusals.clone());
    let serving = supervisor.spawn("the HTTPS listener", serving);
    let proxying = proxy.map(|proxy| {
        supervisor.spawn("the gRPC proxy", proxy.serve(wiring.hook_context(), refusals.clone()))
    });
    let probes = health::routes(Arc::clone(&health));
    supervisor.spawn("the probes", metrics.serve(probes, Shutdown::default(), refusals.clone()));
    wiring.start_tasks(certificates);

    let until_left = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("leaving: draining, then waiting for the ledger to empty");
        shutdown.drain();
        sleep(flags.drain_delay).await;
        shutdown.close();
        let _ = timeout(LAST_ANSWERS, join_all(proxying.into_iter().chain([serving]))).await;
        member.with(|member, _| member.stop_admitting());
        while !member.with(|member, now| member.ledger.is_empty(now.moment)) {
            sleep(Duration::from_millis(100)).await;
        }
    };
    let death = async {
        let task = supervisor.death().await;
        shutdown.drain();
        sleep(flags.drain_delay).await;
        task
    };
    tokio::select! {
        () = membership.hold(|| health.describe(), until_left) => {}
        // The Lease stays, as after a crash, so peers wait out what this replica admitted.
        task = death => bail!("a background task died: {task}"),
    }
    let _ = timeout(LAST_EVENTS, wiring.flush()).await;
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
    // It fails only if there is one already.
    let _ = crypto().install_default();
    let mut config = kube::Config::infer().await.context(
        "cannot find the cluster: run in a pod with a ServiceAccount, or set KUBECONFIG",
    )?;
    // Each caller has its own deadline and knows whether a retry is right.
    config.default_retry = false;
    config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(USER_AGENT)));
    Ok(kube::Client::try_from(config)?)
}

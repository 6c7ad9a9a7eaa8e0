//! The phases of a run: faults, recovery, and the control without lastcall.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use lastcall_client::{NodeClearance, NodeClearanceSpec};
use lastcall_tests::timeline::{Counts, Total};
use lastcall_tests::{PATIENCE, RELEASE};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::api::{CLAIMS, CLEARANCES, call, create, delete, patiently};
use crate::checker::{self, Event, Fates, Findings, Kind};
use crate::drains::{Drain, Drainer, LONG_JOBS, SHORT_JOBS};
use crate::hooks::Hook;
use crate::removers::{REUSED, Remover, open_node};
use crate::report::{FEWEST_OF_EACH, Report, SHOWN_BY_CONTROL};
use crate::storm::{self, Storm};
use crate::world::World;
use crate::{Args, Mode, pods, services, throttle};

/// The control run's nodes, pods and clearances all have names that start with this.
const CONTROL: &str = "control";
const CONTROL_NODES: usize = 4;
const CONTROL_VERDICTS: usize = 20;

pub async fn run(world: &Arc<World>, args: &Args) -> Result<Report> {
    let mut dice = StdRng::seed_from_u64(args.seed);
    let _sweeper = JoinSet::from_iter([pods::sweep(world.clone())]);
    let _throttle = JoinSet::from_iter([throttle::govern(world.clone())]);
    let mut storm = Storm::new(StdRng::from_rng(&mut dice));

    let removers = Removers::start(world, REUSED, world.nodes, &Hook::OF_LASTCALL, &mut dice);
    let drainers = Removers::drain(world, "drained", &[LONG_JOBS, SHORT_JOBS], &mut dice);
    let stalled = rage(world, args, &mut storm).await.err();
    let faults_stopped = world.history.revision().await?;
    world.log("the faults have stopped");
    // If this runs out of patience, the report says what never came.
    let _ = patiently(|| async { recovered(world, faults_stopped) }).await;
    let ((), audit) = tokio::try_join!(removers.stop(), audit_after(drainers, world))?;
    let (guarded_until, took) = (world.history.revision().await?, world.began.elapsed());
    let permissions = world.permissions.lock().expect("no holder panics").clone();
    let held_jobs = world.held_jobs.load(Relaxed);

    world.log("control run: a plain list of pods in place of lastcall");
    control(world, &mut dice).await?;
    mark_the_end(world).await?;
    world.history.catch_up().await?;

    let history = world.history.events(|event| event.revision <= guarded_until);
    let (mut guarded, mut excused) = (checker::check(&history), Vec::new());
    // Before 1.28 the chart cannot bound the deletion gate's failing closed, so it fails open.
    if world.cluster.minor_version() < 28 {
        guarded.violations.retain(|violation| violation.kind != Kind::PodAtTermination);
    }
    if args.mode == Mode::Default {
        let failed_open = world.cluster.failed_open();
        guarded.violations.retain(|violation| {
            let excuse =
                violation.intrusion.as_ref().and_then(|one| one.excuse(&history, &failed_open));
            excused.extend(excuse);
            excuse.is_none()
        });
    }
    Ok(Report {
        guarded,
        excused,
        audit,
        held_jobs,
        control: check_control(world),
        stalled,
        storm,
        permissions,
        faults_stopped,
        took,
    })
}

/// Lets the last jobs finish, and compares `audit` with the history of the drained nodes' pods.
async fn audit_after(drainers: Removers, world: &World) -> Result<Vec<Total>> {
    drainers.stop().await?;
    let counts = || {
        let Fates { lost, evicted, finished } =
            checker::check(&world.history.events(|_| true)).fates;
        // A job may finish before lastcall has been asked about it, or its answer may be lost.
        let held = world.held_jobs.load(Relaxed).min(finished);
        Counts {
            lost: lost..=lost,
            evicted: evicted..=evicted,
            finished: held..=finished,
            replaced: 0..=0,
            seconds: None,
        }
    };
    Ok(world.drained.audit_against(counts).await)
}

/// Injects faults for the whole duration, and then for as long as the run lacks something that it
/// must have, within limits.
async fn rage(world: &World, args: &Args, storm: &mut Storm) -> Result<()> {
    let interrupted = interruption();
    storm::calm(world).await?;
    while !interrupted.is_cancelled() {
        let (elapsed, enough) = (world.began.elapsed(), {
            let recorded = world.history.so_far();
            recorded.safe.len().min(recorded.aborts) >= FEWEST_OF_EACH
                && recorded.verdicts() >= args.verdicts
                && storm.confirmed.len() >= args.faults
                && storm.missing().is_empty()
        });
        let overtime = elapsed >= args.duration;
        if overtime && (enough || elapsed >= args.duration + args.duration.max(4 * PATIENCE)) {
            break;
        }
        storm.burst(world, overtime).await?;
        // Faults stall verdicts, so a run that needs many of both lets the verdicts keep pace.
        let due = (storm.confirmed.len() * args.verdicts).checked_div(args.faults).unwrap_or(0);
        let kept_pace = || async {
            ensure!(
                interrupted.is_cancelled()
                    || world.history.so_far().verdicts() >= due.min(args.verdicts)
            );
            Ok(())
        };
        let _ = patiently(kept_pace).await;
    }
    Ok(())
}

/// The first Ctrl-C only ends the faults, so that a long run is still checked.
fn interruption() -> CancellationToken {
    let interrupted = CancellationToken::new();
    let notice = interrupted.clone();
    tokio::spawn(async move {
        while tokio::signal::ctrl_c().await.is_ok() {
            if notice.is_cancelled() {
                std::process::exit(130);
            }
            println!("Checking the history after this burst. Press Ctrl-C again to quit.");
            notice.cancel();
        }
    });
    interrupted
}

fn recovered(world: &World, faults_stopped: u64) -> Result<()> {
    let permissions = world.permissions.lock().expect("no holder panics").clone();
    ensure!(crate::report::silent_hooks(&permissions, faults_stopped).is_empty());
    ensure!(checker::check(&world.history.events(|_| true)).unrecovered(faults_stopped).is_empty());
    Ok(())
}

async fn control(world: &Arc<World>, dice: &mut StdRng) -> Result<()> {
    world.cluster.kill_all_replicas().await;
    let client = world.cluster.client();
    let webhooks =
        format!("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/{RELEASE}");
    patiently(|| delete(&client, &webhooks, &Value::Null)).await?;

    let removers = Removers::start(world, CONTROL, CONTROL_NODES, &[Hook::PlainList], dice);
    let drainers = Removers::drain(world, CONTROL, &[LONG_JOBS], dice);
    let _ = patiently(|| async {
        let Findings { decisions, violations, .. } = check_control(world);
        ensure!(decisions.len() >= CONTROL_VERDICTS);
        ensure!(SHOWN_BY_CONTROL.iter().all(|kind| violations.iter().any(|v| v.kind == *kind)));
        Ok(())
    })
    .await;
    tokio::try_join!(removers.stop(), drainers.stop()).map(drop)
}

fn check_control(world: &World) -> Findings {
    checker::check(&world.history.events(|event: &Event| event.name.starts_with(CONTROL)))
}

/// Once each watch has shown one of these, it has shown everything before it.
async fn mark_the_end(world: &World) -> Result<()> {
    let client = world.cluster.client();
    patiently(|| open_node(&client, "the-end")).await?;
    let claim = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": "the-end"}});
    create(&client, CLAIMS, &claim).await?;
    patiently(|| async { Ok(world.cluster.pod().try_create().await?) }).await?;
    patiently(|| async {
        let clearance = NodeClearance::new(
            &lastcall_tests::unique("the-end"),
            NodeClearanceSpec::new("the-end"),
        );
        call(&client, Method::POST, CLEARANCES, &serde_json::to_value(clearance)?).await.map(drop)
    })
    .await
}

struct Removers {
    tasks: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Removers {
    fn start(
        world: &Arc<World>,
        prefix: &str,
        count: usize,
        hooks: &[Hook],
        dice: &mut StdRng,
    ) -> Self {
        let stop = CancellationToken::new();
        let tasks = (0..count).map(|index| {
            let mut hooks = hooks.to_vec();
            let first = index % hooks.len();
            hooks.rotate_left(first);
            let (node, dice) = (format!("{prefix}-{index}"), StdRng::from_rng(dice));
            Remover { world: world.clone(), index, node, dice }.run(hooks, stop.clone())
        });
        Self { tasks: tasks.collect(), stop }
    }

    /// Each way of draining, with jobs of each of these lengths, and the drains of Deployments.
    fn drain(
        world: &Arc<World>,
        prefix: &'static str,
        jobs: &[Duration],
        dice: &mut StdRng,
    ) -> Self {
        let (mut tasks, stop) = (JoinSet::new(), CancellationToken::new());
        for drain in [Drain::Cordon, Drain::Karpenter] {
            for &jobs in jobs {
                let (world, dice) = (world.clone(), StdRng::from_rng(dice));
                tasks.spawn(Drainer { world, drain, prefix, jobs, dice }.run(stop.clone()));
            }
        }
        tasks.spawn(services::drain(world.clone(), prefix, StdRng::from_rng(dice), stop.clone()));
        Self { tasks, stop }
    }

    async fn stop(mut self) -> Result<()> {
        self.stop.cancel();
        while let Some(ended) = self.tasks.join_next().await {
            ended??;
        }
        Ok(())
    }
}

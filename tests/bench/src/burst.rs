//! A hundred clearances at once: how long they take, whose CPU they use, and what binds feel.

use std::cell::Cell;
use std::time::Duration;

use futures::future::join_all;
use lastcall_tests::{Cluster, Replica, Usage};
use rand::seq::SliceRandom;
use tokio::time::sleep;

use crate::ROUNDS;
use crate::binds::bind;
use crate::contenders::Contender;
use crate::population::Population;
use crate::report::{Report, Target};
use crate::samples::{Samples, figure, float};
use crate::verdicts::{clear, settled_calls};

const AT_ONCE: usize = 100;
/// Of each contender. Each bind uses up a pod.
const MOST_BINDS_PER_BURST: usize = 30;
const BINDS_BEFORE_BURST: usize = 10;
/// Spreads those binds over the whole burst.
const PAUSE_BETWEEN_BINDS: Duration = Duration::from_millis(30);
const USERS_OF_CPU: [&str; 4] = ["API server", "etcd", "both replicas", "callers and load"];

/// In the order of [`USERS_OF_CPU`].
fn cpu_so_far(cluster: &Cluster) -> [Duration; 4] {
    let cpu = |pid: u32| Usage::of(pid).cpu;
    [
        cpu(cluster.api_server_pid(0)),
        cpu(cluster.etcd_pid()),
        cluster.replicas().iter().map(Replica::pid).map(cpu).sum(),
        cpu(std::process::id()),
    ]
}

pub async fn measure(population: &mut Population, report: &mut Report) {
    let (cluster, nodes) = (population.cluster.clone(), population.spare_nodes.clone());
    let _changes = population.pod_changes();
    let (mut bursts, mut calls, mut calm) = <(Samples, Samples, Samples)>::default();
    let (mut cpu, mut binds) = (<[Samples; 4]>::default(), <[Samples; 5]>::default());
    for _ in 0..ROUNDS {
        let calls_before = settled_calls(&cluster).await;
        for _ in 0..BINDS_BEFORE_BURST {
            bind(population, Contender::Lastcall, &mut calm).await;
        }
        let (cpu_before, decided) = (cpu_so_far(&cluster), Cell::new(false));
        let burst = async {
            let all = nodes.iter().cycle().take(AT_ONCE).map(|node| clear(&cluster, node));
            let outcomes = bursts.time(join_all(all)).await;
            decided.set(true);
            for ((samples, after), before) in
                cpu.iter_mut().zip(cpu_so_far(&cluster)).zip(cpu_before)
            {
                samples.0.push(after.saturating_sub(before).as_secs_f64() * 1000.0);
            }
            outcomes
        };
        let meanwhile = async {
            let mut turns = [Contender::Null, Contender::Lastcall];
            for _ in (0..MOST_BINDS_PER_BURST).take_while(|_| !decided.get()) {
                turns.shuffle(&mut rand::rng());
                for contender in turns {
                    bind(population, contender, &mut binds[contender as usize]).await;
                }
                sleep(PAUSE_BETWEEN_BINDS).await;
            }
        };
        let (outcomes, ()) = tokio::join!(burst, meanwhile);
        calls.0.push(float(settled_calls(&cluster).await - calls_before));
        for outcome in &outcomes {
            cluster.release(outcome).await;
        }
    }
    report.note("100 clearances at once, ms until the last", bursts.with_range());
    report.judge("the slowest such burst, s", bursts.max() / 1000.0, Target::AtMost(2.0));
    report.note("API calls by both replicas for a burst", figure(calls.median()));
    for (user, samples) in USERS_OF_CPU.iter().zip(&cpu) {
        report.note(&format!("CPU for a burst, ms: {user}"), samples.with_range());
    }
    let [null, lastcall] =
        [Contender::Null, Contender::Lastcall].map(|contender| binds[contender as usize].median());
    report.note("bind just before, median ms: lastcall", figure(calm.median()));
    report.note("bind meanwhile, median ms: null webhook", figure(null));
    report.note("bind meanwhile, median ms: lastcall", figure(lastcall));
    // These have no target, because on shared cores they measure the API server.
    report.note("lastcall ÷ null webhook meanwhile", figure(lastcall / null));
    report.note("bind meanwhile ÷ just before", figure(lastcall / calm.median()));
}

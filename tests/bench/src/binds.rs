//! How long a bind takes through the API server, with each contender in its path.

use lastcall_tests::{ApiCall, Cluster};
use rand::seq::SliceRandom;

use crate::ROUNDS;
use crate::contenders::Contender;
use crate::population::Population;
use crate::report::{Report, Target};
use crate::samples::{Samples, figure, float};

const POLICY_BINDS: usize = 8;

/// The replicas' calls so far, less those that they also make when idle.
pub fn work_calls(cluster: &Cluster) -> Vec<ApiCall> {
    let is_upkeep = |call: &ApiCall| {
        call.verb == "watch"
            // The record is written by the clock, however much there is to do.
            || call.resource == "scaledownrecords"
            || call.resource == "pods/binding"
            || (call.verb == "update" && call.resource == "leases")
    };
    cluster.api_calls().into_iter().filter(|call| !is_upkeep(call)).collect()
}

pub fn calls_for_work(cluster: &Cluster) -> usize {
    work_calls(cluster).len()
}

pub async fn bind(population: &mut Population, contender: Contender, samples: &mut Samples) {
    let (client, binding) = (population.cluster.client(), population.next_binding(contender));
    samples.time(client.request_text(binding)).await.expect("bind a pod");
}

pub async fn measure(population: &mut Population, binds: usize, report: &mut Report) {
    let mut rounds = vec![<[Samples; 5]>::default(); ROUNDS];
    // The policy leaves so much garbage that it would slow its neighbours, so it goes apart.
    for round in &mut rounds {
        for _ in 0..POLICY_BINDS {
            bind(population, Contender::Policy, &mut round[Contender::Policy as usize]).await;
        }
    }
    let cluster = population.cluster.clone();
    let allowed = || async {
        cluster.metrics().await.count("lastcall_admissions_total", &[("reason", "NodeOpen")])
    };
    let (calls_before, allowed_before) = (calls_for_work(&cluster), allowed().await);
    let mut turns =
        [Contender::NoWebhook, Contender::Null, Contender::Lastcall, Contender::LiveRead];
    for round in &mut rounds {
        for _ in 0..binds {
            turns.shuffle(&mut rand::rng());
            for contender in turns {
                bind(population, contender, &mut round[contender as usize]).await;
            }
        }
    }
    let calls = calls_for_work(&cluster) - calls_before;
    assert_eq!(
        allowed().await - allowed_before,
        (ROUNDS * binds) as u64,
        "lastcall saw each of its binds"
    );

    let pooled = |contender: Contender| -> Samples {
        rounds.iter().flat_map(|round| round[contender as usize].0.clone()).collect()
    };
    for contender in Contender::ALL {
        let medians: Samples =
            rounds.iter().map(|round| round[contender as usize].median()).collect();
        report.note(&format!("bind, median ms: {}", contender.label()), medians.with_range());
        report.latencies.push((contender, population.size(), medians.median()));
    }
    let (lastcall, null) = (pooled(Contender::Lastcall), pooled(Contender::Null));
    report.note("bind, p99 ms: null webhook", figure(null.percentile(99)));
    report.note("bind, p99 ms: lastcall", figure(lastcall.percentile(99)));
    report.judge(
        "lastcall ÷ null webhook, median",
        lastcall.median() / null.median(),
        Target::AtMost(1.1),
    );
    report.judge(
        "lastcall ÷ null webhook, p99",
        lastcall.percentile(99) / null.percentile(99),
        Target::AtMost(1.25),
    );
    for slower in [Contender::LiveRead, Contender::Policy] {
        let label = format!("lastcall ÷ {}, median", slower.label());
        report.judge(&label, lastcall.median() / pooled(slower).median(), Target::Below(1.0));
    }
    report.judge("API calls for all of lastcall's binds", float(calls), Target::AtMost(0.0));
}

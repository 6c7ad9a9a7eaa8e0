//! What `audit` and `why` take on a record of 1,000 full pages, in which no pod is named twice.

use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use kube::Api;
use kube::api::PostParams;
use lastcall_api::{RecordPage, ScaleDownRecord};
use lastcall_tests::{Cluster, from_json};
use serde_json::json;

use crate::report::{Report, Target};

const PAGES: u32 = 1000;
const PODS_A_PAGE: u32 = 125;
const PODS_A_NODE: u32 = 25;
const PAGE_SPAN: SignedDuration = SignedDuration::from_mins(10);
const WRITERS: usize = 4;

fn page(number: u32, end: Timestamp) -> ScaleDownRecord {
    let from = end - PAGE_SPAN * (PAGES - number).cast_signed();
    let denial = |pod: u32| {
        let (job, node) = (pod / 50, format!("ip-10-0-{}.ec2.internal", pod / PODS_A_NODE));
        let message = format!(
            "node {node} is being removed (taint karpenter.sh/disrupted); the pod needs another \
             node. If it may die with this one, annotate it lastcall.internal/expendable=true"
        );
        let pod = json!({
            "namespace": "ci", "name": format!("nightly-build-{job}-{pod}"),
            "owner": format!("Job/nightly-build-{job}"), "uid": format!("{pod:036}"),
            "fate": {"outcome": "KeptOff", "saved": true},
        });
        json!({
            "kind": "BindingRejected", "time": from, "count": 1, "node": node, "pods": [pod],
            "podCount": 1, "message": message,
        })
    };
    let entries: Vec<_> = (number * PODS_A_PAGE..).take(PODS_A_PAGE as usize).map(denial).collect();
    let page: RecordPage = from_json(json!({
        "writer": "earlier", "number": number, "from": from, "until": from + PAGE_SPAN,
        "closed": true, "seesEvictions": true, "entries": entries,
    }));
    let annotations = Some(page.annotations());
    let mut stored = ScaleDownRecord::new(&format!("earlier-{number}"), page);
    stored.metadata.annotations = annotations;
    stored
}

/// Its seconds, and its peak memory in MiB as of 10 ms before its end.
async fn cost(cluster: &Cluster, line: &str) -> (f64, f64) {
    let (mut command, began) = (cluster.lastcall_command(), Instant::now());
    let mut child = command.args(line.split(' ')).stdout(Stdio::null()).spawn().expect("start it");
    let (status, mut peak) = (format!("/proc/{}/status", child.id().expect("it runs")), 0.0);
    let kib = || -> Option<f64> {
        let status = std::fs::read_to_string(&status).ok()?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
    };
    loop {
        peak = kib().unwrap_or(peak);
        if let Ok(exit) = tokio::time::timeout(Duration::from_millis(10), child.wait()).await {
            assert!(exit.expect("wait for it").success(), "{line} failed");
            return (began.elapsed().as_secs_f64(), peak / 1024.0);
        }
    }
}

pub async fn measure(report: &mut Report) {
    let values = json!({"history": {"maxCount": 2 * PAGES}});
    let cluster = Cluster::builder().values(values).cold().start().await;
    let (pages, end) = (&Api::<ScaleDownRecord>::all(cluster.client()), Timestamp::now());
    let store = |number| async move {
        pages.create(&PostParams::default(), &page(number, end)).await.expect("store a page");
    };
    stream::iter(0..PAGES).for_each_concurrent(WRITERS, store).await;
    report.begin_column((PAGES * PODS_A_PAGE / PODS_A_NODE) as usize);

    let mut whole = f64::MAX;
    for line in ["audit", "audit -o json"] {
        let (seconds, peak) = cost(&cluster, line).await;
        report.note(&format!("{line}: s"), format!("{seconds:.2}"));
        report.judge(&format!("{line}: peak MiB"), peak, Target::AtMost(100.0));
        whole = whole.min(seconds);
    }
    for line in [
        "audit --since 1h",
        "audit --pod nightly-build-20-1000",
        "why pod/nightly-build-20-1000 -n ci",
        "why node/ip-10-0-40.ec2.internal",
    ] {
        let (seconds, peak) = cost(&cluster, line).await;
        report.note(&format!("{line}: s"), format!("{seconds:.2}"));
        report.judge(
            &format!("{line}: share of audit's time"),
            seconds / whole,
            Target::AtMost(0.2),
        );
        report.judge(&format!("{line}: peak MiB"), peak, Target::AtMost(100.0));
    }
}

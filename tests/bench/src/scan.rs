//! What `kubectl lastcall scan --watch` takes to read the whole cluster.

use std::process::Stdio;
use std::time::Instant;

use lastcall_tests::{Cluster, Usage};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::report::{Report, Target};

pub async fn measure(cluster: &Cluster, report: &mut Report) {
    let (mut command, began) = (cluster.lastcall_command(), Instant::now());
    command.args(["scan", "--watch=1h"]).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut scan = command.spawn().expect("start the scan");
    let mut lines = BufReader::new(scan.stderr.take().expect("it is piped")).lines();
    while !lines
        .next_line()
        .await
        .expect("read its progress")
        .expect("it goes on")
        .starts_with("watching")
    {}

    let usage = Usage::of(scan.id().expect("it runs"));
    report.note("scan: s until it watches", format!("{:.1}", began.elapsed().as_secs_f64()));
    report.judge("scan: peak MiB", usage.peak_mib, Target::AtMost(200.0));
}

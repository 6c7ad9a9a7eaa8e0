//! What `kubectl lastcall scan --watch` takes to read the whole cluster, with a Deployment for each node.

use std::process::Stdio;
use std::time::Instant;

use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use lastcall_tests::{Cluster, Usage};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::population::WRITERS;
use crate::report::{Report, Target};

pub async fn measure(cluster: &Cluster, report: &mut Report) {
    // No controller runs here, so they have no pods.
    let tenant = cluster.another_tenant().await;
    let nodes = cluster.nodes().list_metadata(&ListParams::default()).await.expect("list nodes");
    stream::iter(nodes)
        .for_each_concurrent(WRITERS, async |_| drop(tenant.pod().deployment(1).await))
        .await;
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
    let deployments = Api::<Deployment>::namespaced(tenant.client(), tenant.namespace());
    // One request may not last long enough to delete them all.
    while deployments
        .delete_collection(&DeleteParams::default(), &ListParams::default())
        .await
        .is_err()
    {}
}

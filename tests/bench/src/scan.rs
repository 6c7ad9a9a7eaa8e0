//! What `kubectl lastcall scan --watch` takes to read the whole cluster, with a Deployment for each node.

use std::process::Stdio;
use std::time::Instant;

use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use lastcall_tests::{Cluster, Named, Usage};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::population::WRITERS;
use crate::report::{Report, Target};

pub async fn measure(cluster: &Cluster, report: &mut Report) {
    let tenant = cluster.another_tenant().await;
    let nodes = cluster.nodes().list_metadata(&ListParams::default()).await.expect("list nodes");
    stream::iter(&nodes)
        .for_each_concurrent(WRITERS, |node| add_service(&tenant, node.name()))
        .await;
    let (mut command, began) = (cluster.lastcall_command(), Instant::now());
    command.args(["scan", "--watch=1h"]).stdout(Stdio::piped()).stderr(Stdio::piped());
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
    let mut screen = BufReader::new(scan.stdout.take().expect("its output is piped")).lines();
    let services = loop {
        let line =
            screen.next_line().await.expect("read its output").expect("it prints its totals");
        if let Some(total) = line.strip_prefix("Services that a drain would take down:") {
            break total.trim().to_owned();
        }
    };
    assert!(services.starts_with(&nodes.items.len().to_string()), "it found {services}");

    let (now, all) = (DeleteParams::default().grace_period(0), ListParams::default());
    let deployments = Api::<Deployment>::namespaced(tenant.client(), tenant.namespace());
    // One request may not last long enough to delete them all.
    while deployments.delete_collection(&now, &all).await.is_err() {}
    while tenant.pods().delete_collection(&now, &all).await.is_err() {}
}

/// No controller or kubelet runs here, so this does their part.
async fn add_service(cluster: &Cluster, node: &str) {
    let deployment = cluster.pod().deployment(1).await;
    let pod = cluster.pod().owned_by("ReplicaSet", &format!("{}-1", deployment.name()));
    let pod = pod.with(
        json!({"metadata": {"labels": {"pod-template-hash": "1"}}, "spec": {"nodeName": node}}),
    );
    let ready = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    cluster.patch_pod_status(&pod.create().await, ready).await;
}

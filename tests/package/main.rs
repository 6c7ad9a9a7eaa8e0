//! lastcall as someone without a checkout gets it. This compiles the last commit from nothing, so
//! it is not part of `make test`: run `make test-package`.

mod image;
mod release;

use std::fs;

use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, Output, Tool, refusal, repository};
use tokio::process::Command;

/// Unlike `lastcall_tests::run`, this has no time limit.
async fn finish(command: &mut Command) {
    Output::from(command.kill_on_drop(true).output().await.unwrap()).success();
}

#[tokio::test]
async fn the_installed_programs_and_the_packaged_chart_abort_a_scale_down() {
    let outside = tempfile::tempdir().unwrap();
    let command = |program: &std::ffi::OsStr| {
        let mut command = Command::new(program);
        command.current_dir(&outside).env_remove("CARGO_TARGET_DIR");
        command
    };
    let url = format!("file://{}", repository().display());
    // Optimising would take several times as long, and has no bearing on what gets installed.
    let install =
        ["install", "--debug", "--locked", "--root=.", "--target-dir=target", "--git", &url];
    finish(command(env!("CARGO").as_ref()).args(install).args(["lastcall", "lastcall-client"]))
        .await;
    finish(command("git".as_ref()).args(["clone", "--quiet", &url, "clone"])).await;
    let package = ["package", "clone/deploy/helm/lastcall"];
    finish(command(Tool::Helm.path().as_ref()).args(package)).await;
    for directory in ["clone", "target"] {
        fs::remove_dir_all(outside.path().join(directory)).unwrap();
    }

    let binaries = outside.path().join("bin");
    let mut installed: Vec<_> =
        fs::read_dir(&binaries).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    installed.sort();
    assert_eq!(installed, ["kubectl-lastcall", "lastcall"]);
    let chart = outside.path().join(concat!("lastcall-", env!("CARGO_PKG_VERSION"), ".tgz"));
    let cluster = Cluster::builder().binaries(binaries).chart(chart).start().await;
    let node = cluster.add_node().await;
    let pod = cluster.pod().annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
    let pod = pod.bind(&node).await;

    let taint = refusal(cluster.try_taint(&node, CLUSTER_AUTOSCALER_TAINT).await);
    cluster.cordon(&node).await;
    let clear = cluster.kubectl(&["lastcall", "clear", node.name(), "-o", "json"]).await;

    assert!(taint.contains(pod.name()), "{taint}");
    assert_eq!(clear.code, Some(3), "{clear:?}");
    assert_eq!(clear.json()["pods"][0]["name"], pod.name());
}

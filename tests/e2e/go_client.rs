//! Runs the Go client's own tests, in hook-client/go, against the local cluster.

use std::path::Path;

use lastcall_tests::{Cluster, Output, Tool, chart, repository, run};
use serde_json::json;
use tokio::process::Command;

/// Applies a CRD, and waits until it is served.
pub async fn add_crd(cluster: &Cluster, file: &Path) {
    let file = file.to_str().unwrap();
    cluster.kubectl(&["apply", "-f", file]).await.success();
    cluster.kubectl(&["wait", "--for=condition=Established", "-f", file]).await.success();
}

#[tokio::test]
async fn the_go_client_passes_its_tests() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("go-tests");
    // A cold build takes longer than `run` allows, and should not hold a cluster meanwhile.
    let mut build = Command::new(Tool::Go.path());
    build.args(["test", "-c", "-o"]).arg(&program).env("CGO_ENABLED", "0").kill_on_drop(true);
    let output = build.current_dir(repository().join("hook-client/go")).output().await;
    Output::from(output.unwrap()).success();

    let (guarded, not_installed) = tokio::join!(Cluster::shared(), Cluster::shared_unguarded());
    let rule = json!({
        "apiGroups": ["lastcall.internal"], "resources": ["nodeclearances"],
        "verbs": ["create", "delete"],
    });
    let create_only = guarded.user(json!([rule])).await;
    let unanswered = Cluster::builder().unguarded().start().await;
    add_crd(&unanswered, &chart().join("files/crd.json")).await;
    let mut tests = guarded.command(program);
    tests
        .arg("-test.v")
        .env("LASTCALL_TEST_CREATE_ONLY", create_only.kubeconfig)
        .env("LASTCALL_TEST_UNANSWERED", unanswered.kubeconfig())
        .env("LASTCALL_TEST_NOT_INSTALLED", not_installed.kubeconfig());

    let report = run(&mut tests).await.success();

    assert!(report.contains("--- PASS: TestSafeClosesTheNodeUntilItIsReleased"), "{report}");
}

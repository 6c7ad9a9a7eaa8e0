//! `kubectl lastcall clear`, `release` and `completion`.

use lastcall_tests::{CLUSTER_AUTOSCALER_TAINT, Cluster, Named, refusal, run, until};
use serde_json::json;

use super::{Background, assert_exit};

#[tokio::test]
async fn a_caller_clears_a_node_and_releases_it() {
    let cluster = Cluster::shared().await;
    let caller = cluster.user_with_role("lastcall-caller").await;
    let kubeconfig = caller.kubeconfig.to_str().unwrap();
    let node = cluster.add_node().await;
    let pod = cluster.pod().tolerating_the_cordon().create().await;
    cluster.cordon(&node).await;
    let provider_id = format!("local:///{}", node.name());

    let cleared = cluster
        .kubectl(&["lastcall", "clear", &provider_id, "-o", "json", "--kubeconfig", kubeconfig])
        .await;

    assert_exit(&cleared, 0, &[]);
    let outcome = cleared.json();
    assert_eq!((&outcome["verdict"], &outcome["nodeName"]), (&json!("Safe"), &json!(node.name())));
    assert_eq!(outcome["nodeUID"], json!(node.metadata.uid));
    assert!(refusal(cluster.bind(&pod, &node).await).contains("clearance"));

    let release = ["release", outcome["name"].as_str().unwrap(), "--kubeconfig", kubeconfig];
    assert_exit(&cluster.lastcall(&release).await, 0, &["Released"]);
    until("the node reopens", || async { cluster.bind(&pod, &node).await.is_ok() }).await;
    assert_exit(&cluster.lastcall(&release).await, 4, &["There is no clearance"]);
}

#[tokio::test]
async fn each_refusal_has_its_exit_code_and_says_why() {
    let cluster = Cluster::shared().await;
    let (busy, open) = (cluster.add_node().await, cluster.add_node().await);
    let pod = cluster.bind_new_pod(&busy).await;
    cluster.cordon(&busy).await;
    let nobody = cluster.user(json!([])).await;
    let mistyped_id = format!("local:///zone/{}", open.name());

    let cases: [(&[&str], i32, &[&str]); 9] = [
        (&["clear", busy.name()], 3, &["Abort (PodsPresent)", pod.name()]),
        (&["clear", open.name()], 3, &["Abort (NodeOpen)"]),
        (&["clear", open.name(), "--wait=1h"], 3, &["not waiting", "Abort (NodeOpen)"]),
        (&["clear", "no-such-node", "--wait=1h"], 4, &["Gone (NodeNotFound)"]),
        (&["clear", busy.name(), "--uid=another"], 4, &["Gone (NodeReplaced)"]),
        (&["clear", &mistyped_id], 4, &["Gone (NodeNotFound)", "did you mean local:///"]),
        (
            &["clear", "a", "--kubeconfig", nobody.kubeconfig.to_str().unwrap()],
            1,
            &["cannot create"],
        ),
        (&["clear", "a", "--context=elsewhere"], 1, &["elsewhere"]),
        (&["release", "../nodes/a"], 2, &["is not a clearance name"]),
    ];
    for (arguments, code, texts) in cases {
        assert_exit(&cluster.lastcall(arguments).await, code, texts);
    }
}

#[tokio::test]
async fn wait_shows_what_is_left_and_asks_once() {
    let cluster = Cluster::shared().await;
    let caller = cluster.user_with_role("lastcall-caller").await;
    let node = cluster.add_node().await;
    let (first, last) = (cluster.bind_new_pod(&node).await, cluster.bind_new_pod(&node).await);
    cluster.pod().of_daemon_set().bind(&node).await;
    cluster.cordon(&node).await;
    let mut command = cluster.lastcall_command();
    command.args(["clear", node.name(), "--wait=5m"]).env("KUBECONFIG", &caller.kubeconfig);
    let run = Background::start(&cluster, &mut command);

    run.says("waiting for 2 pods").await;
    cluster.delete_pod(&first).await;
    run.says(&format!("waiting for 1 pod to finish: {}/{}", cluster.namespace(), last.name()))
        .await;
    cluster.set_phase(&last, "Succeeded").await;

    assert_exit(&run.finish().await, 0, &["Safe"]);
    assert_eq!(cluster.clearances_of(&node).await.len(), 1);
}

#[tokio::test]
async fn a_wait_that_runs_out_aborts_and_names_the_pod() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    cluster.backdate(&pod, std::time::Duration::from_secs(3600)).await;
    cluster.taint(&node, CLUSTER_AUTOSCALER_TAINT).await;

    let output = cluster.lastcall(&["clear", node.name(), "--wait=1s"]).await;

    assert_exit(&output, 3, &["Abort (PodsPresent)", pod.name()]);
    assert!(!output.stderr.contains("not waiting"), "{output:?}");
}

#[tokio::test]
async fn bash_and_kubectl_complete_the_flags() {
    let cluster = Cluster::shared().await;
    let script = r#"
        eval "$(kubectl-lastcall completion bash)"
        COMP_WORDS=(kubectl-lastcall remove --dry) COMP_CWORD=2
        _kubectl__lastcall kubectl-lastcall --dry remove
        echo "bash: ${COMPREPLY[*]}"
        ln -s "$(command -v kubectl-lastcall)" kubectl_complete-lastcall
        ./kubectl_complete-lastcall audit --si"#;

    let output =
        run(cluster.command("bash").args(["-c", script]).current_dir(cluster.temp_dir())).await;

    assert_eq!(output.success(), "bash: --dry-run\n--since\n:4\n");
}

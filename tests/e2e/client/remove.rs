//! `kubectl lastcall remove`.

use std::fs::File;

use k8s_openapi::api::core::v1::Node;
use lastcall_client::NodeClearance;
use lastcall_tests::{Cluster, Named, Output, Route, refusal, run, until};
use nix::sys::signal::Signal;
use tokio::signal::unix;

use super::{Background, assert_exit};

const PRINT_NODE: [&str; 4] = ["--", "sh", "-c", "echo terminated $LASTCALL_NODE"];
/// Its child ignores SIGTERM, and ends by itself only once the file `$0` is gone.
const STUBBORN: &str =
    r#"(trap '' TERM; echo started >&2; while [ -e "$0" ]; do sleep 0.1; done) & wait"#;

async fn nodes<const N: usize>(cluster: &Cluster) -> [Node; N] {
    let nodes = futures::future::join_all((0..N).map(|_| cluster.add_node())).await;
    nodes.try_into().unwrap()
}

async fn remove(cluster: &Cluster, nodes: &[Node], flags: &[&str]) -> Output {
    let names: Vec<_> = nodes.iter().map(Named::name).collect();
    cluster.lastcall(&[&["remove"], &names[..], flags, &PRINT_NODE].concat()).await
}

fn terminated(output: &Output) -> Vec<&str> {
    output.stdout.lines().filter_map(|line| line.strip_prefix("terminated ")).collect()
}

async fn assert_open(cluster: &Cluster, node: &Node) {
    assert!(!cluster.is_cordoned(node).await, "{} is cordoned", node.name());
    assert!(!cluster.clearances_of(node).await.iter().any(NodeClearance::stands));
}

async fn assert_closed(cluster: &Cluster, node: &Node) {
    assert!(cluster.is_cordoned(node).await);
    let pod = cluster.pod().create().await;
    assert!(refusal(cluster.bind(&pod, node).await).contains("clearance"));
}

/// A plain cordon would let this pod in.
async fn assert_closed_past_the_ttl(cluster: &Cluster, node: &Node) {
    until("the clearance has ended", || async {
        !cluster.clearances_of(node).await.iter().any(NodeClearance::stands)
    })
    .await;
    let pinned = cluster.pod().tolerating_everything().place(node, Route::NodeName).await;
    assert!(refusal(pinned).contains("lastcall"));
}

#[tokio::test]
async fn gone_and_busy_nodes_are_skipped_and_the_count_is_still_met() {
    let cluster = Cluster::shared().await;
    let nodes = nodes::<5>(&cluster).await;
    let [gone, busy, third, fourth, spare] = &nodes;
    cluster.delete_node(gone).await;
    let pod = cluster.bind_new_pod(busy).await;

    let output = remove(&cluster, &nodes, &["--count=2"]).await;

    assert_exit(&output, 0, &["Gone", "Busy", pod.name(), "Removed 2 of 2"]);
    assert_eq!(terminated(&output), [third.name(), fourth.name()]);
    assert_open(&cluster, busy).await;
    assert_closed(&cluster, third).await;
    assert_eq!(cluster.current_node(spare).await, *spare);
}

#[tokio::test]
async fn a_node_that_is_deleted_or_replaced_during_the_run_is_skipped() {
    let cluster = Cluster::shared().await;
    let [first, deleted, replaced] = nodes(&cluster).await;
    let pod = cluster.bind_new_pod(&first).await;
    let arguments = ["remove", first.name(), deleted.name(), replaced.name(), "--wait=5m"];
    let run = Background::lastcall(&cluster, &[&arguments[..], &PRINT_NODE].concat());
    run.says("waiting for 1 pod").await;

    cluster.delete_node(&deleted).await;
    cluster.delete_node(&replaced).await;
    let namesake = cluster.node().named(replaced.name()).create().await;
    cluster.delete_pod(&pod).await;

    let output = run.finish().await;
    assert_exit(&output, 4, &["deleted or replaced", "Removed 1 of 3"]);
    assert_eq!(terminated(&output), [first.name()]);
    assert_open(&cluster, &namesake).await;
}

#[tokio::test]
async fn a_shortfall_is_reported_and_another_cordon_is_kept() {
    let cluster = Cluster::shared().await;
    let nodes = nodes::<4>(&cluster).await;
    let [cordoned, empty, busy, also_busy] = &nodes;
    for node in [cordoned, busy, also_busy] {
        cluster.bind_new_pod(node).await;
    }
    cluster.cordon(cordoned).await;

    let output = remove(&cluster, &nodes, &["--count=3"]).await;

    assert_exit(&output, 3, &["Removed 1 of 3 nodes; 2 short"]);
    assert_eq!(terminated(&output), [empty.name()]);
    assert!(cluster.is_cordoned(cordoned).await);
    assert_open(&cluster, busy).await;
    assert_open(&cluster, also_busy).await;
}

#[tokio::test]
async fn an_interrupt_before_the_command_undoes_only_this_runs_cordon() {
    let cluster = Cluster::shared().await;
    for (was_cordoned, signal) in [(false, Signal::SIGINT), (true, Signal::SIGTERM)] {
        let [node, next] = nodes(&cluster).await;
        cluster.bind_new_pod(&node).await;
        if was_cordoned {
            cluster.cordon(&node).await;
        }
        let arguments = ["remove", node.name(), next.name(), "--wait=5m"];
        let run = Background::lastcall(&cluster, &[&arguments[..], &PRINT_NODE].concat());
        run.says("waiting for 1 pod").await;
        assert!(cluster.is_cordoned(&node).await);

        run.signal(signal);

        assert_exit(&run.finish().await, 1, &["interrupted", "Removed 0 of 2"]);
        assert_eq!(cluster.is_cordoned(&node).await, was_cordoned);
        assert_open(&cluster, &next).await;
    }
}

#[tokio::test]
async fn a_failed_command_stops_the_run_and_the_printed_undo_works() {
    let cluster = Cluster::shared().await;
    let [node, next] = nodes(&cluster).await;

    let output =
        cluster.lastcall(&["remove", node.name(), next.name(), "-ojson", "--", "false"]).await;

    assert_exit(&output, 1, &["false failed (exit status: 1)"]);
    assert_eq!(output.json()["nodes"][1]["result"], "NotTried");
    assert_closed(&cluster, &node).await;
    assert_open(&cluster, &next).await;

    let undo: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("  kubectl")).collect();
    assert_eq!(undo.len(), 2, "{output:?}");
    run(cluster.command("sh").args(["-ec", &undo.join("\n")])).await.success();
    assert_open(&cluster, &node).await;
}

/// Runs a command that never ends by itself, and checks that `cause` stops all of it.
async fn stopped_by(
    cluster: &Cluster,
    node: &Node,
    ttl: &str,
    cause: impl AsyncFnOnce(&Background),
) -> Output {
    let directory = cluster.temp_dir();
    let arguments = ["remove", node.name(), "--ttl", ttl, "--", "sh", "-c", STUBBORN];
    let mut command = cluster.lastcall_command();
    let run = Background::start(cluster, command.args(arguments).arg(directory));
    run.says("started").await;
    cause(&run).await;
    run.finish().await
}

#[tokio::test]
async fn an_interrupted_command_is_stopped_and_its_node_stays_closed() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;

    let output = stopped_by(&cluster, &node, "10m", async |run| run.signal(Signal::SIGINT)).await;

    assert_exit(&output, 1, &["interrupted, so", "kubectl lastcall release", "kubectl uncordon"]);
    assert_closed(&cluster, &node).await;
}

#[tokio::test]
async fn the_command_is_stopped_when_its_clearance_ends() {
    let cluster = &Cluster::shared().await;
    let [uncordoned, released, expired] = &nodes(cluster).await;
    let release = async |_: &Background| {
        let mut all = cluster.clearances_of(released).await.into_iter();
        let clearance = all.find(|clearance| clearance.spec.taint_gate.is_none()).unwrap();
        cluster.lastcall(&["release", clearance.name()]).await.success();
    };

    let (after_uncordon, after_release, after_ttl) = tokio::join!(
        stopped_by(cluster, uncordoned, "10m", async |_| cluster.uncordon(uncordoned).await),
        stopped_by(cluster, released, "10m", release),
        stopped_by(cluster, expired, "20s", async |_| {}),
    );

    assert_exit(&after_uncordon, 1, &["the clearance ended, so"]);
    assert_exit(&after_release, 1, &["the clearance ended, so"]);
    assert_exit(&after_ttl, 1, &["--ttl ran out, so"]);
}

#[tokio::test]
async fn the_command_of_a_dead_or_paused_run_is_stopped() {
    // Under nohup, the run would inherit an ignored SIGHUP. A handler is not inherited.
    let _hangups = unix::signal(unix::SignalKind::hangup()).unwrap();
    let cluster = &Cluster::shared().await;
    let case = async |signal| {
        let node = cluster.add_node().await;
        let output = stopped_by(cluster, &node, "15s", async |run| {
            run.signal(signal);
            run.says("its command was stopped").await;
            assert_closed_past_the_ttl(cluster, &node).await;
            run.signal(Signal::SIGKILL);
        });
        assert_eq!(output.await.code, None);
    };

    futures::future::join_all([Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGHUP].map(case)).await;
}

#[tokio::test]
async fn a_command_may_delete_its_node_and_go_on() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let wait = cluster.temp_dir().join("wait");
    File::create(&wait).unwrap();
    let script = r#"kubectl delete node "$LASTCALL_NODE"; while [ -e "$0" ]; do sleep 0.05; done"#;
    let arguments = ["remove", node.name(), "--", "sh", "-c", script, wait.to_str().unwrap()];
    let run = Background::lastcall(&cluster, &arguments);

    run.says("its Node is deleted").await;
    std::fs::remove_file(wait).unwrap();

    assert_exit(&run.finish().await, 0, &["Removed 1 of 1"]);
}

#[tokio::test]
async fn the_command_gets_the_node_in_its_environment_and_no_shell() {
    let cluster = Cluster::shared().await;
    let remover = cluster.user_with_role("lastcall-remover").await;
    let odd_id = "local:///$(exit);'a'";
    let node =
        cluster.node().provider_id(odd_id).labelled("pool", cluster.namespace()).create().await;
    let script = r#"echo "$LASTCALL_NODE $LASTCALL_NODE_UID $LASTCALL_PROVIDER_ID $0""#;
    let mut command = cluster.lastcall_command();
    command.args(["remove", "-l", &format!("pool={}", cluster.namespace()), "-o", "json"]);
    command
        .args(["--", "sh", "-c", script, "$LASTCALL_NODE"])
        .env("KUBECONFIG", remover.kubeconfig);

    let output = run(&mut command).await;

    let uid = node.metadata.uid.as_ref().unwrap();
    assert_exit(&output, 0, &[&format!("\n{} {uid} {odd_id} $LASTCALL_NODE\n", node.name())]);
    assert_eq!(output.json()["nodes"][0]["clearance"]["verdict"], "Safe");
}

#[tokio::test]
async fn a_pasted_list_gives_the_same_result_as_a_clean_one() {
    let cluster = Cluster::shared().await;
    let [a, b] = nodes(&cluster).await;
    let (a, b, list) = (a.name(), b.name(), cluster.temp_dir().join("list"));
    let pasted =
        format!("NAME\r\n\r\n node/{a} \r\n{}\r\n{a}\r\nlocal:///{b}\r\n", b.to_uppercase());
    std::fs::write(&list, pasted).unwrap();
    let mut command = cluster.lastcall_command();

    let output =
        run(command.args(["remove", "-f", "-"]).args(PRINT_NODE).stdin(File::open(list).unwrap()))
            .await;

    assert_exit(&output, 0, &["Removed 2 of 2"]);
    assert_eq!(terminated(&output), [a, b]);
}

#[tokio::test]
async fn a_dry_run_and_bad_input_change_nothing() {
    let cluster = Cluster::shared().await;
    let [busy, node] = nodes(&cluster).await;
    let pod = cluster.bind_new_pod(&busy).await;
    let (name, typo) = (node.name(), format!("{}x", node.name()));
    let list = cluster.temp_dir().join("list");
    std::fs::write(&list, format!("{name}\nkeep {}\n", busy.name())).unwrap();
    let reader = cluster.user_with_role("lastcall-caller").await;

    let cases: [(&[&str], i32, &[&str]); 13] = [
        (
            &[busy.name(), name, "--count=1", "--dry-run", "--", "false"],
            0,
            &[pod.name(), "would remove 1 of 1"],
        ),
        (
            &[&typo, "--", "true"],
            4,
            &[&format!("no node has the name {typo}; did you mean {name}?")],
        ),
        (&["--", "true"], 2, &["required arguments"]),
        (&["-f", "-", "--", "true"], 2, &["the list has no nodes"]),
        (&["-f", "/no/such/list", "--", "true"], 2, &["could not read /no/such/list"]),
        (&["-f", list.to_str().unwrap(), "--", "true"], 2, &["line 2"]),
        (&["-l", "pool=none", "--", "true"], 2, &["no node matches"]),
        (&["-l", "a b", "--", "true"], 2, &["--selector"]),
        (&[name, "--count=0", "--", "true"], 2, &["1 or more"]),
        (&[name, name, "--count=2", "--", "true"], 2, &["the list has only 1 node"]),
        (&[name], 2, &["<COMMAND>"]),
        (&[name, "--", "echo hello"], 2, &["no such executable", "without a shell"]),
        (
            &[name, "--kubeconfig", reader.kubeconfig.to_str().unwrap(), "--", "true"],
            1,
            &["cannot patch"],
        ),
    ];
    for (arguments, code, texts) in cases {
        assert_exit(&cluster.lastcall(&[&["remove"], arguments].concat()).await, code, texts);
    }

    for node in [busy, node] {
        assert_eq!(cluster.current_node(&node).await, node);
        assert!(cluster.clearances_of(&node).await.is_empty());
    }
}

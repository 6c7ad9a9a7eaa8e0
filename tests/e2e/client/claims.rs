//! `remove` runs its command once for each node, at its pace, whatever happens to a run.

use futures::future::join_all;
use kube::ResourceExt;
use kube::config::Kubeconfig;
use lastcall_tests::{Named, until};
use nix::sys::signal::Signal;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::pool::{Pool, TERMINATE, names};
use super::{Background, assert_exit};

const LET_FINISH: &str = "lastcall.internal/let-finish";

#[tokio::test]
async fn three_runs_at_once_take_six_nodes_once_each_and_a_later_run_takes_the_rest() {
    let pool = Pool::of(8).await;

    for output in join_all((0..3).map(|_| pool.remove(&["--count=2"]))).await {
        assert_exit(&output, 0, &["Removed 2 of 2"]);
    }
    assert_eq!(pool.terminated(), names(&pool.nodes[..6]));

    assert_exit(&pool.remove(&["--count=3"]).await, 4, &["Removed 2 of 3", "6 removed by another"]);
    assert_exit(&pool.remove(&["--retry"]).await, 0, &["AlreadyRemoved", "Removed 0 of 0"]);
    assert_eq!(pool.terminated(), names(&pool.nodes));
}

#[tokio::test]
async fn parallel_commands_overlap_within_the_count_and_another_run_skips_their_nodes() {
    let pool = Pool::of(5).await;
    let [busy, a, b, c, spare] = &pool.nodes[..] else { unreachable!() };
    pool.cluster.bind_new_pod(busy).await;
    let hold = |on| [a, b].map(|node| pool.set(&format!("hold-{}", node.name()), on));
    hold(true);

    let run = pool.start(&["--parallel=40%", "--count=3", "--requester=first"]);
    pool.until_terminated(2).await;
    let other = pool.cluster.lastcall(&["remove", a.name(), "--", "false"]).await;

    assert_exit(&other, 3, &["another run (first) has claimed it"]);
    assert_eq!(pool.terminated(), names([a, b]));
    hold(false);
    assert_exit(&run.finish().await, 0, &["Removed 3 of 3"]);
    assert_eq!(pool.terminated(), names([a, b, c]));
    pool.assert_as_found(busy).await;
    pool.assert_as_found(spare).await;
}

#[tokio::test]
async fn a_killed_run_carries_on_and_names_the_node_whose_command_it_lost() {
    let pool = Pool::of(4).await;
    let [done, waiting, running, untouched] = &pool.nodes[..] else { unreachable!() };
    let job = pool.job_on(waiting, pool.cluster.pod().annotated(LET_FINISH, "true")).await;
    let hold = format!("hold-{}", running.name());
    pool.set(&hold, true);
    let start = |selector: String| {
        let mut command = pool.cluster.lastcall_command();
        command.args(["remove", "--drain", "-l", &selector, "--", "sh", "-c", TERMINATE]);
        Background::start(&pool.cluster, command.current_dir(&pool.directory))
    };
    let first = start(format!("pool={},!other", pool.cluster.namespace()));
    pool.until_terminated(2).await;
    let began = jiff::Timestamp::now().as_second();
    until("a new second", || async { jiff::Timestamp::now().as_second() > began }).await;
    let replacement = pool.add_node().await;

    first.signal(Signal::SIGKILL);
    first.finish().await;
    pool.cluster.set_phase(&job, "Succeeded").await;
    let second = start(format!("!other, pool=={}", pool.cluster.namespace())).finish().await;

    let left = format!("{} is left out of service", running.name());
    let said = ["taking over", "while its command ran; --retry", &left, "leaving out 1 node"];
    assert_exit(&second, 1, &said);
    assert_eq!(pool.terminated(), names(&pool.nodes));
    for node in [done, waiting, running, untouched] {
        assert_eq!(pool.taint_keys(node).await, [""; 0]);
    }
    pool.assert_as_found(&replacement).await;
    pool.undo(&second).await;
    pool.assert_as_found(running).await;
}

#[tokio::test]
async fn a_failure_reopens_the_other_nodes_and_is_tried_again_only_on_purpose() {
    let pool = Pool::of(2).await;
    let [waiting, failing] = &pool.nodes[..] else { unreachable!() };
    let job = pool.job_on(waiting, pool.cluster.pod().annotated(LET_FINISH, "2h")).await;
    pool.set("fail", true);

    let failed = pool.remove(&["--drain"]).await;

    assert_exit(&failed, 1, &["sh failed", "given up, as the run stopped", "--created-before="]);
    pool.assert_as_found(waiting).await;
    pool.set("fail", false);
    pool.cluster.set_phase(&job, "Succeeded").await;
    assert_exit(&pool.remove(&[]).await, 1, &["Unfinished", "--retry", "Removed 1 of 2"]);
    assert_eq!(pool.terminated(), names([waiting, failing]));
    assert_exit(&pool.remove(&["--retry"]).await, 0, &["Removed 1 of 1"]);
    assert_eq!(pool.terminated(), names([waiting, failing, failing]));
}

#[tokio::test]
async fn releasing_a_node_takes_it_from_its_run() {
    let pool = Pool::of(1).await;
    let node = &pool.nodes[0];
    pool.job_on(node, pool.cluster.pod().annotated(LET_FINISH, "true")).await;
    let run = pool.start(&["--drain"]);
    run.says("waiting for 1 job").await;

    let release = ["release", node.name()];
    assert_exit(&pool.cluster.lastcall(&release).await, 0, &["Released node", "still cordoned"]);

    assert_exit(&run.finish().await, 3, &["its claim was released"]);
    assert_exit(&pool.cluster.lastcall(&release).await, 4, &["no standing clearance and no claim"]);
    pool.cluster.uncordon(node).await;
    pool.assert_as_found(node).await;
}

#[tokio::test]
async fn min_ready_waits_for_replacements_and_gives_up_in_the_end() {
    let pool = Pool::of(3).await;
    let flags = ["--parallel=3", "--min-ready=2"];
    let run = pool.start(&flags);
    run.says("waiting for replacements").await;
    pool.until_terminated(1).await;
    assert!(!pool.cluster.is_cordoned(&pool.nodes[1]).await);

    pool.add_node().await;
    run.says("removed (2 of 3)").await;
    run.signal(Signal::SIGINT);

    assert_exit(&run.finish().await, 1, &["interrupted", "Removed 2 of 3", "To carry on"]);
    let hasty = pool.remove(&[&flags[..], &["--min-ready-timeout=1s"]].concat()).await;
    assert_exit(&hasty, 3, &["giving up", "leave 2 Ready and open"]);
    assert_eq!(pool.terminated(), names(&pool.nodes[..2]));
    pool.assert_as_found(&pool.nodes[2]).await;
}

#[tokio::test]
async fn a_run_that_loses_its_connection_says_how_to_undo_what_it_left() {
    let pool = Pool::of(1).await;
    let (cluster, node) = (&pool.cluster, &pool.nodes[0]);
    pool.job_on(node, cluster.pod().annotated(LET_FINISH, "true")).await;
    let mut kubeconfig = Kubeconfig::read_from(cluster.kubeconfig()).unwrap();
    let server = kubeconfig.clusters[0].cluster.as_mut().unwrap();
    let upstream = server.server.take().unwrap().replace("https://", "");
    let link = TcpListener::bind(cluster.free_address()).await.unwrap();
    server.server = Some(format!("https://{}", link.local_addr().unwrap()));
    server.tls_server_name = upstream.split(':').next().map(String::from);
    let path = pool.directory.join("kubeconfig");
    std::fs::write(&path, serde_json::to_string(&kubeconfig).unwrap()).unwrap();
    let forward = async move {
        let mut connections = JoinSet::new();
        while let Ok((mut near, _)) = link.accept().await {
            let mut far = TcpStream::connect(&upstream).await.unwrap();
            connections
                .spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    };
    let run = Background::start(cluster, pool.command(&["--drain"]).env("KUBECONFIG", path));

    tokio::select! {
        () = forward => panic!("the link broke by itself"),
        () = run.says("waiting for 1 job") => {}
    }

    let output = run.finish().await;
    let left = format!("{} is left out of service", node.name_any());
    assert_exit(&output, 1, &["lost the connection", &left, "could not unmark"]);
    assert!(cluster.is_cordoned(node).await);
    // Not the command for all nodes, which would take other tests' marks.
    let own = output.stderr.lines().filter(|line| !line.contains("--all")).collect::<Vec<_>>();
    pool.undo(&lastcall_tests::Output { stderr: own.join("\n"), ..output.clone() }).await;
    pool.assert_as_found(node).await;
}

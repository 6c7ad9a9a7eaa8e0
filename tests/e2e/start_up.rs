//! The server with wrong flags, or without an API server.

use lastcall_tests::{Output, binary, run};
use tokio::process::Command;

async fn lastcall(arguments: &[&str]) -> Output {
    run(Command::new(binary("lastcall"))
        .env_clear()
        .env("KUBECONFIG", "/no/such/file")
        .args(arguments))
    .await
}

#[tokio::test]
async fn a_wrong_flag_stops_start_up_and_is_named() {
    for (flag, why) in [
        ("--commit-bound=40", "try 40s"),
        ("--commit-bound=0s", "must be from 1s"),
        ("--lease-duration=soon", "try 40s"),
        ("--mode=strict", "enforce, audit"),
        ("--enforce-on=pool: ci", "not a valid key"),
        ("--draining-taints=a b", "not a valid key"),
        ("--canary-namespace=Default", "lower-case"),
        ("--https-port=70000", "65535"),
        ("--ledger-capacity=0", "not in 1.."),
        ("--log-level=loud", "info"),
        ("--client-ca-file=/no/such/file", "No such file"),
        ("--no-such-flag", "unexpected argument"),
    ] {
        let output = lastcall(&["--namespace=lastcall", flag]).await;

        let name = flag.split('=').next().unwrap();
        assert!(
            output.code != Some(0) && output.stderr.contains(name) && output.stderr.contains(why),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn a_taken_port_or_a_missing_cluster_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let https = format!("--https-port={}", taken.local_addr().unwrap().port());
    let common = ["--namespace=lastcall", "--bind-address=127.0.0.1", "--metrics-port=0"];

    let output = lastcall(&[&common[..], &[&https]].concat()).await;
    assert!(
        output.code == Some(1) && output.stderr.contains("cannot listen on --https-port"),
        "{output:?}"
    );

    let output = lastcall(&[&common[..], &["--https-port=0"]].concat()).await;
    assert!(output.code == Some(1) && output.stderr.contains("set KUBECONFIG"), "{output:?}");
}

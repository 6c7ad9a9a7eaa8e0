//! Each run is a process in a network namespace that has only loopback, because the autoscalers
//! listen on every address.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use crate::run::Run;

/// Proof that this process is in such a namespace.
pub struct OnlyLoopback(());

pub async fn run_in_child(program: &Path, run: &Run) -> Result<()> {
    // A failed run must not leave an earlier result standing in for it.
    let _ = std::fs::remove_file(run.file("json"));
    let path = run.file("log");
    let log = File::create(&path)?;
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--net"]).arg(program);
    command.arg("--run-one").arg(serde_json::to_string(run)?);
    command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
    let mut child = command.spawn().context("run unshare, from util-linux")?;
    let _lifeline = child.stdin.take();
    let succeeded = child.wait().await?.success();
    ensure!(succeeded, "failed; {} says:\n{}", path.display(), std::fs::read_to_string(&path)?);
    Ok(())
}

pub async fn as_child(run: &str) -> Result<()> {
    // The input closes when the parent ends, in any way at all.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1)
    });
    let run: Run = serde_json::from_str(run)?;
    Box::pin(run.perform(&bring_up_loopback().await?)).await
}

async fn bring_up_loopback() -> Result<OnlyLoopback> {
    let up: Vec<Value> = serde_json::from_slice(&ip(&["-json", "link", "show", "up"]).await?)?;
    ensure!(
        up.iter().all(|link| link.get("ifname").is_none()),
        "this is not a new network namespace, so no autoscaler may run here"
    );
    ip(&["link", "set", "lo", "up"]).await?;
    Ok(OnlyLoopback(()))
}

async fn ip(arguments: &[&str]) -> Result<Vec<u8>> {
    let output = Command::new("ip").args(arguments).output().await;
    let output = output.context("put `ip`, from iproute2, on PATH")?;
    ensure!(output.status.success(), "ip: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

//! A long-running child process and its log.

use std::fs::{self, File};
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;
use tokio::sync::watch;

use super::RUNTIME;

#[derive(Clone)]
pub struct Process {
    pub pid: u32,
    exit: watch::Receiver<Option<ExitStatus>>,
}

impl Process {
    /// Starts the command, appending its output to `log`.
    pub fn spawn(mut command: Command, log: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        let _runtime = RUNTIME.enter();
        let child = command.stdout(log.try_clone()?).stderr(log).spawn();
        let program = command.as_std().get_program().display();
        let mut child = child.with_context(|| format!("start {program}"))?;
        let pid = child.id().context("read the process ID")?;
        let (exited, exit) = watch::channel(None);
        RUNTIME.spawn(async move { exited.send_replace(child.wait().await.ok()) });
        Ok(Self { pid, exit })
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_running() {
            // It fails only if the process has just ended.
            let _ = kill(Pid::from_raw(self.pid.cast_signed()), signal);
        }
    }

    pub async fn exited(&self) -> ExitStatus {
        let mut exit = self.exit.clone();
        let status = exit.wait_for(Option::is_some).await.ok().and_then(|status| *status);
        status.expect("wait for a child process")
    }

    pub async fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.exited().await;
    }
}

pub fn read_log(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
}

/// The end of a log, for a failure message.
pub fn log_tail(log: &Path) -> String {
    let text = read_log(log);
    let lines: Vec<_> = text.lines().collect();
    format!("{} ends:\n{}", log.display(), lines[lines.len().saturating_sub(15)..].join("\n"))
}

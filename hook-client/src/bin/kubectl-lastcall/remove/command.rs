//! The user's command, in a process group of its own so that all of it can be stopped.

use std::ffi::OsString;
use std::io::stderr;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{AccessFlags, Pid, access};
use tokio::process::Child;

use crate::args::Format;
use crate::exit::Usage;
use crate::nodes::Node;

pub struct Command {
    program: OsString,
    arguments: Vec<OsString>,
    format: Format,
}

pub struct Running {
    child: Child,
    group: Pid,
}

impl Command {
    /// Checks that the program exists, before any node is touched.
    pub fn new(words: Vec<OsString>, format: Format) -> Result<Self, Usage> {
        let mut words = words.into_iter();
        let program = words.next().unwrap_or_default();
        let can_run = |path: &Path| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
        let found = if program.as_encoded_bytes().contains(&b'/') {
            can_run(Path::new(&program))
        } else {
            std::env::var_os("PATH").is_none_or(|path| {
                std::env::split_paths(&path).any(|folder| can_run(&folder.join(&program)))
            })
        };
        if !found {
            return Err(Usage(format!(
                "cannot run \"{}\": no such executable; nothing was changed. \
                 The command runs without a shell: for one, write -- sh -c '...'",
                program.display()
            )));
        }
        Ok(Self { program, arguments: words.collect(), format })
    }

    pub fn name(&self) -> impl std::fmt::Display {
        self.program.display()
    }

    pub fn start(&self, node: &Node) -> Result<Running> {
        let child = tokio::process::Command::new(&self.program)
            .args(&self.arguments)
            .env("LASTCALL_NODE", &node.metadata.name)
            .env("LASTCALL_NODE_UID", &node.metadata.uid)
            .env("LASTCALL_PROVIDER_ID", &node.spec.provider_id)
            .stdin(Stdio::null())
            .stdout(if self.format == Format::Json { stderr().into() } else { Stdio::inherit() })
            .process_group(0)
            .spawn()
            .with_context(|| format!("could not start {}", self.name()))?;
        let id = child.id().context("the command has no process ID")?;
        Ok(Running { child, group: Pid::from_raw(id.cast_signed()) })
    }
}

impl Running {
    pub async fn finished(&mut self) -> std::io::Result<ExitStatus> {
        self.child.wait().await
    }

    pub async fn stop(mut self, grace: Duration) {
        let _ = killpg(self.group, Signal::SIGTERM);
        let _ = tokio::time::timeout(grace, self.child.wait()).await;
        // Also when the leader has gone, since its children may ignore SIGTERM.
        let _ = killpg(self.group, Signal::SIGKILL);
        let _ = tokio::time::timeout(grace, self.child.wait()).await;
    }
}

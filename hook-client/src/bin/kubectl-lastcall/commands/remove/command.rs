//! The user's command, in a process group of its own so that all of it can be stopped.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr, stdout};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Child;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::args::Format;
use crate::cluster::nodes::Node;
use crate::terminal::exit::Usage;
use crate::terminal::output::note;
use crate::terminal::progress::Progress;

/// A longer line of a command's output is shown in parts.
const MAX_LINE_BYTES: u64 = 2048;
/// A process that the command left behind may hold its output open for ever.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub struct Command {
    program: OsString,
    arguments: Vec<OsString>,
    format: Format,
    /// Whether progress is drawn while the command runs, so that it must not write there itself.
    relayed: bool,
}

pub struct Running {
    child: Child,
    group: Pid,
    relays: Vec<JoinHandle<()>>,
    _progress: Progress,
}

impl Command {
    /// Checks that the program exists, before any node is touched.
    pub fn new(
        program: &OsString,
        arguments: &[OsString],
        format: Format,
        shares_terminal: bool,
    ) -> Result<Self, Usage> {
        if which::which(program).is_err() {
            return Err(Usage(format!(
                "cannot run \"{}\": no such executable; nothing was changed. \
                 The command runs without a shell: for one, write -- sh -c '...'",
                program.display()
            )));
        }
        let relayed = shares_terminal && stderr().is_terminal();
        Ok(Self { program: program.clone(), arguments: arguments.to_vec(), format, relayed })
    }

    pub fn name(&self) -> impl std::fmt::Display {
        self.program.display()
    }

    pub fn start(&self, node: &Node) -> Result<Running> {
        let output = match self.format {
            _ if self.relayed && (self.format != Format::Text || stdout().is_terminal()) => {
                Stdio::piped()
            }
            Format::Text => Stdio::inherit(),
            _ => stderr().into(),
        };
        let mut child = tokio::process::Command::new(&self.program)
            .args(&self.arguments)
            .env("LASTCALL_NODE", &node.metadata.name)
            .env("LASTCALL_NODE_UID", &node.metadata.uid)
            .env("LASTCALL_PROVIDER_ID", &node.spec.provider_id)
            .stdin(Stdio::null())
            .stdout(output)
            .stderr(if self.relayed { Stdio::piped() } else { Stdio::inherit() })
            .process_group(0)
            .spawn()
            .with_context(|| format!("could not start {}", self.name()))?;
        let id = child.id().context("the command has no process ID")?;
        let name = &node.metadata.name;
        let relays = [
            child.stdout.take().map(|output| tokio::spawn(relay(name.clone(), output))),
            child.stderr.take().map(|output| tokio::spawn(relay(name.clone(), output))),
        ];
        let mut progress = Progress::default();
        if self.relayed {
            progress.show(format!("{name}: waiting for {} to end", self.name()));
        }
        let (group, relays) =
            (Pid::from_raw(id.cast_signed()), relays.into_iter().flatten().collect());
        Ok(Running { child, group, relays, _progress: progress })
    }
}

impl Running {
    pub async fn finished(&mut self) -> std::io::Result<ExitStatus> {
        self.child.wait().await
    }

    pub async fn flush(&mut self) {
        let _ = timeout(LAST_WORDS, join_all(self.relays.drain(..))).await;
    }

    pub async fn stop(&mut self, grace: Duration) {
        let _ = killpg(self.group, Signal::SIGTERM);
        let _ = timeout(grace, self.child.wait()).await;
        // Also when the leader has gone, since its children may ignore SIGTERM.
        let _ = killpg(self.group, Signal::SIGKILL);
        let _ = timeout(grace, self.child.wait()).await;
    }
}

async fn relay(node: String, output: impl AsyncRead + Unpin) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        note(format!(
            "{node} | {}",
            String::from_utf8_lossy(&line).trim_end().replace('\t', "    ")
        ));
        line.clear();
    }
}

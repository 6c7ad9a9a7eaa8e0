//! The user's command, under a watchdog that can stop all of it.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr, stdout};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::watchdog::{self, ALIVE, STOP};
use crate::args::Format;
use crate::cluster::nodes::Node;
use crate::terminal::exit::Usage;
use crate::terminal::output::note;
use crate::terminal::progress::Progress;

/// A longer line of a command's output is shown in parts.
const MAX_LINE_BYTES: u64 = 2048;
/// A process that the command left behind may hold its output open for ever.
const LAST_WORDS: Duration = Duration::from_millis(200);
const TELL_EVERY: Duration = Duration::from_secs(1);

pub struct Command {
    program: OsString,
    arguments: Vec<OsString>,
    format: Format,
    /// Whether progress is drawn while the command runs, so that it must not write there itself.
    relayed: bool,
    /// This program. Its path is lost once an upgrade has replaced the file.
    watchdog: PathBuf,
}

pub struct Running {
    watchdog: Child,
    input: ChildStdin,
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
    ) -> Result<Self> {
        if which::which(program).is_err() {
            bail!(Usage(format!(
                "cannot run \"{}\": no such executable; nothing was changed. \
                 The command runs without a shell: for one, write -- sh -c '...'",
                program.display()
            )));
        }
        let relayed = shares_terminal && stderr().is_terminal();
        let watchdog = std::env::current_exe().context("could not find this program's file")?;
        Ok(Self {
            program: program.clone(),
            arguments: arguments.to_vec(),
            format,
            relayed,
            watchdog,
        })
    }

    pub fn name(&self) -> impl std::fmt::Display {
        self.program.display()
    }

    /// `grace` is the time from SIGTERM to SIGKILL.
    pub fn start(&self, node: &Node, grace: Duration) -> Result<Running> {
        let output = match self.format {
            _ if self.relayed && (self.format != Format::Text || stdout().is_terminal()) => {
                Stdio::piped()
            }
            Format::Text => Stdio::inherit(),
            _ => stderr().into(),
        };
        let mut child = tokio::process::Command::new(&self.watchdog)
            .arg0(watchdog::NAME)
            .arg(grace.as_millis().to_string())
            .arg(&self.program)
            .args(&self.arguments)
            .env("LASTCALL_NODE", &node.metadata.name)
            .env("LASTCALL_NODE_UID", &node.metadata.uid)
            .env("LASTCALL_PROVIDER_ID", &node.spec.provider_id)
            .stdin(Stdio::piped())
            .stdout(output)
            .stderr(if self.relayed { Stdio::piped() } else { Stdio::inherit() })
            .process_group(0)
            .spawn()
            .with_context(|| format!("could not start {}", self.watchdog.display()))?;
        let input = child.stdin.take().context("the watchdog has no input")?;
        let name = &node.metadata.name;
        let relays = [
            child.stdout.take().map(|output| tokio::spawn(relay(name.clone(), output))),
            child.stderr.take().map(|output| tokio::spawn(relay(name.clone(), output))),
        ];
        let mut progress = Progress::default();
        if self.relayed {
            progress.show(format!("{name}: waiting for {} to end", self.name()));
        }
        let relays = relays.into_iter().flatten().collect();
        Ok(Running { watchdog: child, input, relays, _progress: progress })
    }
}

impl Running {
    /// The command goes on only while this is awaited.
    pub async fn finished(&mut self) -> std::io::Result<ExitStatus> {
        loop {
            let _ = self.input.write_all(&[ALIVE]).await;
            tokio::select! {
                status = self.watchdog.wait() => return status,
                () = sleep(TELL_EVERY) => {}
            }
        }
    }

    /// Stops the command, unless it has ended, and shows the rest of its output.
    pub async fn close(mut self, grace: Duration) {
        let _ = self.input.write_all(&[STOP]).await;
        let _ = timeout(2 * grace, self.watchdog.wait()).await;
        let _ = timeout(LAST_WORDS, join_all(self.relays)).await;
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

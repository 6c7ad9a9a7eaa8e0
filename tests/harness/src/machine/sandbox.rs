//! A cluster's process group and directories. They go when it is dropped, or when this process
//! ends in any way at all.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

use super::build_directory;
use super::network::Subnet;

/// Leads the group, and kills it when its input closes, which the kernel does even on SIGKILL.
const LEADER: &str = "trap '' HUP INT TERM; read -r _; kill -s KILL 0";
/// Reads from the leader, so it starts once the group is dead.
const SWEEPER: &str =
    r#"trap '' HUP INT TERM; read -r _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;
const KEEP_LOGS_FOR: Duration = Duration::from_secs(6 * 3600);

pub struct Sandbox {
    pub subnet: Subnet,
    /// Keys, kubeconfigs and etcd's data.
    pub files: PathBuf,
    /// One log for each process. Kept if the test fails, or if tests shared the cluster.
    pub logs: PathBuf,
    group: u32,
    _lifeline: ChildStdin,
}

impl Sandbox {
    pub fn new(name: &str) -> Result<Self> {
        let subnet = Subnet::claim()?;
        let all_logs = build_directory().with_file_name("cluster-logs");
        remove_old_logs(&all_logs);
        let logs = all_logs.join(format!("{}-{}", name.replace("::", "."), subnet.control_plane()));
        fs::create_dir_all(&logs)?;

        let files = tempfile::Builder::new().prefix("lastcall-").tempdir()?.keep();
        let mut leader =
            shell(LEADER).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("run sh")?;
        let leader_output = leader.stdout.take().context("open a pipe")?;
        let mut sweeper = shell(SWEEPER).arg(&files).stdin(leader_output).spawn()?;
        let (group, lifeline) = (leader.id(), leader.stdin.take().context("open a pipe")?);
        // Not in a destructor, where the wait would hold up the stand-ins of other clusters.
        std::thread::spawn(move || (leader.wait(), sweeper.wait()));
        Ok(Self { subnet, files, logs, group, _lifeline: lifeline })
    }

    /// A command whose process, and whatever that starts, ends with the sandbox.
    pub fn command(&self, program: impl AsRef<OsStr>) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(program);
        command.process_group(self.group.cast_signed());
        command.stdin(Stdio::null()).kill_on_drop(true);
        // Go programs then collect garbage less often, which trades memory for CPU.
        command.env("GOGC", "300");
        command
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.files.join(name);
        fs::write(&path, contents).unwrap_or_else(|error| panic!("write {name}: {error}"));
        path
    }
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

fn remove_old_logs(all_logs: &Path) {
    for entry in fs::read_dir(all_logs).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|meta| meta.modified()).ok();
        if age.and_then(|time| time.elapsed().ok()).is_some_and(|age| age > KEEP_LOGS_FOR) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use nix::sys::signal::{Signal, raise};

    use super::*;
    use crate::machine::process::Process;
    use crate::until;

    const REPORT_TO: &str = "LASTCALL_TEST_REPORT_TO";

    /// Runs itself again as the process that gets killed.
    #[tokio::test]
    async fn nothing_outlives_a_test_that_is_killed() {
        if let Some(report) = std::env::var_os(REPORT_TO) {
            let sandbox = Sandbox::new("killed").unwrap();
            let mut command = sandbox.command("sleep");
            command.arg("600");
            let child = Process::spawn(command, &sandbox.files.join("log")).unwrap();
            fs::remove_dir(&sandbox.logs).unwrap();
            fs::write(report, format!("{} {}", child.pid, sandbox.files.display())).unwrap();
            child.signal(Signal::SIGSTOP);
            raise(Signal::SIGKILL).unwrap();
        }
        let report = tempfile::NamedTempFile::new().unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.arg("nothing_outlives_a_test_that_is_killed").env(REPORT_TO, report.path());

        assert_eq!(again.output().unwrap().status.signal(), Some(Signal::SIGKILL as i32));

        let report = fs::read_to_string(report).unwrap();
        let (pid, files) = report.split_once(' ').unwrap();
        // A process that has ended has no executable, even before it is reaped.
        let remains = [PathBuf::from(format!("/proc/{pid}/exe")), files.into()];
        until("everything is gone", || async { !remains.iter().any(|path| path.exists()) }).await;
    }
}

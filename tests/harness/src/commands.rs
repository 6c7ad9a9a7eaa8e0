//! Running programs against the cluster.

use std::ffi::OsStr;

use tokio::process::Command;

use crate::machine::binary_in;
use crate::{Cluster, PATIENCE, RELEASE, Tool, eventually};

/// What a program left behind.
#[derive(Clone, Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output. Panics unless the exit code is 0.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "the command failed:\n{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

/// Runs a command to its end, for at most [`PATIENCE`].
pub async fn run(command: &mut Command) -> Output {
    let output = tokio::time::timeout(PATIENCE, command.kill_on_drop(true).output()).await;
    let output = output.unwrap_or_else(|_| panic!("{command:?} ran for over {PATIENCE:?}"));
    output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")).into()
}

impl Cluster {
    /// A command that ends with the cluster. It has the administrator's `KUBECONFIG`, and finds
    /// `kubectl` and the plugin on its `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let sandbox = &self.plane().sandbox;
        let kubectl = Tool::Kubectl.path().with_file_name("");
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = [self.running.stand_ins.binaries.clone(), kubectl]
            .into_iter()
            .chain(std::env::split_paths(&inherited));
        let mut command = sandbox.command(program);
        command
            .env("PATH", std::env::join_paths(path).expect("a valid PATH"))
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", sandbox.files.join("cache"));
        command
    }

    /// `kubectl-lastcall` without arguments yet, for a test that needs its input or signals it.
    pub fn lastcall_command(&self) -> Command {
        self.command(binary_in(&self.running.stand_ins.binaries, "kubectl-lastcall"))
    }

    /// Runs `kubectl-lastcall`.
    pub async fn lastcall(&self, arguments: &[&str]) -> Output {
        run(self.lastcall_command().args(arguments)).await
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Output {
        self.run_validating(Tool::Kubectl, arguments).await
    }

    /// Runs Helm in lastcall's namespace.
    pub async fn helm(&self, arguments: &[&str]) -> Output {
        self.run_validating(Tool::Helm, &[&["--namespace", RELEASE], arguments].concat()).await
    }

    /// These tools fetch the API's schema before they change anything, and an older API server
    /// can take longer to build it than a request may last.
    async fn run_validating(&self, tool: Tool, arguments: &[&str]) -> Output {
        let lacks_schema = |output: &Output| {
            output.stderr.contains("failed to download openapi")
                || output.stderr.contains("error validating data: the server was unable")
        };
        eventually(&format!("{tool:?} has run {arguments:?}"), || async {
            let output = run(self.command(tool.path()).args(arguments)).await;
            Some(output).filter(|output| !lacks_schema(output))
        })
        .await
    }
}

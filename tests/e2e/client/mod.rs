//! The Rust client, `kubectl lastcall`, and the recipes that use them.

mod agreement;
mod audit;
mod claims;
mod clear;
pub mod doctor;
mod doctor_gates;
mod drain;
mod habits;
mod library;
mod naming;
pub mod oddities;
mod outages;
pub mod outcomes;
pub mod pool;
mod predictions;
mod recipes;
pub mod record;
mod remove;
mod reports;
pub mod scan;
mod scan_risks;
mod scan_watch;
mod why;
mod why_workloads;

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;

use lastcall_tests::{Cluster, Output, PATIENCE, until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

/// A program that a test watches while it runs.
pub struct Background {
    child: Child,
    directory: PathBuf,
}

impl Background {
    fn start(cluster: &Cluster, command: &mut Command) -> Self {
        let directory = cluster.temp_dir();
        let file = |name| File::create(directory.join(name)).unwrap();
        let (stdout, stderr) = (file("stdout"), file("stderr"));
        // Every process that inherits the file shares this lock.
        stderr.lock().unwrap();
        let child = command.stdout(stdout).stderr(stderr).spawn().unwrap();
        command.stderr(Stdio::null());
        Self { child, directory }
    }

    fn lastcall(cluster: &Cluster, arguments: &[&str]) -> Self {
        Self::start(cluster, cluster.lastcall_command().args(arguments))
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.directory.join(name)).unwrap()
    }

    pub async fn says(&self, text: &str) {
        until(&format!("it says {text:?}"), || async { self.read("stderr").contains(text) }).await;
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().unwrap().cast_signed()), signal).unwrap();
    }

    /// Waits for the program, and for every process that it started.
    pub async fn finish(mut self) -> Output {
        let status = tokio::time::timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap();
        let stderr = File::open(self.directory.join("stderr")).unwrap();
        until("all its processes have ended", || async { stderr.try_lock().is_ok() }).await;
        Output { code: status.code(), stdout: self.read("stdout"), stderr: self.read("stderr") }
    }
}

/// Asserts the exit code, and that each text is somewhere in the output.
#[track_caller]
pub fn assert_exit(output: &Output, code: i32, texts: &[&str]) {
    let all = format!("{}{}", output.stdout, output.stderr);
    assert_eq!(output.code, Some(code), "{all}");
    for text in texts {
        assert!(all.contains(text), "no {text:?} in:\n{all}");
    }
}

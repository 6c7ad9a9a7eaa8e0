//! What a cluster takes from the machine: programs, processes, addresses and directories.

mod install;
pub mod network;
pub mod process;
pub mod sandbox;
pub mod tools;
pub mod usage;

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use tokio::runtime::Runtime;

/// Runs the stand-ins, so that a shared cluster outlives the test that started it.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("start a runtime"));

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this is tests/harness/")
}

/// The chart's directory.
pub fn chart() -> PathBuf {
    repository().join("deploy/helm/lastcall")
}

/// A program of this workspace, built with the same profile as the running one.
pub fn binary(name: &str) -> PathBuf {
    binary_in(&build_directory(), name)
}

pub fn binary_in(directory: &Path, name: &str) -> PathBuf {
    let path = directory.join(name);
    assert!(path.is_file(), "{} is missing: run `cargo build --workspace`", path.display());
    path
}

pub fn build_directory() -> PathBuf {
    let mut directory = std::env::current_exe().expect("find the running program");
    directory.pop();
    if directory.ends_with("deps") {
        directory.pop();
    }
    directory
}

/// One test's panic must not poison a shared cluster for the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Finds the programs that the tests run, and installs missing ones.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result, bail};

use super::install::Package;
use super::lock;

const KUBERNETES_VARIABLE: &str = "LASTCALL_TEST_KUBERNETES";
const HELM_VARIABLE: &str = "LASTCALL_TEST_HELM";
const OLDEST_MINOR: u32 = 23;
const NEWEST_MINOR: u32 = 34;
const PINNED_KUBERNETES: [&str; 8] =
    ["1.23.6", "1.25.3", "1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3"];

/// A program that the tests run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Tool {
    Etcd,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubectl,
    Helm,
    Promtool,
    Go,
    Actionlint,
}

impl Tool {
    /// Where the program is. Panics if [`Tool::find`] fails.
    pub fn path(self) -> PathBuf {
        self.find().unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// A suitable version from `KUBEBUILDER_ASSETS` or `PATH`, or else one installed in `.tools/`.
    pub fn find(self) -> Result<PathBuf> {
        static FOUND: LazyLock<Mutex<HashMap<Tool, PathBuf>>> = LazyLock::new(Mutex::default);
        let mut found = lock(&FOUND);
        if let Some(path) = found.get(&self) {
            return Ok(path.clone());
        }
        let minor = kubernetes_minor()?;
        let helm = helm_major()?;
        let suits = |version: (u32, u32)| match self {
            Self::KubeApiserver | Self::KubeControllerManager | Self::KubeScheduler => {
                version == (1, minor)
            }
            Self::Kubectl => version.1.abs_diff(minor) <= 1,
            Self::Helm => helm.map_or(version.0 >= 3, |major| version.0 == major),
            Self::Etcd => version >= (3, 4),
            Self::Go => version >= (1, 24),
            Self::Promtool | Self::Actionlint => true,
        };
        let present = on_path(self.name()).find(|path| self.version(path).is_some_and(suits));
        let path = match present {
            Some(path) => path,
            None => self.package(minor, helm).install(self.name())?,
        };
        found.insert(self, path.clone());
        Ok(path)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::KubeApiserver => "kube-apiserver",
            Self::KubeControllerManager => "kube-controller-manager",
            Self::KubeScheduler => "kube-scheduler",
            Self::Kubectl => "kubectl",
            Self::Helm => "helm",
            Self::Promtool => "promtool",
            Self::Go => "go",
            Self::Actionlint => "actionlint",
        }
    }

    fn package(self, minor: u32, helm: Option<u32>) -> Package {
        let series = format!("1.{minor}");
        let pinned = PINNED_KUBERNETES.into_iter().find(|pin| pin.starts_with(&series));
        let kubernetes = pinned.unwrap_or(&series);
        Package::Conda(match self {
            Self::KubeApiserver | Self::KubeControllerManager | Self::KubeScheduler => {
                format!("kubernetes-server={kubernetes}")
            }
            Self::Kubectl => format!("kubernetes-client={kubernetes}"),
            Self::Helm if helm == Some(3) => "kubernetes-helm=3.19.0".into(),
            Self::Helm => "kubernetes-helm=4.2.0".into(),
            Self::Etcd => "etcd=3.4.16".into(),
            // conda-forge's prometheus leaves it out.
            Self::Promtool => return Package::Debian(&["promtool", "prometheus"]),
            Self::Go => "go-nocgo=1.26".into(),
            Self::Actionlint => "actionlint=1.7".into(),
        })
    }

    fn version(self, path: &Path) -> Option<(u32, u32)> {
        let arguments: &[&str] = match self {
            Self::Kubectl => &["version", "--client", "--output=yaml"],
            Self::Helm => &["version", "--short"],
            Self::Go => &["version"],
            _ => &["--version"],
        };
        let output = Command::new(path).args(arguments).output().ok()?;
        first_version(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()))
    }
}

/// The minor version that was asked for, else that of the API server at hand, else the newest.
pub fn kubernetes_minor() -> Result<u32> {
    static AT_HAND: LazyLock<Option<u32>> = LazyLock::new(|| {
        on_path("kube-apiserver")
            .filter_map(|path| Some(Tool::KubeApiserver.version(&path)?.1))
            .find(|minor| *minor >= OLDEST_MINOR)
    });
    let Some(asked) = variable(KUBERNETES_VARIABLE) else {
        return Ok(AT_HAND.unwrap_or(NEWEST_MINOR));
    };
    let minor = asked.strip_prefix("1.").and_then(|minor| minor.parse().ok());
    minor.filter(|minor| (OLDEST_MINOR..=NEWEST_MINOR).contains(minor)).with_context(|| {
        format!("{KUBERNETES_VARIABLE} is {asked:?}: use 1.{OLDEST_MINOR} to 1.{NEWEST_MINOR}")
    })
}

fn helm_major() -> Result<Option<u32>> {
    match variable(HELM_VARIABLE).as_deref() {
        None => Ok(None),
        Some("3") => Ok(Some(3)),
        Some("4") => Ok(Some(4)),
        Some(other) => bail!("{HELM_VARIABLE} is {other:?}: use 3 or 4"),
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn on_path(name: &str) -> impl Iterator<Item = PathBuf> {
    ["KUBEBUILDER_ASSETS", "PATH"]
        .into_iter()
        .filter_map(variable)
        .flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>())
        .filter_map(move |directory| std::path::absolute(directory.join(name)).ok())
        .filter(|path| path.is_file())
}

fn first_version(text: &str) -> Option<(u32, u32)> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let mut numbers = word.split('.').map(|number| number.parse().ok());
        Some((numbers.next()??, numbers.next()??))
    })
}

#[cfg(test)]
mod tests {
    use super::first_version;

    #[test]
    fn versions_are_read_from_each_tools_own_wording() {
        for (text, version) in [
            ("Kubernetes v1.23.6", Some((1, 23))),
            ("etcd Version: 3.4.16\nGo Version: go1.12.17", Some((3, 4))),
            ("v4.2.0+g0646808", Some((4, 2))),
            ("buildDate: \"2025-12-09T14:59:13Z\"\ngitVersion: v1.34.3", Some((1, 34))),
            ("go version go1.26.8 linux/amd64", Some((1, 26))),
            ("exit status 1.", None),
        ] {
            assert_eq!(first_version(text), version, "{text}");
        }
    }
}

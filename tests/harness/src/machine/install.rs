//! Installs a package into `.tools/`, without root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::repository;
use super::tools::on_path;

pub enum Package {
    /// A conda-forge package, as `name=version`.
    Conda(String),
    /// One package, under the names that it has in different Debian and Ubuntu releases.
    Debian(&'static [&'static str]),
}

impl Package {
    /// Installs the package unless an earlier run did, and gives the path of its program.
    pub fn install(&self, program: &str) -> Result<PathBuf> {
        let (name, programs) = match self {
            Self::Conda(package) => (package.as_str(), "bin"),
            Self::Debian(names) => (names[0], "usr/bin"),
        };
        let tools = repository().join(".tools");
        let prefix = tools.join(name.replace('=', "-"));
        let (path, complete) = (prefix.join(programs).join(program), prefix.join(".complete"));
        fs::create_dir_all(&tools)?;
        let other_runs = File::create(tools.join(".lock"))?;
        other_runs.lock()?;
        if !complete.exists() {
            eprintln!("installing {name} into {}", prefix.display());
            if prefix.exists() {
                fs::remove_dir_all(&prefix)?;
            }
            let installed = match self {
                Self::Conda(package) => from_conda_forge(package, &prefix),
                Self::Debian(names) => from_apt(names, &prefix),
            };
            installed.with_context(|| {
                format!(
                    "put {program} ({name}) on PATH or in KUBEBUILDER_ASSETS; cannot install it"
                )
            })?;
            File::create(complete)?;
        }
        ensure!(path.is_file(), "{name} has no {program}; put one on PATH");
        Ok(path)
    }
}

fn from_conda_forge(package: &str, prefix: &Path) -> Result<()> {
    let installer = ["micromamba", "mamba", "conda"].into_iter().flat_map(on_path).next();
    let mut create = Command::new(installer.context("that needs micromamba, mamba or conda")?);
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]);
    succeed(create.arg("--prefix").arg(prefix).arg(package))
}

fn from_apt(names: &[&str], prefix: &Path) -> Result<()> {
    let apt = on_path("apt-get").next().context("that needs apt-get")?;
    // Package lists of its own, because updating the system's needs root.
    let scratch = tempfile::tempdir()?;
    let lists = scratch.path().join("lists");
    fs::create_dir_all(lists.join("partial"))?;
    let apt_get = |arguments: &[&str]| {
        let mut command = Command::new(&apt);
        command.arg("-o").arg(format!("Dir::State::Lists={}", lists.display()));
        command.arg("-o").arg(format!("Dir::Cache={}", scratch.path().display()));
        succeed(command.current_dir(&scratch).args(arguments))
    };
    apt_get(&["update"])?;
    ensure!(
        names.iter().any(|name| apt_get(&["download", name]).is_ok()),
        "apt has no such package"
    );
    let mut files = fs::read_dir(&scratch)?.flatten().map(|entry| entry.path());
    let archive = files.find(|path| path.extension().is_some_and(|extension| extension == "deb"));
    succeed(Command::new("dpkg-deb").arg("-x").arg(archive.context("no download")?).arg(prefix))
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("run {command:?}"))?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&said));
    Ok(())
}

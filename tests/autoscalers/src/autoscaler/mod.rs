//! The stock autoscalers, with their kwok providers.

mod cluster_autoscaler;
mod karpenter;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lastcall_tests::Cluster;

use crate::cell::Autoscaler;
use crate::isolation::OnlyLoopback;

const CLUSTER_AUTOSCALER: &str = "LASTCALL_BENCH_CLUSTER_AUTOSCALER";
const KARPENTER: &str = "LASTCALL_BENCH_KARPENTER";
const KARPENTER_CRDS: &str = "LASTCALL_BENCH_KARPENTER_CRDS";

pub const VARIABLES_HELP: &str = "Environment:
  LASTCALL_BENCH_CLUSTER_AUTOSCALER  Cluster Autoscaler, built with `-tags kwok`
  LASTCALL_BENCH_KARPENTER           Karpenter, built from its `./kwok` directory
  LASTCALL_BENCH_KARPENTER_CRDS      the directory `pkg/apis/crds` of Karpenter's source";

fn path_in(variable: &str) -> Result<PathBuf> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    let path = PathBuf::from(path.with_context(|| format!("{variable} is not set"))?);
    path.canonicalize().with_context(|| format!("{variable} is {}", path.display()))
}

/// Names everything that is missing, before any cluster starts.
pub fn check_programs(autoscalers: impl Iterator<Item = Autoscaler>) -> Result<()> {
    let needed = autoscalers.flat_map(|autoscaler| match autoscaler {
        Autoscaler::ClusterAutoscaler => &[CLUSTER_AUTOSCALER][..],
        Autoscaler::Karpenter => &[KARPENTER, KARPENTER_CRDS],
    });
    let errors = needed.collect::<BTreeSet<_>>().into_iter().filter_map(|name| path_in(name).err());
    let missing: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(
        missing.is_empty(),
        "{}\n\nThis benchmark needs stock autoscalers, which you build yourself. See \
         docs/autoscalers.md.\n\n{VARIABLES_HELP}",
        missing.join("\n")
    );
    Ok(())
}

/// Makes the node pool. With Cluster Autoscaler it has its nodes at once, and Karpenter adds them
/// for the pods of the peak.
pub async fn set_up(autoscaler: Autoscaler, cluster: &Cluster, budget: u8) -> Result<()> {
    match autoscaler {
        Autoscaler::ClusterAutoscaler => cluster_autoscaler::set_up(cluster).await,
        Autoscaler::Karpenter => {
            karpenter::set_up(cluster, &path_in(KARPENTER_CRDS)?, budget).await
        }
    }
}

/// Runs the autoscaler until this is dropped. It returns only with an error.
pub async fn run(
    autoscaler: Autoscaler,
    cluster: &Cluster,
    log: &Path,
    _: &OnlyLoopback,
) -> Result<()> {
    let mut command = match autoscaler {
        Autoscaler::ClusterAutoscaler => {
            cluster_autoscaler::command(cluster, &path_in(CLUSTER_AUTOSCALER)?)
        }
        Autoscaler::Karpenter => karpenter::command(cluster, &path_in(KARPENTER)?)?,
    };
    let file = File::create(log)?;
    let child = command.stdout(file.try_clone()?).stderr(file).spawn();
    let mut child = child.with_context(|| format!("start {autoscaler}"))?;
    tokio::select! {
        status = child.wait() => bail!("{autoscaler} ended with {}; see {}", status?, log.display()),
        result = karpenter::make_nodes_ready(cluster), if autoscaler == Autoscaler::Karpenter => result,
    }
}

//! The stock autoscalers, with their kwok providers.

mod cluster_autoscaler;
pub mod karpenter;
pub mod kubectl;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lastcall_tests::{Cluster, User};
use serde_json::json;

use crate::cell::Autoscaler;
use crate::isolation::OnlyLoopback;
use crate::run::Run;

pub const VARIABLES_HELP: &str = "Environment:
  LASTCALL_BENCH_CLUSTER_AUTOSCALER  Cluster Autoscaler 1.36.1, built with `-tags kwok`
  LASTCALL_BENCH_KARPENTER           Karpenter 1.14.1, built from its `./kwok` directory
  LASTCALL_BENCH_KARPENTER_CRDS      the directory `pkg/apis/crds` of Karpenter's source
  LASTCALL_BENCH_KARPENTER_1_9       the same two for Karpenter 1.9.0
  LASTCALL_BENCH_KARPENTER_1_9_CRDS";

impl Autoscaler {
    pub fn is_given(self) -> bool {
        self == Self::Kubectl || std::env::var_os(self.variable()).is_some()
    }

    /// The variable that names its program.
    fn variable(self) -> &'static str {
        match self {
            Self::Kubectl => unreachable!("the harness has it"),
            Self::ClusterAutoscaler => "LASTCALL_BENCH_CLUSTER_AUTOSCALER",
            Self::Karpenter => "LASTCALL_BENCH_KARPENTER",
            Self::OldKarpenter => "LASTCALL_BENCH_KARPENTER_1_9",
        }
    }

    fn variable_of_crds(self) -> Option<String> {
        self.is_karpenter().then(|| format!("{}_CRDS", self.variable()))
    }

    fn image(self) -> &'static str {
        match self {
            Self::Kubectl => unreachable!("it runs in no pod"),
            Self::ClusterAutoscaler => "registry.k8s.io/autoscaling/cluster-autoscaler:v1.36.1",
            Self::Karpenter => "public.ecr.aws/karpenter/controller:1.14.1",
            Self::OldKarpenter => "public.ecr.aws/karpenter/controller:1.9.0",
        }
    }

    fn flags(self) -> &'static [&'static str] {
        if self.is_karpenter() { &[] } else { &cluster_autoscaler::FLAGS }
    }
}

fn path_in(variable: &str) -> Result<PathBuf> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    let path = PathBuf::from(path.with_context(|| format!("{variable} is not set"))?);
    path.canonicalize().with_context(|| format!("{variable} is {}", path.display()))
}

/// Names everything that is missing, before any cluster starts.
pub fn check_programs(autoscalers: impl Iterator<Item = Autoscaler>) -> Result<()> {
    let needed = autoscalers
        .filter(|one| *one != Autoscaler::Kubectl)
        .flat_map(|one| [Some(one.variable().into()), one.variable_of_crds()]);
    let needed: BTreeSet<String> = needed.flatten().collect();
    let errors = needed.iter().filter_map(|name| path_in(name).err());
    let missing: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(
        missing.is_empty(),
        "{}\n\nThis benchmark needs stock autoscalers, which you build yourself. See \
         docs/dev/benchmarks.md.\n\n{VARIABLES_HELP}",
        missing.join("\n")
    );
    Ok(())
}

/// Makes the node pool. With Cluster Autoscaler it has its nodes at once, and Karpenter adds them
/// for the pods of the peak.
pub async fn set_up(cluster: &Cluster, run: &Run) -> Result<()> {
    match run.cell.scenario.autoscaler.variable_of_crds() {
        Some(crds) => karpenter::set_up(cluster, &path_in(&crds)?, run).await,
        None if run.cell.scenario.way.is_by_hand() => {
            kubectl::set_up(cluster, run.cell.scenario.size).await
        }
        None => cluster_autoscaler::set_up(cluster, run.cell.scenario.size).await,
    }
}

/// Runs the autoscaler until this is dropped. It returns only with an error.
pub async fn run(
    autoscaler: Autoscaler,
    cluster: &Cluster,
    log: &Path,
    _: &OnlyLoopback,
) -> Result<()> {
    if autoscaler == Autoscaler::Kubectl {
        return std::future::pending().await;
    }
    let user = in_its_pod(autoscaler, cluster).await;
    let mut command = cluster.command(path_in(autoscaler.variable())?);
    command.args(autoscaler.flags()).env("KUBECONFIG", &user.kubeconfig);
    if autoscaler.is_karpenter() {
        karpenter::configure(cluster, &mut command)?;
    } else {
        cluster_autoscaler::configure(&user, &mut command);
    }
    let file = File::create(log)?;
    let child = command.stdout(file.try_clone()?).stderr(file).spawn();
    let mut child = child.with_context(|| format!("start {autoscaler}"))?;
    tokio::select! {
        status = child.wait() => bail!("{autoscaler} ended with {}; see {}", status?, log.display()),
        result = karpenter::make_nodes_ready(cluster), if autoscaler.is_karpenter() => result,
    }
}

/// lastcall knows a remover by the pod that its token names, so the process gets the token of a
/// stored pod that has its image and its flags.
async fn in_its_pod(autoscaler: Autoscaler, cluster: &Cluster) -> User {
    let home = cluster.another_tenant().await;
    let user = home.user_with_role("cluster-admin").await;
    let container =
        json!({"name": "main", "image": autoscaler.image(), "args": autoscaler.flags()});
    let pod = home.pod().running_as(&user).with(json!({"spec": {"containers": [container]}}));
    home.user_in_pod(&user, &pod.create().await).await
}

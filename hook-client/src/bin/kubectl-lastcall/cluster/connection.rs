//! Which cluster to talk to, and as whom, decided as kubectl decides it.

use anyhow::{Context, Result};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::args::Connection;

pub async fn config(connection: &Connection) -> Result<Config> {
    let options = KubeConfigOptions { context: connection.context.clone(), ..Default::default() };
    let config = async {
        match named_files(connection)? {
            Some(files) => Config::from_custom_kubeconfig(files, &options).await,
            // Whoever named a cluster must not be given the one that this pod runs in.
            None if options.context.is_some() => Config::from_kubeconfig(&options).await,
            None => {
                let own = Config::from_kubeconfig(&options).await;
                own.or_else(|error| Config::incluster().or(Err(error)))
            }
        }
    };
    let mut config =
        config.await.context("no cluster to talk to; check --kubeconfig and --context")?;
    if let Some(user) = &connection.as_user {
        config.auth_info.impersonate = Some(user.clone());
        config.auth_info.impersonate_groups = Some(connection.as_group.clone());
    }
    Ok(config)
}

/// A file in `KUBECONFIG` that does not exist is passed over, unless none of them does.
fn named_files(connection: &Connection) -> Result<Option<Kubeconfig>, KubeconfigError> {
    if let Some(path) = &connection.kubeconfig {
        return Kubeconfig::read_from(path).map(Some);
    }
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let mut present = std::env::split_paths(&list).filter(|path| path.exists()).peekable();
    if present.peek().is_none() {
        return Kubeconfig::from_env();
    }
    let merge = |all: Kubeconfig, path| all.merge(Kubeconfig::read_from(path)?);
    present.try_fold(Kubeconfig::default(), merge).map(Some)
}

/// What to do about a cause that says nothing to most people.
pub fn advice(cause: &str) -> Option<&'static str> {
    cause.contains("CaUsedAsEndEntity").then_some(
        "the API server presents a CA's certificate as its own, which kubectl accepts and this \
         program cannot. Give the API server a certificate that this CA has signed, or run \
         `kubectl proxy` and use a kubeconfig whose server is http://127.0.0.1:8001",
    )
}

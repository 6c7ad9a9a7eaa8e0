//! In strict mode, pods that lastcall itself depends on must not depend on lastcall.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use k8s_openapi::api::core::v1::Pod;
use kube::core::{Selector, SelectorExt};

use super::finding::{Check, Finding};
use super::installation::{Installation, fails_closed};
use crate::cluster::namespaces::Namespaces;
use crate::cluster::{Cluster, labelled};

/// The labels and values by which network and DNS add-ons are usually known.
const LABELS: [&str; 4] = ["k8s-app", "app", "app.kubernetes.io/name", "name"];
const ADD_ONS: &str = "kube-dns,coredns,node-local-dns,kube-proxy,aws-node,calico-node,\
    calico-typha,canal,cilium,cilium-agent,flannel,antrea,kube-router,kube-ovn-cni,ovnkube-node,\
    multus,weave-net,kindnet,konnectivity-agent";

pub fn is_strict(installation: &Installation) -> bool {
    installation.placement_webhooks().any(fails_closed)
}

pub async fn check(cluster: &Cluster, installation: &Installation) -> Finding {
    let check = Check("strict");
    match exposed(cluster, installation).await {
        Err(error) => check.unreadable(&error),
        Ok(exposed) if exposed.is_empty() => {
            check.ok("no known network or DNS pod is outside criticalNamespaces")
        }
        Ok(exposed) => check.warning(
            format!(
                "network or DNS pods could not be placed while lastcall is down, in: {}",
                exposed.join(", ")
            ),
            "add these namespaces to criticalNamespaces, or the cluster may be unable to restart",
        ),
    }
}

async fn exposed(cluster: &Cluster, installation: &Installation) -> Result<Vec<String>> {
    let mut namespaces = BTreeSet::new();
    for label in LABELS {
        let selector = labelled(&format!("{label} in ({ADD_ONS})"));
        let pods = cluster.list::<Pod, lastcall_rules::Pod>(None, selector).await?;
        namespaces.extend(pods.into_iter().map(|pod| pod.metadata.namespace));
    }
    let (known, mut exposed) = (Namespaces::read(cluster).await, Vec::new());
    for name in namespaces {
        let labels = known.labels(&name);
        let selects = |webhook: &ValidatingWebhook| {
            let selector =
                Selector::try_from(webhook.namespace_selector.clone().unwrap_or_default());
            selector.is_ok_and(|selector| selector.matches(&labels))
        };
        if installation.placement_webhooks().filter(|webhook| fails_closed(webhook)).any(selects) {
            exposed.push(name);
        }
    }
    Ok(exposed)
}

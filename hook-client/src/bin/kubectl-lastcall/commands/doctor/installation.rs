//! Finds what is left of an installation, and checks that its parts are there.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::{
    ServiceReference, ValidatingWebhook, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use lastcall_client::NodeClearance;
use lastcall_rules::Config;
use lastcall_rules::removers::{node_claim, node_pool};
use serde_json::json;

use super::finding::{Check, Finding};
use crate::cluster::leases::Replicas;
use crate::cluster::{Cluster, Listing, labelled};
use crate::terminal::output::{counted, some_of};

const OURS: &str = "app.kubernetes.io/name=lastcall";
pub const REINSTALL: &str = "run `helm upgrade --install` with your values, which restores it";

/// What the server cannot protect without: group, resource, subresource, verbs, and where.
type Right = (&'static str, &'static str, &'static str, &'static [&'static str], Scope);

#[derive(Clone, Copy)]
enum Scope {
    Cluster,
    OwnNamespace,
    /// Where nodes' events are.
    DefaultNamespace,
}

fn rights(config: &Config) -> Vec<Right> {
    use Scope::{Cluster, DefaultNamespace, OwnNamespace};
    const ALL_BUT_PATCH: [&str; 6] = ["create", "get", "list", "watch", "delete", "update"];
    let (gates, enforces) = (&config.gates, !config.audit);
    let (ours, karpenter) = ("lastcall.internal", node_claim::GROUP);
    let (reads_volumes, replaces) = (gates.steering || gates.cordon, gates.replace_first);
    let rights: [(bool, Right); 18] = [
        (true, ("", "nodes", "", &["get", "list", "watch"], Cluster)),
        (enforces, ("", "nodes", "", &["patch"], Cluster)),
        (true, ("", "pods", "", &["get", "list", "watch"], Cluster)),
        (true, ("", "events", "", &["create", "patch"], Cluster)),
        (
            true,
            (ours, "nodeclearances", "", &["create", "get", "list", "watch", "delete"], Cluster),
        ),
        (true, (ours, "nodeclearances", "status", &["patch"], Cluster)),
        (true, ("coordination.k8s.io", "leases", "", &ALL_BUT_PATCH, OwnNamespace)),
        (gates.deletion, (karpenter, node_claim::PLURAL, "", &["list", "watch"], Cluster)),
        (gates.deletion, (karpenter, node_pool::PLURAL, "", &["get"], Cluster)),
        (gates.deletion, ("", "events", "", &["list", "watch"], DefaultNamespace)),
        (gates.deletion && enforces, (karpenter, node_claim::PLURAL, "", &["patch"], Cluster)),
        ((gates.deletion || replaces) && enforces, ("", "pods", "eviction", &["create"], Cluster)),
        (gates.holds_evictions() && enforces, ("", "pods", "", &["patch"], Cluster)),
        (replaces, ("apps", "deployments", "", &["get", "list", "watch"], Cluster)),
        (replaces, ("policy", "poddisruptionbudgets", "", &["list"], Cluster)),
        (reads_volumes || replaces, ("", "persistentvolumeclaims", "", &["get"], Cluster)),
        (reads_volumes, ("", "persistentvolumes", "", &["get"], Cluster)),
        (true, ("", "namespaces", "", &["list", "watch"], Cluster)),
    ];
    let read = |(group, plural)| (gates.let_finish, (group, plural, "", &["get"][..], Cluster));
    let rights = rights.into_iter().chain(lastcall_rules::pods::kinds::supervisors().map(read));
    rights.filter_map(|(is_needed, right)| is_needed.then_some(right)).collect()
}

pub struct Installation {
    /// By the API server's clock, which is closer to the members' than a laptop's is.
    pub now: Timestamp,
    pub namespace: Option<String>,
    pub configuration: Result<Option<ValidatingWebhookConfiguration>>,
    pub deployment: Result<Option<Deployment>>,
    pub leases: Result<Replicas>,
}

impl Installation {
    pub async fn find(cluster: &Cluster, namespace: Option<&str>) -> Result<Self> {
        let mut namespace = namespace.map(String::from);
        let serves_from = |configuration: &ValidatingWebhookConfiguration| {
            let mut webhooks = configuration.webhooks.iter().flatten();
            webhooks.find_map(|webhook| Some(webhook.client_config.service.clone()?.namespace))
        };
        let now = cluster.server_time().await?;
        let configurations =
            cluster.list::<ValidatingWebhookConfiguration, _>(None, labelled(OURS));
        let configuration = configurations.await.map(|all| {
            let here = |c: &_| namespace.is_none() || serves_from(c) == namespace;
            all.into_iter().find(here)
        });
        namespace = namespace.or_else(|| serves_from(configuration.as_ref().ok()?.as_ref()?));

        let deployments =
            cluster.list::<Deployment, Deployment>(namespace.as_deref(), labelled(OURS));
        let deployment = deployments.await.map(|all| all.into_iter().find(is_the_server));
        namespace = namespace.or_else(|| deployment.as_ref().ok()?.as_ref()?.namespace());

        let leases = Replicas::read(cluster, namespace.as_deref()).await;
        namespace = namespace.or_else(|| leases.as_ref().ok()?.namespace.clone());
        Ok(Self { now, namespace, configuration, deployment, leases })
    }

    pub fn is_absent(&self) -> bool {
        matches!((&self.configuration, &self.deployment), (Ok(None), Ok(None)))
            && self.leases.as_ref().is_ok_and(|leases| leases.last_word().is_none())
    }

    /// What the replicas run with, or last did.
    pub fn config(&self) -> Config {
        let published = self.leases.as_ref().ok().and_then(Replicas::last_word);
        published.map_or_else(Config::without_lastcall, |info| info.config.clone())
    }

    /// Why webhooks and rights cannot be checked, if the replicas may need others than are known here.
    pub fn other_release(&self) -> Option<String> {
        let version = &self.leases.as_ref().ok()?.last_word()?.version;
        let known =
            concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"), ".");
        (!version.is_empty() && !version.starts_with(known)).then(|| {
            format!("the replicas run {version}, so this needs that release of kubectl-lastcall")
        })
    }

    pub fn webhooks(&self) -> impl Iterator<Item = &ValidatingWebhook> {
        self.configuration.iter().flatten().flat_map(|found| found.webhooks.iter().flatten())
    }

    pub fn placement_webhooks(&self) -> impl Iterator<Item = &ValidatingWebhook> {
        self.webhooks().filter(|webhook| covers(webhook, "pods/binding"))
    }

    pub fn service(&self) -> Option<&ServiceReference> {
        self.webhooks().find_map(|webhook| webhook.client_config.service.as_ref())
    }

    pub fn wanted_replicas(&self) -> Option<usize> {
        self.deployment.as_ref().ok()?.as_ref()?.spec.as_ref()?.replicas?.try_into().ok()
    }

    /// A kubectl command line in lastcall's namespace.
    pub fn kubectl(&self, arguments: &str) -> String {
        format!("`kubectl -n {} {arguments}`", self.namespace.as_deref().unwrap_or("NAMESPACE"))
    }

    pub fn logs(&self) -> String {
        self.kubectl(&format!("logs -l {OURS}"))
    }

    pub fn check_deployment(&self) -> Finding {
        let check = Check("deployment");
        let deployment = match &self.deployment {
            Err(error) => return check.unreadable(error),
            Ok(Some(deployment)) => deployment,
            Ok(None) => {
                let place = self.namespace.as_deref().unwrap_or("any namespace");
                return check
                    .failed(format!("no Deployment labelled {OURS} in {place}"), REINSTALL);
            }
        };
        let name = deployment.name_any();
        let full_name = format!("{}/{name}", deployment.namespace().unwrap_or_default());
        match self.wanted_replicas().unwrap_or(1) {
            0 => check.failed(
                format!("{full_name} is scaled to 0 replicas"),
                format!("run {}", self.kubectl(&format!("scale deployment {name} --replicas=2"))),
            ),
            wanted => check.ok(format!("{full_name} asks for {}", counted(wanted, "replica"))),
        }
    }

    /// Shown only if the replicas' pods can be read, and there are several.
    pub async fn check_spread(&self, cluster: &Cluster) -> Option<Finding> {
        let servers = labelled(&format!("{OURS},app.kubernetes.io/component=server"));
        let pods =
            cluster.list::<Pod, lastcall_rules::Pod>(Some(self.namespace.as_ref()?), servers);
        let mut pods = pods.await.ok()?;
        pods.retain(|pod| {
            pod.metadata.deletion_timestamp.is_none()
                && !pod.is_finished()
                && !pod.spec.node_name.is_empty()
        });
        let nodes: BTreeSet<_> = pods.iter().map(|pod| &pod.spec.node_name).collect();
        let check = Check("spread");
        (pods.len() > 1).then(|| match nodes.first() {
            Some(node) if nodes.len() == 1 => check.warning(
                format!(
                    "every replica is on node {node}, so losing it leaves the cluster unguarded"
                ),
                format!(
                    "if another node has room, run {}",
                    self.kubectl(&format!("delete pod {}", pods[0].metadata.name))
                ),
            ),
            _ => check.ok(format!("the replicas are on {}", counted(nodes.len(), "node"))),
        })
    }

    pub async fn check_rbac(&self, cluster: &Cluster, config: &Config) -> Finding {
        let check = Check("rbac");
        let pod =
            self.deployment.iter().flatten().find_map(|d| d.spec.as_ref()?.template.spec.as_ref());
        let account = pod.and_then(|pod| pod.service_account_name.as_ref());
        let Some((namespace, account)) = self.namespace.as_ref().zip(account) else {
            return check.skipped("the Deployment, which names the ServiceAccount, was not read");
        };
        if let Some(skew) = self.other_release() {
            return check.skipped(skew);
        }
        let api = &Api::<SubjectAccessReview>::all(cluster.kube.clone());
        let reviews =
            rights(config).into_iter().flat_map(|(group, resource, subresource, verbs, scope)| {
                let within = match scope {
                    Scope::Cluster => None,
                    Scope::OwnNamespace => Some(namespace.as_str()),
                    Scope::DefaultNamespace => Some("default"),
                };
                verbs.iter().map(move |verb| async move {
                    let review = serde_json::from_value(json!({"spec": {
                        "user": format!("system:serviceaccount:{namespace}:{account}"),
                        "groups": ["system:authenticated", "system:serviceaccounts",
                            format!("system:serviceaccounts:{namespace}")],
                        "resourceAttributes": {"group": group, "resource": resource, "verb": verb,
                            "subresource": subresource, "namespace": within},
                    }}))?;
                    let answer = cluster.call(api.create(&PostParams::default(), &review)).await?;
                    let allowed = answer.status.is_some_and(|status| status.allowed);
                    let right = format!("{verb} {resource}/{subresource}");
                    anyhow::Ok((!allowed).then(|| right.trim_end_matches('/').to_owned()))
                })
            });
        let missing: Vec<_> = match futures::future::try_join_all(reviews).await {
            Ok(answers) => answers.into_iter().flatten().collect(),
            Err(error) => return check.unreadable(&error),
        };
        if missing.is_empty() {
            return check.ok(format!("ServiceAccount {account} has the rights that it needs"));
        }
        check.failed(
            format!("ServiceAccount {account} may not {}", some_of(&missing, missing.len())),
            format!("a role or its binding was removed; {REINSTALL}"),
        )
    }
}

pub fn check_crd(clearances: &Result<Listing<NodeClearance>>) -> Finding {
    let check = Check("crd");
    match clearances {
        Ok(_) => check.ok("nodeclearances.lastcall.internal is served"),
        Err(error)
            if matches!(error.downcast_ref(), Some(lastcall_client::Error::NotInstalled)) =>
        {
            check.failed("the cluster has no NodeClearance resource", REINSTALL)
        }
        Err(error) => check.unreadable(error),
    }
}

/// Shown only if there is one.
pub fn check_odd_clearances(clearances: &Result<Listing<NodeClearance>>) -> Option<Finding> {
    Some(Check("clearances").failed(
        clearances.as_ref().ok()?.oddities()?,
        "it gets no verdict; run `kubectl delete nodeclearance NAME`, and mend whatever wrote it",
    ))
}

pub fn fails_closed(webhook: &ValidatingWebhook) -> bool {
    webhook.failure_policy.as_deref() != Some("Ignore")
}

pub fn covers(webhook: &ValidatingWebhook, resource: &str) -> bool {
    let mut resources = webhook.rules.iter().flatten().flat_map(|r| r.resources.iter().flatten());
    resources.any(|covered| covered == resource)
}

/// The gRPC proxy's Deployment may carry the same label.
fn is_the_server(deployment: &Deployment) -> bool {
    let pod = deployment.spec.iter().filter_map(|spec| spec.template.spec.as_ref());
    let mut ports = pod.flat_map(|pod| &pod.containers).flat_map(|c| c.ports.iter().flatten());
    ports.any(|port| port.name.as_deref() == Some("https"))
}

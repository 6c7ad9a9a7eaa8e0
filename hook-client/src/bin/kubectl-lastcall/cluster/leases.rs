//! The one reader of what the replicas publish on their Leases.

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use lastcall_api::{MEMBER_LABEL, MemberInfo};
use lastcall_rules::Config;
use lastcall_rules::selector::Selector;

use super::api::{Cluster, labelled};
use crate::terminal::output::note;

pub struct Replica {
    pub name: String,
    pub info: MemberInfo,
}

/// Both lists have the newest last.
#[derive(Default)]
pub struct Replicas {
    pub live: Vec<Replica>,
    /// They have stopped renewing their Leases, which an uninstall leaves behind.
    pub dead: Vec<Replica>,
    pub namespace: Option<String>,
    /// What is wrong with the Leases that cannot be read.
    pub oddities: Option<String>,
}

impl Replicas {
    /// Without a namespace, it looks in all.
    pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<Self> {
        // The time comes first, so that a slow list makes no Lease look dead.
        let now = cluster.server_time().await?;
        let leases =
            cluster.listing::<Lease, Lease>(namespace, labelled(&format!("{MEMBER_LABEL}=true")));
        let mut leases = leases.await.context("could not read the replicas' Leases")?;
        leases.items.sort_by_key(ResourceExt::creation_timestamp);
        let mut replicas = Self { oddities: leases.oddities(), ..Self::default() };
        for lease in leases.items {
            let (info, spec) = (MemberInfo::of(&lease), lease.spec.clone().unwrap_or_default());
            let lasts = i64::from(spec.lease_duration_seconds.unwrap_or_default());
            let is_live = info.is_some()
                && spec.renew_time.is_some_and(|at| now.as_second() - at.0.as_second() <= lasts);
            let name = spec.holder_identity.unwrap_or_else(|| lease.name_any());
            let replica = Replica { name, info: info.unwrap_or_default() };
            if is_live { &mut replicas.live } else { &mut replicas.dead }.push(replica);
            replicas.namespace = lease.namespace();
        }
        Ok(replicas)
    }

    /// Says which Leases could not be read, if any.
    pub fn warn(self) -> Self {
        self.oddities.iter().for_each(|odd| note(format!("warning: {odd}")));
        self
    }

    /// What is in force now.
    pub fn config(&self) -> Config {
        self.live.last().map_or_else(Config::without_lastcall, |newest| newest.info.config.clone())
    }

    /// What would be in force with enforcement on every node, or else with the chart's defaults.
    pub fn enforcing(&self) -> Config {
        let config = if self.live.is_empty() { Config::of_default_values() } else { self.config() };
        Config { audit: false, enforce_on: Selector::default(), ..config }
    }

    /// What was published last, even if nobody stands behind it any more.
    pub fn last_word(&self) -> Option<&MemberInfo> {
        self.live.last().or(self.dead.last()).map(|replica| &replica.info)
    }

    pub fn serving(&self) -> impl Iterator<Item = &Replica> {
        self.live.iter().filter(|replica| !replica.info.leaving)
    }
}

impl Cluster {
    /// What is in force now, or the chart's defaults if that cannot be read. No verdict rests on it.
    pub async fn config(&self) -> Config {
        let replicas = Replicas::read(self, None).await;
        replicas.map_or_else(|_| Config::of_default_values(), |replicas| replicas.warn().config())
    }
}

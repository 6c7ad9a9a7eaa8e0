//! What the replicas publish on their Leases.

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use lastcall_api::{MEMBER_LABEL, MemberInfo};
use lastcall_rules::Config;

use super::api::{Cluster, Listing, labelled};

impl Cluster {
    pub async fn member_leases(&self, namespace: Option<&str>) -> Result<Listing<Lease>> {
        self.listing::<Lease, _>(namespace, labelled(&format!("{MEMBER_LABEL}=true"))).await
    }

    /// The server's settings, or the defaults if they cannot be read. No verdict rests on them.
    pub async fn settings(&self) -> Config {
        settings_of(&self.member_leases(None).await.unwrap_or_default().warn())
    }
}

/// The settings of the newest member.
pub fn settings_of(leases: &[Lease]) -> Config {
    newest(leases).config
}

pub fn newest(leases: &[Lease]) -> MemberInfo {
    let members = leases.iter().filter_map(|lease| Some((lease, MemberInfo::of(lease)?)));
    let newest = members.max_by_key(|(lease, _)| &lease.metadata.creation_timestamp);
    newest.map(|(_, info)| info).unwrap_or_default()
}

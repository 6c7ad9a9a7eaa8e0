//! Reads whether a pod's volumes tie it to one node.

use futures::future::try_join_all;
use k8s_openapi::api::core::v1;
use lastcall_rules::Pod;
use lastcall_rules::pods::volumes::{PersistentVolume, VolumeClaim};
use lastcall_rules::text::is_object_name;

use super::SharedMember;
use super::api::{ApiError, Lane, resource};

/// Any further ones are taken to tie it to none.
const MAX_CLAIMS: usize = 16;

/// The caller supplies the deadline.
pub async fn is_tied(member: &SharedMember, lane: &Lane, pod: &Pod) -> Result<bool, ApiError> {
    let namespace = &pod.metadata.namespace;
    let claims = resource::<v1::PersistentVolumeClaim>(Some(namespace));
    let volume_of = async |claim: String| {
        let claim: VolumeClaim = lane.get(&claims, &claim).await?.unwrap_or_default();
        let volumes = resource::<v1::PersistentVolume>(None);
        lane.get::<PersistentVolume>(&volumes, &claim.spec.volume_name).await
    };
    let names: Vec<String> =
        pod.claims().filter(|_| is_object_name(namespace)).take(MAX_CLAIMS).collect();
    let volumes = try_join_all(names.into_iter().map(&volume_of)).await?;
    Ok(member.with(|member, _| {
        let is_node = |name: &str| member.nodes.get(name).is_some();
        volumes.iter().flatten().any(|volume| volume.is_on_one_node(is_node))
    }))
}

/// Whether it has a lasting claim that a second pod could not mount on another node.
pub async fn has_claim_for_one_node(lane: &Lane, pod: &Pod) -> Result<bool, ApiError> {
    let claims = resource::<v1::PersistentVolumeClaim>(Some(&pod.metadata.namespace));
    for name in pod.lasting_claims().take(MAX_CLAIMS) {
        if !lane.get::<VolumeClaim>(&claims, name).await?.is_some_and(|it| it.is_shared()) {
            return Ok(true);
        }
    }
    Ok(false)
}

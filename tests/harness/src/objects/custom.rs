//! Other projects' custom resources, without their schemas.

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, PostParams,
};
use serde_json::json;

use crate::{Cluster, Named, from_json, unique, until};

impl Cluster {
    /// Defines a cluster-scoped resource that takes any fields, unless it exists, and waits until
    /// it is served. Its status is a subresource.
    pub async fn define(&self, group: &str, version: &str, kind: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let definition: CustomResourceDefinition = from_json(json!({
            "metadata": {"name": format!("{}.{group}", resource.plural)},
            "spec": {
                "group": group,
                "scope": "Cluster",
                "names": {"kind": kind, "plural": resource.plural},
                "versions": [{
                    "name": version,
                    "served": true,
                    "storage": true,
                    "subresources": {"status": {}},
                    "schema": {"openAPIV3Schema": schema},
                }],
            },
        }));
        match Api::all(self.client()).create(&PostParams::default(), &definition).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            created => drop(created.expect("define a resource")),
        }
        let (api, one) = (Api::all_with(self.client(), &resource), ListParams::default().limit(1));
        until(&format!("{kind} is served"), || async { api.list(&one).await.is_ok() }).await;
        api
    }

    /// Karpenter's `NodeClaim` resource, which this defines if need be.
    pub async fn node_claims(&self) -> NodeClaims {
        NodeClaims { api: self.define("karpenter.sh", "v1", "NodeClaim").await }
    }
}

pub struct NodeClaims {
    pub api: Api<DynamicObject>,
}

impl NodeClaims {
    /// Asks once. Gives the message of a 429, which is how a deletion is held.
    pub async fn try_delete(&self, claim: &DynamicObject) -> Result<(), String> {
        match self.api.delete(claim.name(), &DeleteParams::default()).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.code == 429 => Err(status.message),
            Err(error) => panic!("cannot delete a NodeClaim: {error}"),
        }
    }

    /// Asks until the deletion passes, as Karpenter does.
    pub async fn delete_patiently(&self, claim: &DynamicObject) {
        until("the NodeClaim is deleted", || async { self.try_delete(claim).await.is_ok() }).await;
    }

    /// Stores a claim that this node has fulfilled.
    pub async fn add(&self, node: &Node) -> DynamicObject {
        let provider_id = node.spec.as_ref().and_then(|spec| spec.provider_id.as_ref());
        let claim = from_json(json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": unique("claim")},
            "status": {"nodeName": node.name(), "providerID": provider_id},
        }));
        self.api.create(&PostParams::default(), &claim).await.expect("create a NodeClaim")
    }
}

//! The definitions of the custom resources.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;
use serde_json::json;

use crate::{NodeClearance, ScaleDownRecord};

pub fn record_crd() -> CustomResourceDefinition {
    ScaleDownRecord::crd()
}

/// The CRD as the chart installs it.
pub fn crd() -> CustomResourceDefinition {
    let mut crd = NodeClearance::crd();
    let statuses = crd.spec.versions.iter_mut().filter_map(|version| {
        let schema = version.schema.as_mut()?.open_api_v3_schema.as_mut()?;
        schema.properties.as_mut()?.get_mut("status")
    });
    for status in statuses {
        // Members append to `status.acks` with a JSON patch, which needs the list to exist.
        status.default = Some(JSON(json!({"acks": []})));
    }
    crd
}

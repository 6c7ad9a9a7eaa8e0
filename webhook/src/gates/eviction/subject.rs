//! What the eviction gate takes from a review.

use lastcall_rules::{Config, PodId};
use serde::Deserialize;

use crate::gates::Subject;
use crate::gates::review::Request;
use crate::http::Refusal;

pub struct Eviction {
    pub pod: PodId,
    /// `kubectl drain --dry-run=server` says so here, and not in its request.
    dry_run: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    metadata: Metadata,
    delete_options: Option<DeleteOptions>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Vec<String>,
}

impl Subject for Eviction {
    type Object = Object;

    fn of(request: &mut Request<'_, Object>, _: &Config) -> Result<Option<Self>, Refusal> {
        if !request.is("CREATE", ["", "pods", "eviction"]) {
            return Ok(None);
        }
        let Object { metadata, delete_options } = request.object()?;
        let dry_run = delete_options.is_some_and(|options| !options.dry_run.is_empty());
        Ok(Some(Self { pod: request.pod_id(metadata.name, None), dry_run }))
    }

    fn node(&self) -> &'static str {
        ""
    }

    fn pod(&self) -> Option<&PodId> {
        Some(&self.pod)
    }

    fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}

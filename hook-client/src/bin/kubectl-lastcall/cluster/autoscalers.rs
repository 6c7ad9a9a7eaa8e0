//! The removers that can be seen from inside the cluster.

use std::fmt;

use anyhow::Result;
use k8s_openapi::api::apps::v1 as apps;
use kube::api::ListParams;
use lastcall_api::list::OddMeta;
use lastcall_rules::removers::{Container, Program, Remover};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use super::api::Cluster;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seen {
    pub remover: &'static Remover,
    /// `None` for one that runs out of sight.
    pub program: Option<Program>,
    /// Where it was seen.
    pub source: String,
}

impl Seen {
    /// Whether it looks at a node again after its taint. `None` if that cannot be told.
    pub fn looks_again(&self) -> Option<bool> {
        let by_row = self.remover.second_look.is_none().then_some(false);
        self.program.as_ref().map_or(by_row, Program::looks_again)
    }

    /// It could look again, and does not.
    pub fn is_hasty(&self) -> bool {
        self.remover.second_look.is_some() && self.looks_again() == Some(false)
    }

    fn version(&self) -> Option<&String> {
        self.program.as_ref()?.tag.as_ref()
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.version().map(|version| format!(" {version}"));
        write!(f, "{}{} ({})", self.remover.name, version.unwrap_or_default(), self.source)
    }
}

impl Serialize for Seen {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        json!({
            "product": self.remover.name.replace(' ', ""),
            "source": self.source,
            "version": self.version(),
            "looksAgain": self.looks_again(),
        })
        .serialize(to)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Deployment {
    metadata: OddMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodSpec {
    containers: Vec<Container>,
}

/// Those that run as Deployments.
pub async fn deployed(cluster: &Cluster) -> Result<Vec<Seen>> {
    let mut found = Vec::new();
    let recognise = |Deployment { metadata, spec }| {
        found.extend(Program::among(&spec.template.spec.containers).map(|program| Seen {
            remover: program.remover,
            program: Some(program),
            source: format!("Deployment {}/{}", metadata.namespace, metadata.name),
        }));
        Ok(())
    };
    cluster.each::<apps::Deployment, _>(None, ListParams::default(), recognise).await?;
    Ok(found)
}

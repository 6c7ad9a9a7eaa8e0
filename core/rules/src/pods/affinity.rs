//! A pod's affinity, and whether a node could satisfy it.

use serde::Deserialize;

pub const HOSTNAME: &str = "kubernetes.io/hostname";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Affinity {
    pub node_affinity: Option<NodeAffinity>,
    pub pod_affinity: Option<PodAffinity>,
    pub pod_anti_affinity: Option<PodAffinity>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct PodAffinity {
    #[serde(default, rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<Vec<PodTerm>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodTerm {
    topology_key: String,
}

/// A topology spread constraint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spread {
    topology_key: Box<str>,
    when_unsatisfiable: Box<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<Required>,
    #[serde(default, rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Option<Vec<Preference>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Preference {
    pub preference: Term,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Required {
    node_selector_terms: Option<Vec<Term>>,
}

/// A node has to match any one term.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Term {
    pub match_expressions: Vec<Requirement>,
    /// The only field is the node's name.
    pub match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl Affinity {
    /// `None` if it requires nothing of a node.
    pub fn terms(&self) -> Option<&[Term]> {
        let required = self.node_affinity.as_ref()?.required.as_ref()?;
        Some(required.node_selector_terms.as_deref().unwrap_or_default())
    }

    pub fn preferences(&self) -> &[Preference] {
        self.node_affinity.as_ref().and_then(|it| it.preferred.as_deref()).unwrap_or_default()
    }

    pub(crate) fn names_one_node(&self) -> bool {
        let required = self.node_affinity.as_ref().and_then(|it| it.required.as_ref());
        required.is_some_and(|required| required.names_one_node(|_| false))
    }

    /// Whether it has to share a node with some other pod.
    pub(crate) fn follows_a_pod(&self) -> bool {
        let mut terms = self.pod_affinity.iter().flat_map(|it| it.required.iter().flatten());
        terms.any(|term| term.topology_key == HOSTNAME)
    }

    pub(super) fn repels_beyond_its_node(&self) -> bool {
        let mut terms = self.pod_anti_affinity.iter().flat_map(|it| it.required.iter().flatten());
        terms.any(|term| term.topology_key != HOSTNAME)
    }

    pub fn allows<'a>(&self, name: &str, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let matches = |term: &Term| {
            *term != Term::default()
                && term.match_fields.iter().all(|one| one.is_met_by(Some(name)))
                && term.match_expressions.iter().all(|one| one.is_met_by(label(&one.key)))
        };
        self.terms().is_none_or(|terms| terms.iter().any(matches))
    }
}

impl Spread {
    pub(super) fn binds_beyond_its_node(&self) -> bool {
        &*self.when_unsatisfiable == "DoNotSchedule" && &*self.topology_key != HOSTNAME
    }
}

impl Required {
    pub(super) fn names_one_node(&self, is_node: impl Fn(&str) -> bool) -> bool {
        let terms = self.node_selector_terms.iter().flatten();
        let mut names = terms.map(|term| term.only_node(&is_node));
        names.next().flatten().is_some_and(|first| names.all(|name| name == Some(first)))
    }
}

impl Term {
    fn only_node(&self, is_node: impl Fn(&str) -> bool) -> Option<&String> {
        let names_nodes =
            |one: &&Requirement| one.key == HOSTNAME || one.values.iter().all(|it| is_node(it));
        let mut names = self.match_expressions.iter().filter(names_nodes).chain(&self.match_fields);
        names.find(|one| one.operator == "In" && one.values.len() == 1)?.values.first()
    }
}

impl Requirement {
    fn is_met_by(&self, value: Option<&str>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.iter().any(|one| one == value));
        let numbers = || Some((value?.parse::<i64>().ok()?, self.values.first()?.parse().ok()?));
        match &*self.operator {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(has, bound)| has > bound),
            "Lt" => numbers().is_some_and(|(has, bound)| has < bound),
            _ => true,
        }
    }
}

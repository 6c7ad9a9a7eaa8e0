//! Gives a new pod that tolerates a closed node's taint an affinity that avoids that node.

use std::sync::Arc;

use lastcall_rules::Pod;
use lastcall_rules::pod::{PodMeta, PodSpec, Toleration};
use lastcall_rules::steering::{CLOSED_LABEL, Detour};
use lastcall_rules::text::plain;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Reason;
use crate::audit::{About, Audit, Event, EventReason};
use crate::cluster::SharedMember;
use crate::cluster::nodes::NodeScope;
use crate::gates::review::Request;
use crate::gates::{Answer, Gate, Review, Subject};
use crate::http::Refusal;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub struct PodSteering {
    pub member: SharedMember,
    pub audit: Arc<Audit>,
    pub cordons: bool,
}

pub struct NewPod {
    pod: Pod,
    affinity: Option<Affinity>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object {
    metadata: PodMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    priority: Option<i32>,
    tolerations: Vec<Toleration>,
    affinity: Option<Affinity>,
}

/// Only the shape is read. The patch adds to it, so the rest stays as it is.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

#[derive(Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<Selector>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    node_selector_terms: Option<Vec<Term>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<IgnoredAny>,
    match_fields: Vec<IgnoredAny>,
}

impl Subject for NewPod {
    type Object = Object;

    fn of(request: &mut Request<'_, Object>, _: &NodeScope) -> Result<Option<Self>, Refusal> {
        if !request.is("CREATE", ["", "pods", ""]) {
            return Ok(None);
        }
        let Object { mut metadata, spec: Spec { node_name, priority, tolerations, affinity } } =
            request.object()?;
        metadata.namespace = request.pod_id(String::new(), None).namespace.into();
        let spec = PodSpec { node_name, priority, tolerations, ..PodSpec::default() };
        Ok(Some(Self { pod: Pod { metadata, spec, ..Pod::default() }, affinity }))
    }

    fn node(&self) -> &'static str {
        ""
    }
}

impl Gate for PodSteering {
    const NAME: &'static str = super::NAME;
    const PATH: &'static str = "/steer/pod";
    const UNREADABLE: Option<Reason> = Some(Reason::Unreadable);
    type Subject = NewPod;
    type Reason = Reason;

    async fn decide(&self, review: &Review<NewPod>) -> Answer<Reason> {
        let NewPod { pod, affinity } = &review.subject;
        let terms = terms_of(affinity.as_ref()).map_or(1, <[Term]>::len);
        let Detour { values, node } = self.member.with(|member, now| {
            let needs = member.may_need_steering(pod)
                && self.member.settings.workload.is_workload(pod, now.wall);
            if needs {
                member.detour(pod, terms, self.cordons, now.moment)
            } else {
                Detour::default()
            }
        });
        let Some(node) = node else { return Reason::Unchanged.into() };
        let enforced = !values.is_empty();
        if !review.dry_run {
            self.report(pod, &node, enforced);
        }
        if !enforced {
            return Answer::audited(Reason::PodSteered, "");
        }
        let avoid = json!({"key": CLOSED_LABEL, "operator": "NotIn", "values": values});
        Answer::patching(Reason::PodSteered, patch(affinity.as_ref(), &avoid))
    }
}

impl PodSteering {
    /// A pod may have no name or UID yet, so the event goes on the node.
    fn report(&self, pod: &Pod, node: &str, enforced: bool) {
        let namespace = &pod.metadata.namespace;
        let who = match pod.controller() {
            Some(owner) => format!("a new pod of {} {namespace}/{}", owner.kind, owner.name),
            None if pod.metadata.name.is_empty() => format!("a new pod in namespace {namespace}"),
            None => format!("new pod {namespace}/{}", pod.metadata.name),
        };
        let was = if enforced { "was" } else { "would have been" };
        let message = format!(
            "{} {was} steered away from node {node}, whose taint it tolerates",
            plain(&who, 640)
        );
        let event = Event::new(EventReason::PodSteered, About::Node, node, &message);
        self.audit.report(Event { advisory: !enforced, ..event }, [pod.into()], 1);
    }
}

fn terms_of(affinity: Option<&Affinity>) -> Option<&[Term]> {
    let selector = affinity?.node_affinity.as_ref()?.required.as_ref()?;
    Some(selector.node_selector_terms.as_deref().unwrap_or_default())
}

/// A node has to match any one term, so each gets the expression.
fn patch(affinity: Option<&Affinity>, avoid: &Value) -> Vec<Value> {
    let add = |path: &str, value| json!({"op": "add", "path": format!("/spec/affinity{path}"), "value": value});
    let Some(terms) = terms_of(affinity) else {
        let selector = json!({"nodeSelectorTerms": [{"matchExpressions": [avoid]}]});
        return vec![match affinity.map(|affinity| &affinity.node_affinity) {
            None => add("", json!({"nodeAffinity": {REQUIRED: selector}})),
            Some(None) => add("/nodeAffinity", json!({REQUIRED: selector})),
            Some(Some(_)) => add(&format!("/nodeAffinity/{REQUIRED}"), selector),
        }];
    };
    let extend = |(index, term): (usize, &Term)| {
        let path = format!("/nodeAffinity/{REQUIRED}/nodeSelectorTerms/{index}/matchExpressions");
        match (term.match_expressions.is_empty(), term.match_fields.is_empty()) {
            // An empty term matches no node. With an expression it would match most.
            (true, true) => None,
            (true, false) => Some(add(&path, json!([avoid]))),
            (false, _) => Some(add(&format!("{path}/-"), avoid.clone())),
        }
    };
    terms.iter().enumerate().filter_map(extend).collect()
}

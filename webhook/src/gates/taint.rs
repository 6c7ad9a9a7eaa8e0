//! The taint gate: holds an autoscaler's scale-down taint until a clearance has a verdict.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use lastcall_api::{self as api, NodeClearance, NodeClearanceSpec, Verdict};
use lastcall_rules::taint_gate::gated_taint;
use lastcall_rules::text::plain;
use lastcall_rules::{Node, Taint};
use strum::{EnumIter, IntoStaticStr};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::answer::{self, Effect};
use super::review::Request;
use super::{Answer, Gate, Review, Subject};
use crate::audit::Audit;
use crate::clearance::{Clearances, clearances};
use crate::cluster::SharedMember;
use crate::cluster::api::{ApiError, Lane};
use crate::cluster::nodes::{NodeObject, NodeReader, NodeScope};
use crate::http::Refusal;

const TIMEOUT_SECONDS: i32 = 2;
const DEADLINE: Duration = Duration::from_millis(1950);
const LONGEST_TTL: Duration = Duration::from_secs(600);
/// Updates being held. With more than this, the verdict is `Unknown` at once.
static HELD: Semaphore = Semaphore::const_new(256);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    NotGated,
    /// The update rests on an old version of the node, so the API server will not store it as it is.
    Stale,
    NoMissedPods,
    Unknown,
    PodsPresent,
    PlacementInFlight,
    #[strum(serialize = "Unknown")]
    UnknownAndStrict,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::NotGated | Self::Stale | Self::NoMissedPods | Self::Unknown => Effect::Allow,
            Self::PodsPresent | Self::PlacementInFlight | Self::UnknownAndStrict => Effect::Deny,
        }
    }
}

#[derive(Debug)]
pub struct NodeUpdate {
    name: String,
    old: Node,
    new: Node,
}

impl Subject for NodeUpdate {
    type Object = NodeObject;

    fn of(
        request: &mut Request<'_, NodeObject>,
        scope: &NodeScope,
    ) -> Result<Option<Self>, Refusal> {
        if !request.is("UPDATE", ["", "nodes", ""]) {
            return Ok(None);
        }
        let (name, old) = request.old_object()?.into_named(scope);
        let (_, new) = request.object()?.into_named(scope);
        Ok(Some(Self { name, old, new }))
    }

    fn node(&self) -> &str {
        &self.name
    }
}

pub struct TaintGate {
    pub member: SharedMember,
    pub nodes: NodeReader,
    pub lane: Lane,
    pub clearances: Arc<Clearances>,
    pub audit: Arc<Audit>,
    pub strict: bool,
    pub window: Duration,
}

impl Gate for TaintGate {
    const NAME: &'static str = "taint";
    const PATH: &'static str = "/admit/node";
    type Subject = NodeUpdate;
    type Reason = Reason;

    async fn decide(&self, review: &Review<NodeUpdate>) -> Answer<Reason> {
        let update = &review.subject;
        let taint = gated_taint(&update.old, &update.new, &self.member.settings.taints);
        let Some(taint) = taint.filter(|_| !review.dry_run) else { return Reason::NotGated.into() };

        let mut enforced = update.old.enforced;
        let decided = match HELD.try_acquire() {
            Ok(_place) => match timeout(DEADLINE, self.ask(review, taint, &mut enforced)).await {
                Ok(decided) => decided.map_err(|error| error.to_string()),
                Err(_) => Err("no verdict came within 2 s".to_owned()),
            },
            Err(_) => Err("too many taints are being checked at once".to_owned()),
        };

        let (node, key) = (&update.name, &taint.key);
        let refuse = |reason, why: &str| {
            if enforced {
                Answer::new(reason, &format!("taint {key} refused: {why}"))
            } else {
                let message =
                    format!("lastcall would have refused taint {key}, but is in audit mode: {why}");
                Answer::audited(reason, &message)
            }
        };
        let unknown = |why: &str| {
            let why = format!("lastcall could not check node {node} for new pods: {why}");
            if self.strict {
                refuse(Reason::UnknownAndStrict, &why)
            } else {
                Answer::new(Reason::Unknown, &format!("taint {key} allowed, but {why}"))
            }
        };
        let status = match decided {
            Ok(None) => return Reason::Stale.into(),
            Ok(Some(clearance)) => clearance.status.clone().unwrap_or_default(),
            Err(why) => {
                let answer = unknown(&why);
                if self.member.with(|member, _| member.nodes.get(node).is_some()) {
                    let advice = "If this lasts, run `kubectl lastcall doctor`";
                    self.audit.unanswered(
                        node,
                        &format!("{}. {advice}", answer.message),
                        !enforced,
                    );
                }
                return answer;
            }
        };
        let message = status.message.unwrap_or_default();
        match (status.verdict, status.reason) {
            (Some(Verdict::Safe), _) => Reason::NoMissedPods.into(),
            (Some(Verdict::Gone), _) | (_, Some(api::Reason::NodeOpen)) => Reason::Stale.into(),
            (_, Some(api::Reason::PlacementInFlight)) => {
                refuse(Reason::PlacementInFlight, &message)
            }
            (Some(Verdict::Abort), _) => refuse(Reason::PodsPresent, &message),
            _ => unknown(&message),
        }
    }
}

impl TaintGate {
    /// The decided clearance, or `None` if the update is stale.
    async fn ask(
        &self,
        review: &Review<NodeUpdate>,
        taint: &Taint,
        enforced: &mut bool,
    ) -> Result<Option<Arc<NodeClearance>>, ApiError> {
        let NodeUpdate { name, old, .. } = &review.subject;
        // Anyone who can reach this port can make a review up. Only one that matches the stored
        // node may close it or learn its pods' names.
        let same =
            |node: &Node| node.uid == old.uid && node.resource_version == old.resource_version;
        let Some(node) = self.nodes.read(name).await?.filter(same) else { return Ok(None) };
        *enforced = node.enforced;

        let seconds = |d: Duration| i32::try_from(d.as_millis().div_ceil(1000)).unwrap_or(i32::MAX);
        let mut gate = api::TaintGate::default();
        gate.taint_key.clone_from(&taint.key);
        gate.taint_value = plain(&taint.value, 63);
        gate.node_resource_version = old.resource_version.to_string();
        gate.window_seconds = seconds(self.window);
        gate.advisory = !node.enforced;

        // It must close the node until the taint does, but no longer than a taint left behind would.
        let settings = &self.member.settings;
        let ttl = settings.max_taint_age.min(LONGEST_TTL).max(settings.commit_bound);
        let mut spec = NodeClearanceSpec::new(name);
        spec.node_uid = Some(old.uid.to_string());
        spec.requester = Some(plain(&review.user, 256));
        spec.timeout_seconds = TIMEOUT_SECONDS;
        spec.ttl_seconds = seconds(ttl).max(TIMEOUT_SECONDS);
        spec.taint_gate = Some(gate);

        let request = NodeClearance::new(&api::name_for(name), spec);
        let created: NodeClearance = self.lane.create(&clearances(), &request).await?;
        Ok(Some(self.clearances.decided(name, &created.name_any()).await))
    }
}

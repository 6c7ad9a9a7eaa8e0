//! When a node closed. lastcall writes that on the node, so that its replicas and its command line
//! agree on it, also after a restart.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Node, later};

/// Holds a [`Stamp`] as JSON.
pub const STAMP_ANNOTATION: &str = "lastcall.internal/closing";
const CORDON: &str = "cordon";
const DELETION: &str = "deletion";
const REMOVAL: &str = "removal";
/// A notice of an interruption is followed by the node's taint well within this time.
const NOTICE_LASTS: Duration = Duration::from_secs(60);
/// Clocks differ by less. A time that lies further ahead would close a node for too long.
const CLOCK_SKEW: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    /// Limits are counted from here.
    pub since: Timestamp,
    /// The last sign that the removal goes on. `maxTaintAge` is counted from here.
    pub renewed: Timestamp,
    /// The taints, cordon and deletion that it is for. Any other is news.
    pub signs: Vec<String>,
    /// The machine is being taken away, though nothing else on the node says so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    /// The deletion gate has been asked about it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gated: bool,
    /// Its `NodeClaim` is annotated to keep the gates from holding its removal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ungated: bool,
    /// The value of steering's label, while the node is to have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// What a node's annotation holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Stamped {
    #[default]
    No,
    Unreadable,
    With(Box<Stamp>),
}

impl<'de> Deserialize<'de> for Stamped {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(serde_json::from_str(&String::deserialize(deserializer)?)
            .map_or(Self::Unreadable, Self::With))
    }
}

impl Stamped {
    pub fn readable(&self, now: Timestamp) -> Option<&Stamp> {
        let Self::With(stamp) = self else { return None };
        (stamp.since <= stamp.renewed && stamp.renewed <= later(now, CLOCK_SKEW)).then_some(stamp)
    }

    pub fn label(&self) -> Option<&str> {
        let Self::With(stamp) = self else { return None };
        stamp.label.as_deref()
    }

    pub fn is_unreadable(&self, now: Timestamp) -> bool {
        *self != Self::No && self.readable(now).is_none()
    }
}

/// Whatever says that the node is going. A taint with a new value is a new sign.
fn signs(node: &Node) -> Vec<String> {
    let taints = node.taints.iter().map(|taint| format!("{}={}", taint.key, taint.value));
    let others =
        [(node.cordoned, CORDON), (node.deleting, DELETION), (node.removal_begun, REMOVAL)];
    taints
        .chain(others.into_iter().filter(|(has, _)| *has).map(|(_, sign)| sign.to_owned()))
        .collect()
}

impl Stamp {
    /// The maximum age is for forgotten nodes, so it does not apply to one whose machine is going.
    pub fn is_current(&self, max_age: Duration, now: Timestamp) -> bool {
        now <= later(self.renewed, max_age)
            || self.signs.iter().any(|sign| sign == DELETION || sign == REMOVAL)
    }

    /// After a sign that the removal goes on. A node that was parked or stuck closes anew.
    pub fn renewed(stamp: Option<Self>, node: &Node, max_age: Duration, now: Timestamp) -> Self {
        let signs = signs(node);
        let Some(stamp) = stamp.filter(|stamp| stamp.is_current(max_age, now)) else {
            return Self {
                since: now,
                renewed: now,
                signs,
                interrupted: false,
                gated: false,
                ungated: false,
                label: None,
            };
        };
        let is_due = signs != stamp.signs || stamp.is_behind(now, max_age);
        Self {
            renewed: if is_due { now.max(stamp.renewed) } else { stamp.renewed },
            signs,
            ..stamp
        }
    }

    /// Each change is a write to the node, so retries move a stamp only now and then.
    fn is_behind(&self, time: Timestamp, max_age: Duration) -> bool {
        time > later(self.renewed, LONGEST_PAUSE.min(max_age / 10))
    }

    /// Of two stamps for one closing, the stored one has the time that everyone goes by.
    fn merged(self, stored: &Self, max_age: Duration) -> Self {
        if !stored.is_current(max_age, self.since) {
            return self;
        }
        if !self.is_current(max_age, stored.since) {
            return stored.clone();
        }
        let renewed =
            if stored.is_behind(self.renewed, max_age) { self.renewed } else { stored.renewed };
        let interrupted = self.interrupted || stored.interrupted;
        Self {
            renewed,
            interrupted,
            gated: self.gated || stored.gated,
            ungated: self.ungated || stored.ungated,
            signs: self.signs,
            ..stored.clone()
        }
    }
}

/// What one observer has made of a node so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sighting {
    /// `None` for a node that is open, or whose cordon is of unknown age.
    pub stamp: Option<Stamp>,
    /// The start of a stamp that was still there when the node was open, and so counts no more.
    outdated: Option<Timestamp>,
    /// When an interruption was noticed that has no stamp to go into yet.
    notice: Option<Timestamp>,
}

impl Sighting {
    /// `earlier` is the last reading of the same node, and what was made of it.
    pub fn of(
        node: &Node,
        earlier: Option<(&Node, &Self)>,
        max_age: Duration,
        now: Timestamp,
    ) -> Self {
        let (present, stored) = (signs(node), node.stamp.readable(now));
        let (was, sighting) = earlier.unzip();
        let notice = sighting.and_then(|it| it.notice).filter(|at| now <= later(*at, NOTICE_LASTS));
        if present.is_empty() {
            return Self { stamp: None, outdated: stored.map(|stamp| stamp.since), notice };
        }
        let outdated = sighting.and_then(|sighting| sighting.outdated);
        let is_for_this = |stamp: &&Stamp| stamp.signs.iter().any(|sign| present.contains(sign));
        let stored = stored.filter(is_for_this).filter(|stamp| Some(stamp.since) != outdated);
        let is_unreadable = node.stamp.is_unreadable(now);
        let was_spoiled = is_unreadable && was.is_none_or(|was| was.stamp != node.stamp);
        let own = sighting.and_then(|sighting| sighting.stamp.as_ref());
        let stamp = match (own.filter(is_for_this).filter(|_| !was_spoiled), stored) {
            (Some(own), Some(stored)) => Some(own.clone().merged(stored, max_age)),
            (own, stored) => own.or(stored).cloned(),
        };
        let known = match (&stamp, was) {
            (Some(stamp), _) => stamp.signs.clone(),
            (None, Some(was)) => signs(was),
            (None, None) if is_unreadable => present.clone(),
            // People leave nodes cordoned for weeks, so one of unknown age is not taken to be new.
            (None, None) => vec![CORDON.to_owned()],
        };
        let has_news = present.iter().any(|sign| !known.contains(sign));
        let stamp = if has_news || ((node.deleting || node.removal_begun) && stamp.is_none()) {
            Some(Stamp::renewed(stamp, node, max_age, now))
        } else {
            stamp.map(|stamp| Stamp { signs: present, ..stamp })
        };
        let mut sighting = Self { stamp, outdated, notice: None };
        notice.inspect(|at| sighting.interrupt(*at));
        sighting
    }

    pub(crate) fn interrupt(&mut self, now: Timestamp) {
        match &mut self.stamp {
            Some(stamp) => stamp.interrupted = true,
            None => self.notice = Some(now),
        }
    }
}

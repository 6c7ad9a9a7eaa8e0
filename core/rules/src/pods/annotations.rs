//! The annotations on a pod that matter.

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use serde_json::json;

use crate::text::go_duration;

/// The annotations that matter. `None` means that the key is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<Flag>,
    #[serde(rename = "cluster-autoscaler.kubernetes.io/daemonset-pod")]
    pub daemon: Option<Flag>,
    #[serde(rename = "lastcall.internal/expendable")]
    pub expendable: Option<Flag>,
    #[serde(rename = "cluster-autoscaler.kubernetes.io/safe-to-evict")]
    pub safe_to_evict: Option<Flag>,
    #[serde(rename = "karpenter.sh/do-not-disrupt")]
    pub do_not_disrupt: Option<DoNotDisrupt>,
    #[serde(rename = "lastcall.internal/let-finish")]
    pub let_finish: Option<LetFinish>,
    /// In seconds since 1970, since every placement in flight has one of these.
    #[serde(rename = "lastcall.internal/wait-ends", deserialize_with = "second_if_readable")]
    pub wait_ends: Option<NonZeroU32>,
    #[serde(rename = "lastcall.internal/replace-first")]
    pub replace_first: Option<ReplaceFirst>,
    #[serde(rename = "lastcall.internal/hand-over", deserialize_with = "HandOver::if_readable")]
    pub hand_over: Option<HandOver>,
}

fn second_if_readable<'de, D: Deserializer<'de>>(from: D) -> Result<Option<NonZeroU32>, D::Error> {
    let time = String::deserialize(from)?.parse::<Timestamp>().ok();
    Ok(time.and_then(|time| NonZeroU32::new(time.as_second().try_into().ok()?)))
}

/// An annotation's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
pub enum Flag {
    True,
    False,
    #[serde(rename = "on-completion")]
    OnCompletion,
    #[serde(other)]
    Other,
}

impl Annotations {
    /// The pod's annotations once a Binding with these has been stored.
    pub fn over(self, pod: Self) -> Self {
        Self {
            mirror: self.mirror.or(pod.mirror),
            daemon: self.daemon.or(pod.daemon),
            expendable: self.expendable.or(pod.expendable),
            safe_to_evict: self.safe_to_evict.or(pod.safe_to_evict),
            do_not_disrupt: self.do_not_disrupt.or(pod.do_not_disrupt),
            let_finish: self.let_finish.or(pod.let_finish),
            wait_ends: self.wait_ends.or(pod.wait_ends),
            replace_first: self.replace_first.or(pod.replace_first),
            hand_over: self.hand_over.or(pod.hand_over),
        }
    }
}

pub const LET_FINISH_ANNOTATION: &str = "lastcall.internal/let-finish";
/// When the hold of the pod's eviction ends. lastcall writes it.
pub const WAIT_ENDS_ANNOTATION: &str = "lastcall.internal/wait-ends";
/// No annotation holds a node for longer.
pub const LONGEST_RUN: Duration = Duration::from_hours(7 * 24);

/// What a pod's [`LET_FINISH_ANNOTATION`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LetFinish {
    No,
    Yes,
    /// Its longest run.
    ForSeconds(u32),
    /// Taken as `Yes`, with a warning.
    NotUnderstood,
}

impl LetFinish {
    pub fn parse(text: &str) -> Self {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" => Self::Yes,
            "false" => Self::No,
            text => humantime::parse_duration(text)
                .ok()
                .and_then(|run| run.min(LONGEST_RUN).as_secs().try_into().ok())
                .map_or(Self::NotUnderstood, Self::ForSeconds),
        }
    }
}

impl<'de> Deserialize<'de> for LetFinish {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self::parse(&text))
    }
}

/// What a pod's `do-not-disrupt` annotation says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DoNotDisrupt {
    /// Also for a value that is not valid, which protects nothing.
    No,
    Yes,
    /// From the pod's start.
    ForSeconds(u32),
}

impl<'de> Deserialize<'de> for DoNotDisrupt {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Ok(match go_duration(&text).map(|span| span.as_secs()) {
            None if text == "true" => Self::Yes,
            None | Some(0) => Self::No,
            Some(seconds) => Self::ForSeconds(seconds.try_into().unwrap_or(u32::MAX)),
        })
    }
}

pub const REPLACE_FIRST_ANNOTATION: &str = "lastcall.internal/replace-first";
/// Holds a [`HandOver`] as JSON. lastcall writes it.
pub const HAND_OVER_ANNOTATION: &str = "lastcall.internal/hand-over";

/// What a pod's [`REPLACE_FIRST_ANNOTATION`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReplaceFirst {
    No,
    Yes,
    /// Taken as `No`, with a warning.
    NotUnderstood,
}

impl<'de> Deserialize<'de> for ReplaceFirst {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match String::deserialize(deserializer)?.trim().to_ascii_lowercase().as_str() {
            "true" => Self::Yes,
            "false" => Self::No,
            _ => Self::NotUnderstood,
        })
    }
}

/// A pod's present or last hand-over. Its times are in seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandOver {
    pub(super) since: u32,
    pub(super) until: u32,
    /// That annotation is lastcall's, and not the author's.
    pub(super) set_do_not_disrupt: bool,
    pub(super) set_safe_to_evict: bool,
}

impl HandOver {
    pub(super) fn new(since: Timestamp, until: Timestamp) -> Self {
        let [since, until] = [since, until].map(|it| it.as_second().try_into().unwrap_or(0));
        Self { since, until, set_do_not_disrupt: false, set_safe_to_evict: false }
    }

    pub fn since(self) -> Timestamp {
        Timestamp::from_second(self.since.into()).unwrap_or_default()
    }

    pub fn until(self) -> Timestamp {
        Timestamp::from_second(self.until.into()).unwrap_or_default()
    }

    fn if_readable<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        #[derive(Deserialize)]
        struct Stored {
            since: Timestamp,
            until: Timestamp,
            #[serde(default)]
            added: Vec<String>,
        }
        let stored = serde_json::from_str(&String::deserialize(from)?).ok();
        Ok(stored.map(|Stored { since, until, added }| Self {
            set_do_not_disrupt: added.iter().any(|it| it == "do-not-disrupt"),
            set_safe_to_evict: added.iter().any(|it| it == "safe-to-evict"),
            ..Self::new(since, until)
        }))
    }
}

impl fmt::Display for HandOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let added = [
            (self.set_do_not_disrupt, "do-not-disrupt"),
            (self.set_safe_to_evict, "safe-to-evict"),
        ];
        let added: Vec<_> = added.iter().filter(|it| it.0).map(|it| it.1).collect();
        json!({"since": self.since(), "until": self.until(), "added": added}).fmt(f)
    }
}

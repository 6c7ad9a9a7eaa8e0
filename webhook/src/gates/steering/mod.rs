//! Steering: the mutating webhooks. They never refuse a write.

mod job;
mod node;
mod pod;

use strum::{EnumIter, IntoStaticStr};

pub use self::job::JobMarking;
pub use self::node::NodeLabelling;
pub use self::pod::PodSteering;
use super::answer::{self, Effect};

const NAME: &str = "steering";

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub enum Reason {
    Unchanged,
    Unreadable,
    NodeLabelled,
    NodeUnlabelled,
    PodSteered,
    JobMarked,
}

impl answer::Reason for Reason {
    fn effect(self) -> Effect {
        match self {
            Self::Unchanged | Self::Unreadable => Effect::Allow,
            Self::NodeLabelled | Self::NodeUnlabelled | Self::PodSteered | Self::JobMarked => {
                Effect::Change
            }
        }
    }
}

/// A JSON patch operation that sets one label of the metadata at this path.
fn set_label(metadata: &str, has_labels: bool, key: &str, value: &str) -> serde_json::Value {
    if has_labels {
        serde_json::json!({"op": "add", "path": label_path(metadata, key), "value": value})
    } else {
        serde_json::json!({"op": "add", "path": format!("{metadata}/labels"), "value": {key: value}})
    }
}

fn label_path(metadata: &str, key: &str) -> String {
    format!("{metadata}/labels/{}", key.replace('/', "~1"))
}

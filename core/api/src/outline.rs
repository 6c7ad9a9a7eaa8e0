//! What a page of the record says of itself in its metadata. A list of that is enough to prune
//! the record, to tell which times it covers, and to find the pages about one node or pod.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::{EVENT_UNTIL_ANNOTATION, Happening, RecordPage};

const OUTLINE_ANNOTATION: &str = "lastcall.internal/outline";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    /// The page without its entries.
    pub page: RecordPage,
    pub has_losses: bool,
    /// Four hexadecimal digits for each node, namespace, pod and owner that the page names.
    names: String,
}

impl Outline {
    pub fn of(page: &RecordPage) -> Self {
        let pods = page.entries.iter().flat_map(|entry| &entry.pods);
        let names = pods.flat_map(|pod| [&pod.namespace, &pod.name].into_iter().chain(&pod.owner));
        let names = names.chain(page.entries.iter().map(|entry| &entry.node));
        Self {
            page: RecordPage { writer: page.writer.clone(), entries: Vec::new(), ..*page },
            has_losses: page.entries.iter().any(|entry| entry.kind == Happening::PodLost),
            names: names.map(|name| digest(name)).collect::<BTreeSet<_>>().into_iter().collect(),
        }
    }

    /// `None` for a page that lastcall 0.2 wrote.
    pub fn stored(metadata: &ObjectMeta) -> Option<Self> {
        serde_json::from_str(metadata.annotations.as_ref()?.get(OUTLINE_ANNOTATION)?).ok()
    }

    /// Now and then it says yes for a name that is not on the page.
    pub fn may_name(&self, name: &str) -> bool {
        let wanted = digest(name);
        self.names.as_bytes().chunks(4).any(|known| known == wanted.as_bytes())
    }
}

impl RecordPage {
    pub fn annotations(&self) -> BTreeMap<String, String> {
        let latest = self.entries.iter().map(|entry| entry.time).fold(self.until, Timestamp::max);
        let outline = serde_json::to_string(&Outline::of(self)).unwrap_or_default();
        [(EVENT_UNTIL_ANNOTATION.into(), latest.to_string()), (OUTLINE_ANNOTATION.into(), outline)]
            .into()
    }

    /// Nothing on the page with this metadata is later.
    pub fn latest(metadata: &ObjectMeta) -> Option<Timestamp> {
        metadata.annotations.as_ref()?.get(EVENT_UNTIL_ANNOTATION)?.parse().ok()
    }
}

/// FNV-1a, folded to 16 bits. Stored pages depend on it, so it must not change.
fn digest(name: &str) -> String {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = name.bytes().fold(0x811c_9dc5, step);
    format!("{:04x}", (hash >> 16) ^ (hash & 0xffff))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_digest_is_the_one_that_stored_pages_have() {
        // FNV-1a gives 0xbf9cf968 for this.
        assert_eq!(super::digest("foobar"), "46f4");
    }
}

//! The timeline as people read it.

use lastcall_api::RecordedPod;

use super::entry::Entry;
use crate::terminal::output::{self, some_of};

pub fn print_timeline(entries: &[Entry]) {
    let name = |pod: &RecordedPod| match (&*pod.name, &pod.owner) {
        ("", owner) => format!("{}/{}", pod.namespace, owner.as_deref().unwrap_or("(new pod)")),
        _ => pod.to_string(),
    };
    let row = |entry: &Entry| {
        let what = entry.what();
        [
            format!("{:.0}", entry.time),
            if entry.count > 1 { format!("{what} (x{})", entry.count) } else { what.into() },
            entry.node.clone(),
            match (entry.pods.len(), entry.pod_count) {
                (0, 0) => "-".into(),
                (0, more) => format!("{more} more"),
                (_, count) => some_of(entry.pods.iter().map(name), count),
            },
            entry.detail(),
        ]
    };
    output::table(["TIME", "WHAT", "NODE", "PODS", "DETAIL"], entries.iter().map(row));
}

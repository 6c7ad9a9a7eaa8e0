//! The timeline as people read it.

use std::borrow::Borrow;

use lastcall_api::RecordedPod;

use super::entry::Entry;
use crate::terminal::output::{self, some_of};

/// A table is held in memory whole, so a long timeline is several.
const ROWS_A_TABLE: usize = 5000;

pub fn print_timeline(entries: &[impl Borrow<Entry>]) {
    let name = |pod: &RecordedPod| match (&*pod.name, &pod.owner) {
        ("", owner) => format!("{}/{}", pod.namespace, owner.as_deref().unwrap_or("(new pod)")),
        _ => pod.to_string(),
    };
    let row = |entry: &Entry| {
        let what = entry.what();
        [
            format!("{:.0}", entry.time),
            if entry.count > 1 { format!("{what} (x{})", entry.count) } else { what.into() },
            entry.node.to_string(),
            match (entry.pods.len(), entry.pod_count) {
                (0, 0) => "-".into(),
                (0, more) => format!("{more} more"),
                (_, count) => some_of(entry.pods.iter().map(name), count),
            },
            entry.detail(),
        ]
    };
    for entries in entries.chunks(ROWS_A_TABLE) {
        output::table(
            ["TIME", "WHAT", "NODE", "PODS", "DETAIL"],
            entries.iter().map(|it| row(it.borrow())),
        );
    }
}

//! A node's line of progress, with how long it has waited and until when it will.

use std::io::{IsTerminal, stderr};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::progress::Progress;

pub struct Waiting<'a> {
    node: &'a str,
    since: Instant,
    /// What is waited for, and the line that says so.
    shown: (String, String),
    progress: Progress,
}

impl<'a> Waiting<'a> {
    pub fn new(node: &'a str, since: Instant) -> Self {
        Self { node, since, shown: Default::default(), progress: Progress::default() }
    }

    /// On a terminal the time runs. In a log only a new `what` is worth a line.
    pub fn show(&mut self, what: String, until: Option<Instant>) {
        if what != self.shown.0 || stderr().is_terminal() {
            let left = until.map(|until| until.saturating_duration_since(Instant::now()));
            let times = times(self.since.elapsed(), left, Timestamp::now());
            // Before the pods' names, which a narrow terminal cuts off.
            let line = format!("{} ({times}): {what}", self.node);
            self.shown = (what, line);
        }
        self.progress.show(self.shown.1.clone());
    }
}

fn times(waited: Duration, left: Option<Duration>, now: Timestamp) -> String {
    let waited = humantime::format_duration(Duration::from_secs(waited.as_secs()));
    let Some(left) = left else { return waited.to_string() };
    let format = if left < Duration::from_hours(12) { "%TZ" } else { "%FT%TZ" };
    format!("{waited}, until {}", now.checked_add(left).unwrap_or(now).strftime(format))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_end_has_its_date() {
        let now = "2030-01-01T12:00:00Z".parse().unwrap();
        let times = |hours: Option<u64>| {
            times(Duration::from_millis(192_400), hours.map(Duration::from_hours), now)
        };
        assert_eq!(times(None), "3m 12s");
        assert_eq!(times(Some(1)), "3m 12s, until 13:00:00Z");
        assert_eq!(times(Some(48)), "3m 12s, until 2030-01-03T12:00:00Z");
    }
}

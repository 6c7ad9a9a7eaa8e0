//! Holds the totals of `kubectl lastcall audit` against a count of the test's own.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::Cluster;

/// A replica writes its record every 2 s, so an entry that is one too many shows within this.
const WRITTEN_WITHIN: Duration = Duration::from_secs(3);
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);

/// A range has more than one number only where the history cannot tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts {
    pub lost: RangeInclusive<u32>,
    pub evicted: RangeInclusive<u32>,
    pub finished: RangeInclusive<u32>,
    pub replaced: RangeInclusive<u32>,
    /// Of work saved and of nodes held, give or take 5%.
    pub seconds: Option<[RangeInclusive<u32>; 2]>,
}

/// One of `audit`'s totals, beside the test's count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Total {
    name: String,
    counted: RangeInclusive<u32>,
    audited: u32,
    /// Otherwise `audit` says only "that many or more".
    complete: bool,
}

impl Total {
    pub fn is_right(&self) -> bool {
        self.complete && self.counted.contains(&self.audited)
    }

    /// A total that `audit` does not claim to know is neither right nor false.
    pub fn is_false(&self) -> bool {
        self.audited > *self.counted.end() || (self.complete && !self.is_right())
    }

    fn all(
        audit: &Value,
        Counts { lost, evicted, finished, replaced, seconds }: Counts,
    ) -> Vec<Self> {
        let total = |(name, field, coverage, counted): (&str, &str, &str, _)| {
            // An earlier release lacks the later totals.
            let audited = audit["summary"].get(field)?;
            let audited: Option<u32> = serde_json::from_value(audited.clone()).expect("a count");
            let complete = audited.is_some() && audit["coverage"][coverage] == true;
            Some(Self { name: name.into(), counted, audited: audited.unwrap_or(0), complete })
        };
        let totals = [
            ("lost", "podsLost", "complete", lost),
            ("evicted", "podsEvicted", "evictionsComplete", evicted),
            ("finished", "jobsFinished", "evictionsComplete", finished),
            ("replaced", "podsReplacedFirst", "durationsComplete", replaced),
        ];
        let seconds = seconds.into_iter().flat_map(|[saved, held]| {
            [
                ("s saved", "jobSecondsSaved", "durationsComplete", saved),
                ("s held", "nodeSecondsHeld", "durationsComplete", held),
            ]
        });
        let totals: Vec<_> = totals.into_iter().chain(seconds).filter_map(total).collect();
        assert!(totals.len() >= 3, "audit lacks a total: {audit}");
        totals
    }
}

impl fmt::Display for Total {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_more = if self.complete { "" } else { " or more" };
        write!(f, "{}{or_more} {} of {}", self.audited, self.name, self.counted.start())?;
        if self.counted.end() > self.counted.start() {
            write!(f, " to {}", self.counted.end())?;
        }
        Ok(())
    }
}

impl Cluster {
    /// The totals for this test's namespace, once the record has had time to catch up.
    pub async fn audit_against(&self, counts: impl Fn() -> Counts) -> Vec<Total> {
        let began = Instant::now();
        sleep(WRITTEN_WITHIN).await;
        loop {
            let audit = self.lastcall(&["audit", "-ojson", "-n", self.namespace()]).await.json();
            let totals = Total::all(&audit, counts());
            if !totals.iter().any(Total::is_false) || began.elapsed() > GIVE_UP_AFTER {
                return totals;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}

#[test]
fn a_total_is_right_false_or_unknown() {
    for (audited, complete, right, wrong) in [
        (2, true, true, false),
        (1, true, false, true),
        (4, true, false, true),
        (1, false, false, false),
        (4, false, false, true),
    ] {
        let total = Total { name: "lost".into(), counted: 2..=3, audited, complete };
        assert_eq!((total.is_right(), total.is_false()), (right, wrong), "{total}");
    }
}

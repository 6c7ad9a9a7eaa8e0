//! One replica's decisions: what to serve and what to write. No I/O, and time is passed in.
//!
//! Every wait is measured from when this process saw the state, so a restart only lengthens it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::bundle;
use crate::options::Settings;
use crate::plan::{Change, Facts, OVERLAP, Stage, plan, renews_at};
use crate::secret::{Contents, Data};
use crate::x509::{Authority, Leaf, trusts};

/// Timers are monotonic and certificates are not, so look again now and then.
const LONGEST_SLEEP: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub wall: SystemTime,
    pub monotonic: Instant,
}

#[derive(Debug)]
pub(crate) struct Decision {
    pub secret: Option<(Change, Data)>,
    /// One CA bundle for each webhook.
    pub bundles: Option<Vec<Vec<u8>>>,
    pub problem: Option<String>,
    pub wake_after: Duration,
}

pub(crate) struct Keeper {
    settings: Arc<Settings>,
    serving: Option<Leaf>,
    /// The last certificate that every webhook was seen to trust while it was served.
    proven: Option<Leaf>,
    last_good: Option<Data>,
    /// The CAs that every webhook trusts, and since when.
    trusted: Vec<(Authority, Instant)>,
    secret_overlap: Overlap<Vec<Authority>>,
    bundle_overlap: Overlap<(Vec<Authority>, Vec<Vec<Authority>>)>,
}

impl Keeper {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            serving: None,
            proven: None,
            last_good: None,
            trusted: Vec::new(),
            secret_overlap: Overlap(None),
            bundle_overlap: Overlap(None),
        }
    }

    pub fn serving(&self) -> Option<&Leaf> {
        self.serving.as_ref()
    }

    /// `bundles` has one entry for each webhook that lastcall keeps, or is `None` if they could
    /// not be read.
    pub fn decide(
        &mut self,
        secret: Option<&Data>,
        bundles: Option<&[Vec<u8>]>,
        now: Now,
    ) -> Result<Decision, rcgen::Error> {
        let settings = Arc::clone(&self.settings);
        let read = |data| Contents::read(data, &settings, now.wall);
        let stored = read(secret.cloned().unwrap_or_default());
        if stored.is_sound() {
            self.last_good = Some(stored.data.clone());
        }
        let copy = self.last_good.clone().filter(|_| !stored.is_sound()).map(read);
        let copy = copy.filter(Contents::is_sound);
        let best = copy.as_ref().unwrap_or(&stored);

        let webhooks: Vec<_> =
            bundles.unwrap_or_default().iter().map(|pem| Authority::parse_all(pem)).collect();
        // With no webhook to look at, whoever distributes ca.crt gets the same time to do so.
        let trusted = webhooks.first().unwrap_or(&best.authorities).iter().filter(|authority| {
            bundles.is_some() && webhooks.iter().all(|bundle| bundle.contains(authority))
        });
        self.note_trusted(trusted, now);
        let new_bundles = self.repair_bundles(&webhooks, &stored, best, now);
        if let Ok(leaf) = &stored.leaf
            && (webhooks.is_empty() || self.may_serve(leaf, now))
        {
            self.serving = Some(leaf.clone());
        }
        if let Some(leaf) = self.serving.as_ref().filter(|_| self.proven != self.serving)
            && !webhooks.is_empty()
            && webhooks.iter().all(|bundle| trusts(bundle, leaf, now.wall))
        {
            self.proven = Some(leaf.clone());
        }

        let facts = self.facts(&stored, copy.is_some(), now);
        let change = plan(facts, &settings, now.wall).filter(|_| settings.self_managed);
        let new_data =
            change.map(|change| best.changed(change, &settings, now.wall)).transpose()?;
        let problem = match (secret, &stored.leaf) {
            (_, Ok(_)) => None,
            (None, _) if settings.self_managed => None,
            (None, _) => Some("it does not exist"),
            (Some(_), Err(problem)) => Some(problem.as_str()),
        };
        let Settings { namespace, secret: name, .. } = &*settings;
        Ok(Decision {
            secret: change.zip(new_data),
            bundles: new_bundles,
            problem: problem.map(|problem| format!("Secret {namespace}/{name}: {problem}")),
            wake_after: self.wake_after(&stored, &webhooks, now),
        })
    }

    fn note_trusted<'a>(&mut self, trusted: impl Iterator<Item = &'a Authority>, now: Now) {
        let since = |authority: &Authority| {
            let known = self.trusted.iter().find(|(known, _)| known == authority);
            known.map_or(now.monotonic, |(_, since)| *since)
        };
        self.trusted = trusted.map(|authority| (authority.clone(), since(authority))).collect();
    }

    fn is_settled(&self, authority: &Authority, now: Now) -> bool {
        let settle = self.settings.settle();
        self.trusted.iter().any(|(ca, since)| ca == authority && now.monotonic >= *since + settle)
    }

    /// A certificate that works is only given up for one that is sure to work too.
    fn may_serve(&self, candidate: &Leaf, now: Now) -> bool {
        let Some(serving) = self.serving.as_ref().filter(|serving| *serving != candidate) else {
            return true;
        };
        let trusted = || self.trusted.iter().map(|(authority, _)| authority);
        let in_use: Vec<_> = trusted().filter(|ca| ca.vouches_for(serving, now.wall)).collect();
        in_use.is_empty()
            || trusted().any(|ca| {
                (in_use.contains(&ca) || self.is_settled(ca, now))
                    && ca.vouches_for(candidate, now.wall)
            })
    }

    fn repair_bundles(
        &mut self,
        webhooks: &[Vec<Authority>],
        stored: &Contents,
        best: &Contents,
        now: Now,
    ) -> Option<Vec<Vec<u8>>> {
        let current = stored.leaf.as_ref().ok();
        let state = (current.is_some() && current == self.serving.as_ref())
            .then(|| (stored.authorities.clone(), webhooks.to_vec()));
        let overlap_over = self.bundle_overlap.observe(state, now) >= OVERLAP;
        best.leaf.as_ref().ok()?;
        // A replica that was never trusted cannot tell a wrong bundle from one that its peers need.
        let proven = self.proven.as_ref().filter(|leaf| leaf.validity.covers(now.wall));
        let in_use = current.zip(proven).map_or_else(Vec::new, |(new, old)| vec![new, old]);
        let repairs: Vec<_> = webhooks
            .iter()
            .map(|present| {
                bundle::repaired(present, &best.authorities, &in_use, overlap_over, now.wall)
            })
            .collect();
        repairs.iter().any(Option::is_some).then(|| {
            let kept = webhooks.iter().map(Authority::to_pem);
            repairs.into_iter().zip(kept).map(|(new, kept)| new.unwrap_or(kept)).collect()
        })
    }

    fn facts(&mut self, stored: &Contents, restorable: bool, now: Now) -> Facts {
        let leaf = stored.leaf.as_ref().ok();
        let signer = stored.signer.as_ref().map(|signer| &signer.authority);
        let switched = signer.zip(leaf).is_some_and(|(ca, leaf)| ca.vouches_for(leaf, now.wall));
        let since = self.secret_overlap.observe(switched.then(|| stored.authorities.clone()), now);
        let others = stored.authorities.iter().filter(|authority| Some(*authority) != signer);
        let stage = match others.map(|authority| authority.validity.not_after).max() {
            _ if !switched => {
                Stage::Introducing { settled: signer.is_some_and(|ca| self.is_settled(ca, now)) }
            }
            Some(until) => Stage::Overlapping { since, until },
            None => Stage::Steady,
        };
        Facts {
            restorable,
            leaf: leaf.map(|leaf| leaf.validity),
            signer: signer.map(|authority| authority.validity),
            stage,
        }
    }

    /// The time to the next moment at which the same objects could lead to another decision.
    fn wake_after(&self, stored: &Contents, webhooks: &[Vec<Authority>], now: Now) -> Duration {
        let authorities = stored.authorities.iter().chain(webhooks.iter().flatten());
        let leaves = stored.leaf.iter().chain(&self.serving).map(|leaf| leaf.validity);
        let wall = (authorities.map(|authority| authority.validity).chain(leaves))
            .flat_map(|validity| [validity.not_before, renews_at(validity), validity.not_after])
            .chain(stored.starts_at)
            .filter_map(|time| time.duration_since(now.wall).ok());
        let monotonic = (self.trusted.iter().map(|(_, since)| *since + self.settings.settle()))
            .chain(self.secret_overlap.ends_at())
            .chain(self.bundle_overlap.ends_at())
            .map(|instant| instant.saturating_duration_since(now.monotonic));
        wall.chain(monotonic).filter(|wait| !wait.is_zero()).fold(LONGEST_SLEEP, Duration::min)
    }
}

/// Times how long a state has been seen without a change.
struct Overlap<State>(Option<(State, Instant)>);

impl<State: PartialEq> Overlap<State> {
    fn observe(&mut self, state: Option<State>, now: Now) -> Duration {
        if self.0.as_ref().map(|(seen, _)| seen) != state.as_ref() {
            self.0 = state.map(|state| (state, now.monotonic));
        }
        self.0.as_ref().map_or(Duration::ZERO, |(_, since)| now.monotonic - *since)
    }

    fn ends_at(&self) -> Option<Instant> {
        self.0.as_ref().map(|(_, since)| *since + OVERLAP)
    }
}

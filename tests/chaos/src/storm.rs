//! When faults happen: in bursts that overlap, each followed by a wait for `Safe` to come back.
//! Without those waits there would be few verdicts worth checking. Every other burst is mild.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};

use crate::api::patiently;
use crate::faults::Fault;
use crate::world::{REPLICAS, World, millis};

const FEWEST_SAFE: usize = 6;
const LARGEST_BURST: usize = 5;

pub struct Storm {
    dice: StdRng,
    /// Dealt out before any kind comes up again.
    deck: Vec<Fault>,
    bursts: usize,
    pub confirmed: Vec<Fault>,
    pub unconfirmed: usize,
    /// For each replica that was killed with no other fault about, the longest wait for a `Safe`.
    pub crash_pauses: Vec<Duration>,
}

impl Storm {
    pub fn new(dice: StdRng) -> Self {
        let (deck, confirmed, crash_pauses) = Default::default();
        Self { dice, deck, bursts: 0, confirmed, unconfirmed: 0, crash_pauses }
    }

    pub fn missing(&self) -> Vec<Fault> {
        Fault::ALL.into_iter().filter(|fault| !self.confirmed.contains(fault)).collect()
    }

    /// With `only_missing`, it brings the kinds that have yet to take effect, if there are any.
    pub async fn burst(&mut self, world: &World, only_missing: bool) -> Result<()> {
        self.bursts += 1;
        let brief = self.bursts.is_multiple_of(2) && (!only_missing || self.missing().is_empty());
        let faults = if brief { Fault::MILD.into() } else { self.deal(only_missing) };
        let (replicas, first) = (world.cluster.replicas(), self.dice.random_range(0..REPLICAS));
        let safe_before = world.history.so_far().safe.len();

        let injections = faults.iter().enumerate().map(|(index, &fault)| {
            let mut dice = StdRng::from_rng(&mut self.dice);
            let replica = &replicas[(first + index) % REPLICAS];
            async move {
                sleep(millis(&mut dice, 0..1500)).await;
                world.log(&format!("{}...", fault.name()));
                let evidence = fault.inject(world, replica, brief, &mut dice).await;
                world.log(&match &evidence {
                    Ok(evidence) => format!("{}: confirmed: {evidence}", fault.name()),
                    Err(error) => format!("{}: not counted: {error:#}", fault.name()),
                });
                evidence.ok().map(|_| fault)
            }
        });
        let confirmed: Vec<_> = join_all(injections).await.into_iter().flatten().collect();
        self.unconfirmed += faults.len() - confirmed.len();
        self.confirmed.extend(&confirmed);

        calm(world).await?;
        let recorded = world.history.so_far();
        let since: &[Instant] = &recorded.safe[safe_before.saturating_sub(1)..];
        let pause = since.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default();
        if faults.len() == 1 && confirmed == [Fault::KillReplica] {
            self.crash_pauses.push(pause);
        }
        let (verdicts, faults) = (recorded.verdicts(), self.confirmed.len());
        world.log(&format!(
            "Safe is back after {pause:.1?}; {verdicts} verdicts and {faults} faults so far"
        ));
        Ok(())
    }

    fn deal(&mut self, only_missing: bool) -> Vec<Fault> {
        if self.bursts % 16 == 1 {
            return vec![Fault::KillReplica];
        }
        if only_missing && !self.missing().is_empty() {
            self.deck.clear();
            return self.missing().into_iter().take(LARGEST_BURST).collect();
        }
        if self.deck.is_empty() {
            self.deck = Fault::ALL.into();
            self.deck.shuffle(&mut self.dice);
        }
        self.deck.split_off(self.deck.len().saturating_sub(LARGEST_BURST))
    }
}

/// Waits for as many `Safe` verdicts as there are removers at work.
pub async fn calm(world: &World) -> Result<()> {
    let wanted =
        world.history.so_far().safe.len() + world.active_removers.load(Relaxed).max(FEWEST_SAFE);
    patiently(|| async {
        (world.history.so_far().safe.len() >= wanted)
            .then_some(())
            .context("Safe did not come back")
    })
    .await
}

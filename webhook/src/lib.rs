//! The lastcall server. This library is internal: it exists so that the benchmark's baseline
//! webhooks can run on the same HTTP stack.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing))]

mod clearance;
mod cluster;
mod departures;
mod gates;
mod health;
mod hooks;
#[doc(hidden)]
pub mod http;
mod recorder;
mod replacements;
mod reports;
mod startup;
mod supervisor;
mod sync;

#[doc(hidden)]
pub use startup::main;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

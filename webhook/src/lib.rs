//! The lastcall server. This library is internal: it exists so that the benchmark's baseline
//! webhooks can run on the same HTTP stack.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing))]

mod admission;
mod app;
mod audit;
mod clearance;
mod cluster;
mod flags;
mod hooks;
#[doc(hidden)]
pub mod http;
mod probes;
mod selector;
mod startup;

#[doc(hidden)]
pub use startup::main;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

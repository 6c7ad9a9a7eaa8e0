//! The gates. A review takes one way through: decode, ask the rules, record, answer.

mod answer;
pub mod cordon;
pub mod deletion;
pub mod eviction;
mod node_update;
pub mod placement;
mod review;
#[cfg(test)]
mod review_tests;
mod route;
pub mod steering;
pub mod taint;

use self::answer::{Answer, Reason};
use self::review::{Review, Subject};
pub use self::route::Gates;

/// One webhook. [`Gates::with`] gives it its route, bounds, metrics and log lines.
pub trait Gate: Send + Sync + 'static {
    /// Its label in metrics and logs.
    const NAME: &'static str;
    const PATH: &'static str;
    /// With this, a review whose object cannot be read passes, and is counted.
    const UNREADABLE: Option<Self::Reason> = None;
    type Subject: Subject;
    type Reason: Reason;

    fn decide(
        &self,
        review: &Review<Self::Subject>,
    ) -> impl Future<Output = Answer<Self::Reason>> + Send;

    /// A review got no answer that the API server will act on, so the failure policy decided.
    fn missed_one(&self) {}
}

//! The HTTP and TLS stack, with a bound on everything that a caller can make it hold.

mod body;
mod connections;
mod listener;
mod refusal;
mod tls;

pub use body::BodyBudget;
pub use listener::{Listener, Shutdown};
pub use refusal::{Cause, Refusal, RefusalCounter};
pub use tls::{ClientAuth, UnverifiedClient};
pub(crate) use tls::{Tls, crypto, roots};

pub async fn no_such_route() -> Refusal {
    Refusal::new(Cause::NotFound, "no such route; clearances are at POST /v1/clearances")
}

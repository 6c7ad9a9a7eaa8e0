//! Acknowledging, deciding and ending clearances.

mod feed;
pub mod history;
mod settle;
mod status;
mod store;
mod view;
mod worker;

use kube::core::Request;
use lastcall_api::NodeClearance;

pub use self::feed::follow;
pub use self::store::{Clearances, Cover};
pub use self::worker::Workshop;
use crate::cluster::api::resource;

pub fn clearances() -> Request {
    resource::<NodeClearance>(None)
}

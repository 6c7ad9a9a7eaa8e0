//! Acknowledging, deciding and ending clearances.

mod feed;
pub mod history;
mod inspector;
mod odd;
mod requests;
mod status;
mod store;
mod view;
mod worker;

use kube::core::Request;
use lastcall_api::NodeClearance;

pub use self::feed::follow;
pub use self::inspector::Inspector;
pub use self::requests::{GateRequest, Requests, Ticket};
pub use self::status::blocked;
pub use self::store::{Clearances, Cover};
pub use self::worker::Workers;
use crate::cluster::api::resource;

fn clearances() -> Request {
    resource::<NodeClearance>(None)
}

//! Nodes that are going, and what becomes of their pods.

mod around;
mod departure;
pub mod fate;
mod index;
pub mod landing;
pub mod loss;
pub mod outlook;
pub mod plan;
pub mod replacement;
pub mod story;
pub mod succession;
mod tracked;
pub mod tracker;
mod wait;

pub use self::departure::{Began, Departure, Sources};
pub use self::index::{Departing, Newer, Nodes, Removed};
pub use self::outlook::{Outlook, outlook};

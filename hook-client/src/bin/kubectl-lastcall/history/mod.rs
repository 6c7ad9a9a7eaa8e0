//! What has happened, as the record tells it, and the clearances and events where it cannot.

pub mod coverage;
mod entry;
mod filter;
mod pages;
pub mod sources;
mod table;
mod timeline;

pub use self::entry::{Entry, Kind};
pub use self::filter::Filter;
pub use self::pages::last_written;
pub use self::sources::{History, clearances, events};
pub use self::table::print_timeline;

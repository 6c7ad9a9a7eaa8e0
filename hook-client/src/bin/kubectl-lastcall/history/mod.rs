//! What has happened, as the record, the clearances and the events tell it.

pub mod coverage;
mod entry;
pub mod sources;
mod table;
pub mod timeline;

pub use self::entry::{Entry, Kind};
pub use self::sources::{History, clearances, events, records};
pub use self::table::print_timeline;

//! One module for each command. None imports another.

pub mod audit;
pub mod clear;
pub mod completion;
pub mod doctor;
pub mod release;
pub mod remove;
pub mod scan;
pub mod version;
pub mod why;
